"""Tokens a second with 1 to 32 requests at once, with and without a drafter, beside llama-batched-bench.

    python -m benchmarks.many --ckpt HuggingFaceTB/SmolLM2-1.7B-Instruct --quantize int8 --llama-cpp build/bin

The prompts are GSM8K's, answered greedily. The clock runs from when all have been read until the first answer ends,
so that every pass has the same number of requests in it.
"""

import statistics
import time
from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from support.cli import Flags, run_script

from benchmarks.llama_cpp import PeerConfig, load_both
from benchmarks.speed import SAMPLING, Lap, Prompt, SpeedConfig, load_prompts, total
from config import LoadConfig, Settings, option
from generate import Generator
from support.console import need
from training.plot import save_figure
from workshop.runtime.scheduler import Scheduler

FEWEST_PROMPTS = 8  # fewer requests than this are timed on several groups of prompts


@dataclass(frozen=True)
class ManyConfig(Settings):
    """What to decode."""

    draft: str | None = option(None, "also time this drafter")
    requests: tuple[int, ...] = option((), "the numbers of requests to try (default: 1 2 4 8 16 32)", nargs="+")
    max_new_tokens: int = option(48, "for each request", min=4)
    data_dir: str = option("data", "as for evaluate.py")
    chart: str | None = option(None, "draw the rates in this PNG file")


def decode(generator: Generator, prompts: list[Prompt], draft: str | None, max_new_tokens: int) -> Lap:
    sampling = replace(SAMPLING, max_new_tokens=max_new_tokens, temperature=0, ignore_eos=True)
    requests = [generator.request(prompt.ids, draft=draft, **asdict(sampling)) for prompt in prompts]
    for request in requests:  # each reads its prompt and makes its first round before the clock starts
        alone = Scheduler(generator.target_engine)
        alone.add(request)
        while not request.completion.ids:
            alone.step()
    scheduler = Scheduler(generator.target_engine)
    for request in requests:
        scheduler.add(request)
    before = sum(len(request.completion.ids) for request in requests)
    began = time.perf_counter()
    while len(scheduler.running) == len(requests):
        scheduler.step()
    seconds = time.perf_counter() - began
    return Lap(sum(len(request.completion.ids) for request in requests) - before, 0, seconds)


def draw(rates: dict[str, list[float]], counts: tuple[int, ...], path: Path) -> None:
    figure = need("matplotlib.figure", "plot", "--chart").Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for name in rates:
        axes.plot(counts, rates[name], marker="o", label=name)
    axes.set_xscale("log", base=2)
    axes.set_xticks(counts, map(str, counts))
    axes.set(xlabel="requests at once", ylabel="tokens a second, of all together", ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    save_figure(figure, path)


def main(argv: list[str] | None = None) -> None:
    flags = Flags(__doc__, ManyConfig, LoadConfig, PeerConfig, argv=argv)
    cfg = flags.build(ManyConfig)
    generator, peer = load_both(flags)
    counts = cfg.requests or (1, 2, 4, 8, 16, 32)
    drafts = {"ours": None, "ours, with the drafter": cfg.draft} if cfg.draft else {"ours": None}
    rates: dict[str, list[float]] = defaultdict(list)
    print("| requests | decoder | tokens/s |")
    for count in counts:
        questions = SpeedConfig(num_samples=max(count, FEWEST_PROMPTS), data_dir=cfg.data_dir)
        prompts = load_prompts("gsm8k", questions, generator.tokenizer)
        laps = defaultdict(list)
        for first in range(0, len(prompts) - count + 1, count):
            for name, draft in drafts.items():  # by turns, as the machine's speed may drift
                laps[name].append(decode(generator, prompts[first : first + count], draft, cfg.max_new_tokens))
        for name in laps:
            rates[name].append(total(laps[name]).decoding_rate)
        if peer:
            length = round(statistics.mean(len(prompt.ids) for prompt in prompts))
            context = count * (length + cfg.max_new_tokens + 256)
            rates[peer.name].append(peer.batched_rates(count, length, cfg.max_new_tokens, context)[1])
        for name in rates:
            print(f"| {count} | {name} | {rates[name][-1]:.1f} |", flush=True)
    if cfg.chart:
        draw(rates, counts, Path(cfg.chart))


if __name__ == "__main__":
    run_script(main)
