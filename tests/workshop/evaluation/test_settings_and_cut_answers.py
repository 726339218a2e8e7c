"""An evaluation's default settings, and the answers that a limit cuts short."""

import copy
import json
import os
import shutil
from pathlib import Path

import pytest

import evaluate
from workshop.evaluation import race, report

from helpers.common import ROOT, byte_tokenizer, constant_table, generator_for, reciting


@pytest.fixture(autouse=True)
def no_chart(monkeypatch):
    monkeypatch.setattr(report, "chart", lambda *_: None)


def run(flags):
    for old in Path().glob("results/eval-*"):
        old.unlink()
    evaluate.main(flags.split())
    return [json.loads(path.read_text()) for path in sorted(Path("results").glob("*.json"))]


def use(monkeypatch, model, template=None):
    tokenizer = copy.copy(byte_tokenizer())
    tokenizer.chat_template = template
    generator = generator_for(model, tokenizer)
    monkeypatch.setattr(evaluate.Generator, "load", lambda *_, **__: generator)
    return generator


def gsm8k(monkeypatch, text, template):
    Path("data/gsm8k").mkdir(parents=True)
    Path("data/gsm8k/test.jsonl").write_text('{"question": "?", "answer": "#### 42"}\n')
    n_prompt = 1 if template else 1 + len("Question: ?\nAnswer:")
    model = reciting([5] * n_prompt + [*byte_tokenizer().encode(text), 0], 257, n_prompt=0)
    model.cfg.max_seq_len = 5000
    use(monkeypatch, model, template)


@pytest.mark.parametrize("template", ["a", None])
def test_the_default_limit_lets_an_answer_finish_and_cut_ones_give_no_accuracy(template, monkeypatch, capsys):
    gsm8k(monkeypatch, "Say 42" + " and so on" * 17 + " to 42.", template)
    figures = run("--benchmarks gsm8k")[0]["gsm8k"]
    assert (figures["accuracy"], figures["plain"]["accuracy"], figures["num_cut_short"]) == (1, 1, 0)
    assert "accuracy" in capsys.readouterr().out
    figures = run("--benchmarks gsm8k --max-new-tokens 9")[0]["gsm8k"]
    assert figures["accuracy"] is figures["plain"]["accuracy"] is figures["accuracy_ci95"] is None
    out, err = capsys.readouterr()
    assert "accuracy" not in out and "1 of 1 answers to gsm8k were cut short, so there is no accuracy" in err


def test_an_answer_is_not_cut_if_the_model_has_gone_on_to_another_question(monkeypatch):
    gsm8k(monkeypatch, " 42\nQuestion: 7 cats and so on", None)
    assert run("--benchmarks gsm8k --max-new-tokens 18")[0]["gsm8k"]["accuracy"] == 1


def test_a_few_cut_answers_count_as_wrong(monkeypatch):
    gsm8k(monkeypatch, "42", "a")
    Path("data/gsm8k/test.jsonl").write_text('{"question": "?", "answer": "#### 42"}\n' * 10)
    honest = race.timed_turn

    def first_is_cut(generator, ids, index, options):
        return honest(generator, ids, index, options | ({} if index else {"max_new_tokens": 2}))

    monkeypatch.setattr(race, "timed_turn", first_is_cut)
    assert run("--benchmarks gsm8k")[0]["gsm8k"]["accuracy"] == 0.9


def test_samples_of_other_settings_are_never_mixed(monkeypatch, capsys):
    generator, honest = use(monkeypatch, constant_table([1 / 256] * 256)), race.timed_turn
    generator.checkpoint["generation_config"] = {"temperature": 0.6}
    flags = "--num-samples 2 --max-new-tokens 2"
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(race, "timed_turn", lambda *arguments: 1 / 0 if arguments[2] else honest(*arguments))
        run(flags)
    settings = run(flags + " --temperature 0.8 --top-k 50")[0]["settings"]
    assert (settings["temperature"], settings["top_k"]) == (0.8, 50) and "carrying on" not in capsys.readouterr().err
    generator.checkpoint["generation_config"] = {"temperature": 0.3}
    settings = run(flags)[0]["settings"]
    assert (settings["temperature"], settings["top_k"]) == (0.6, 0) and "carrying on" in capsys.readouterr().err
    assert run(flags)[0]["settings"]["temperature"] == 0.3


def test_an_old_evaluation_ends_with_the_defaults_that_it_began_with():
    files = ROOT / "tests/released/221adf3"
    os.utime(shutil.copy(files / "chat.pt", "."), ns=(10**18, 10**18))
    Path("results").mkdir()
    shutil.copy(next(files.glob("unfinished-*")), "results")
    flags = json.loads((files / "expected.json").read_text("utf-8"))["evaluation"]
    assert {result["settings"]["top_k"] for result in run(flags)} == {50}
    assert {result["settings"]["top_k"] for result in run(flags)} == {0}
