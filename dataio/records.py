"""The records of a data set, from JSON Lines, a JSON array, CSV, TSV or Parquet."""

import csv
import json
import re
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from config import UserError, require
from dataio.files import NAME_THE_ENCODING, format_of, open_bytes, open_text
from dataio.tables import HEAD, Damaged, table_rows
from support.console import need

JSON_LINES = (".jsonl", ".ndjson")
FORMATS = (*JSON_LINES, ".jsonlines", ".ldjson", ".json", ".csv", ".tsv", ".parquet")
MAX_LINE = 250_000_000  # characters
MAX_JSON_ARRAY = 100_000_000
UNREAD = "(not read)"

Records = Iterator[tuple[str, object]]  # each after a "file, line N" for error messages


def read_records(
    path: Path, columns: Collection[str], encoding: str | None = None, remedy: str = NAME_THE_ENCODING
) -> Records:
    """`columns` are the fields that will be used. A table's header is known by naming one of them."""
    kind = format_of(path)
    if kind == ".parquet":
        yield from parquet_rows(path, columns)
        return
    is_table = kind in (".csv", ".tsv")
    with open_text(path, encoding, remedy) as stream:
        head = stream.read(HEAD if is_table else 4096)
    with open_text(path, encoding, remedy) as stream:
        if is_table:
            csv.field_size_limit(MAX_LINE)
            yield from table_rows(
                head, bounded_lines(stream, path), path, "\t,;" if kind == ".tsv" else ",;\t", columns
            )
            return
        # Either suffix is used for either layout. JSON Lines begins with a record that is not spread over lines.
        begins_with_a_line = re.match(r'\s*\{ *"[^\n]*(\}\s*\n|\Z)', head)
        is_whole = not begins_with_a_line if kind == ".json" else re.match(r"\s*\[\s*\{", head)
        try:
            yield from (json_array if is_whole else json_lines)(stream, path)
        except UserError as error:
            begins_with_a_record = re.match(r'\s*(\[\s*\{|\{ *")', head)
            raise Damaged(str(error), re.findall(r'"([^"]+)"\s*:', head) if begins_with_a_record else ()) from None


def bounded_lines(stream: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE), ""), start=1):
        if len(line) >= MAX_LINE:
            raise UserError(f"{path}, line {number} has over {MAX_LINE:,} characters; split it")
        yield line


def parse_json(text: str, where: str) -> object:
    try:
        return json.loads(text.lstrip("\ufeff"), strict=False)  # joined files keep their BOMs
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error) if text.count("\n") < 2 else error  # which then says where
        raise UserError(f"{where} is not valid JSON: {cause}") from None


def json_lines(stream: IO[str], path: Path) -> Records:
    for number, line in enumerate(bounded_lines(stream, path), start=1):
        where = f"{path}, line {number}"
        if not line.isspace():
            yield where, parse_json(line, where)


def json_array(stream: IO[str], path: Path) -> Records:
    text = stream.read(MAX_JSON_ARRAY + 1)
    require(len(text) <= MAX_JSON_ARRAY, f"{path} has over {MAX_JSON_ARRAY:,} characters; convert it to JSON Lines")
    whole = parse_json(text, str(path))
    for number, record in enumerate(whole if isinstance(whole, list) else [whole], start=1):
        yield f"{path}, record {number}", record


def parquet_rows(path: Path, columns: Collection[str]) -> Records:
    """Other columns are not read, as one may be huge or hold what Python cannot. A record has only their names."""
    parquet = need("pyarrow.parquet", "data", f"reading {path}")
    with open_bytes(path) as stream, TemporaryFile() as unpacked:
        if is_compressed := path.suffix.lower() != ".parquet":  # its index is at the end, so it cannot be streamed
            shutil.copyfileobj(stream, unpacked)
        try:
            file = parquet.ParquetFile(unpacked if is_compressed else stream, buffer_size=2**20, pre_buffer=False)
            names = dict.fromkeys(file.schema_arrow.names, UNREAD)
            batches = file.iter_batches(256, columns=[name for name in names if name in columns])
            for number, row in enumerate((row for rows in batches for row in rows.to_pylist()), start=1):
                yield f"{path}, row {number}", names | row
        except (ValueError, OSError, OverflowError):
            raise UserError(f"{path} is cut short or is not Parquet; download or unpack it again") from None
