"""The files that people really have: every format gives the same tokens, and none is misread in silence."""

import bz2
import gzip
import json
import lzma
import sys
import tracemalloc
import zipfile
from pathlib import Path

import pytest

from config import DataConfig, UserError
from dataio import corpus, records, tokens
from workshop.evaluation.prompt_sets import load_questions, request_for

from helpers.common import byte_tokenizer
from helpers.data_files import WRITERS, lines, read, save, token_streams

TEXTS = ["雨", 'She said, "no; not\ttoday".\n\nThen she left.', "42", "café " * 600 + "end"]
ROWS = [{"id": str(i), "text": text} for i, text in enumerate(TEXTS)]


COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pytest.importorskip("pyarrow").compress(data, "zstd", asbytes=True),
}


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_tokens(name, compression):
    file = save(name + compression, COMPRESSORS[compression](WRITERS[name](ROWS)))
    assert read(file) == TEXTS
    assert token_streams(file) == token_streams(save("plain.txt", "<|endoftext|>".join(TEXTS).encode()))


@pytest.mark.parametrize("name", [*(f"a.jsonl{suffix}" for suffix in COMPRESSORS if suffix), "a.parquet", "array.json"])
def test_a_file_that_is_cut_short_is_named(name):
    data = WRITERS[name](ROWS) if name in WRITERS else COMPRESSORS[Path(name).suffix](lines(ROWS))
    with pytest.raises(UserError, match=f"{name} is (cut short|not valid JSON)"):
        read(save(name, data[:-20]))


@pytest.mark.parametrize("name", ["a.jsonl", "array.json", "a.csv", "a.parquet"])
def test_the_field_is_honoured_or_the_fields_are_listed(name):
    save(f"set/{name}", WRITERS[name]([{"instruction": "Say it.", "output": "雨"}]))
    for data in (f"set/{name}", "set"):
        assert read(data, text_field="output") == ["雨"]
        with pytest.raises(UserError, match='no text in a field "answer" .its fields: instruction, output'):
            read(data, text_field="answer")
    save("set/README.md", b"About")
    with pytest.raises(UserError, match="its fields: instruction, output"):
        read("set", text_field="answer")


def test_json_among_source_code_stays_text(capsys):
    sources = {"a.py": "x = 1", "b.json": '{\n  "name": "b"\n}', "c.json": "// comment\n{}", "d.csv": "x,y\n1,2"}
    for name, text in (sources | {"e.json": '[{"text": "\\u96e8"}]'}).items():
        save(f"code/{name}", text.encode())
    assert read("code") == [*sources.values(), "雨"]
    assert 'read 3 file(s) with no field "text" as plain text' in capsys.readouterr().err
    with pytest.raises(UserError, match="its fields: x, y.*--raw"):
        read("code/d.csv")
    assert read("code/d.csv", raw=True) == [sources["d.csv"]]


@pytest.mark.parametrize(
    ("text", "cause"), [('[{"text": "a"}, {"te', "not valid JSON"), ('[{"ask": "a"}]', "fields: ask")]
)
def test_a_data_set_beside_its_readme_is_never_read_as_text(text, cause):
    Path("set").mkdir()
    Path("set/README.md").write_text("About this set.")
    Path("set/train.json").write_text(text)
    with pytest.raises(UserError, match=cause):
        read("set")


def test_a_table_as_a_spreadsheet_saves_it():
    saved = 'My notes;;\r\n\r\nId; Text ;\r\n1;"a, b\r\nc";\r\n;;\r\n2;雨\r\n'
    assert read(save("a.csv", saved.encode("utf-16"))) == ["a, b\nc", "雨"]
    assert read(save("a.csv", b'id, text\n1, "a, b"\n')) == ["a, b"]
    assert read(save("a.csv", b"id,text\n1,  indented\n")) == ["  indented"]
    for broken in (b'text\n"never closed\nb\n', b"id,text\n1,a, b\n"):
        with pytest.raises(UserError, match=r"a.csv, line \d is malformed"):
            read(save("a.csv", broken))


MESSAGES = [{"role": "user", "content": "Translate.\n\n雨"}, {"role": "assistant", "content": "42"}]
SPELLINGS = [
    {"messages": MESSAGES},
    {"conversations": MESSAGES},
    {"conversations": [{"from": "human", "value": "Translate.\r\n\r\n雨"}, {"from": "gpt", "value": "42\n"}]},
    {"instruction": "Translate.", "input": "雨", "output": 42},
    {"instruction": "Translate.\n\n雨", "input": None, "output": "42", "system": ""},
]


