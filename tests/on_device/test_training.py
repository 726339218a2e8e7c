"""Training, resuming and distilling on the device, against the same on the CPU, and using what comes of it."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import distill
import export
import train
from dataio import checkpoint, synthetic
from generate import Generator

from helpers.common import complete
from tiny import FLOAT32, run, write_model

SHORT = "--steps 4 --batch-size 2 --evals 1"
NEW_MODEL = (
    "--dim 32 --n-layers 2 --q-rank 8 --kv-rank 8 --nope-dim 8 --rope-dim 4 --v-dim 12 --dense-dim 32 --expert-dim 16 "
    "--max-seq-len 48 --vocab-size 257"
)
STORIES, CONVERSATIONS = "--data stories.txt", "--data chats.jsonl"
BLOCKS = "--block-size 4 --max-seq-len 48 --anchors 6"
GREEDY = {"temperature": 0, "max_new_tokens": 5, "ignore_eos": True}

# For each kind of run: its script, the family of the model that it starts from, and its flags.
RUNS = {
    "text": (train, None, f"{NEW_MODEL} {STORIES} --n-mtp 2 --grad-accum 2"),
    "conversations": (train, "ours", f"--init model {CONVERSATIONS}"),
    "mtp": (distill, "ours", f"--ckpt model {STORIES}"),
    "dflash": (distill, "ours", f"--ckpt model --drafter dflash {BLOCKS} {CONVERSATIONS}"),
    "lora-inject": (distill, "ours", f"--ckpt model --drafter lora-inject {BLOCKS} {STORIES}"),
    "published": (distill, "llama-float32", f"--ckpt model --drafter dflash-published {BLOCKS} {STORIES}"),
    "graft": (distill, "llama-float32", f"--ckpt model --max-seq-len 48 {CONVERSATIONS}"),
}


@pytest.fixture(autouse=True)
def texts(fresh_start, monkeypatch):
    monkeypatch.setattr("training.run.plot_log", lambda *_: None)
    synthetic.write_stories(Path("stories.txt"), count=8)
    turns = [[{"role": "user", "content": f"{i}+1?"}, {"role": "assistant", "content": f"{i + 1}."}] for i in range(40)]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in turns))


@pytest.fixture
def in_float32(monkeypatch):
    """As a GPU without bfloat16 would train, which can be held to the CPU's numbers closely."""
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: False)


def prepared(name):
    script, family, flags = RUNS[name]
    if family:
        write_model(family)
    return script, f"{flags} {SHORT}"


def fit(script, flags, device):
    """An evaluation alone would count as work on the device, so this looks for a backward pass."""
    counts = run(script, flags, device)
    assert any("backward" in name for name in counts.by_operator) == (device != "cpu")


def figures(folder):
    """Each step's loss, and all that the evaluations measured but the experts' loads, which move in jumps."""
    entries = [json.loads(line) for line in Path(folder, "log.jsonl").read_text().splitlines()]
    return [value for entry in entries for key, value in entry.items() if key.startswith(("loss", "val_", "accept"))]


def weights(folder):
    contents = checkpoint.read_any(f"{folder}/last.pt")
    return contents.get("model") or contents["weights"]


@pytest.mark.parametrize("name", RUNS)
def test_a_run_follows_the_cpus_and_resumes_exactly(name, kind):
    script, flags = prepared(name)
    fit(script, f"{flags} --out cpu", "cpu")
    fit(script, f"{flags} --out whole", kind)
    error = abs(np.array(figures("whole")) / figures("cpu") - 1).max()
    if kind == "cuda":  # it trains in bfloat16, whose rounding sends a few tokens to other experts
        assert 1e-5 < error < 0.06
    else:
        assert error < 1e-3

    fit(script, f"{flags} --out halves --stop-at 2", kind)
    fit(script, "--out halves --resume", kind)
    assert figures("halves") == figures("whole")
    torch.testing.assert_close(weights("halves"), weights("whole"), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["text", "mtp", "lora-inject", "published"])
def test_a_paused_run_moves_between_the_device_and_the_cpu(name, kind, in_float32):
    script, flags = prepared(name)
    fit(script, f"{flags} --out whole", "cpu")
    for first, second in [(kind, "cpu"), ("cpu", kind)]:
        fit(script, f"{flags} --out {first} --stop-at 2", first)
        fit(script, f"--out {first} --resume", second)
        np.testing.assert_allclose(figures(first), figures("whole"), atol=1e-3)
        torch.testing.assert_close(weights(first), weights("whole"), atol=1e-3, rtol=0)


