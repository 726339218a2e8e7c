import gzip
import hashlib
import json
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

import evaluate
from config import UserError
from evaluation import prompt_sets, scoring
from training.plot import figure_class


@pytest.fixture
def run(small_checkpoint):
    def run(flags, out="results"):
        evaluate.main(f"--ckpt small.pt --engine torch --max-new-tokens 8 --out {out} {flags}".split())
        return [json.loads(path.read_text()) for path in sorted(Path(out).glob("eval-*.json"))]

    return run


def write(name, *records):
    path, text = Path(name), "".join(json.dumps(record) + "\n" for record in records).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(text) if name.endswith(".gz") else text)


def test_several_drafters_beside_plain_decoding(run, capsys):
    mtp, itself = run("--draft mtp small.pt --temperature 0 --block-size 4 --num-samples 3 --ignore-eos")
    assert (itself["model"], itself["block_size"], mtp["drafter"], mtp["complete"]) == ("small.pt", 4, "mtp", True)
    figures = itself["stories"]
    assert [figures[key] for key in ("avg_accept_length", "total_tokens", "num_samples", "num_verify_rounds")] == [
        4,
        24,
        3,
        6,
    ]
    assert figures["acceptance_by_position"] == [1, 1, 1] and figures["accept_length_histogram"] == {"4": 6}
    assert figures["identical_to_plain"] == mtp["stories"]["identical_to_plain"] == 1
    assert figures["speedup"] == pytest.approx(figures["plain"]["latency"] / figures["latency"])
    assert [line.split()[2] for line in capsys.readouterr().out.splitlines()] == ["drafter", "plain", "mtp", "small.pt"]
    assert any(Path("results").glob("*.png")) == (figure_class() is not None)


def test_figures_are_pooled_over_rounds():
    first = [{"ids": [0] * 6, "seconds": 1.0, "rounds": [(0, 3, 3), (4, 3, 3)]}]  # the end token cut the second short
    second = [{"ids": [0] * 3, "seconds": 2.0, "rounds": [(0, 3, 0), (1, 3, 1)]}]
    figures = scoring.figures([first, second], [first, first], greedy=True)
    assert figures["avg_accept_length"] == 9 / 4 and figures["accept_length_ci95"] == [1.5, 3]
    assert figures["acceptance_by_position"] == [3 / 4, 2 / 3, 1]
    assert figures["accept_length_histogram"] == {"1": 1, "2": 2, "4": 1}
    assert (figures["speedup"], figures["identical_to_plain"]) == (0.5, 0.5)


def test_the_three_benchmarks_from_local_files(run, capsys):
    write(
        "data/gsm8k/test.jsonl",
        {"question": "1+1?", "answer": "#### 123456789"},
        {"question": "x" * 99, "answer": "#### 1"},
    )
    write("data/mtbench/question.jsonl", {"turns": ["Hi", "Again"]})
    write("data/humaneval/HumanEval.jsonl.gz", {"task_id": "HumanEval/0", "prompt": "def f():\n"})
    (result,) = run("--benchmarks gsm8k mtbench humaneval --ignore-eos")
    assert [result["gsm8k"][key] for key in ("num_samples", "num_too_long", "accuracy")] == [1, 1, 0]
    assert "1 prompt(s) did not fit" in capsys.readouterr().err
    assert (result["mtbench"]["num_samples"], result["mtbench"]["total_tokens"]) == (1, 16)
    sample = json.loads(next(Path("results").glob("*-humaneval.jsonl")).read_text())
    assert list(sample) == ["task_id", "completion"] and sample["task_id"] == "HumanEval/0"


def test_an_interruption_keeps_finished_samples(run, monkeypatch):
    honest, asked = evaluate.answer, []

    def answer(*arguments):
        asked.append(arguments[4])
        if asked == [0, 1, 2]:
            raise KeyboardInterrupt
        return honest(*arguments)

    monkeypatch.setattr(evaluate, "answer", answer)
    with pytest.raises(KeyboardInterrupt):
        run("--num-samples 4")
    with open(next(Path("results").glob("unfinished-*")), "a") as file:
        file.write('{"key": ["sm')
    results = sorted(run("--num-samples 4"), key=lambda result: result["complete"])
    assert asked == [0, 1, 2, 2, 3]
    assert [(result["complete"], result["stories"]["num_samples"]) for result in results] == [(False, 2), (True, 4)]


def test_a_users_prompts():
    Path("mine.txt").write_bytes("雨\r\n\r\nrain \r\n".encode("utf-16"))
    write("mine.jsonl", {"prompt": "雨"}, "rain")
    for name in ("mine.txt", "mine.jsonl"):
        assert [question.turns for question in prompt_sets.load_questions(name, Path())] == [("雨",), ("rain",)]
    write("bad.jsonl", {"prompt": "a"}, {"body": "b"})
    with pytest.raises(UserError, match="bad.jsonl, line 2"):
        prompt_sets.load_questions("bad.jsonl", Path())


def test_prompts_can_be_spread_over_their_categories():
    write("mine.jsonl", *({"prompt": text, "category": text[0]} for text in ("a1", "a2", "a3", "b1", "c1", "c2")))
    questions = prompt_sets.spread(prompt_sets.load_questions("mine.jsonl", Path()))
    assert [question.turns[0] for question in questions] == ["a1", "b1", "c1", "a2", "c2", "a3"]


def test_downloads_are_checked_and_the_offline_error_says_what_to_do(monkeypatch, tmp_path):
    write("served/test.jsonl", {"question": "1+1?", "answer": "#### 2"})
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        source = replace(prompt_sets.SOURCES["gsm8k"], url=f"http://127.0.0.1:{server.server_port}/test.jsonl")
        monkeypatch.setitem(prompt_sets.SOURCES, "gsm8k", source)
        with pytest.raises(UserError, match="checksum"):
            prompt_sets.load_questions("gsm8k", Path("data"))
        assert not Path("data").exists()
        checksum = hashlib.sha256(Path("served/test.jsonl").read_bytes()).hexdigest()
        monkeypatch.setitem(prompt_sets.SOURCES, "gsm8k", replace(source, sha256=checksum))
        prompt_sets.load_questions("gsm8k", Path("data"))
        server.shutdown()
    assert prompt_sets.load_questions("gsm8k", Path("data"))[0].reference == "#### 2"
    with pytest.raises(UserError, match=r"save http://\S+ as elsewhere.gsm8k.test.jsonl"):
        prompt_sets.load_questions("gsm8k", Path("elsewhere"))


@pytest.mark.parametrize(
    ("text", "reference", "right"),
    [("So $1,200.00.", "#### 1200", True), ("It is -3", "#### 3", False), ("Take 5-3", "#### 3", True),
     ("no idea", "#### 0", False), ("18\nQuestion: 7 cats", "9*2\n#### 18", True)],
)  # fmt: skip
def test_gsm8k_marking(text, reference, right):
    assert scoring.is_correct(text, reference) == right


def test_code_completions():
    assert scoring.code_completion("    return 1\n\ndef other():", chat=False) == "    return 1\n"
    assert (
        scoring.code_completion("Sure:\n```python\ndef f():\n    return 1\n```\nDone", chat=True)
        == "\ndef f():\n    return 1\n"
    )


def test_the_second_turn_follows_the_first_answer():
    request = prompt_sets.request_for("mtbench", ("a", "b"), ["A"], chat=True)
    assert [(message["role"], message["content"]) for message in request] == [
        ("user", "a"),
        ("assistant", "A"),
        ("user", "b"),
    ]
