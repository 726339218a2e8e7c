import gzip
import json
import random
from pathlib import Path

import numpy as np
import pytest

from config import DataConfig, UserError
from dataio import corpus, files, tokens
from dataio.bpe import END_OF_TEXT, train_tokenizer

from helpers.common import byte_tokenizer

DOCUMENTS = ["  First line.\n\nSecond line, café.", "在深夜，下雨了。\n天亮了。", "word " * 900 + "end"]
AS_TEXT = f"\n{END_OF_TEXT}\n".join(DOCUMENTS) + "\n"
AS_JSON = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS)


def documents(name, data, **options):
    Path(name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    (file,) = files.find_files([name], options.get("encoding"))
    return ["".join(pieces) for pieces in corpus.Reader([file], DataConfig(**options)).documents(file)]


def prepared(*data, valid=(), vocabulary=None):
    result = tokens.prepare(DataConfig(data, valid), Path("out"), vocabulary or byte_tokenizer())
    return [
        result.tokenizer.inner.decode(ids.tolist(), False).split(END_OF_TEXT)[1:-1]
        for ids in (result.train, result.valid)
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("name", ["a.txt", "a.md.gz", "a.jsonl", "A.JSONL.gz"])
def test_a_file_reads_the_same_however_it_was_saved(name, newline, encoding):
    text = (
        AS_JSON.replace("\n", "\n \n") if "json" in name.lower() else AS_TEXT.replace(END_OF_TEXT, f"\n{END_OF_TEXT}\n")
    )
    assert documents(name, f"\n\n{text}\n\n".replace("\n", newline).encode(encoding)) == DOCUMENTS


def test_other_encodings_are_asked_for():
    with pytest.raises(UserError, match="a.txt is not utf-8 text; name its --encoding"):
        documents("a.txt", AS_TEXT.encode("gbk"))
    assert documents("a.txt", AS_TEXT.encode("gbk"), encoding="gbk") == DOCUMENTS
    assert documents("a.txt", AS_TEXT.encode("utf-16-le"), encoding="utf-16-le") == DOCUMENTS
    with pytest.raises(UserError, match="--encoding klingon"):
        documents("a.txt", b"x", encoding="klingon")


def test_json_lines():
    assert documents("a.jsonl", b'{"body": "a\\r\\nb \\ud83d"}', text_field="body") == ["a\nb \ufffd"]
    with pytest.raises(UserError, match="a.jsonl, line 3 is not valid JSON"):
        documents("a.jsonl", b'{"text": "a"}\n\n{"text": \n')
    with pytest.raises(UserError, match="line 2 has no text.*--text-field"):
        documents("a.jsonl", b'{"text": "a"}\n{"body": "b"}')


def test_a_damaged_archive_is_named():
    Path("a.txt.gz").write_bytes(gzip.compress(AS_TEXT.encode())[:-20])
    with pytest.raises(UserError, match="a.txt.gz is cut short"):
        prepared("a.txt.gz")


def test_folders_and_globs(capsys):
    for name, data in {"a.md": b"a", "sub/b.py": b"b", "c.png": b"\x89PNG\0\0", ".git/d": b"d"}.items():
        path = Path("my [1] notes", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    assert [file.name for file in files.find_files(["my [1] notes", "my*/**/*.py"])] == ["a.md", "b.py"]
    assert "skipped 1 binary" in capsys.readouterr().err
    with pytest.raises(UserError, match="matches no file"):
        files.find_files(["*.txt"])


def test_the_end_of_each_file_is_held_out():
    Path("a.txt").write_text("a" * 180_000 + "A" * 20_000)
    Path("b.txt").write_text("b" * 90_000 + "B" * 10_000)
    assert prepared("a.txt", "b.txt") == [["a" * 180_000, "b" * 90_000], ["A" * 20_000, "B" * 10_000]]


def test_no_copy_of_validation_text_is_trained_on():
    Path("all").mkdir()
    Path("all/a.txt").write_text(END_OF_TEXT.join(["held out", "a" * 64, "held out"]))
    Path("all/b.txt").write_text("held out")
    assert prepared("all", valid=["all/b.txt"]) == [["a" * 64], ["held out"]]
    Path("c.txt").write_text(END_OF_TEXT.join(["123456789X"] * 3))
    assert prepared("c.txt") == [["123456789"] * 3, ["X"]]


def test_the_cache_is_reused_until_the_text_changes(capsys):
    Path("a.txt").write_text("one two three " * 50)
    first = prepared("a.txt", vocabulary=300)
    assert "tokenising" in capsys.readouterr().err
    assert prepared("a.txt", vocabulary=300) == first and "tokenising" not in capsys.readouterr().err
    Path("a.txt").write_text("one two thref " * 50)
    assert "thref" in prepared("a.txt", vocabulary=300)[0][0]


def test_cutting_into_pieces_changes_no_token():
    rng = random.Random(0)
    text = "".join(rng.choices(["the", " cat", "'s", "\n", "\n\n", "  ", "雨", "，", "42"], k=9000)).strip()
    tokenizer = train_tokenizer([text], 400)
    pieces = [piece for _, piece in corpus.numbered_pieces([text])]
    assert len(pieces) > 5
    assert [token for piece in pieces for token in tokenizer.encode(piece)] == tokenizer.encode(text)


def test_unseen_characters_round_trip():
    tokenizer = train_tokenizer(["abc abc"], 300)
    text = f"é雨 {END_OF_TEXT}"
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.encode(text, bos=True).count(tokenizer.bos_id) == 1


def test_an_epoch_visits_each_window_once_and_validation_each_token():
    stream = np.arange(1000)
    data = tokens.Corpus(byte_tokenizer(), stream, stream, 1, "", "", "", window=10)
    windows = data.train_batch(seed=0, first=0, count=98)
    assert len(set(windows[:, :-1].flatten().tolist())) == 980
    assert not (windows == data.train_batch(seed=0, first=98, count=98)).all()
    predicted = [token for batch in tokens.valid_batches(stream, 64, 4) for token in batch[:, 1:].flatten().tolist()]
    assert predicted == list(range(1, 1000))
