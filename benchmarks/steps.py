"""What a forward step costs at 1 to 32 tokens, beside the machine's limits and the cost model.

python -m benchmarks.steps --engine fused
python -m benchmarks.steps --ckpt HuggingFaceTB/SmolLM2-1.7B-Instruct
"""

import statistics
from collections.abc import Callable
from dataclasses import asdict
from functools import partial

from support.cli import Flags, run_script

import torch

from benchmarks.timing import memory_bandwidth, seconds
from config import LoadConfig, SampleConfig
from decoding.history import History
from decoding.probabilities import probabilities
from generate import Generator

CONTEXT, CAPACITY = 96, 128


def weight_width(generator: Generator) -> int:
    """Bytes that the engine reads for each weight."""
    if generator.target_engine.name != "fused" and isinstance(generator.target_model, torch.nn.Module):
        return 4
    return max(generator.checkpoint["model"].values(), key=torch.numel).itemsize


def report(generator: Generator, width: int | None = None) -> None:
    model, cfg = generator.target_engine, generator.target_engine.cfg
    # Real text, so that tokens go to different experts as they do in use.
    tokens = generator.tokenizer.encode("Once upon a time, a little girl found a red ball in the park. " * 40)
    cache, history = model.new_cache(CAPACITY), History(tokens, CAPACITY, SampleConfig(), generator.tokenizer)
    hidden = list(model.step(tokens[:CONTEXT], cache, 0).hidden[0])

    def trunk(count: int) -> None:
        cache.length = CONTEXT
        for row in model.step(tokens[CONTEXT : CONTEXT + count], cache, count, top=history.top).logits:
            probabilities(row, history)

    def draft() -> None:
        mtp_cache.length = CONTEXT - 1
        probabilities(model.mtp_step(hidden[-1:], tokens[:1], mtp_cache, 0, history.top).logits[0], history)

    jobs: dict[str, tuple[Callable[[], None], float]] = {
        f"{count} tokens": (partial(trunk, count), model.cost(count)) for count in (1, 2, 3, 4, 5, 6, 8, 16, 32)
    }
    if cfg.n_mtp:
        mtp_cache = model.new_cache(CAPACITY, mtp=True)
        model.mtp_step(hidden, tokens[1 : CONTEXT + 1], mtp_cache, 0)
        jobs["MTP draft"] = draft, model.cost(1, mtp=True)
    repeats, bandwidths, laps = max(3, min(70, int(0.2 / seconds(partial(trunk, 1))))), [], []
    for _ in range(3):  # by turns, as the machine's speed may drift
        bandwidths.append(memory_bandwidth(generator.device))
        laps += [[seconds(job) for job, _ in jobs.values()] for _ in range(repeats)]
    times = [statistics.median(column) for column in zip(*laps, strict=True)]

    print(f"\n{generator.target_engine.name} engine, on {CONTEXT} cached tokens, with sampling\n")
    print("| step | ms | over 1 token | cost model, over 1 token |\n" + "| --- " * 4 + "|")
    for (name, (_, cost)), time in zip(jobs.items(), times, strict=True):
        print(f"| {name} | {time * 1e3:.3f} | {time / times[0]:.2f} | {cost / model.cost(1):.2f} |")
    weights = cfg.n_layers * cfg.active_weights_per_layer + cfg.vocab_size * cfg.dim
    bandwidth = statistics.median(bandwidths)
    share = weights * (width or weight_width(generator)) / times[0] / bandwidth
    print(f"\nmemory gives {bandwidth / 1e9:.1f} GB/s; one token reads weights at {share:.0%} of that")


def main() -> None:
    load = Flags(__doc__, LoadConfig).build(LoadConfig)
    report(Generator.load(**asdict(load) | {"ckpt": load.ckpt or "bundled"}), 1 if load.quantize else None)


if __name__ == "__main__":
    run_script(main)
