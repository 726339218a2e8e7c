import json
import os
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

import distill
import train
from config import TrainConfig, UserError
from dataio import checkpoint, synthetic
from dataio.tokenizer import load_tokenizer
from dataio.tokens import Corpus
from decoding.randomness import Randomness
from generate import Generator, load_model
from training import optim, run
from training.head_run import DraftLoss
from workshop.distilling import own_text

from helpers.common import ODD, ROOT, byte_tokenizer, random_model, script

SMALL = (
    "--dim 32 --n-layers 2 --q-rank 8 --kv-rank 8 --nope-dim 8 --rope-dim 4 --v-dim 12 --dense-dim 32 --expert-dim 16 "
    "--max-seq-len 64 --vocab-size 400 --batch-size 2 --evals 1 --device cpu --data stories.txt"
)


@pytest.fixture(autouse=True)
def stories(fresh_start, monkeypatch, request):
    synthetic.write_stories(Path("stories.txt"), count=60)
    if "plot" not in request.node.name:
        monkeypatch.setattr(run, "plot_log", lambda *_: None)


def fit(flags):
    train.main(f"{SMALL} {flags}".split())


def weights(path):
    return checkpoint.read(path)["model"]


def log(folder="checkpoints"):
    return [json.loads(line) for line in Path(folder, "log.jsonl").read_text().splitlines()]


def assert_same(a, b, tolerance=0):
    torch.testing.assert_close(weights(a), weights(b), atol=tolerance, rtol=0)


def test_it_learns_logs_and_plots(device):
    fit(f"--steps 60 --evals 2 --n-mtp 2 --device {device}")
    first, last = (entry for entry in log() if "val_bpb" in entry)
    assert last["val_bpb"] < first["val_bpb"] and last["loss"] < 0.75 * log()[0]["loss"]
    assert (last["step"], last["tokens"]) == (60, 60 * 2 * 64) and last["sample"].strip()
    assert 0 < last["min_load"] <= 1 <= last["max_load"] and 0 < last["mtp_accept"] < 1
    assert weights("checkpoints")["blocks.1.mlp.router.bias"].abs().max() > 0
    assert Path("checkpoints/loss.png").exists() == bool(find_spec("matplotlib"))


def test_the_log_and_the_plot_show_both_losses_in_nats_each_head_and_each_expert(monkeypatch, capsys):
    drawn = []
    monkeypatch.setattr(pytest.importorskip("matplotlib.figure").Figure, "savefig", lambda f, *_, **__: drawn.append(f))
    fit("--steps 24 --evals 2 --n-mtp 2 --lr 1e-9 --adam-lr 1e-9")  # it learns nothing, so the two losses must agree
    last = log()[-1]
    assert last["train_loss"] == pytest.approx(np.mean([entry["loss"] for entry in log()[-20:]]))
    assert last["val_loss"] == pytest.approx(last["train_loss"], abs=0.1)
    assert np.mean(last["expert_loads"], axis=1) == pytest.approx([1] * 3, abs=1e-3)  # of one layer and two modules
    assert np.max(last["expert_loads"]) == pytest.approx(last["max_load"], abs=1e-3)
    shown = capsys.readouterr().err
    assert all(f"{key} {last[key]:.3f}" in shown for key in ("train_loss", "val_loss", "mtp_accept", "mtp_accept_2"))
    loss, acceptance, loads = ([line.get_ydata()[-1] for line in axes.lines] for axes in drawn[-1].axes)
    assert loss == [last[key] for key in ("loss", "mtp_loss", "mtp_loss_2", "val_loss")]
    assert acceptance == [last["mtp_accept"], last["mtp_accept_2"]]
    assert loads == [*np.ravel(last["expert_loads"]), 1]


