"""What a pass of 1 to 32 tokens costs, beside the engine's own estimate and the memory's rate.

python -m benchmarks.steps --ckpt HuggingFaceTB/SmolLM2-1.7B-Instruct --quantize int8
"""

import statistics
from collections.abc import Callable
from functools import partial
from timeit import repeat, timeit

from support.cli import Flags, run_script

import torch

from benchmarks.speed import SAMPLING
from config import LoadConfig
from decoding.costs import step_size
from decoding.history import History
from decoding.probabilities import probabilities
from generate import Generator
from workshop.models.loading import default_model

CONTEXT = 96
CAPACITY = 128


def memory_rate(device: torch.device) -> float:
    """Bytes read a second from an array far larger than the caches, by the better of two reductions."""
    data = torch.ones(2**28, device=device)
    threads = torch.get_num_threads()
    rows = data.view(2 if len(data) % threads else threads, -1)
    reductions = (lambda: data.sum().item(), lambda: rows.amax(1).tolist())
    return data.nbytes / min(statistics.median(repeat(work, number=1, repeat=6)[1:]) for work in reductions)


def bytes_per_weight(generator: Generator) -> int:
    """The kernels read the weights of model.py as they were stored."""
    engine = generator.target_engine
    if engine.name == "fused" and engine.precision == torch.float32:
        return max(generator.checkpoint["model"].values(), key=torch.numel).itemsize
    return engine.precision.itemsize


def jobs_of(generator: Generator) -> dict[str, tuple[Callable[[], None], float]]:
    """Each kind of pass, with the sampling from its logits, and the engine's estimate of its cost."""
    engine = generator.target_engine
    # Real text, so that tokens go to different experts as they do in use.
    tokens = generator.tokenizer.encode("Once upon a time, a little girl found a red ball in the park. " * 40)
    history = History(tokens, CAPACITY, SAMPLING, generator.tokenizer)
    cache = engine.new_cache(CAPACITY)
    hidden = list(engine.step(tokens[:CONTEXT], cache, 0).hidden[0])

    def trunk(count: int) -> None:
        cache.length = CONTEXT
        for row in engine.step(tokens[CONTEXT : CONTEXT + count], cache, count, top=history.top).logits:
            probabilities(row, history)

    def draft() -> None:
        mtp_cache.length = CONTEXT - 1
        probabilities(engine.mtp_step(hidden[-1:], tokens[:1], mtp_cache, 0, history.top).logits[0], history)

    jobs: dict[str, tuple[Callable[[], None], float]] = {
        f"{count} token(s)": (partial(trunk, count), engine.cost(count)) for count in (1, 2, 3, 4, 5, 6, 8, 16, 32)
    }
    if engine.cfg.n_mtp:
        mtp_cache = engine.new_cache(CAPACITY, mtp=True)
        engine.mtp_step(hidden, tokens[1 : CONTEXT + 1], mtp_cache, 0)
        jobs["MTP draft"] = draft, engine.cost(1, mtp=True)
    return jobs


def main(argv: list[str] | None = None) -> None:
    generator = Generator.load(**{"ckpt": default_model()} | Flags(__doc__, LoadConfig, argv=argv).given(LoadConfig))
    jobs = jobs_of(generator)
    plain_step, plain_estimate = jobs["1 token(s)"]
    repeats = max(3, min(70, int(0.2 / timeit(plain_step, number=1))))
    rates = []
    laps = []
    for _ in range(3):  # by turns, as the machine's speed may drift
        rates.append(memory_rate(generator.device))
        laps += [[timeit(job, number=1) for job, _ in jobs.values()] for _ in range(repeats)]
    times = [statistics.median(column) for column in zip(*laps, strict=True)]

    print(f"| pass, on the {generator.target_engine.name} engine | ms | in plain steps | the engine's estimate |")
    for (name, (_, estimate)), seconds in zip(jobs.items(), times, strict=True):
        print(f"| {name} | {seconds * 1e3:.3f} | {seconds / times[0]:.2f} | {estimate / plain_estimate:.2f} |")
    _, weights = step_size(generator.target_engine.cfg)
    rate = statistics.median(rates)
    share = weights * bytes_per_weight(generator) / times[0] / rate
    print(f"\nmemory gives {rate / 1e9:.1f} GB/s; a plain step reads weights at {share:.0%} of that")


if __name__ == "__main__":
    run_script(main)
