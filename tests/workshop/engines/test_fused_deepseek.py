"""The fused engine against the slow, obvious one."""

import copy
import hashlib
import itertools
import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from config import PRESETS, SampleConfig, UserError
from dataio import checkpoint
from dataio.tokenizer import load_tokenizer
from decoding.engine import Candidates
from decoding.probabilities import filtered, softmax_filtered
from workshop.checking.toys import toy_tokenizer

from helpers import warm
from helpers.common import (
    ROOT,
    SHAPES,
    complete,
    copy_of_the_source,
    from_python,
    generator_for,
    random_llama,
    random_model,
)

pytest.importorskip("numba")
pytestmark = pytest.mark.slow

from workshop.engines.fused import base as fused
from workshop.engines.fused import (
    int8,
    jit,
    kernels,
    simd,
    threads,
)
from workshop.engines.fused.deepseek import FusedDeepSeek


def product(x, w, rows):
    out = np.full((len(x), rows), np.nan, "f")
    fused.head_step(x.numpy(), w, out, 0, fused.NO_TOKENS, fused.NO_LOGITS)
    return torch.from_numpy(out)


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    threads.wake_workers()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_product_at_sizes_that_fit_no_tile(dtype):
    for rows, width in [(1, 1), (4, 8), (7, 13), (16, 21), (5, 64), (1031, 259), (9, 8200)]:
        w = (torch.randn(rows, width) / width**0.5).to(dtype)
        for tokens in [*range(10), 29]:
            x = torch.randn(tokens, width)
            np.testing.assert_allclose(product(x, simd.as_weights(w), rows), x.double() @ w.double().T, atol=5e-5)


def test_blending_at_widths_that_fit_no_tile():
    blend = from_python(kernels.blend)
    for width, lines in itertools.product((3, 16, 32, 59, 64, 96, 131), range(1, 8)):
        shares, rows, out = torch.randn(lines, 7), torch.randn(9, width + 2), np.full((lines, width), np.nan, "f")
        blend(shares.numpy(), 7, rows.numpy(), out)
        np.testing.assert_allclose(out, shares @ rows[:7, :width], atol=1e-5)


HADAMARD = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(int8.GROUP)] for i in range(int8.GROUP)])


def on_a_grid(rows, groups):
    """Numbers that int8 holds exactly once transformed, with both extremes, and scales that differ by group."""
    whole = torch.randint(-37, 38, (rows, groups, int8.GROUP)).float()  # which keeps the strands short enough
    largest = torch.randint(int8.GROUP, (rows, groups, 1))
    whole.scatter_(2, largest, 127 * torch.randn(rows, groups, 1).sign())
    whole.scatter_(2, largest ^ 1, 0)  # a pair's sum must fit too
    return (whole * 2.0 ** torch.randint(-4, 4, (rows, groups, 1)) @ HADAMARD).flatten(1)


def check_the_largest_sums():
    """A vector times itself, or minus itself, fills the sums of 16 bits. An overflow would change a sign."""
    few = torch.rand(600, int8.GROUP) < torch.rand(600, 1)
    few[:, 0] = True
    shapes = torch.cat([torch.ones(200, int8.GROUP), torch.randn(200, int8.GROUP).sign(), torch.randn(200, int8.GROUP)])
    x = F.normalize(shapes * few @ HADAMARD)
    for sign in (1, -1):
        np.testing.assert_allclose(product(x, int8.as_int8(sign * x), len(x)), sign * x @ x.T, atol=0.03)