def test_each_heads_acceptance_is_that_of_its_own_draft():
    model, valid = random_model(ODD, vocab_size=257, n_mtp=2), np.arange(1, 21, dtype=np.uint16)
    data = Corpus(byte_tokenizer(), np.arange(99, dtype=np.uint16), valid, 20, "a", "", "", ())
    data.set_window(48, "")
    report, tokens = train.validate(model, data), torch.arange(1, 21)[None]
    hidden, logits = model.forward_trunk(tokens[:, :-1])
    for k, key in [(1, "mtp_accept"), (2, "mtp_accept_2")]:
        hidden, drafts = model.mtp_forward(hidden[:, :-1], tokens[:, k:-1], depth=k - 1)
        distance = (logits[:, k:].softmax(-1) - drafts.softmax(-1)).abs().sum(-1) / 2
        assert report[key] == pytest.approx(1 - distance.mean().item(), abs=1e-5)


@pytest.mark.parametrize(("before", "after"), [(1, 2), (0, 1), (2, 1)])
def test_fine_tuning_can_change_the_number_of_mtp_modules(before, after):
    fit(f"--steps 1 --n-mtp {before} --out first")
    flags = f"--init first --n-mtp {after} --data stories.txt --steps 2 --evals 1 --device cpu"
    train.main(f"{flags} --stop-at 1 --lr 1e-9 --adam-lr 1e-9 --bias-rate 0".split())
    train.main(["--resume", "--device", "cpu"])
    old, new = weights("first"), weights("checkpoints")
    assert {name.split(".")[1] for name in new if name.startswith("mtp.")} == {str(depth) for depth in range(after)}
    for name in new:
        if before or not name.startswith("mtp."):
            torch.testing.assert_close(new[name], old[name if name in old else name.replace("mtp.1.", "mtp.0.")])
    assert Generator.load("checkpoints", engine="torch").stream("a", draft="mtp", draft_length=3).finish()["drafted"]


def test_bits_per_byte_of_a_model_that_knows_nothing():
    Path("valid.txt").write_text("雨" * 100)
    fit("--steps 1 --vocab-size 257 --valid valid.txt --lr 1e-9 --adam-lr 1e-9")
    assert log()[0]["val_bpb"] == pytest.approx(8, abs=1)


def test_a_resumed_run_is_bit_exact():
    fit("--steps 20 --out whole")
    fit("--steps 20 --out halves --stop-at 10")
    with open("halves/log.jsonl", "a") as file:  # as a kill would leave it
        file.write('{"step": 11, "loss": 0}\n{"step": 1')
    train.main(["--resume", "--out", "halves", "--device", "cpu"])
    assert_same("whole/last.pt", "halves/last.pt")
    assert [entry["loss"] for entry in log("whole")] == [entry["loss"] for entry in log("halves")]


def test_resume_refuses_what_it_cannot_honour():
    with pytest.raises(UserError, match="--resume found no"):
        fit("--resume")
    fit("--steps 2")
    with pytest.raises(UserError, match="--dim cannot change"):
        fit("--resume --dim 64")
    with pytest.raises(UserError, match="--preset cannot change"):
        fit("--resume --preset base")
    Path("checkpoints/tokens/train.bin").unlink()
    fit("--resume --steps 4")
    assert log()[-1]["step"] == 4
    Path("stories.txt").write_text("other text " * 200)
    with pytest.raises(UserError, match="text has changed"):
        fit("--resume --steps 6")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_finishes_the_step_and_saves(monkeypatch, number):
    fit("--steps 6 --out whole")
    honest = train.train_step

    def interrupt(run, objective):
        if run.at.step == 2:
            signal.raise_signal(number)
        return honest(run, objective)

    monkeypatch.setattr(train, "train_step", interrupt)
    fit("--steps 6")
    assert log()[-1]["step"] == 3 and Path("checkpoints/best.pt").exists()
    fit("--resume")
    assert_same("whole/last.pt", "checkpoints/last.pt")


