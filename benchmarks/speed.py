"""Tokens a second, end to end, for our engines and for the peers: same weights, prompts and sampling.

    python -m benchmarks.speed --chart speed.png
    python -m benchmarks.speed --ckpt HuggingFaceTB/SmolLM2-1.7B-Instruct --draft HuggingFaceTB/SmolLM2-135M-Instruct \\
        --benchmarks gsm8k humaneval --num-samples 3 --temperature 0

The contestants take turns on each prompt, so that a machine whose speed drifts treats them alike.

"Of the limit" is the time that this machine's memory and arithmetic would need for plain decoding, over
the time taken. Speculation can pass 100%, and so can a model that fits in the CPU's cache.
"""

import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numba
import torch

import cli
from benchmarks import llama_gguf, peers, steps
from benchmarks.peers import Decoder
from benchmarks.timing import arithmetic_rate, memory_bandwidth, seconds
from config import SampleConfig, Settings, SpecConfig, option
from console import progress_bar
from dataio.loading import is_hugging_face
from dataio.prompts import tokenise_prompt
from decoding.pace import AutoPace, choose_pace, step_cost
from evaluation.prompt_sets import load_questions, request_for
from export import export
from generate import Generator
from training.plot import figure_class


@dataclass(frozen=True)
class SpeedConfig(Settings):
    """What to race."""

    ckpt: str = option("bundled", "one of our checkpoints, or a Hugging Face model of the Llama family")
    benchmarks: tuple[str, ...] = option((), "as for evaluate.py (default: stories)", nargs="+")
    num_samples: int = option(20, "prompts from each", min=1)
    data_dir: str = option("data", "where benchmark files are")
    peers: bool = option(True, "race transformers and llama.cpp too")
    skip: tuple[str, ...] = option((), "leave out the decoder of this name; repeatable")
    peer_dtype: str = option("float32", "what transformers computes in", choices=("float32", "bfloat16"))
    device: str = option("cpu", "on a GPU, the torch and compiled engines race transformers")
    steps: bool = option(True, "also time steps of 1 to 16 tokens, and reading a prompt of 512")
    chart: str | None = option(None, "draw the rates into this picture")


@dataclass
class Contestant:
    choices: list[tuple[int, Decoder]]  # by thread count, the fastest first once `tune` has run
    weight_bytes: float
    runs: list[tuple[int, int, float]] = field(default_factory=list)  # prompt tokens, new tokens, seconds
    forecasts: list[tuple[float, float]] = field(default_factory=list)  # modelled cost: plainly, and as it was run

    def time(self, prompt: list[int], cfg: SampleConfig, choice: int = 0) -> tuple[int, int, float]:
        threads, decode = self.choices[choice]
        with using(threads):
            began = time.perf_counter()
            return len(prompt), len(decode(prompt, cfg)), time.perf_counter() - began

    def tune(self, prompt: list[int]) -> None:
        """Also serves as the warm-up."""
        repeats, tokens = (5, 48) if len(self.choices) > 1 else (1, 2)
        trial, choices = SampleConfig(temperature=0, max_new_tokens=tokens), range(len(self.choices))
        laps = [[self.time(prompt[:8], trial, choice)[2] for choice in choices] for _ in range(repeats)]
        self.choices.insert(0, self.choices.pop(min(choices, key=lambda i: statistics.median(lap[i] for lap in laps))))

    @property
    def rate(self) -> float:
        return sum(run[1] for run in self.runs) / sum(run[2] for run in self.runs)