def check_the_integer_product():
    torch.manual_seed(0)
    for rows, groups in [(1, 1), (7, 1), (16, 2), (33, 3), (1031, 5)]:
        w = on_a_grid(rows, groups)
        w[rows // 2] = 0
        for tokens in (*range(1, 10), 50):
            x = on_a_grid(tokens, groups)
            error = product(x, int8.as_int8(w), rows) - x.double() @ w.double().T
            assert (error.abs() <= 1e-6 * (x.abs() @ w.abs().T)).all()
    spikes = torch.eye(int8.GROUP)[:2] * torch.tensor([[1.0], [-1.0]])[:, None]
    spikes = spikes.flatten(0, 1)  # which become the largest pairs, of each sign, against the largest weights
    np.testing.assert_allclose(product(spikes, int8.as_int8(spikes), 4), spikes @ spikes.T, atol=0.02)
    check_the_largest_sums()
    x, w = torch.randn(9, 205), torch.randn(40, 205)
    x[:, ::50], w[:, ::50] = 30 * x[:, ::50], 0  # outliers, which would cost 9% without the transform
    block = product(x, int8.as_int8(w), 40)
    assert 1e-3 < (block - x @ w.T).norm() / block.norm() < 0.05
    for size in range(1, 5):
        assert torch.equal(block, torch.cat([product(part, int8.as_int8(w), 40) for part in x.split(size)]))
    x[3, 70] = torch.nan
    assert product(x, int8.as_int8(w), 40).isnan().all(1).tolist() == [i == 3 for i in range(9)]
    return hashlib.sha256(block.numpy().tobytes()).hexdigest()


@pytest.mark.parametrize("without", ["vnni", "avx512|vnni", "avx512", "avx512|vnni|avx2|dotprod"])
def test_the_integer_product_is_the_same_to_the_bit_in_every_instruction_set(without):
    """Each case hides some of this CPU's features from the compiler. The last leaves only the portable path."""
    from numba.core.codegen import get_host_cpu_features

    features = re.sub(rf"\+(?=[^,]*({without}))", "-", get_host_cpu_features())
    code = "import llvmlite.binding as b\n"
    if without == "avx512|vnni":  # as a Zen 3 has it, which also reads the weights in another order
        code += "b.get_host_cpu_name = lambda: 'znver3'\n"
    code += "import test_fused_deepseek as t, workshop.engines.fused.integer_simd as s\n"
    code += "print(t.check_the_integer_product(), s.multiply_add)"
    env = os.environ | {"NUMBA_CPU_FEATURES": features, "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert result.stdout.startswith(check_the_integer_product()), result.stderr
    assert ("portable" in result.stdout) or "avx2" not in without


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
        generator.target_engine.forward_trunk(tokens, generator.target_engine.new_cache(30))[1],
    )
    assert 1e-3 < (rounded - exact).norm() / exact.norm() < 0.06
    request = {"prompt": [1, 2, 1, 2], "ignore_eos": True}
    meta = complete(generator, verify="match", draft_length=3, **request)
    assert meta["accepted"] and meta["ids"] == complete(generator, **request)["ids"]


@pytest.mark.parametrize("ends", [(-300, 40), (-900, -200), (900, 200)])
def test_softmax_over_a_wide_range(ends):
    scores = np.linspace(*ends, 999, dtype=np.float32)
    expected = torch.tensor(scores[:990]).softmax(0).tolist() + [0] * 9
    from_python(kernels.softmax)(scores, 990, np.float32(1))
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


def narrowed(logits, k):
    """Through the head's kernel, as the product of 1 with a matrix of one column."""
    tokens, best = np.empty((1, k), np.int64), np.empty((1, k))
    fused.head_step(
        np.ones((1, 1), "f"), logits[:, None].copy(), np.empty((1, len(logits)), "f"), len(logits), tokens, best
    )
    return Candidates(tokens[0], best[0])


def test_narrowed_rows_give_the_same_distribution_to_the_bit():
    rng = np.random.default_rng(0)
    for _ in range(2000):
        scores = rng.normal(0, rng.choice([0.1, 3, 300]), rng.choice([3, 60, 700, 5000]))
        scores = scores.round(rng.choice([0, 9])).astype("f")  # with ties
        scores[1:][rng.random(len(scores) - 1) < rng.choice([0, 0.9])] = -np.inf
        k = min(len(scores) - 1, int(rng.choice([1, 2, 50, 256])))
        cfg = SampleConfig(
            temperature=float(rng.choice([0, 1e-40, 0.7, 2])), top_k=k,
            top_p=float(rng.choice([1e-9, rng.random(), 1])), min_p=float(rng.choice([0, rng.random(), 1])),
        )  # fmt: skip
        assert np.array_equal(softmax_filtered(narrowed(scores, cfg.top_k), cfg, len(scores)), filtered(scores, cfg))
    for broken in ([0, np.nan], [0, -np.nan], [0, np.inf], [-np.inf, -np.inf]):
        with pytest.raises(UserError, match="NaN or infinite"):
            softmax_filtered(narrowed(np.array(broken, "f"), 1), SampleConfig(), 2)


def test_python_threads_may_share_an_engine():
    generator = generator_for(random_model(PRESETS["mini"][0], n_layers=2), toy_tokenizer(*"abcdefg"), engine="fused")

    def ids(sample):
        return complete(generator, [1, 2, 3], sample, draft_length=3, max_new_tokens=60, ignore_eos=True)["ids"]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(ids, range(9))) == list(map(ids, range(9)))


