"""The two promises: programs written for the released version keep working, and its files still open."""

import copy
import importlib
import json
import os
import pkgutil
import re
import shutil
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ENGINES, ROOT

import config
import distill
import engines
import evaluate
import generate
import train
from config import SampleConfig
from dataio import checkpoint
from decoding.history import History
from decoding.interfaces import as_batch, on_host, step
from decoding.pace import FixedPace, choose_pace, step_cost
from decoding.probabilities import probabilities
from decoding.randomness import Randomness, SharedNoise
from generate import Generator

RELEASES = {commit: ROOT / "tests/released" / commit for commit in ("457bbc8", "221adf3")}
OFFERED = {commit: json.loads((files / "expected.json").read_text("utf-8")) for commit, files in RELEASES.items()}
FILES, LATER_FILES = RELEASES.values()
EXPECTED, LATER = OFFERED.values()
SNIPPETS = {
    f"{commit}-{page}": code
    for commit, files in RELEASES.items()
    for page, code in re.findall(r"(?s)## (\S+)\n\n```python\n(.*?)```", (files / "snippets.md").read_text("utf-8"))
}
MOVED = {"devices.empty_weights"}  # a chapter cited it to show where to read, and it was never public
REQUEST = {"prompt": "The quick", "draft_length": 3, "max_new_tokens": 20, "seed": 1}


def load(engine="torch"):
    return Generator.load(FILES / "model.pt", engine=engine, device="cpu")


@pytest.mark.parametrize("drafter", EXPECTED["decoded"])
def test_a_model_and_its_drafters_decode_as_they_did(drafter):
    meta = load().stream(draft=drafter if drafter == "mtp" else str(FILES / drafter), **REQUEST).finish()
    assert {key: meta[key] for key in ("ids", "drafted", "accepted")} == EXPECTED["decoded"][drafter]
    assert set(meta) >= set(EXPECTED["json keys"])


@pytest.mark.parametrize("case", LATER["decoded"], ids=lambda case: f"{case['model']}-{case['drafter']}")
def test_a_conversation_model_a_published_drafter_and_their_exports_decode_as_they_did(case):
    if case["model"] != "chat.pt":
        pytest.importorskip("safetensors")
    generator = Generator.load(LATER_FILES / case["model"], engine="torch", device="cpu")
    draft = "mtp" if case["drafter"] == "mtp" else str(LATER_FILES / case["drafter"])
    request = REQUEST | {"prompt": [{"role": "user", "content": "Swap red blue"}], "ignore_eos": True}
    meta = generator.stream(draft=draft, **request).finish()
    assert all(meta[key] == case[key] for key in ("prompt_ids", "ids", "drafted", "accepted"))


def test_a_chat_goes_as_it_did():
    generator = Generator.load(LATER_FILES / "chat.pt", engine="torch", device="cpu")
    chat = generator.chat(draft_length=2, max_new_tokens=6, seed=1, logprobs=True)
    for text, expected in zip(("Swap red blue", "Swap tan gold"), LATER["chat"], strict=True):
        meta = chat.send(text).finish()
        assert all(meta[key] == pytest.approx(value, abs=1e-4) for key, value in expected.items())
        assert set(meta) >= set(LATER["json keys"])


PAUSED = [(commit, kind) for commit, offered in OFFERED.items() for kind in offered["losses"]]
TARGETS = {"dflash": "model.pt", "lora-inject": "model.pt", "dflash-published": "llama"}


@pytest.mark.parametrize(("commit", "kind"), PAUSED)
def test_a_paused_run_ends_as_it_would_have(commit, kind):
    if kind == "dflash-published":
        pytest.importorskip("safetensors")
    files = RELEASES[commit]
    Path("run").mkdir()
    shutil.copy(files / f"paused-{kind}.pt", "run/last.pt")
    text = files / ("text.txt" if files == FILES else "conversations.jsonl")
    flags = ["--resume", "--out", "run", "--device", "cpu", "--data", str(text)]
    if kind in TARGETS:
        flags += ["--ckpt", str(files / TARGETS[kind])]
    (train if kind in ("train", "chat") else distill).main(flags)
    losses = [json.loads(line)["loss"] for line in Path("run/log.jsonl").read_text().splitlines()]
    assert losses[-4:] == pytest.approx(OFFERED[commit]["losses"][kind], abs=2e-3)
    assert checkpoint.read_any("run/best.pt")["metrics"]["loss"] == losses[-1]


def test_an_interrupted_evaluation_carries_on_and_its_results_keep_their_keys(capsys, monkeypatch):
    monkeypatch.setattr("evaluation.report.chart", lambda *_: None)
    shutil.copy(LATER_FILES / "chat.pt", ".")
    os.utime("chat.pt", ns=(10**18, 10**18))  # as it was then; the samples of a changed model are not used
    Path("results").mkdir()
    shutil.copy(next(LATER_FILES.glob("unfinished-*")), "results")
    evaluate.main(LATER["evaluation"].split())
    assert "carrying on from the 1 samples" in capsys.readouterr().err
    result = json.loads(next(Path("results").glob("*-1.json")).read_text())
    for part, keys in zip((result, result["settings"], result["stories"]), LATER["result keys"].values(), strict=True):
        assert set(part) >= set(keys)