def assert_drafts(draft, kind, exactly=True):
    for device in (kind, "cpu"):
        generator = Generator.load("model", device=device, engine="torch")
        meta = complete(generator, "Hi", draft=draft, draft_length=3, **GREEDY)
        assert meta["drafted"] and (meta["ids"] == complete(generator, "Hi", **GREEDY)["ids"] or not exactly)


@pytest.mark.parametrize(
    ("family", "drafter", "format"),
    [
        ("ours", "dflash", None),
        ("ours", "lora-inject", "merged"),
        ("llama-float32", "dflash-published", "hf"),
        ("llama-bfloat16", "dflash", None),
        ("llama-bfloat16", "lora-inject", "merged"),
        ("llama-bfloat16", "dflash-published", "hf"),
        ("llama-float16", "dflash", None),
        ("llama-float16", "lora-inject", "merged"),
        ("llama-float16", "dflash-published", "hf"),
    ],
)
def test_a_block_drafter_learns_from_the_models_own_text_and_is_exported(family, drafter, format, kind):
    write_model(family)
    Path("prompts.txt").write_text("Why?\nHow?\n")
    own_text = "--prompts prompts.txt --own-tokens 60"
    fit(distill, f"--ckpt model --drafter {drafter} {BLOCKS} {own_text} --steps 2 --evals 1 --out run", kind)
    if format:
        export.main(f"--draft run --format {format} --out exported".split())
    assert_drafts("exported" if format else "run", kind, exactly=family in FLOAT32)


def test_a_grafted_head_learns_from_the_own_text_of_a_model_in_16_bits(kind):
    write_model("llama-bfloat16")
    Path("prompts.txt").write_text("Why?\nHow?\n")
    fit(distill, f"--ckpt model --max-seq-len 48 --prompts prompts.txt --own-tokens 60 {SHORT} --out run", kind)
    assert_drafts("run", kind, exactly=False)


def test_a_published_drafter_in_16_bits_drafts_and_is_trained_further(kind):
    write_model("llama-bfloat16")
    flags = f"--ckpt model --drafter dflash-published {STORIES} --steps 1 --evals 1"
    fit(distill, f"{flags} {BLOCKS} --out first", "cpu")
    export.main("--draft first --out published".split())
    safetensors, file = pytest.importorskip("safetensors.torch"), "published/model.safetensors"
    safetensors.save_file({name: weight.bfloat16() for name, weight in safetensors.load_file(file).items()}, file)
    assert_drafts("published", kind, exactly=False)
    fit(distill, f"{flags} --init published --out further", kind)
    assert_drafts("further", kind, exactly=False)


def test_the_head_learns_from_text_that_the_model_writes_freely(kind):
    fit(train, f"{NEW_MODEL} {STORIES} {SHORT} --out model", "cpu")
    for device in (kind, "cpu"):
        fit(distill, f"--ckpt model --own-tokens 400 {SHORT} --out {device}", device)
    ours, cpus = (next(Path(folder, "tokens").glob("own-*.jsonl")) for folder in (kind, "cpu"))
    assert (ours.name, ours.read_bytes()) == (cpus.name, cpus.read_bytes())


@pytest.mark.parametrize(("format", "package"), [("hf", "safetensors"), ("gguf", "gguf")])
def test_a_model_from_the_device_is_exported(format, package, kind):
    library = pytest.importorskip(package)
    fit(train, f"{NEW_MODEL} {STORIES} --steps 1 --evals 1 --out model", kind)
    export.main(f"--ckpt model --format {format} --out exported".split())
    if format == "gguf":
        stored = {tensor.name: tensor.data for tensor in library.GGUFReader("exported").tensors}
        np.testing.assert_array_equal(stored["token_embd.weight"], weights("model")["embed.weight"])
    else:
        exported, trained = (
            Generator.load(name, device=device, engine="torch")
            for name, device in [("exported", kind), ("model", "cpu")]
        )
        assert complete(exported, "Hi", spec=True, **GREEDY)["ids"] == complete(trained, "Hi", **GREEDY)["ids"]