def test_threads_that_contend_for_the_workers_get_their_own_logits_and_start_no_layer_of_numbas():
    """Numba's workqueue layer, which is all that some machines have, aborts when two threads use it at once."""
    engine = FusedDeepSeek(random_model(PRESETS["mini"][0], n_layers=2))
    starting = threading.Barrier(2)
    spans = []

    def logits(token):
        began = time.perf_counter()
        rows = engine.step([token] * 8, engine.new_cache(8), 8).logits
        spans.append((began, time.perf_counter()))
        return rows

    def always_as_alone(token, alone):
        starting.wait()
        return all(np.array_equal(logits(token), alone) for _ in range(300))

    alone = [logits(1), logits(2)]
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(always_as_alone, [1, 2], alone))
    assert any(later[0] < earlier[1] for earlier, later in itertools.pairwise(sorted(spans)))  # they did overlap
    with pytest.raises(ValueError, match="not initialized"):
        jit.numba.threading_layer()


def test_a_copy_of_an_engine_has_its_own_weights():
    engine = FusedDeepSeek(random_model(SHAPES["odd"]))
    expected, twin = engine.step([1, 2], engine.new_cache(2), 2).logits, copy.deepcopy(engine)
    engine.weights.attention.out[:] = 0
    assert np.array_equal(twin.step([1, 2], twin.new_cache(2), 2).logits, expected)


def test_a_thread_may_decode_after_the_main_one_has_ended():
    code = (
        "import threading, generate; g = generate.Generator.load(device='cpu'); main = threading.main_thread();"
        "decode = lambda: print(g.stream('a', max_new_tokens=3).finish()['tokens']);"
        "threading.Thread(target=lambda: main.join() or decode()).start()"
    )
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert result.stdout == "3\n", result.stderr


def test_a_step_does_not_wait_for_a_worker_that_never_gets_a_core(monkeypatch):
    generator = generator_for(random_model(PRESETS["mini"][0], n_layers=2), toy_tokenizer(*"abcdefg"), engine="fused")
    expected = complete(generator, [1, 2, 3], draft_length=3, max_new_tokens=30)["ids"]
    wait(list(threads.AWAKE))
    monkeypatch.setattr(threads, "AWAKE", set())
    monkeypatch.setattr(threads.WORKERS, "submit", lambda *work: Future())
    assert complete(generator, [1, 2, 3], draft_length=3, max_new_tokens=30)["ids"] == expected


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


def test_a_small_job_never_waits_for_kernels_and_uses_them_once_they_are_cached_or_mended(tmp_path):
    """In a folder that cannot be written to, so that the user's cache folder must serve."""
    source = copy_of_the_source(tmp_path)
    (source / "workshop/engines/fused/__pycache__").touch()  # a file in the folder's place stops even root
    env = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "NUMBA_CACHE_DIR": ""}

    def run(flags="", threads=1, name="generate.py"):
        result = warm.run(
            source / name, "--spec", "--device", "cpu", *flags.split(), env=env | {"OMP_NUM_THREADS": str(threads)}
        )
        assert result.returncode == 0, result.stderr
        return result

    for small in (run("--max-new-tokens 1000000"), run("--num-samples 1 --max-new-tokens 9", name="evaluate.py")):
        assert "not compiled yet; add --engine fused once" in small.stderr and "compiling" not in small.stderr
    brief = run()
    long_job, later = run("--num-samples 100"), run("--num-samples 3", threads=os.cpu_count())
    assert "compiling" in long_job.stderr and "fused engine on cpu" in long_job.stderr
    assert "compiling" not in later.stderr and "fused engine on cpu" in later.stderr
    assert long_job.stdout.startswith(later.stdout)  # whatever the threads
    assert "torch engine on cpu" in brief.stderr and "--engine fused" not in brief.stderr
    assert run().stdout == brief.stdout  # a brief job stays on model.py

    for pattern in ("*head_step*.nbi", "*serve*.nbc"):
        next((tmp_path / "cache").rglob(pattern)).write_bytes(b"")
    small, mended, again = (run(f"--num-samples 3 {engine}") for engine in ("", "--engine fused", ""))
    assert "torch engine on cpu" in small.stderr and "compiling" in mended.stderr
    assert "fused engine on cpu" in again.stderr and later.stdout == mended.stdout == again.stdout

    # Float32 weights need other kernels, as a target and as a draft model.
    model = random_model(SHAPES["odd"], vocab_size=6144)
    checkpoint.write(checkpoint.pack(model, load_tokenizer("bundled"), "Hi", "nothing"), tmp_path / "wide.pt")
    assert "torch engine on cpu" in run("--ckpt wide.pt --num-samples 30").stderr
    drafted = run("--draft wide.pt --draft-length 2 --num-samples 3").stderr
    assert "torch engine for the drafter" in drafted and "fused engine on cpu" in drafted and "compiling" not in drafted
