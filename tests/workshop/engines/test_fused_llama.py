"""What the fused Llama has of its own: attention over long caches of either width, and the CPUs that it must run on."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest
import torch

from helpers.common import from_python, random_llama

pytest.importorskip("numba")
pytestmark = pytest.mark.slow

from workshop.engines.fused import (
    attention,
    integer_simd,
    simd,
)
from workshop.engines.fused import llama as fused_llama
from workshop.engines.fused.llama import FusedLlama

EVERY_FLOAT16 = np.arange(-(2**15), 2**15).astype(np.int16)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("head_dim", [10, 70])
def test_a_long_prompt_gives_the_models_logits_and_any_split_gives_the_same_bits(int8, head_dim):
    model = random_llama(53, max_seq_len=600, head_dim=head_dim)
    engine = FusedLlama(model, int8)
    tokens = torch.randint(53, (1, 533))  # three sections of the cache
    whole = engine.forward_trunk(tokens, engine.new_cache(533))[1]
    exact = model.forward_trunk(tokens)[1]
    assert (whole - exact).norm() / exact.norm() < (0.06 if int8 else 1e-5)

    cache = engine.new_cache(533)
    assert cache.rows.dtype == (torch.float16 if int8 else torch.float32)
    cache.rows.fill_(torch.nan)  # rows that are not yet written must never count
    parts = tokens.split([1, 1, 61, 1, 1, 8, 17, 165, 1, 1, 250, 9, 17], dim=1)
    assert torch.equal(whole, torch.cat([engine.forward_trunk(part, cache)[1] for part in parts], dim=1))


@pytest.mark.parametrize("oddity", ["key bias", "huge values", "tiny values"])
def test_int8_is_no_worse_for_its_cache_than_with_one_in_float32(oddity):
    model = random_llama(53, qk_norm=False, unrotated=(0, 1))  # so that a key's bias adds the same to every score
    w = model.layers[1]
    if oddity == "key bias":
        w["self_attn.k_proj.bias"].fill_(300)
    else:
        scale = 2.0 ** (20 if oddity == "huge values" else -24)
        for name, factor in [("v_proj.weight", scale), ("v_proj.bias", scale), ("o_proj.weight", 1 / scale)]:
            w[f"self_attn.{name}"] *= factor
    tokens = torch.randint(53, (1, 40))
    exact, engine = model.forward_trunk(tokens)[1], FusedLlama(model, int8=True)
    error = (engine.forward_trunk(tokens)[1] - exact).norm()
    engine.cache_type = torch.float32
    assert error < 1.1 * (engine.forward_trunk(tokens)[1] - exact).norm()


def test_the_cache_rounds_as_torch_does_but_never_to_infinity():
    halves = torch.from_numpy(EVERY_FLOAT16).view(torch.float16).float()
    ordered = halves[halves.isfinite()].sort().values
    ties = (ordered[1:] + ordered[:-1]) / 2
    numbers = torch.cat([halves, ties, ties * 1.0001, torch.tensor([1e9, -1e9, 1e-9])])[:, None]
    rows = torch.zeros_like(numbers, dtype=torch.float16)
    from_python(attention.cache_head)(simd.as_weights(rows), 0, numbers.numpy(), 0)
    torch.testing.assert_close(rows, numbers.clamp(-65504, 65504).half(), atol=0, rtol=0, equal_nan=True)


def check_float16():
    out = np.empty((1, 2**16), "f")
    fused_llama.embed_step(EVERY_FLOAT16[None], np.zeros(1, np.int64), out)
    np.testing.assert_array_equal(out[0], EVERY_FLOAT16.view(np.float16))
    queries, keys = torch.randn(3, 40), torch.randn(70, 40).half()
    mixed = np.empty((3, 40), "f")
    rows = simd.as_weights(keys)
    from_python(attention.attend_cached)(queries.numpy(), rows, rows, mixed, np.full(3, 70), 40**-0.5)
    np.testing.assert_allclose(mixed, (queries @ keys.float().T / 40**0.5).softmax(1) @ keys.float(), atol=1e-5)


@pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="F16C is x86's")
def test_float16_on_a_cpu_with_no_instruction_for_it():
    code = "import test_fused_llama as t; assert not t.simd.WIDENS_FLOAT16; t.check_float16()"
    cpu = {"NUMBA_CPU_NAME": "x86-64-v2", "NUMBA_CPU_FEATURES": "+sse4.2"}
    env = os.environ | cpu | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(("has_it", "expected"), [(True, integer_simd.sdot), (False, integer_simd.portable)])
def test_arms_dot_product_is_chosen_although_llvm_does_not_report_it(has_it, expected, monkeypatch):
    monkeypatch.setattr(simd.codegen, "get_host_cpu_features", lambda: "+neon,+crc")
    monkeypatch.setitem(simd.NUMPY_FEATURES, "ASIMDDP", has_it)
    assert integer_simd.best_instruction(simd.host_features()) is expected


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_slow_prompt_shows_progress_on_a_terminal_only(is_terminal, monkeypatch, capsys):
    engine = FusedLlama(random_llama(53, max_seq_len=400))
    monkeypatch.setattr(fused_llama, "PATIENCE", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    engine.step([1] * 300, engine.new_cache(300), 1)
    assert ("reading the prompt" in capsys.readouterr().err) == is_terminal


def test_slow_rounding_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(fused_llama, "PATIENCE", 0)
    FusedLlama(random_llama(53), int8=True)
    assert "rounding to int8" in capsys.readouterr().err
