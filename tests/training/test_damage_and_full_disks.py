"""A damaged cache is made again, and a full disk loses nothing that was saved."""

from contextlib import contextmanager
from pathlib import Path

import pytest

import distill
import export
import train
from config import DataConfig
from dataio import checkpoint, tokens
from dataio.saving import append_line, recover_lines
from training import plot
from workshop.models import drafter_file

from helpers.common import ODD, block_network, byte_tokenizer, random_llama, random_model
from helpers.runs import assert_same, fit, fit_drafter, measure, snapshot

pytestmark = pytest.mark.usefixtures("stories")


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
        monkeypatch.setattr("workshop.exporting.drafters.open_model", lambda *_, **__: [model])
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
