"""The two promises: programs written for the released version keep working, and its files still open."""

import copy
import importlib
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import config
import distill
import evaluate
import export
import generate
import train
from dataio import checkpoint
from decoding.pace import step_cost
from decoding.probabilities import probabilities
from generate import Generator
from workshop.engines import launcher

from helpers.common import ENGINES, ROOT
from helpers.edits import QUIET_EDITS, edit_in_place

RELEASES = {commit: ROOT / "tests/released" / commit for commit in ("457bbc8", "221adf3", "610a57f")}
OFFERED = {commit: json.loads((files / "expected.json").read_text("utf-8")) for commit, files in RELEASES.items()}
FILES, LATER_FILES, NEWEST_FILES = RELEASES.values()
EXPECTED, LATER, NEWEST = OFFERED.values()
SNIPPETS = dict(re.findall(r"(?s)## (\S+)\n\n```python\n(.*?)```", (NEWEST_FILES / "snippets.md").read_text("utf-8")))
UPGRADES = re.findall(r"Replace `(from .*?)` with\s+`(from .*?)`", (ROOT / "CHANGELOG.md").read_text("utf-8"))
REQUEST = {"prompt": "The quick", "draft_length": 3, "max_new_tokens": 20, "seed": 1}


def load(engine="torch"):
    return Generator.load(FILES / "model.pt", engine=engine, device="cpu")


@pytest.mark.parametrize("drafter", EXPECTED["decoded"])
def test_a_model_and_its_drafters_decode_as_they_did(drafter):
    meta = load().stream(draft=drafter if drafter == "mtp" else str(FILES / drafter), **REQUEST).finish()
    assert {key: meta[key] for key in ("ids", "drafted", "accepted")} == EXPECTED["decoded"][drafter]
    assert set(meta) >= set(EXPECTED["json keys"])


CHATS = [(commit, case) for commit in ("221adf3", "610a57f") for case in OFFERED[commit]["decoded"]]


@pytest.mark.parametrize(("commit", "case"), CHATS)
def test_a_conversation_model_its_drafters_and_their_exports_decode_as_they_did(commit, case, capsys):
    if not case["model"].endswith(".pt"):
        pytest.importorskip("safetensors")
    generator = Generator.load(RELEASES[commit] / case["model"], engine="torch", device="cpu")
    assert "warning" not in capsys.readouterr().err
    draft = "mtp" if case["drafter"] == "mtp" else str(RELEASES[commit] / case["drafter"])
    request = REQUEST | {"prompt": [{"role": "user", "content": "Swap red blue"}], "ignore_eos": True}
    meta = generator.stream(draft=draft, **request).finish()
    assert all(meta[key] == case[key] for key in ("prompt_ids", "ids", "drafted", "accepted"))


def test_a_stored_record_of_behaviour_still_notices_an_edit(monkeypatch, capsys):
    edit_in_place(monkeypatch, *QUIET_EDITS["MTP alone"])
    Generator.load(NEWEST_FILES / "model.pt", engine="torch", device="cpu")
    assert "model.py computes something else" in capsys.readouterr().err


def test_a_chat_goes_as_it_did():
    generator = Generator.load(LATER_FILES / "chat.pt", engine="torch", device="cpu")
    chat = generator.chat(draft_length=2, max_new_tokens=6, seed=1, logprobs=True)
    for text, expected in zip(("Swap red blue", "Swap tan gold"), LATER["chat"], strict=True):
        meta = chat.send(text).finish()
        assert all(meta[key] == pytest.approx(value, abs=1e-4) for key, value in expected.items())
        assert set(meta) >= set(LATER["json keys"])


PAUSED = [(commit, kind) for commit, offered in OFFERED.items() for kind in offered["losses"]]
TEXTS = {"457bbc8": "text.txt", "221adf3": "conversations.jsonl", "610a57f": "records.jsonl"}
TARGETS = {"dflash": "model.pt", "lora-inject": "model.pt", "dflash-published": "llama"}


@pytest.mark.parametrize(("commit", "kind"), PAUSED)
def test_a_paused_run_ends_as_it_would_have(commit, kind):
    if kind == "dflash-published":
        pytest.importorskip("safetensors")
    files = RELEASES[commit]
    Path("run").mkdir()
    shutil.copy(files / f"paused-{kind}.pt", "run/last.pt")
    text = files / TEXTS[commit]
    flags = ["--resume", "--out", "run", "--device", "cpu", "--data", str(text)]
    if kind in TARGETS:
        flags += ["--ckpt", str(files / TARGETS[kind])]
    (train if kind in ("train", "chat") else distill).main(flags)
    losses = [json.loads(line)["loss"] for line in Path("run/log.jsonl").read_text().splitlines()]
    assert losses[-4:] == pytest.approx(OFFERED[commit]["losses"][kind], abs=2e-3)
    assert checkpoint.read_any("run/best.pt")["metrics"]["loss"] == losses[-1]


