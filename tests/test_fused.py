"""The fused engine against the slow, obvious one. tests/test_hub.py does the same for the Llama family."""

import itertools
import os
import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT, SHAPES, complete, generator_for, random_llama, random_model, script, toy_tokenizer

from config import PRESETS, SampleConfig, UserError
from decoding.probabilities import filtered
from decoding.randomness import Randomness, SharedNoise

pytest.importorskip("numba")
pytestmark = pytest.mark.slow

from engines import kernels  # noqa: E402
from engines.fused_deepseek import FusedDeepSeek  # noqa: E402
from engines.fused_mtp import FusedMTPDrafter  # noqa: E402
from engines.sampling import FastRandomness, FastSharedNoise, fast_filter  # noqa: E402


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_product_at_sizes_that_fit_no_tile(dtype):
    for rows, width in [(1, 1), (4, 8), (7, 13), (16, 21), (5, 64), (1031, 259), (9, 8200)]:
        w = (torch.randn(rows, width) / width**0.5).to(dtype)
        for tokens in [*range(10), 29]:
            x = torch.randn(tokens, width)
            product = kernels.wide_linear(x.numpy(), kernels.as_weights(w))
            np.testing.assert_allclose(product, x.double() @ w.double().T, atol=5e-5)


def test_blending_at_widths_that_fit_no_tile():
    for width, lines in itertools.product((3, 16, 32, 59, 64, 96, 131), range(1, 8)):
        shares, rows, out = torch.randn(lines, 7), torch.randn(9, width + 2), np.full((lines, width), np.nan, "f")
        kernels.blend(shares.numpy(), rows.numpy(), out)
        np.testing.assert_allclose(out, shares @ rows[:7, :width], atol=1e-5)


