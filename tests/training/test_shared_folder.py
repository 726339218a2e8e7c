"""A second run in the same folder, or a program that holds one of its files, costs nothing."""

import errno
import json
import os
import sys
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import evaluate
import export
import train
from config import UserError
from dataio.saving import append_line, locked
from training import distributed
from workshop.evaluation import race, results

from helpers.runs import assert_same, fit, fit_drafter, measure, once_during, snapshot

pytestmark = pytest.mark.usefixtures("stories")


@pytest.mark.parametrize(("first", "second"), [(fit, fit), (fit, fit_drafter), (fit_drafter, fit), (measure, measure)])
def test_a_second_run_is_refused_and_touches_nothing(first, second, monkeypatch):
    def intrude():
        before = snapshot()
        with pytest.raises(UserError, match="wait for it to end"):
            second()
        assert snapshot() == before

    tried = once_during(monkeypatch, *((race, "answer") if first is measure else (train, "train_step")), intrude)
    first()
    second()
    assert tried and not list(Path().rglob(".*"))


@pytest.mark.parametrize(
    ("command", "flags"),
    [(fit, "--data missing.txt"), (fit, "--resume"), (fit, "--data a.jsonl"), (fit_drafter, "--ckpt missing.pt"),
     (measure, "--draft missing.pt"), (measure, "--baselines")],
)  # fmt: skip
def test_a_mistake_leaves_no_litter_and_blocks_nothing(command, flags):
    append_line(Path("a.jsonl"), {"body": "a"})
    before = snapshot()
    with pytest.raises(UserError) as kept:  # the traceback keeps every frame alive
        command(f"{flags} --out a/b")
    assert snapshot() == before and kept
    command("--out a/b")


def test_different_evaluations_in_one_second_keep_their_own_names(monkeypatch):
    monkeypatch.setattr(results, "datetime", SimpleNamespace(now=lambda: datetime(2000, 1, 1)))
    once_during(monkeypatch, race, "answer", lambda: measure("--seed 1"))
    measure("--seed 2")
    assert {json.loads(file.read_text())["settings"]["seed"] for file in Path("results").glob("*.json")} == {1, 2}
    assert len(list(Path("results").glob("*-samples.jsonl"))) == 2


def test_what_a_kill_left_is_tidied_and_is_not_trained_on(capsys):
    for name in ("step-000007.pt.new.partial", "last.pt.partial", ".training.lock"):
        Path(name).write_text("half")
    fit("--data . --out .")
    Path("eval-1.png.partial").touch()
    measure("--out .")
    assert "read 1 file(s)" in capsys.readouterr().err and not list(Path().rglob("*.partial"))

    Path("exported/.hf.export/hf").mkdir(parents=True)
    with locked(Path("exported/.hf.lock")), pytest.raises(UserError, match="another export"):
        export.main(["--ckpt", "small.pt"])
    pytest.importorskip("safetensors")
    export.main(["--ckpt", "small.pt"])
    assert os.listdir("exported") == ["hf"]


@pytest.mark.parametrize("name", ["best.pt", "last.pt"])
def test_a_reader_of_a_checkpoint_costs_no_progress(name, monkeypatch, capsys):
    def refusing(honest):
        def replace(source, target):
            if Path(target).name == name and Path(target).exists():
                raise PermissionError(errno.EACCES, "Access is denied", str(target))
            return honest(source, target)

        return replace

    fit("--steps 6 --evals 3 --out whole")
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", refusing(os.replace))
        patch.setattr(Path, "replace", refusing(Path.replace))
        fit("--steps 6 --evals 3")
        assert f"{name}.new" in capsys.readouterr().err
        with pytest.raises(UserError, match="close it"):
            train.main(["--resume"])
    train.main(["--resume"])
    assert "at step 6, is finished" in capsys.readouterr().err and not list(Path().rglob("*.new"))
    assert_same(f"whole/{name}", f"checkpoints/{name}")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_keeps_no_checkpoint_open_or_mapped(small_checkpoint):
    loaded = evaluate.Generator.load(small_checkpoint, engine="torch")
    opened = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    assert loaded and small_checkpoint not in [*opened, *Path("/proc/self/maps").read_text().split()]


@pytest.mark.parametrize(("has_nccl", "expected"), [(True, "nccl"), (False, "gloo")])
def test_gpus_use_a_back_end_that_exists(has_nccl, expected, monkeypatch):
    chosen = []
    monkeypatch.setattr(os, "environ", {"WORLD_SIZE": "2", "LOCAL_RANK": "0"})
    monkeypatch.setattr(distributed, "pick_device", torch.device)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda name, **_: chosen.append(name))
    distributed.Distributed("cuda")
    assert chosen == [expected]
