"""Tiny models and drafters, written to the current folder as the scripts would find them."""

import json
from pathlib import Path

import pytest
import torch

from dataio import checkpoint
from dataio.bpe import END_OF_TEXT, Tokenizer
from dataio.chat_template import CHAT_TEMPLATE
from workshop.models import drafter_file
from workshop.models.llama import LlamaConfig
from workshop.models.loading import open_model

from helpers.common import ODD, block_network, byte_tokenizer, graft_on, random_model
from standin import counting

FLOAT32, SIXTEEN_BITS = ["ours", "llama-float32"], ["llama-bfloat16", "llama-float16"]
LLAMA = {
    "model_type": "qwen3", "vocab_size": 260, "max_position_embeddings": 96, "hidden_size": 24, "head_dim": 10,
    "intermediate_size": 31, "num_attention_heads": 4, "num_key_value_heads": 2, "attention_bias": True,
    "rope_theta": 500.0, "eos_token_id": 0,
}  # fmt: skip
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "

# It computes with the target's states and asks the target for logits, as a drafter that someone writes well may.
USERS_DRAFTER = """
from decoding.interfaces import one_hot

class Echo:
    def __init__(self, target, capacity):
        self.target = target

    def observe(self, hidden):
        self.newest = hidden[:, -1:]

    def propose(self, history, rng):
        token = int(self.target.with_logits(self.newest, 1)[1][0, 0, : history.vocab_size].argmax())
        yield token, one_hot(token, history.vocab_size)
"""


def write_model(family, name="model", n_layers=2):
    """`family` is ours, or llama and a type. Returns what to give --ckpt."""
    Path(name).mkdir()
    if family == "ours":
        model = random_model(ODD, vocab_size=257, max_seq_len=96, n_layers=n_layers, n_mtp=2, n_groups=2)
        tokenizer = Tokenizer.from_json(byte_tokenizer().to_json(), "bytes")
        tokenizer.chat_template = CHAT_TEMPLATE
        checkpoint.write(checkpoint.pack(model, tokenizer, "Hello", "nothing"), Path(name, "best.pt"))
        return name
    config, dtype = LLAMA | {"num_hidden_layers": n_layers}, getattr(torch, family.removeprefix("llama-"))
    torch.manual_seed(0)
    shapes = LlamaConfig.from_hf(config).shapes()
    weights = {key: (("norm" in key) + 0.25 * torch.randn(shape)).to(dtype) for key, shape in shapes.items()}
    pytest.importorskip("safetensors.torch").save_file(weights, f"{name}/model.safetensors")
    Path(name, "config.json").write_text(json.dumps(config))
    Path(name, "tokenizer.json").write_text(byte_tokenizer().to_json(), "utf-8")
    Path(name, "tokenizer_config.json").write_text(json.dumps({"eos_token": END_OF_TEXT, "chat_template": TEMPLATE}))
    return name


def write_drafter(drafter, family):
    """For the model that `write_model` wrote. Returns what to give --draft."""
    if drafter in ("mtp", "ngram"):
        return drafter
    if drafter == "smaller":
        return write_model(family, "smaller", n_layers=1)
    if drafter == "script":
        Path("echo.py").write_text(USERS_DRAFTER)
        return "echo.py"
    target = open_model("model")[0]
    network = graft_on(target) if drafter == "graft" else block_network(drafter, target)
    checkpoint.write(drafter_file.pack(network, "model", "nothing"), Path("drafter.pt"))
    return "drafter.pt"


def pairings(families):
    """Each family with each drafter that it can have."""
    drafters = ["ngram", "smaller", "script", "dflash", "lora-inject"]
    return [
        (family, drafter)
        for family in families
        for drafter in drafters + (["mtp"] if family == "ours" else ["dflash-published", "graft"])
    ]


def run(script, flags, device):
    """Runs a script's `main`, and returns the device's counts, having checked that the work ran where it was sent."""
    with counting() as counts:
        script.main([*flags.split(), "--device", device])
    assert (counts.operators > 0) == (device != "cpu")
    return counts