def test_a_second_run_keeps_the_first():
    fit("--steps 3")
    first = Path("checkpoints/best.pt").read_bytes()
    with pytest.raises(UserError):
        fit("--data missing.txt")
    fit("--minutes 0.005 --seed 1")
    assert Path("checkpoints/earlier-1/best.pt").read_bytes() == first != Path("checkpoints/best.pt").read_bytes()
    assert log()[-1]["seconds"] >= 0.3 and "val_bpb" in log()[-1]


def test_a_run_may_save_beside_its_text():
    flags = SMALL.replace("stories.txt", ". --out .").split()
    train.main([*flags, "--steps", "2"])
    train.main([*flags, "--steps", "3", "--resume"])
    assert log(".")[-1]["step"] == 3


def test_a_failed_save_or_a_nan_loss_leaves_the_old_checkpoint(monkeypatch):
    fit("--steps 3")
    saved = [Path("checkpoints", name).read_bytes() for name in ("best.pt", "last.pt")]

    def die_while_saving(contents, file):
        file.write(b"half")
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(torch, "save", die_while_saving)
        fit("--resume --steps 5")
    monkeypatch.setattr(train, "cross_entropy", lambda logits, _: logits.sum() * torch.nan)
    with pytest.raises(UserError, match="NaN"):
        fit("--resume --steps 5")
    assert [Path("checkpoints", name).read_bytes() for name in ("best.pt", "last.pt")] == saved


@pytest.mark.parametrize("size", [0, 64, 300])
def test_too_little_data(size):
    Path("few.txt").write_text("".join(chr(33 + i * i % 89) for i in range(size)))
    flags = f"{SMALL.removesuffix('stories.txt')} few.txt --vocab-size 257 --steps 2".split()
    if size < 300:
        with pytest.raises(UserError, match="too short.*needs 64"):
            train.main(flags)
    else:
        train.main(flags)
        assert log()[-1]["val_bpb"] > 0


def test_fine_tuning_and_reusing_a_tokenizer():
    fit("--steps 30 --out first")
    train.main("--init first/best.pt --data stories.txt --steps 2 --max-seq-len 96 --out tuned".split())
    assert log("tuned")[0]["loss"] < log("first")[0]["loss"] - 0.5
    assert load_model("tuned", "cpu")[1].max_seq_len == 96
    with pytest.raises(UserError, match="--dim cannot be used with --init"):
        train.main(["--init", "first", "--dim", "8"])

    Path("other.txt").write_text("quite another text " * 300)
    train.main("--tokenizer first --data other.txt --steps 1 --max-seq-len 32 --n-mtp 0 --out drafter".split())
    assert load_tokenizer("drafter").same_vocabulary(load_tokenizer("first"))
    assert Generator.load("first", engine="torch").stream("Once", draft="drafter", draft_length=2).finish()["drafted"]


def test_mixed_precision_runs(monkeypatch):
    fit("--steps 3 --out wide")
    monkeypatch.setattr(train, "fast_dtype", lambda device: torch.bfloat16)
    fit("--steps 3")
    assert log()[-1]["loss"] != log("wide")[-1]["loss"] == pytest.approx(log()[-1]["loss"], abs=0.05)


def test_muon_orthogonalises_each_expert_in_float32():
    result = optim.orthogonalise(torch.randn(3, 40, 16) * torch.tensor([1e-3, 1, 50])[:, None, None])
    values = torch.linalg.svdvals(result)
    assert values.min() > 0.6 and values.max() < 1.25
    assert not result.equal(result.bfloat16().float())  # as it would after arithmetic in bfloat16


def test_validation_measures_the_load_of_every_mtp_module():
    model = random_model(ODD, vocab_size=257, n_mtp=2, n_dense_layers=2, n_experts=2, n_active=1).train()
    first, second = model.routers()
    stream = np.arange(50)  # the last window is too short for either module
    data = Corpus(byte_tokenizer(), stream, stream, 50, "a", "", "", window=48)
    second.load = torch.tensor([1000.0, 1000.0])  # as a training step might have left it
    first.bias.zero_()
    second.bias.copy_(torch.tensor([9.0, 0.0]))
    report = train.validate(model, data)
    assert (report["min_load"], report["max_load"]) == (0, 2)


