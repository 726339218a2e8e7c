"""Writing records in every format, and reading them back as documents or as tokens."""

import csv
import io
import json
from pathlib import Path

import pytest

from config import DataConfig
from dataio import corpus, files, tokens
from dataio.bpe import END_OF_TEXT, Tokenizer
from dataio.chat_template import CHAT_TEMPLATE

from helpers.common import byte_tokenizer


def table(rows, delimiter=","):
    writer = csv.DictWriter(out := io.StringIO(), list(rows[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue().encode()


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def parquet(rows):
    arrow = pytest.importorskip("pyarrow")
    pytest.importorskip("pyarrow.parquet").write_table(arrow.Table.from_pylist(rows), out := io.BytesIO())
    return out.getvalue()


WRITERS = {
    "a.jsonl": lines,
    "a.ndjson": lines,
    "a.jsonlines": lines,
    "lines.json": lines,
    "array.json": lambda rows: json.dumps(rows).encode(),
    "indented.JSON": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False).encode("utf-8-sig"),
    "array.jsonl": lambda rows: json.dumps(rows, indent=1).encode(),
    "a.csv": table,
    "semicolons.csv": lambda rows: table(rows, ";"),
    "a.tsv": lambda rows: table(rows, "\t"),
    "a.parquet": parquet,
}


def save(name, data):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(data)
    return name


def read(*data, **options):
    found = files.find_files(data, raw=options.get("raw", False))
    reader = corpus.Reader(found, DataConfig(data, **options))
    return [doc if isinstance(doc, list) else "".join(doc) for file in found for doc in reader.documents(file)]


def token_streams(*data, **options):
    result = tokens.prepare(DataConfig(data, **options), Path("out"), byte_tokenizer())
    return result.train.tolist(), result.valid.tolist()


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def chat_tokenizer():
    tokenizer = Tokenizer.from_json(byte_tokenizer().to_json(), "bytes")
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


def spelt(ids):
    return byte_tokenizer().inner.decode(list(ids), skip_special_tokens=False).replace(END_OF_TEXT, "|")