@contextmanager
def using(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    numba.set_num_threads(threads)
    torch.set_num_threads(threads)
    yield
    numba.set_num_threads(before)
    torch.set_num_threads(before)


def ours(generator: Generator, counts: list[int], weight_bytes: float, spec: SpecConfig | None = None) -> Contestant:
    entry, model, options = Contestant([], weight_bytes), generator.model, asdict(spec) if spec else {}
    pace = choose_pace("auto", model, generator.drafter(spec.draft, 2)) if spec else None

    def decode(prompt: list[int], cfg: SampleConfig) -> list[int]:
        completion = generator.stream(prompt, **asdict(cfg), **options)
        ids, reading = completion.finish()["ids"], step_cost(model, len(prompt), n_logits=0)
        if isinstance(pace, AutoPace) and all(drafted < len(pace.costs) for _, drafted, _ in completion.rounds):
            rounds = sum(pace.costs[drafted] for _, drafted, _ in completion.rounds)
            entry.forecasts.append((reading + len(ids) * step_cost(model, 1), reading + rounds))
        return ids

    entry.choices = [(threads, decode) for threads in counts]
    return entry


def contestants(cfg: SpeedConfig, spec: SpecConfig, first: Generator, folder: Path) -> dict[str, Contestant]:
    """A small model may be faster on one thread. A large one wants all the cores."""
    small, on_cpu, cores = not is_hugging_face(cfg.ckpt), first.device.type == "cpu", torch.get_num_threads()
    counts, width = sorted({1, cores}) if small and on_cpu else [cores], steps.weight_width(first)
    engines: list[tuple[str, float, dict[str, Any]]] = [(first.engine, width, {})]
    if not on_cpu:
        engines.append(("compiled", width, {"engine": "compiled"}))
    else:
        engines.append(("torch", 4, {"engine": "torch"}) if small else ("fused int8", 1, {"quantize": "int8"}))
    entries = {}
    for name, size, options in engines:
        if wanted := [mode for mode in ("plain", "--spec") if f"{name}, {mode}" not in cfg.skip]:
            generator = Generator(first.target, first.tokenizer, first.device, **options) if options else first
            for mode in wanted:
                entries[f"{name}, {mode}"] = ours(generator, counts, size, spec if mode == "--spec" else None)

    assists = spec.draft and is_hugging_face(spec.draft) and "transformers, assisted" not in cfg.skip
    if cfg.peers and (assists or "transformers" not in cfg.skip):
        if small:
            export(cfg.ckpt, "hf", folder / "hf")
        dtype = getattr(torch, cfg.peer_dtype)
        model = peers.load_transformers(str(folder / "hf") if small else cfg.ckpt, dtype).to(first.device)
        entries["transformers"] = Contestant([(n, peers.with_transformers(model)) for n in counts], dtype.itemsize)
        if assists:
            decode = peers.with_transformers(model, peers.load_transformers(str(spec.draft), dtype).to(first.device))
            entries["transformers, assisted"] = Contestant([(n, decode) for n in counts], dtype.itemsize)

    if cfg.peers and on_cpu and peers.HAS_LLAMA_CPP and (small or llama_gguf.can_write(first.target, first.tokenizer)):
        if small:
            export(cfg.ckpt, "gguf", source := folder / "F32.gguf")
        else:
            source = llama_gguf.write_f16(first.target, first.tokenizer, folder / "F16.gguf")
        kinds = {"F32": 4, "F16": 2} if small else {"F16": 2, "F16, lookup": 2, "Q8_0": 34 / 32}
        for name in [name for name in kinds if f"llama.cpp {name}" not in cfg.skip]:
            kind, _, lookup = name.partition(", ")
            path = source if kind == source.stem else peers.narrowed(source, kind)
            loaded = [(n, peers.load_llama_cpp(path, n, lookup=bool(lookup))) for n in counts]
            entries[f"llama.cpp {name}"] = Contestant([(n, peers.with_llama_cpp(m)) for n, m in loaded], kinds[name])
    return {name: entry for name, entry in entries.items() if name not in cfg.skip}


def table_rows(entries: dict[str, Contestant], shape: Any, bandwidth: float, arithmetic: float) -> Iterator[list[str]]:
    in_layers, in_head = shape.n_layers * shape.active_weights_per_layer, shape.vocab_size * shape.dim
    for name, entry in entries.items():
        each = [new / taken for _, new, taken in entry.runs]
        per_token = (in_layers + in_head) * entry.weight_bytes / bandwidth
        limit = sum(2 * read * in_layers / arithmetic + new * per_token for read, new, _ in entry.runs)
        speedups = "-"
        if entry.forecasts and (plain := entries.get(name.replace("--spec", "plain"))):
            plainly, as_run = map(sum, zip(*entry.forecasts, strict=True))
            speedups = f"{plainly / as_run:.2f}, {entry.rate / plain.rate:.2f}"
        yield [
            name, str(entry.choices[0][0]), f"{entry.rate:.2f}",
            f"{statistics.median(each):.1f} ({min(each):.1f}-{max(each):.1f})",
            f"{limit / sum(run[2] for run in entry.runs):.0%}", speedups,
        ]  # fmt: skip


def chart(rates: dict[str, dict[str, float]], title: str, path: str) -> None:
    height = 1.2 + 0.32 * max(map(len, rates.values()))
    figure = figure_class()(figsize=(4.5 + 3 * len(rates), height), layout="constrained")
    panels = figure.subplots(1, len(rates), squeeze=False, sharey=True)[0]
    for axes, (benchmark, by_name) in zip(panels, rates.items(), strict=True):
        colours = ["0.65" if name.startswith(("transformers", "llama.cpp")) else "C0" for name in by_name]
        bars = axes.barh(list(by_name), list(by_name.values()), color=colours)
        axes.bar_label(bars, fmt="{:,.0f}" if min(by_name.values()) > 20 else "{:.1f}", padding=2)
        axes.set(xlabel="tokens a second", xmargin=0.12)
        axes.set_title(f"{title}: {benchmark}", parse_math=False)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=110)