def test_distilling_balances_over_every_unrolled_step():
    model, windows = random_model(ODD, n_mtp=2).train(), torch.randint(50, (2, 21))
    first, last = model.routers()[-2:]
    imbalances = []
    last.register_forward_hook(lambda router, *_: imbalances.append(router.imbalance))
    plain, balanced = (DraftLoss(model, 4, TrainConfig(balance_weight=w))(windows)[0] for w in (0, 1))
    per_step = 2 * (20 - 4) * ODD.n_active
    assert (first.load.sum(), last.load.sum()) == (per_step, 3 * per_step)
    torch.testing.assert_close(balanced - plain, first.imbalance + sum(imbalances[:3]) / 3)


@pytest.mark.slow
def test_distilling_improves_the_head_alone_and_resumes():
    fit("--steps 40 --mtp-weight 0")
    flags = ["--data", "stories.txt", "--steps", "30", "--evals", "6", "--device", "cpu"]
    distill.main(flags)
    scores = [entry["val_reject"] for entry in log("checkpoints/distilled") if "val_reject" in entry]
    assert scores[-1] < scores[0] - 0.03
    before, after = weights("checkpoints"), weights("checkpoints/distilled")
    assert all(torch.equal(before[name], after[name]) != name.startswith("mtp.") for name in before)
    distill.main([*flags, "--out", "halves", "--stop-at", "11"])
    distill.main(["--resume", "--out", "halves", "--device", "cpu"])
    assert_same("checkpoints/distilled/last.pt", "halves/last.pt")


@pytest.mark.slow
def test_distilling_on_the_models_own_text():
    fit("--steps 40")
    distill.main(["--own-tokens", "2000", "--steps", "3"])
    contents = checkpoint.read("checkpoints/distilled/last.pt")
    (text,) = Path("checkpoints/distilled/tokens").absolute().glob("own-*.jsonl")
    assert contents["training"]["data"]["data"] == (str(text),)
    assert contents["trained_on"] == "stories.txt"  # which describes the trunk


def test_own_text_reaches_both_of_the_bundled_models_languages():
    generator = Generator.load("bundled", engine="torch", device="cpu")
    texts = own_text.write_freely(generator.target_model, generator.tokenizer, 60 * 12, Randomness(0), limit=12)
    assert 0.2 < np.mean([generator.tokenizer.decode(ids).isascii() for ids, *_ in texts]) < 0.8


@pytest.mark.slow
def test_two_processes_equal_one():
    fit("--steps 5 --grad-accum 4 --out one")
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    flags = f"{SMALL} --steps 5 --grad-accum 2 --out two".split()
    subprocess.run(
        [*launch, ROOT / "train.py", *flags], check=True, timeout=300, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    assert_same("one/last.pt", "two/last.pt", tolerance=1e-4)
    assert [entry["loss"] for entry in log("two")] == pytest.approx([entry["loss"] for entry in log("one")], abs=1e-4)


@pytest.mark.slowest
@pytest.mark.skipif(" " in torch.__file__, reason="torch.compile cannot link from such a path")
def test_a_compiled_run_loads_alone_with_no_flags():
    result = script("train.py", *f"{SMALL} --steps 3 --compile --n-layers 1".split())
    assert result.returncode == 0, result.stderr
    fit("--steps 3 --n-layers 1 --out eager")
    assert log()[-1]["loss"] == pytest.approx(log("eager")[-1]["loss"], abs=1e-3)
    Path("empty").mkdir()
    Path("checkpoints/best.pt").rename("empty/alone.pt")
    assert script("generate.py", "--ckpt", "alone.pt", "--spec", "--engine", "torch", cwd="empty").returncode == 0