@pytest.mark.parametrize("name", ["a.jsonl", "array.json", "a.csv", "a.parquet"])
@pytest.mark.parametrize("record", SPELLINGS)
def test_every_spelling_of_a_conversation_gives_the_same_tokens(name, record):
    if name == "a.csv":
        record = {key: json.dumps(value) if isinstance(value, list) else value for key, value in record.items()}
    assert read(save(name, WRITERS[name]([record]))) == [MESSAGES]
    assert token_streams(name) == token_streams(save("clean.jsonl", lines(SPELLINGS[:1])))
    assert [question.turns for question in load_questions(name, Path())] == [(MESSAGES[0]["content"],)]


def test_a_text_field_comes_before_a_conversation_unless_that_is_asked_for():
    save("a.jsonl", lines([SPELLINGS[3] | {"text": "all in one"}]))
    assert read("a.jsonl") == ["all in one"] and read("a.jsonl", text_field="messages") == [MESSAGES]


def test_evaluation_keeps_the_system_message():
    messages = [{"role": "system", "content": "Be brief."}, *MESSAGES]
    (question,) = load_questions(save("a.jsonl", lines([{"messages": messages}])), Path())
    assert request_for("a.jsonl", question.turns, [], True, question.system) == messages[:2]


def test_a_run_says_what_it_read_and_skipped(capsys):
    tool = {"messages": [*MESSAGES, {"role": "tool", "content": "x"}]}
    rows = [{"text": "a"}, {"text": None}, {"text": " "}, SPELLINGS[0], {"messages": MESSAGES[:1]}, tool]
    token_streams(save("a.jsonl", lines(rows)), save("b.txt", b"b"))
    said = "read 2 file(s): 2 document(s) and 1 conversation(s); skipped 2 empty record(s); skipped 2 conversation(s)"
    assert said in capsys.readouterr().err


def test_advice_can_work():
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("a.txt", "text")
    for data in ("a.zip", save("papers/a.pdf", b"%PDF-1.4\n"), "papers"):
        with pytest.raises(UserError, match="unpack.*convert") as error:
            read(data)
        assert "--encoding" not in str(error.value)
    save("notes/a.txt", "在深夜".encode("gbk"))
    save("notes/b.txt", "下雨了".encode("gbk"))
    with pytest.raises(UserError, match="--encoding"):
        read("notes")
    save("notes/b.txt", "下雨了".encode())
    with pytest.raises(UserError, match="a.txt is not utf-8 text; convert that file") as error:
        read("notes")
    assert "--encoding" not in str(error.value)


@pytest.mark.parametrize("name", ["a.parquet", "a.txt.zst"])
def test_a_missing_extra_is_named(name, monkeypatch):
    for module in ("pyarrow", "pyarrow.parquet"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=r'pip install "\.\[data\]"'):
        read(save(name, b"anything"))


def test_a_glob_does_not_read_a_runs_own_output():
    tokens.prepare(DataConfig(), Path("checkpoints"), byte_tokenizer())
    save("checkpoints/log.jsonl", b'{"step": 1}\n')
    save("notes/a.txt", b"mine")
    assert Path("checkpoints/tokens/synthetic.txt").exists()
    assert read("**/*.txt") == read("**/*") == read(".") == ["mine"]


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege there")
def test_a_link_to_a_folder_is_named(capsys):
    save("notes/a.txt", b"a")
    save("elsewhere/b.txt", b"b")
    Path("notes/more").symlink_to("../elsewhere")
    assert read("notes") == ["a"] and "skipped the link notes/more" in capsys.readouterr().err
    assert read("notes", "notes/more") == ["a", "b"]


def test_size_limits(monkeypatch):
    monkeypatch.setattr(records, "MAX_JSON_ARRAY", 100)
    monkeypatch.setattr(corpus, "MAX_CONVERSATION", 10)
    with pytest.raises(UserError, match="over 100 characters; convert it to JSON Lines"):
        read(save("a.json", json.dumps(ROWS).encode()))
    assert read(save("a.json", lines(ROWS))) == TEXTS
    with pytest.raises(UserError, match="conversation of over 10 characters"):
        read(save("a.jsonl", lines(SPELLINGS)))


@pytest.mark.parametrize("name", ["lines.json", "a.csv", "a.parquet"])
def test_records_stream(name):
    save(name, WRITERS[name]([{"text": f"{i} " + "x" * 1000} for i in range(10_000)]))
    tracemalloc.start()
    count = sum(1 for _ in corpus.Reader([Path(name)], DataConfig()).documents(Path(name)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 10_000 and peak < 3_000_000