def main() -> None:
    flags = cli.Flags(__doc__, SpeedConfig, SampleConfig, SpecConfig)
    cfg, sampling, spec = flags.build(SpeedConfig), flags.build(SampleConfig), flags.build(SpecConfig)
    first = Generator.load(cfg.ckpt, device=cfg.device, engine="fused" if cfg.device == "cpu" else "torch")
    chat = bool(first.tokenizer.chat_template)
    prompts = {
        name: [
            tokenise_prompt(request_for(name, question.turns, [], chat), first.tokenizer)
            for question in load_questions(name, Path(cfg.data_dir))[: cfg.num_samples]
        ]
        for name in cfg.benchmarks or ["stories"]
    }
    rates = {}
    with TemporaryDirectory() as folder:
        entries = contestants(cfg, replace(spec, spec=True), first, Path(folder))
        for entry in entries.values():
            entry.tune(next(iter(prompts.values()))[0])
        for benchmark, requests in prompts.items():
            for entry in entries.values():
                entry.runs, entry.forecasts = [], []
            for seed, prompt in enumerate(progress_bar(requests, desc=benchmark)):
                for entry in entries.values():
                    entry.runs.append(entry.time(prompt, replace(sampling, seed=seed)))
            rates[benchmark] = {name: entry.rate for name, entry in entries.items()}
            limits = memory_bandwidth(first.device), arithmetic_rate(first.device)
            print(f"\n{benchmark}: memory gives {limits[0] / 1e9:.1f} GB/s, and torch {limits[1] / 1e9:.0f} GFLOP/s\n")
            titles = "decoder", "threads", "tokens/s", "median (range)", "of the limit", "speed-up: predicted, measured"
            for row in [titles, ["---"] * len(titles), *table_rows(entries, first.model.cfg, *limits)]:
                print("| " + " | ".join(row) + " |", flush=True)
        if cfg.chart:
            chart(rates, Path(cfg.ckpt).name, cfg.chart)
        if cfg.steps:
            long = (next(iter(prompts.values()))[0] * 512)[: min(512, first.context - 2)]
            print(f"\nreading a prompt of {len(long)} tokens, in tokens/s:")
            for name in [name for name in entries if name.endswith(("plain", "F16", "Q8_0"))]:
                taken = seconds(partial(entries[name].time, long, replace(sampling, max_new_tokens=1)))
                print(f"  {name}: {len(long) / taken:.1f}", flush=True)
            steps.report(first)


if __name__ == "__main__":
    cli.run(main)
