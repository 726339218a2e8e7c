"""The fused engine against the slow, obvious one. tests/test_hub.py does the same for the Llama family."""

import os
import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT, SHAPES, random_model, script

from config import PRESETS, UserError

pytest.importorskip("numba")
pytestmark = pytest.mark.slow

from engines import kernels  # noqa: E402
from engines.fused_deepseek import FusedDeepSeek  # noqa: E402


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_product_at_sizes_that_fit_no_tile(dtype):
    for rows, width in [(1, 1), (4, 8), (7, 13), (16, 21), (5, 64), (1031, 259), (9, 8200)]:
        w = (torch.randn(rows, width) / width**0.5).to(dtype)
        for tokens in [*range(10), 29]:
            x = torch.randn(tokens, width)
            product = kernels.linear(x.numpy(), kernels.as_weights(w))
            np.testing.assert_allclose(product, x.double() @ w.double().T, atol=1e-5)


def test_softmax_over_a_wide_range():
    scores = np.linspace(-300, 40, 999, dtype=np.float32)
    expected = torch.tensor(scores[:990]).softmax(0).tolist() + [0] * 9
    kernels.softmax(scores, 990, np.float32(1))
    np.testing.assert_allclose(scores, expected, rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("shape", [*SHAPES, "mini"])
def test_logits_equal_the_torch_engines(shape, narrow):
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


def test_nothing_is_read_or_written_out_of_bounds():
    fused = FusedDeepSeek(random_model(SHAPES["odd"]))
    with pytest.raises(UserError, match="do not fit"):
        fused.forward_trunk(torch.zeros(1, 5, dtype=torch.long), fused.new_cache(4))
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
