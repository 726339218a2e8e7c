"""A second run, a damaged cache, a full disk, odd names, absurd sizes and a file in use cost nothing."""

import errno
import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import ODD, block_network, byte_tokenizer, random_llama, random_model

import distill
import evaluate
import export
import train
from config import PRESETS, DataConfig, UserError
from dataio import checkpoint, drafter_file, synthetic, tokens
from dataio.saving import append_line, locked, recover_lines
from evaluation import report
from model import DeepSeekFlashMini
from support import console
from training import distributed, plot, run, start

SMALL = (
    "--dim 32 --n-layers 2 --q-rank 8 --kv-rank 8 --nope-dim 8 --rope-dim 4 --v-dim 12 --dense-dim 32 --expert-dim 16 "
    "--max-seq-len 32 --vocab-size 300 --batch-size 2 --evals 1 --steps 4 --device cpu --data stories.txt"
)


@pytest.fixture(autouse=True)
def stories(small_checkpoint, monkeypatch, request):
    synthetic.write_stories(Path("stories.txt"), count=20)
    if "picture" not in request.node.name:
        monkeypatch.setattr(run, "plot_log", lambda *_: None)
        monkeypatch.setattr(report, "chart", lambda *_: None)


def fit(flags="", *more):
    train.main([*f"{SMALL} {flags}".split(), *more])


def fit_drafter(flags="", *more):
    usual = "--ckpt small.pt --own-tokens 600 --steps 4 --evals 1 --device cpu --out checkpoints"
    distill.main([*f"{usual} {flags}".split(), *more])


def measure(flags="", *more):
    evaluate.main([*f"--ckpt small.pt --engine torch --max-new-tokens 4 --num-samples 2 {flags}".split(), *more])


