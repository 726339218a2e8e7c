"""Odd file names stay text, and absurd sizes are refused before any work."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import evaluate
import export
import train
from config import PRESETS, DataConfig, UserError
from dataio import tokens
from model import DeepSeekFlashMini
from support import console
from support.settings import printable
from training import run, start
from workshop.evaluation import results

from helpers.runs import fit, fit_drafter

pytestmark = pytest.mark.usefixtures("stories")


NAMES = ["a b$HOME'\"\\雨", "\x1b[2J\x1b]0;title\x07a", os.fsdecode(b"caf\xe9a '$x$ \xe9\x9b\xa8")]
odd_names = pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")


def pasted(words):
    output = subprocess.run(["bash", "-c", f"printf '%s\\0' {words}"], capture_output=True, check=True).stdout
    return [os.fsdecode(word) for word in output.split(b"\0")[:-1]]


@odd_names
@pytest.mark.parametrize("name", [*NAMES, pytest.param("".join(NAMES), id="picture")])
@pytest.mark.slow
def test_odd_names_work_from_training_to_export(name, monkeypatch):
    pytest.importorskip("gguf")
    said = []
    monkeypatch.setattr(console.tqdm, "write", lambda message, **_: said.append(message))
    monkeypatch.setattr(results, "print", said.append, raising=False)
    shutil.copy("stories.txt", f"{name}.txt")
    fit("--stop-at 2", "--data", f"{name}.txt", "--out", name)
    train.main(pasted(said[-1].partition("continue with ")[2]))
    assert pasted(said[-1].partition("generate.py ")[2]) == ["--ckpt", f"{name}/best.pt", "--spec"]
    fit_drafter("--drafter lora-inject --steps 1", "--ckpt", name, "--out", f"{name}-drafter")
    Path(f"{name}.txt").write_text("Once\n")
    files = ["--ckpt", name, "--draft", f"{name}-drafter"]
    evaluate.main([*files, "--benchmarks", f"{name}.txt", "--out", name, "--engine=torch", "--max-new-tokens=4"])
    assert printable(f"{name}-drafter") in said[-1]
    for kind in ("hf", "gguf", "merged"):
        export.main([*files[: 4 if kind == "merged" else 2], "--format", kind, "--out", f"{name}/{kind}"])
        assert Path(name, kind).exists()
    assert "\x1b" not in "".join(said)


@pytest.mark.parametrize(
    "flag",
    "vocab-size n-layers n-mtp dim n-heads q-rank kv-rank nope-dim rope-dim v-dim dense-dim n-experts n-shared "
    "expert-dim max-seq-len batch-size".split(),
)
def test_an_absurd_size_is_refused_before_any_work(flag, monkeypatch):
    monkeypatch.setattr(start, "memory_bytes", lambda: 32e9)
    monkeypatch.setattr(tokens, "prepare", None)
    for size in (10**6 if flag == "n-layers" else 10**9, 10**400):
        with pytest.raises(
            UserError, match="--vocab-size is" if flag == "vocab-size" else "GB of memory|above --n-mtp"
        ):
            train.main(["--device", "cpu", f"--{flag}", str(size)])
    assert not Path("checkpoints").exists()


def test_fine_tuning_and_distilling_refuse_absurd_sizes_too(monkeypatch):
    monkeypatch.setattr(start, "memory_bytes", lambda: 32e9)
    monkeypatch.setattr(tokens, "prepare", None)
    with pytest.raises(UserError, match="GB of memory"):
        train.main("--init small.pt --max-seq-len 100000000000 --device cpu".split())
    for kind in ("mtp", "dflash"):
        with pytest.raises(UserError, match="GB of memory"):
            fit_drafter(f"--drafter {kind} --batch-size 1000000000")


@pytest.mark.parametrize("shape", [shape for shape, _ in PRESETS.values()])
def test_the_memory_check_asks_for_no_more_than_a_run_needs(shape):
    with torch.device("meta"):
        size = 12 * sum(weight.numel() for weight in DeepSeekFlashMini(shape).parameters())
    assert size / 3 < start.training_bytes(shape, 1) < size


def test_a_vocabulary_that_the_text_cannot_fill_still_works():
    fit("--vocab-size 10000000 --dim 512 --steps 1")


def test_the_checkpoints_are_saved_before_the_plot_can_fail(monkeypatch):
    monkeypatch.setattr(run, "plot_log", None)
    with pytest.raises(TypeError):
        fit()
    assert Path("checkpoints/last.pt").exists()


def test_a_diverged_run_claims_no_checkpoint():
    with pytest.raises(UserError, match="NaN") as failure:
        fit("--lr 1e30")
    assert "checkpoint" not in str(failure.value) and not list(Path().glob("checkpoints/*.pt"))


def test_a_table_of_other_things_does_not_stop_a_folder_from_training(capsys):
    parquet, arrow = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow")
    Path("mine").mkdir()
    parquet.write_table(arrow.table({"price": [1]}), "mine/prices.parquet")
    with pytest.raises(UserError, match="--text-field"):
        tokens.prepare(DataConfig(("mine",)), Path("out"), 300)
    shutil.copy("stories.txt", "mine")
    Path("mine/cut.parquet").write_bytes(b"PAR1\0")
    among, alone = (tokens.prepare(DataConfig((x,)), Path(f"{x}-out"), 300) for x in ("mine", "stories.txt"))
    assert among.train.tolist() == alone.train.tolist()
    said = capsys.readouterr().err
    assert "skipped 2 data set(s)" in said and said.count("read 1 file(s)") == 2
    with pytest.raises(UserError, match="--text-field"):
        tokens.prepare(DataConfig(("mine/prices.parquet", "stories.txt")), Path("out"), 300)


@pytest.mark.parametrize(
    ("beside", "field"), [("dataset_infos.json", "text"), ("CHANGELOG.md", "contnet")], ids=["metadata", "misspelt"]
)
def test_a_downloaded_data_set_is_never_passed_over_for_the_files_beside_it(beside, field):
    parquet, arrow = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow")
    Path("set").mkdir()
    parquet.write_table(arrow.table({"content": ["A story."]}), "set/train.parquet")
    shutil.copy("stories.txt", "set/README.md")
    Path("set", beside).write_text('{"version": 1}')
    with pytest.raises(UserError, match="its fields: content"):
        tokens.prepare(DataConfig(("set",), text_field=field), Path("out"), 300)
