"""The benchmark of schemas and tool calls, on our side alone."""

import json
from pathlib import Path

import pytest

from helpers.tools import call, function, scripted, tool_tokenizer

for package in ("fastapi", "jsonschema", "llguidance"):
    pytest.importorskip(package)

from benchmarks import structured

ADD = function("add", a={"type": "integer"})
ROW = {"messages": [{"role": "user", "content": "Hi"}], "tools": [ADD], "calls": [{"add": {"a": [1]}}]}


@pytest.mark.parametrize(
    ("text", "valid", "right"),
    [
        (call("add", a=2, b=[{"c": "new-york"}]) + call("add", a=1), 2, 1),
        (call("add", a=2, b=[{"c": "York"}]) + call("add", a=1), 2, 0),
        (call("add", a=2) + call("add", a=1), 2, 0),
        (call("add", a=1, b=3) + call("add", a=2, b=[{"c": "New York"}]), 2, 0),
        (call("add", a=1), 1, 0),
        (call("add", a="1") + call("rm", a=1) + "<tool_call>{</tool_call>", 0, 0),
    ],
    ids=range(6),
)
def test_calls_are_scored_in_any_order(text, valid, right):
    wanted = [{"add": {"a": [1], "b": ["", 0]}}, {"add": {"a": [2], "b": [[{"c": ["New York"]}]]}}]
    total = structured.score(structured.calls_in(text), ROW | {"calls": wanted})
    assert (total["calls"], total["valid"], total["right"]) == (text.count("<tool_call>"), valid, right)


@pytest.mark.slow
def test_every_part_runs(monkeypatch, capsys):
    generator = scripted(tool_tokenizer())
    generator.say(call("sub", a=1))
    monkeypatch.setattr(structured, "load_both", lambda flags: (generator, None))
    Path("s.jsonl").write_text('{"schema": {"const": 1}}\n{"schema": {"type": "array", "uniqueItems": true}}\n')
    Path("t.jsonl").write_text((json.dumps(ROW) + "\n") * 3)
    structured.main("--schemas s.jsonl --tool-calls t.jsonl --num-samples 2".split())
    printed = capsys.readouterr().out
    assert "1 of 2 are served" in printed and "of 1 answers, 1 finished, and 1 of those are valid" in printed
    assert printed.count("| no constraint | 0 of 2 | 0 of 2 |") == 2
    assert printed.count("| 2 of 2 | 2 of 2 |") == 5
