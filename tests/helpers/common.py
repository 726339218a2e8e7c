"""Tiny models, tokenizers and drafters that the tests share."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

from config import DrafterConfig, ModelConfig
from dataio.bpe import train_tokenizer
from decoding.engine import TorchEngine
from decoding.interfaces import one_hot
from generate import Generator
from model import DeepSeekFlashMini
from workshop.checking.toys import TableModel
from workshop.models.drafter_file import new_graft, new_network
from workshop.models.graft import graft_shape
from workshop.models.llama import Llama, LlamaConfig

ROOT = Path(__file__).resolve().parents[2]
EOS = 0
SOME_BYTES = range(1, 257, 2)
ENGINES = ["torch", pytest.param("fused", marks=pytest.mark.slow)]

# No two sizes are equal, so a mix-up between them cannot go unnoticed.
ODD = ModelConfig(
    vocab_size=53, max_seq_len=48, dim=28, n_layers=2, n_heads=3, q_rank=14, kv_rank=20, nope_dim=12, rope_dim=4,
    v_dim=10, dense_dim=37, n_experts=6, n_active=2, expert_dim=9, route_scale=1.7, rope_theta=500.0, norm_eps=1e-5,
)  # fmt: skip
SHAPES = {
    "odd": ODD,
    "plain query": replace(ODD, q_rank=0, tie_embeddings=False, n_dense_layers=0, n_mtp=0),
    "groups": replace(ODD, n_experts=8, n_groups=4, n_active_groups=2, n_active=3, n_shared=2, n_mtp=2, kv_rank=41),
}


def from_python(kernel):
    """One of the fused engine's inner kernels, compiled so that Python can call it."""
    from workshop.engines.fused import jit

    return jit.kernel(kernel.py_func, no_cpython_wrapper=False)


def random_model(cfg, seed=0, **changes):
    """With norm weights that are not 1 and router biases that are not 0."""
    torch.manual_seed(seed)
    model = DeepSeekFlashMini(replace(cfg, **changes)).eval().requires_grad_(False)
    for name, tensor in model.state_dict().items():
        if "norm" in name:
            tensor.uniform_(0.5, 1.5)
        elif name.endswith("bias"):
            tensor.uniform_(-0.2, 0.2)
        elif name != "head.weight":
            tensor.mul_(2)
    return model


def random_llama(vocab_size, dtype=torch.bfloat16, **changes):
    cfg = LlamaConfig(
        vocab_size, max_seq_len=48, dim=24, n_layers=2, n_heads=4, n_kv_heads=2, head_dim=10, mlp_dim=31, norm_eps=1e-5,
        rope={"rope_type": "default", "rope_theta": 500.0}, biased="qkv", qk_norm=True, tied=False,
    )  # fmt: skip
    cfg = replace(cfg, **changes)
    torch.manual_seed(0)
    weights = {name: ("norm" in name) + 0.25 * torch.randn(shape) for name, shape in cfg.shapes().items()}
    return Llama(cfg, {name: weight.to(dtype) for name, weight in weights.items()})


def block_network(kind, target, **options):
    """As if trained: no adapter is zero. The same arguments give the same weights."""
    network, rng = new_network(DrafterConfig(kind, block_size=4, lora_rank=3, **options), target), torch.Generator()
    for weight in network.parameters():
        weight.data += 0.15 * torch.randn(weight.shape, generator=rng).to(weight.device)
    return network


def graft_on(target, vocabulary=SOME_BYTES):
    """An untrained MTP head, which drafts only these tokens."""
    return new_graft(graft_shape(target, len(vocabulary)), target, torch.tensor(vocabulary)).eval()


@cache
def byte_tokenizer():
    return train_tokenizer([], 257)


def constant_table(probabilities):
    """Never says the end token: probabilities[i] is for token i + 1."""
    with np.errstate(divide="ignore"):
        logits = np.log([0, *probabilities])
    return TableModel(lambda _: logits, len(logits))


def reciting(script, vocab_size, n_prompt=1):
    """Says `script` after the prompt, and then its last token for ever."""
    return TableModel(lambda t: 50 * one_hot(script[min(len(t) - n_prompt, len(script) - 1)], vocab_size), vocab_size)


def generator_for(model, tokenizer, drafter=None, device="cpu", **options):
    """On the torch engine. `drafter` is then available as draft="other"."""
    generator = Generator(model, tokenizer, device, **{"engine": "torch"} | options)
    is_bare_model = hasattr(drafter, "forward_trunk") and not hasattr(drafter, "step")
    generator.draft_models["other"] = TorchEngine(drafter) if is_bare_model else drafter or generator.target_engine
    return generator


UNFILTERED = {"temperature": 1.0, "top_k": 0, "top_p": 1.0}


def complete(generator, prompt=(EOS,), sample=0, **options):
    """`meta`, having checked that the streamed chunks join to its text."""
    completion = generator.stream(prompt if isinstance(prompt, str) else list(prompt), sample, **UNFILTERED | options)
    streamed = "".join(completion)
    assert streamed == completion.meta["text"]
    return completion.meta


def outcome(meta):
    return tuple(meta["ids"]), meta["text"], meta["finish_reason"]


def copy_of_the_source(folder):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "runs", "checkpoints", "docs", "tests", "data", "results")
    return shutil.copytree(ROOT, folder / "copy", ignore=ignored)


def script(name, *arguments, env=None, **options):
    command = [sys.executable, str(ROOT / name), *map(str, arguments)]
    env = os.environ | {"OMP_NUM_THREADS": "1"} | (env or {})
    return subprocess.run(command, capture_output=True, encoding="utf-8", env=env, timeout=600, **options)
