"""No window holds an answer without its question, and a run that an earlier version began goes on as it began."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import distill
import evaluate
import train
from config import DataConfig, UserError
from dataio import checkpoint, tokens
from dataio.conversations import unmasked
from training import run, start
from workshop.distilling import verdict
from workshop.distilling.own_text import write_own_text

from helpers.common import ROOT, generator_for, random_llama
from helpers.data_files import chat, chat_tokenizer, lines, save, spelt

WINDOW = 40
FRAME = len("|user\n|assistant\n")
SIZES = [(3, 5), (4, 19), (4, 20), (5, 100), (30, 7)]  # of each question and its answer
SMALL = "--dim 16 --n-layers 1 --max-seq-len 40 --vocab-size 257 --evals 1 --batch-size 2 --device cpu".split()
QUIZ = [{"question": f"Q{n}", "choices": ["x", "y"], "answer": n % 2} for n in range(20)]
TEMPLATES = [
    "--question-template",
    "{{ question }} {{ choices | join('/') }}",
    "--answer-template",
    "{{ choices[answer] }}",
]


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr(run, "plot_log", lambda *_: None)
    monkeypatch.setattr("workshop.evaluation.report.chart", lambda *_: None)


def corpus(sizes=SIZES, *more):
    for name, letter in (("a.jsonl", "Q"), ("v.jsonl", "V")):
        save(name, lines([{"question": letter * asked, "answer": "A" * answered} for asked, answered in sizes]))
    data = tokens.prepare(DataConfig(("a.jsonl", *more), ("v.jsonl",)), Path("out"), chat_tokenizer())
    data.set_window(WINDOW)
    return data


def texts(batches):
    return [spelt(row) for batch in batches for row in unmasked(batch).tolist()]


def test_every_answer_in_a_window_follows_its_question():
    data = corpus(SIZES, save("a.txt", b"x" * 50 + b"y" * 50))
    windows = texts([data.train_batch(0, 0, 60), *data.valid_batches(), *data.valid_sample(1000, 2)])
    assert not [window for window in windows if "A" in re.sub(r"\|user\n(Q+|V+)\|assistant\nA+", "", window)]
    assert any(window.startswith("y") for window in windows)  # a text is not cut
    assert {spelt(ids) for ids in verdict.openings(data, 8)} == {f"|user\n{'V' * n}|assistant\n" for n in (3, 4, 5)}


def test_what_is_cut_off_is_counted_exactly(capsys):
    data = corpus()
    kept = [max(0, min(answered + 1, WINDOW + 1 - FRAME - asked)) for asked, answered in SIZES]  # with the end token
    lost = sum(answered + 1 for _, answered in SIZES) - sum(kept)
    said = capsys.readouterr().err
    for name in ("training", "validation"):
        assert f"3 {name} conversation(s) are longer than the window of 40 tokens: {lost} token(s)" in said
    assert f"1 of them keep no answer; a --max-seq-len of {FRAME + 105} would" in said
    scored = np.concatenate([batch[0, 1:][batch[0, 1:] >= 0] for batch in data.valid_batches()])
    assert len(scored) == sum(kept)
    assert data.valid_bytes == spelt(scored.tolist()).count("A")
    replace(data).set_window(FRAME + 105)
    assert "longer" not in capsys.readouterr().err


def test_a_window_that_holds_no_answer_is_refused():
    with pytest.raises(UserError, match="every training question is longer.*--max-seq-len of 54"):
        corpus([(30, 7), (31, 5)])


def test_the_models_own_answers_follow_their_prompts_and_long_prompts_are_counted(capsys):
    tokenizer = chat_tokenizer()
    generator = generator_for(random_llama(tokenizer.vocab_size, max_seq_len=WINDOW), tokenizer)
    write_own_text(generator, 30, 0, Path("own.jsonl"), ["long " * 20, chat("a", "It is")])
    assert "skipped 1 prompt(s)" in capsys.readouterr().err
    data = tokens.prepare(DataConfig(("own.jsonl",)), Path("out"), tokenizer)
    data.set_window(WINDOW - 10)
    assert data.first_example().startswith(r"<|endoftext|>user\na<|endoftext|>assistant\nIt is⟦")
    with pytest.raises(UserError, match="no prompt leaves room"):
        write_own_text(generator, 30, 0, Path("none.jsonl"), ["long " * 20])


@pytest.mark.slow
def test_the_templates_work_in_every_script(capsys):
    save("quiz.jsonl", lines(QUIZ))
    train.main([*SMALL, "--data", "quiz.jsonl", "--steps", "2", "--stop-at", "1", *TEMPLATES])
    with pytest.raises(UserError, match="--answer-template cannot change"):
        train.main(["--resume", "--answer-template", "{{ answer }}"])
    train.main(["--resume", "--device", "cpu"])
    for source in (["--data", "quiz.jsonl"], ["--prompts", "quiz.jsonl", "--own-tokens", "100"]):
        distill.main([*source, *"--ckpt checkpoints --steps 2 --stop-at 1 --device cpu".split(), *TEMPLATES])
    assert len(re.findall(r"user\\nQ\d+ x/y<\|endoftext\|>assistant\\n⟦", capsys.readouterr().err)) == 3
    evaluate.main([*"--benchmarks quiz.jsonl --num-samples 1 --max-new-tokens 1 --engine torch".split(), *TEMPLATES])
    sample = json.loads(next(Path("results").glob("*-samples.jsonl")).read_text())
    assert (sample["turns"], sample["reference"]) == (["Q0 x/y"], "x")
    with pytest.raises(UserError, match="-template needs --data or --prompts"):
        distill.main(TEMPLATES)


def test_a_model_trained_with_no_chat_gets_no_template():
    save("a.jsonl", lines([{"prompt": f"Sky {n} is", "completion": " blue."} for n in range(20)]))
    train.main([*SMALL, "--data", "a.jsonl", "--steps", "1", "--no-chat"])
    assert not checkpoint.read("checkpoints").get("chat_template")


def losses(folder):
    return [json.loads(line)["loss"] for line in Path(folder, "log.jsonl").read_text().splitlines()]


def test_a_released_run_resumes_on_records_that_a_new_run_would_refuse():
    released = ROOT / "tests/released/610a57f"
    Path("run").mkdir()
    shutil.copy(released / "paused-chat.pt", "run/last.pt")
    rows = [json.loads(line) | {"choices": ["a"]} for line in (released / "records.jsonl").read_text().splitlines()]
    flags = ["--resume", "--out", "run", "--device", "cpu"]
    train.main([*flags, "--data", save("a.jsonl", lines(rows)), "--stop-at", "5"])
    save("a.jsonl", b"which no reader takes")  # the run's own tokens still serve
    train.main(flags)
    expected = json.loads((released / "expected.json").read_text("utf-8"))["losses"]["chat"]
    assert losses("run")[-4:] == pytest.approx(expected, abs=2e-3)


@pytest.mark.slow
def test_a_run_keeps_the_windows_that_it_began_with(monkeypatch):
    save("a.jsonl", lines([{"question": f"Q{n}", "answer": "A" * 99} for n in range(9)]))
    flags = [*SMALL, "--data", "a.jsonl", "--steps", "3"]
    with monkeypatch.context() as earlier:
        settle = start.Start.settle
        earlier.setattr(start.Start, "settle", lambda self, **given: settle(self, **given | {"first_record_rule": 2}))
        train.main([*flags, "--out", "whole"])
        train.main([*flags, "--out", "paused", "--stop-at", "1"])
    train.main(["--resume", "--out", "paused", "--device", "cpu"])
    train.main([*flags, "--out", "new"])
    assert losses("paused") == losses("whole") != losses("new")
