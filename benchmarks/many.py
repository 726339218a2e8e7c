"""Tokens a second with 1 to 32 requests at once, with and without a drafter, beside llama-batched-bench.

    python -m benchmarks.many --ckpt HuggingFaceTB/SmolLM2-1.7B-Instruct --draft HuggingFaceTB/SmolLM2-135M-Instruct \\
        --quantize int8 --llama-cpp build/bin --gguf SmolLM2-1.7B-Instruct-Q4_K_M.gguf --chart docs/many.png

The prompts are GSM8K's, answered greedily. The clock runs from when all have been read until the first answer ends,
so that every pass has the same number of requests in it.
"""

import statistics
import time
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from support.cli import Flags, run_script

import torch

from benchmarks.llama_programs import LlamaCpp
from config import LoadConfig, Settings, option, require
from dataio.prompts import tokenise_prompt
from generate import Generator
from support.console import need
from training.plot import save_figure
from workshop.evaluation.prompt_sets import load_questions, request_for
from workshop.runtime.scheduler import Scheduler

PLAIN, DRAFTED, PEER = "ours", "ours, with the drafter", "llama.cpp"


@dataclass(frozen=True)
class ManyConfig(Settings):
    """The experiment."""

    draft: str | None = option(None, "as for generate.py")
    requests: tuple[int, ...] = option((), "the numbers of requests to try (default: 1 2 4 8 16 32)", nargs="+")
    fewest_prompts: int = option(8, "a smaller number of requests is run on several groups of prompts", min=1)
    max_new_tokens: int = option(48, "for each request", min=4)
    data_dir: str = option("data", "as for evaluate.py")
    llama_cpp: str | None = option(None, "the folder with llama-batched-bench")
    gguf: str | None = option(None, "its model")
    chart: str | None = option(None, "where to draw the rates")


def decoding(generator: Generator, prompts: list[list[int]], **options: Any) -> tuple[int, float]:
    """Tokens and seconds, after each request has read its prompt and made its first round."""
    requests = [generator.request(prompt, temperature=0, ignore_eos=True, **options) for prompt in prompts]
    for request in requests:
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
    return sum(len(request.completion.ids) for request in requests) - before, time.perf_counter() - began


def peer_rate(cfg: ManyConfig, count: int, prompt_tokens: int) -> float:
    context = count * (prompt_tokens + cfg.max_new_tokens + 256)
    llama = LlamaCpp(Path(str(cfg.llama_cpp)))
    return llama.batched_rates(cfg.gguf, torch.get_num_threads(), context, prompt_tokens, cfg.max_new_tokens, count)[1]


def draw(rates: dict[str, dict[int, float]], path: str) -> None:
    figure = need("matplotlib.figure", "plot", "--chart").Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, by_count in rates.items():
        axes.plot(list(by_count), list(by_count.values()), marker="o", label=name)
    axes.set_xscale("log", base=2)
    axes.set_xticks(list(rates[PLAIN]), map(str, rates[PLAIN]))
    axes.set(xlabel="requests at once", ylabel="tokens a second, of all together", ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    save_figure(figure, Path(path))


def main(argv: list[str] | None = None) -> None:
    flags = Flags(__doc__, ManyConfig, LoadConfig, argv=argv)
    cfg = flags.build(ManyConfig)
    load = flags.build(LoadConfig)
    require(bool(cfg.llama_cpp) == bool(cfg.gguf), "give --llama-cpp and --gguf together")
    counts = cfg.requests or (1, 2, 4, 8, 16, 32)
    generator = Generator.load(**asdict(load) | {"ckpt": load.ckpt or "bundled"})
    questions = load_questions("gsm8k", Path(cfg.data_dir))[: max(cfg.fewest_prompts, *counts)]
    chat = bool(generator.tokenizer.chat_template)
    prompts = [tokenise_prompt(request_for("gsm8k", each.turns, [], chat), generator.tokenizer) for each in questions]
    ways: dict[str, dict[str, Any]] = {PLAIN: {}} | ({DRAFTED: {"draft": cfg.draft}} if cfg.draft else {})

    rates: dict[str, dict[int, float]] = defaultdict(dict)
    print("| requests | " + " | ".join([*ways, *[PEER] * bool(cfg.gguf)]) + " | ours over one at a time |")
    for count in counts:
        laps = defaultdict(list)
        for first in range(0, max(count, cfg.fewest_prompts) - count + 1, count):
            for name, options in ways.items():  # by turns, as the machine's speed may drift
                group = prompts[first : first + count]
                laps[name].append(decoding(generator, group, max_new_tokens=cfg.max_new_tokens, **options))
        for name, each in laps.items():
            rates[name][count] = sum(tokens for tokens, _ in each) / sum(seconds for _, seconds in each)
        if cfg.gguf:
            length = round(statistics.mean(map(len, prompts[: max(count, cfg.fewest_prompts)])))
            rates[PEER][count] = peer_rate(cfg, count, length)
        cells = [f"{by_count[count]:.1f}" for by_count in rates.values()]
        print(f"| {count} | {' | '.join(cells)} | {rates[PLAIN][count] / rates[PLAIN][counts[0]]:.2f} |", flush=True)
    if cfg.chart:
        draw(rates, cfg.chart)


if __name__ == "__main__":
    run_script(main)