def snapshot(folder="."):
    return {str(path): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def assert_same(a, b):
    torch.testing.assert_close(checkpoint.read(a)["model"], checkpoint.read(b)["model"], atol=0, rtol=0)


def once_during(monkeypatch, owner, name, action):
    honest, done = getattr(owner, name), []

    def call(*arguments):
        if not done:
            done.append(True)
            action()
        return honest(*arguments)

    monkeypatch.setattr(owner, name, call)
    return done


# ---- Two runs, one folder ----


@pytest.mark.parametrize(("first", "second"), [(fit, fit), (fit, fit_drafter), (fit_drafter, fit), (measure, measure)])
def test_a_second_run_is_refused_and_touches_nothing(first, second, monkeypatch):
    def intrude():
        before = snapshot()
        with pytest.raises(UserError, match="wait for it to end"):
            second()
        assert snapshot() == before

    tried = once_during(monkeypatch, *((evaluate, "answer") if first is measure else (train, "train_step")), intrude)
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
    monkeypatch.setattr(evaluate, "datetime", SimpleNamespace(now=lambda: datetime(2000, 1, 1)))
    once_during(monkeypatch, evaluate, "answer", lambda: measure("--seed 1"))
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


# ---- A damaged cache ----

DAMAGE = {
    "cut": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 4 * 2]),
    "empty": lambda file: file.write_bytes(b""),
    "missing": lambda file: file.unlink(),
    "zeros": lambda file: file.write_bytes(file.read_bytes()[:-20] + bytes(20)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_tokens_are_made_again(damage, capsys):
    for number in range(20):
        append_line(Path("pairs.jsonl"), {"instruction": f"{number} + 1", "output": number + 1})

    def prepared():
        data = tokens.prepare(DataConfig(("stories.txt", "pairs.jsonl")), Path("out"), 300)
        return data.tokenizer.to_json(), data.valid_bytes, [x.tolist() for x in (data.train, data.valid, *data.starts)]

    whole, files = prepared(), list(Path("out/tokens").iterdir())
    assert len(files) == 6
    for file in files:
        DAMAGE[damage](file)
        assert prepared() == whole, file


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.slow
def test_a_models_own_text_is_written_again(damage):
    fit_drafter("--out whole")
    fit_drafter("--stop-at 2")
    (file,) = Path("checkpoints/tokens").glob("own-*")
    text = file.read_bytes()
    DAMAGE[damage](file)
    distill.main(["--resume", "--out", "checkpoints", "--device", "cpu"])
    assert file.read_bytes() == text
    assert_same("whole/last.pt", "checkpoints/last.pt")


def test_a_damaged_line_ends_a_log():
    Path("log").write_bytes(b'{"step": 1}\n\0\0\0\0p": 2}\n{"step": 3}\n')
    assert recover_lines(Path("log")) == [{"step": 1}] and Path("log").read_bytes() == b'{"step": 1}\n'


# ---- A full disk ----


@contextmanager
def full_disk(room, name):
    """No file can grow beyond `room` bytes, and the block must fail on the file called `name`."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="disk is full") as failure:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert name in failure.value.filename and not list(Path().rglob("*.partial")) and not list(Path().rglob(".*"))


@pytest.mark.parametrize(("room", "name"), [(100, "log.jsonl"), (20_000, "best.pt"), (400_000, "last.pt")])
def test_a_full_disk_keeps_the_earlier_checkpoint(room, name, capsys):
    fit("--out whole")
    fit("--stop-at 2")
    before = Path("checkpoints/last.pt").read_bytes()
    with full_disk(min(room, len(before) - 1000), name):
        fit("--resume")
    assert Path("checkpoints/last.pt").read_bytes() == before and checkpoint.read("checkpoints/best.pt")
    fit("--resume")
    assert_same("whole/last.pt", "checkpoints/last.pt")


def test_a_full_disk_while_tokenising(capsys):
    fit()
    before = snapshot()
    with full_disk(1000, "train.bin"):
        fit("--vocab-size 280")
    assert snapshot() == before
    with full_disk(1000, "synthetic.txt"):
        train.main([])


@pytest.mark.parametrize("room", [10, 5000])
@pytest.mark.parametrize("kind", ["hf", "gguf", "merged", "drafter"])
def test_a_full_disk_while_exporting(kind, room, monkeypatch, capsys):
    pytest.importorskip("gguf" if kind == "gguf" else "safetensors")
    model, flags = random_model(ODD, vocab_size=257, norm_eps=1e-6), ["--format", kind]
    checkpoint.write(checkpoint.pack(model, byte_tokenizer(), "", ""), Path("model.pt"))
    if kind == "drafter":
        model, flags = random_llama(257), []
        monkeypatch.setattr(export, "open_model", lambda *_, **__: [model])
    if kind in ("merged", "drafter"):
        network = block_network("lora-inject" if flags else "dflash-published", model)
        checkpoint.write(drafter_file.pack(network, "model.pt", ""), Path("drafter.pt"))
        flags += ["--draft", "drafter.pt"]
    before = snapshot()
    with full_disk(room, kind):
        export.main(["--ckpt", "model.pt", *flags])
    assert snapshot() == before


@pytest.mark.slow
def test_a_full_disk_keeps_the_samples_and_the_earlier_picture(capsys):
    pytest.importorskip("matplotlib")
    fit()
    picture = Path("checkpoints/loss.png")
    before = picture.read_bytes()
    with full_disk(1000, "loss.png"):
        plot.plot_log(Path("checkpoints/log.jsonl"), picture, "val_bpb")
    assert picture.read_bytes() == before
    for room, name in (100, "unfinished"), (20_000, ".png"):
        with full_disk(room, name):
            measure()
    with full_disk(100, ".json"):
        measure()
    capsys.readouterr()
    measure()
    assert "carrying on from the 2 samples" in capsys.readouterr().err


# ---- Names stay text ----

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
    monkeypatch.setattr(evaluate, "print", said.append, raising=False)
    shutil.copy("stories.txt", f"{name}.txt")
    fit("--stop-at 2", "--data", f"{name}.txt", "--out", name)
    train.main(pasted(said[-1].partition("continue with ")[2]))
    assert pasted(said[-1].partition("generate.py ")[2]) == ["--ckpt", f"{name}/best.pt", "--spec"]
    fit_drafter("--drafter lora-inject --steps 1", "--ckpt", name, "--out", f"{name}-drafter")
    Path(f"{name}.txt").write_text("Once\n")
    files = ["--ckpt", name, "--draft", f"{name}-drafter"]
    evaluate.main([*files, "--benchmarks", f"{name}.txt", "--out", name, "--engine=torch", "--max-new-tokens=4"])
    assert console.printable(f"{name}-drafter") in said[-1]
    for kind in ("hf", "gguf", "merged"):
        export.main([*files[: 4 if kind == "merged" else 2], "--format", kind, "--out", f"{name}/{kind}"])
        assert Path(name, kind).exists()
    assert "\x1b" not in "".join(said)


# ---- Absurd sizes, and messages ----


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


# ---- Windows, by simulation ----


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