def fine_tuned(model, out):
    train.main(f"--init {model} --data {FILES / 'text.txt'} --steps 2 --evals 1 --device cpu --out {out}".split())
    return out


def test_a_drafter_serves_the_fine_tunes_of_its_model_and_can_be_refreshed(capsys):
    drafter = str(NEWEST_FILES / "lora-inject.pt")
    fine_tuned(fine_tuned(NEWEST_FILES / "model.pt", "child"), "grandchild")
    text = f"--data {FILES / 'text.txt'} --steps 1 --stop-at 1 --evals 1 --device cpu"
    distill.main(f"--ckpt grandchild {text} --out fitted".split())
    distill.main(f"--ckpt fitted --drafter lora-inject --init {drafter} {text} --out fresh".split())
    for draft, is_stale in ((drafter, True), ("fresh", False)):
        capsys.readouterr()
        meta = Generator.load("fitted", engine="torch", device="cpu").stream(draft=draft, **REQUEST).finish()
        assert meta["drafted"]
        assert ("may be accepted less often" in capsys.readouterr().err) == is_stale
    with pytest.raises(config.UserError, match="trained for other weights"):  # a parent is no fine-tune of its child
        Generator.load(NEWEST_FILES / "model.pt", engine="torch", device="cpu").stream(draft="fresh", **REQUEST)
    export.main(["--ckpt", "fitted", "--draft", drafter, "--format", "merged", "--out", "merged.pt"])
    with pytest.raises(config.UserError, match="use --ckpt fitted"):  # whose weights the adapters were merged with
        Generator.load(NEWEST_FILES / "model.pt", engine="torch", device="cpu").stream(draft="merged.pt", **REQUEST)


def test_a_paused_drafter_goes_on_with_its_own_text_once_its_model_is_trained_further():
    flags = "--drafter dflash --own-tokens 400 --steps 4 --evals 1 --device cpu --out run".split()
    distill.main([*flags, "--ckpt", str(FILES / "model.pt"), "--stop-at", "1"])
    paused = checkpoint.read_any("run/last.pt")
    del paused["training"]["task"]["writer"]  # which the released versions did not record
    checkpoint.write(paused, Path("run/last.pt"))
    fine_tuned(FILES / "model.pt", "child")
    for step in ("2", "3"):
        distill.main([*flags, "--ckpt", "child", "--resume", "--stop-at", step])
    assert checkpoint.read_any("run/last.pt")["training"]["position"]["step"] == 3


def test_an_interrupted_evaluation_carries_on_and_its_results_keep_their_keys(capsys, monkeypatch):
    monkeypatch.setattr("workshop.evaluation.report.chart", lambda *_: None)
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
    monkeypatch.setattr(launcher, "has_numba", lambda: False)  # no compiling here
    monkeypatch.setattr(generate, "DRAFTERS", dict(generate.DRAFTERS))
    code = SNIPPETS[page]
    for old, new in UPGRADES:
        code = code.replace(old, new)
    exec(code, {})
    assert capsys.readouterr().out


def test_the_changelog_moves_names_to_where_they_are():
    assert len(UPGRADES) >= 2
    for old, new in UPGRADES:
        exec(new, {})
        with pytest.raises(ImportError):
            exec(old, {})


@pytest.mark.parametrize("name", NEWEST["flags"])
def test_the_flags_remain(name, capsys):
    with pytest.raises(SystemExit):
        importlib.import_module(name).main(["--help"])
    assert set(re.findall(r"--[a-z-]+", capsys.readouterr().out)) >= set(NEWEST["flags"][name])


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
            tokens = torch.tensor([history.tokens[-hidden.shape[1] :]])
            states, _ = self.target.mtp_forward(hidden, tokens, self.cache, 0, n_logits=0)
            assert states.shape == hidden.shape
            q = probabilities(self.target.with_logits(states, 1)[1][0, 0].numpy(), history)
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
            _, logits = self.target.forward_trunk(torch.tensor([history.tokens]), self.cache, 1)
            q = probabilities(logits[0, 0].numpy(), history)
            yield rng.choose(q, len(history)), q


def their_rejection_rule(drafts, q, p, rng, position):
    """Reads p as a sequence of whole vectors."""
    for i, (draft, mine, theirs) in enumerate(zip(drafts, np.stack(p[:-1]) if drafts else [], q, strict=True)):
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