@pytest.mark.parametrize("page", SNIPPETS)
def test_the_snippets_run(page, monkeypatch, capsys):
    monkeypatch.setattr(engines, "has_numba", lambda: False)  # no compiling here
    monkeypatch.setattr(generate, "DRAFTERS", dict(generate.DRAFTERS))
    exec(SNIPPETS[page], {})
    assert capsys.readouterr().out


@pytest.mark.parametrize("commit", OFFERED)
def test_the_names_and_settings_remain(commit):
    assert all(pkgutil.resolve_name(name) is not None for name in set(OFFERED[commit]["names"]) - MOVED)
    for name, released in OFFERED[commit]["settings"].items():  # in order, as they may be given by position
        today = [spec.name for spec in fields(getattr(config, name))]
        assert today[: len(released)] == released, name


@pytest.mark.parametrize("commit", OFFERED)
@pytest.mark.parametrize("name", EXPECTED["flags"])
def test_the_flags_remain(name, commit, capsys):
    with pytest.raises(SystemExit):
        importlib.import_module(name).main(["--help"])
    assert set(re.findall(r"--[a-z-]+", capsys.readouterr().out)) >= set(OFFERED[commit]["flags"][name])


class TheirMTPDrafter:
    """Written to the released interfaces: tensors in and out, and none of the optional attributes."""

    def __init__(self, target, capacity):
        self.target, self.cost = target, step_cost(target, 1, mtp=True)
        self.cache, self.states = target.new_cache(capacity, mtp=True), torch.empty(1, 0, target.cfg.dim)

    def observe(self, hidden):
        self.states = torch.cat([self.states, hidden], dim=1)

    def propose(self, history, rng):
        self.cache.length, hidden = 0, self.states
        assert copy.deepcopy(history).tokens == history.tokens
        while True:
            tokens = as_batch(history.tokens[-hidden.shape[1] :], self.cache)
            states, _ = self.target.mtp_forward(hidden, tokens, self.cache, 0, n_logits=0)
            assert states.shape == hidden.shape
            q = probabilities(on_host(self.target.with_logits(states, 1)[1])[0], history)
            hidden = states[:, -1:]
            yield rng.choose(q, len(history)), q


class TheirTappingDrafter:
    """The target drafts for itself, and checks the states that it is shown."""

    cost, round_cost, longest, taps = 1.0, 1.0, 3, (0, 2)

    def __init__(self, target, capacity):
        self.target, self.cache = target, target.new_cache(capacity)

    def observe(self, hidden):
        assert hidden.shape[2:] == (2, self.target.cfg.dim)

    def propose(self, history, rng):
        while True:
            self.cache.length = 0
            self.target.forward_trunk(as_batch(history.tokens[:-1], self.cache), self.cache, 0)
            q = probabilities(step(self.target, history.tokens[-1:], self.cache, 1)[1][0], history)
            yield rng.choose(q, len(history)), q


def their_rejection_rule(drafts, q, p, rng, position):
    """Treats p as the list of whole vectors that it was."""
    p[0] = p[0].copy()
    table = np.stack(p[:-1] + [(p + [])[len(drafts)]])
    for i, (draft, mine, theirs) in enumerate(zip(drafts, table, q, strict=False)):
        if not rng.flip(mine[draft] / theirs[draft]):
            return i, rng.choose(np.maximum(mine - theirs, 0), position + i)
    return len(drafts), rng.choose(p[-1], position + len(drafts))


@pytest.mark.parametrize("engine", ENGINES)
def test_a_drafter_and_a_rule_written_to_the_released_interfaces(engine, monkeypatch):
    monkeypatch.setitem(generate.DRAFTERS, "theirs", TheirMTPDrafter)
    monkeypatch.setitem(generate.DRAFTERS, "tapping", TheirTappingDrafter)
    monkeypatch.setitem(generate.RULES, "rejection", their_rejection_rule)
    generator = load(engine)
    meta = generator.stream(draft="theirs", **REQUEST).finish()
    assert {key: meta[key] for key in ("ids", "drafted", "accepted")} == EXPECTED["decoded"]["mtp"]
    assert generator.stream(draft="tapping", **REQUEST | {"draft_length": "auto"}).finish()["accept_rate"] == 1
    with pytest.raises(config.UserError, match="holds 3"):
        generator.stream(draft="tapping", **REQUEST | {"draft_length": 4})


def test_the_loops_still_take_a_bare_model():
    generator = load()
    model, prompt = generator.model, generator.tokenizer.encode("The quick", bos=True)
    assert model is generator.target and generator.engine == "torch"

    def history():
        return History(prompt, len(prompt) + 20, SampleConfig(), generator.tokenizer, model)

    drafter, rounds = generate.MTPDrafter(model, 32), []
    assert choose_pace("auto", model, drafter).costs == choose_pace("auto", generator.runner, drafter).costs
    tokens = generate.speculative_tokens(
        model, history(), Randomness(1), drafter, generate.rejection_rule, FixedPace(3), [rounds.append]
    )
    assert [next(tokens) for _ in range(20)] == EXPECTED["decoded"]["mtp"]["ids"]
    assert sum(round.accepted for round in rounds) == EXPECTED["decoded"]["mtp"]["accepted"]
    first = next(generate.plain_tokens(model, history(), SharedNoise(1)))
    assert [first] == generator.stream(prompt, seed=1, max_new_tokens=1).finish()["ids"]