def test_the_product_with_rounded_weights():
    for rows, width in [(1, 1), (7, 13), (5, 128), (8, 205), (1031, 259)]:
        w = torch.randn(rows, width) * torch.logspace(-3, 3, rows)[:, None] * torch.logspace(1, -1, width)
        w[rows // 2], w[0, 64:128] = 0, 0
        steps = [group.abs().amax(1, keepdim=True).clamp_min(1e-20) / 127 for group in w.split(64, 1)]
        rounded = torch.cat(
            [(group / step).round() * step for group, step in zip(w.split(64, 1), steps, strict=True)], 1
        )
        for tokens in range(1, 10):
            x = torch.randn(tokens, width)
            product = torch.from_numpy(kernels.wide_linear(x.numpy(), kernels.as_int8(w)))
            torch.testing.assert_close(product / steps[0].T, x @ rounded.T / steps[0].T, atol=0.01, rtol=0)


@pytest.mark.parametrize("family", ["ours", "llama"])
def test_a_quantised_model_is_close_says_so_and_speculates_exactly(family, capsys):
    model = random_llama(53) if family == "llama" else random_model(SHAPES["odd"], n_experts=2).bfloat16().float()
    generator, tokens = (
        generator_for(model, toy_tokenizer(*"abcdefg"), engine=None, quantize="int8"),
        torch.randint(53, (1, 30)),
    )
    assert "slightly different model" in capsys.readouterr().err
    exact, rounded = (
        model.forward_trunk(tokens)[1],
        generator.model.forward_trunk(tokens, generator.model.new_cache(30))[1],
    )
    assert 1e-3 < (rounded - exact).norm() / exact.norm() < 0.05
    request = {"prompt": [1, 2, 1, 2], "ignore_eos": True}
    assert (
        complete(generator, verify="match", draft_length=3, **request)["ids"] == complete(generator, **request)["ids"]
    )


@pytest.mark.parametrize("ends", [(-300, 40), (-900, -200), (900, 200)])
def test_softmax_over_a_wide_range(ends):
    scores = np.linspace(*ends, 999, dtype=np.float32)
    expected = torch.tensor(scores[:990]).softmax(0).tolist() + [0] * 9
    kernels.softmax(scores, 990, np.float32(1))
    np.testing.assert_allclose(scores, expected, rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("shape", [*SHAPES, "mini"])
def test_logits_equal_the_torch_engines(shape, narrow, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    model = random_model(SHAPES.get(shape, PRESETS["mini"][0]), n_layers=2)
    if narrow:
        model.bfloat16().float()
    fused, tokens = FusedDeepSeek(model), torch.randint(53, (1, 47))
    assert fused.weights.head.itemsize == (2 if narrow else 4)
    parts = [11, 1, 2, 3, 4, 5, 6, 7, 8]

    def check(steps, expected):
        torch.testing.assert_close(
            tuple(torch.cat(x, dim=1) for x in zip(*steps, strict=True)), expected, atol=1e-4, rtol=0
        )

    cache, (hidden, logits) = fused.new_cache(47), model.forward_trunk(tokens)
    check([fused.forward_trunk(part, cache) for part in tokens.split(parts, 1)], (hidden, logits))
    for depth in range(model.cfg.n_mtp):
        cache, pairs = fused.new_cache(47, mtp=True), zip(hidden.split(parts, 1), tokens.split(parts, 1), strict=True)
        check(
            [fused.mtp_forward(*pair, cache, depth) for pair in pairs], model.mtp_forward(hidden, tokens, depth=depth)
        )


def test_the_fast_filter_equals_the_plain_one():
    rng = np.random.default_rng(0)
    for _ in range(2000):
        scores = rng.normal(0, rng.choice([0.1, 3, 300]), rng.choice([3, 60, 700])).round(
            rng.choice([0, 9])
        )  # with ties
        scores[1:][rng.random(len(scores) - 1) < rng.choice([0, 0.9])] = -np.inf
        cfg = SampleConfig(
            temperature=float(rng.choice([1e-40, 0.7, 2])), top_k=int(rng.choice([1, 2, 50, 256])),
            top_p=float(rng.choice([1e-9, rng.random(), 1])), min_p=float(rng.choice([0, rng.random(), 1])),
        )  # fmt: skip
        scores = scores.astype(rng.choice([np.float32, np.float64]))
        np.testing.assert_allclose(fast_filter(scores, cfg), filtered(scores, cfg), rtol=1e-12, atol=1e-300)
    for broken in ([0, np.nan], [np.inf, 0], [-np.inf, -np.inf]):
        assert fast_filter(np.array(broken), SampleConfig()) is None


@pytest.mark.parametrize("kinds", [(Randomness, FastRandomness), (SharedNoise, FastSharedNoise)])
def test_the_fast_draws_equal_the_plain_ones(kinds):
    rng, (plain, fast) = np.random.default_rng(0), (kind(2**64 - 1, 3) for kind in kinds)
    for position in range(3000):
        weights = rng.random(size := rng.choice([1, 5, 32, 700])) ** 4 * (rng.random(size) < rng.choice([0.03, 1]))
        weights[rng.integers(size)] = 0.1
        assert fast.choose(weights, position) == plain.choose(weights, position)


def test_the_engines_own_mtp_drafter_is_the_one_used():
    generator = generator_for(random_model(SHAPES["odd"]), toy_tokenizer("a"), engine="fused")
    assert isinstance(generator.drafter("mtp", 8), FusedMTPDrafter)


def test_nothing_is_read_or_written_out_of_bounds():
    fused = FusedDeepSeek(random_model(SHAPES["odd"]))
    with pytest.raises(UserError, match="do not fit"):
        fused.forward_trunk(torch.zeros(1, 5, dtype=torch.long), fused.new_cache(4))
    with pytest.raises(UserError, match="taps must be"):
        fused.forward_trunk(torch.tensor([[1]]), fused.new_cache(4), taps=(3,))
    with pytest.raises(UserError, match="states of one sequence"):
        fused.with_logits(torch.zeros(1, 1, 99), 1)
    with pytest.raises(IndexError):
        fused.forward_trunk(torch.tensor([[53]]), fused.new_cache(4))


def test_it_compiles_once_even_in_a_folder_it_cannot_write_to_and_threads_change_nothing(tmp_path):
    copy = shutil.copytree(
        ROOT, tmp_path / "copy", ignore=shutil.ignore_patterns(".*", "__pycache__", "runs", "checkpoints")
    )
    (copy / "engines" / "__pycache__").touch()  # a file in the folder's place stops even root
    env = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "NUMBA_CACHE_DIR": ""}
    first, second = (
        script(copy / "generate.py", "--spec", "--device", "cpu", env=env | {"OMP_NUM_THREADS": threads})
        for threads in ("1", str(os.cpu_count()))
    )
    assert "fused engine on cpu" in second.stderr and first.stdout == second.stdout
    assert "compiling" in first.stderr and "compiling" not in second.stderr
