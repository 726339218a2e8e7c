"""Tokens a second for our engines and for the peers, with the same weights, prompts and sampling.

    python -m benchmarks.speed --llama-cpp llama.cpp/build/bin
    python -m benchmarks.speed --ckpt HuggingFaceTB/SmolLM2-1.7B-Instruct --draft HuggingFaceTB/SmolLM2-135M-Instruct \\
        --benchmarks gsm8k humaneval mtbench --num-samples 5 --temperature 0 --llama-cpp llama.cpp/build/bin

The contestants take turns on each prompt, so that a machine whose speed drifts treats them alike. A peer
begins each set of prompts with several settings, and after each fifth of the set its slower half drops out.
"""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from support.cli import Flags, run_script

import torch
import torch.nn.functional as F

from benchmarks import llama_gguf, peers
from benchmarks.llama_programs import LlamaCpp
from benchmarks.timing import Lap, arithmetic_rate, memory_bandwidth
from config import PromptConfig, SampleConfig, Settings, SpecConfig, option
from dataio.prompts import parse_template_options, tokenise_prompt
from dataio.tokenizer import load_tokenizer
from decoding.pace import round_costs
from generate import Generator
from support.console import progress_bar
from training.plot import figure_class
from workshop.evaluation.prompt_sets import load_questions, request_for, spread
from workshop.exporting.command import export
from workshop.models.llama import Llama
from workshop.models.loading import open_model

WINDOW, WINDOWS = 256, 16  # of text, for perplexity
# llama.cpp's settings for a draft model: its type, the most drafts, and the probability below which it stops.
LLAMA_DRAFTING = [("Q4_K_M", 3, 0), ("Q8_0", 3, 0), ("Q8_0", 7, 0.5), ("Q8_0", 15, 0.6)]
# Its settings for prompt lookup: the tokens that must match, and the most drafts.
LLAMA_LOOKUP = [(2, 3), (3, 7), (4, 15), (12, 48)]

Decode = Callable[[str, list[int], SampleConfig], Lap]  # from a prompt, as text and as ids


@dataclass(frozen=True)
class SpeedConfig(Settings):
    """What to race."""

    ckpt: str = option("bundled", "one of our checkpoints, or a Hugging Face model of the Llama family")
    benchmarks: tuple[str, ...] = option((), "as for evaluate.py (default: stories)", nargs="+")
    num_samples: int = option(20, "prompts from each, spread over its categories", min=1)
    repeats: int = option(1, "times to go through them, each with other seeds; 0 leaves only --text", min=0)
    data_dir: str = option("data", "where benchmark files are")
    template_option: tuple[str, ...] = option((), "NAME=VALUE for the chat template; repeatable", text=True)
    peers: bool = option(True, "race transformers, and llama.cpp if it is given")
    llama_cpp: str | None = option(None, "the folder that holds llama.cpp's programs")
    work_dir: str | None = option(None, "keep the peers' copies of the model here (default: a temporary folder)")
    skip: tuple[str, ...] = option((), "leave out the decoders whose names begin so; repeatable")
    peer_dtype: str = option("float32", "what transformers computes in", choices=("float32", "bfloat16"))
    device: str = option("cpu", "on a GPU, the torch and compiled engines race transformers")
    text: str | None = option(None, "also measure perplexity, on the start of this file")
    chart: str | None = option(None, "draw the rates into this picture")


@dataclass
class Contestant:
    settings: dict[str, Decode]
    perplexity: Callable[[Path], float] | None = None
    laps: dict[str, list[Lap]] = field(default_factory=dict)  # of the settings that are still in the race

    def ranked(self) -> list[str]:
        return sorted(self.laps, key=lambda name: -Lap.total(self.laps[name]).rate)

    @property
    def best(self) -> Lap:
        return Lap.total(self.laps[self.ranked()[0]])


def ours(generator: Generator, options: dict[str, Any], text: str, ids: list[int], cfg: SampleConfig) -> Lap:
    completion = generator.stream(ids, **asdict(cfg), **options)
    passes: list[float] = []
    completion.readers.append(lambda record: passes.append(record.verify_seconds))
    meta = completion.finish()
    engine = generator.target_engine
    predicted = engine.cost(1) * len(completion.ids)
    if options:
        drafter = generator.drafter(options["draft"], 2)  # each draft is priced as its own, even a copied one
        lengths = [drafted for _, drafted, _ in completion.rounds]
        costs = round_costs(engine, drafter.cost, drafter.round_cost, max(lengths))
        predicted = sum(costs[length] for length in lengths)
    prefill = passes[0]
    return Lap(meta["tokens"], prefill, meta["seconds"] - prefill, meta["rounds"], predicted)


def our_perplexity(generator: Generator, file: Path) -> float:
    """As llama-perplexity measures it: over the second half of each window."""
    ids = generator.tokenizer.encode(file.read_text("utf-8")[: 20 * WINDOWS * WINDOW])[: WINDOWS * WINDOW]
    engine, losses = generator.target_engine, []
    for window in torch.tensor(ids).view(WINDOWS, WINDOW):
        logits = engine.step(window[:-1].tolist(), engine.new_cache(WINDOW), WINDOW // 2 - 1).logits
        losses.append(F.cross_entropy(torch.as_tensor(logits), window[WINDOW // 2 + 1 :]).item())
    return math.exp(sum(losses) / WINDOWS)


def in_transformers(decode: peers.Decoder, threads: int, text: str, ids: list[int], cfg: SampleConfig) -> Lap:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    began, tokens = time.perf_counter(), len(decode(ids, cfg))
    lap = Lap(tokens, math.nan, time.perf_counter() - began)
    torch.set_num_threads(before)
    return lap


def as_gguf(name: str, folder: Path) -> Path:
    model, tokenizer, _ = open_model(name, resident=False)
    path = folder / f"{Path(name).name}-{'F16' if isinstance(model, Llama) else 'F32'}.gguf"
    if not path.exists():
        llama_gguf.write_f16(model, tokenizer, path) if isinstance(model, Llama) else export(name, "gguf", path)
    return path


def in_llama_cpp(
    llama: LlamaCpp, ckpt: str, kind: str, draft: str | None, thread_counts: list[int], folder: Path, small: bool
) -> dict[str, Contestant]:
    """A large model also speculates: with the draft model if there is one, and otherwise by prompt lookup."""
    name, model = f"llama.cpp {kind}", llama.quantized(as_gguf(ckpt, folder), kind)
    plain: dict[str, Decode] = {f"{n} thread(s)": partial(llama.decode, model, n, ()) for n in thread_counts}
    entries = {name: Contestant(plain, partial(llama.perplexity, model, window=WINDOW, windows=WINDOWS))}
    if small:
        return entries
    drafting: dict[str, tuple[object, ...]] = {}
    if draft:
        for draft_kind, most, least in LLAMA_DRAFTING:
            drafter = llama.quantized(as_gguf(draft, folder), draft_kind)
            label = f"{most} drafts from {draft_kind}" + f", p-min {least}" * bool(least)
            drafting[label] = "draft-simple", "-md", drafter, "--spec-draft-n-max", most, "--spec-draft-p-min", least
    else:
        for matched, most in LLAMA_LOOKUP:
            sizes = "--spec-ngram-simple-size-n", matched, "--spec-ngram-simple-size-m", most
            drafting[f"{most} drafts after a match of {matched}"] = "ngram-simple", *sizes
    settings: dict[str, Decode] = {
        label: partial(llama.decode, model, thread_counts[-1], flags) for label, flags in drafting.items()
    }
    return entries | {f"{name}, {'drafter' if draft else 'ngram'}": Contestant(settings)}


def contestants(cfg: SpeedConfig, spec: SpecConfig, first: Generator, folder: Path) -> dict[str, Contestant]:
    """A peer may run a small model faster on one thread. A large one wants all the cores."""
    small, on_cpu, cores = not isinstance(first.target_model, Llama), cfg.device == "cpu", torch.get_num_threads()
    counts, entries = sorted({1, cores}) if small and on_cpu else [cores], {}
    second = {"engine": "compiled"} if not on_cpu else {"engine": "torch"} if small else {"quantize": "int8"}
    for generator in (first, Generator(first.target_model, first.tokenizer, first.device, **second)):  # type: ignore[arg-type]
        name = generator.target_engine.name
        if on_cpu and not small:
            name += " int8" if generator.launcher.quantize else " 16 bits"
        entries[name] = Contestant({"": partial(ours, generator, {})}, partial(our_perplexity, generator))
        entries[f"{name}, --spec"] = Contestant({"": partial(ours, generator, asdict(replace(spec, spec=True)))})
        if (small or spec.draft) and spec.draft != "ngram":
            entries[f"{name}, ngram"] = Contestant({"": partial(ours, generator, {"draft": "ngram"})})

    draft_name = str(spec.draft or "")
    if cfg.peers and "transformers" not in cfg.skip:
        if small and not (folder / "hf").exists():
            export(cfg.ckpt, "hf", folder / "hf")
        names = [str(folder / "hf")] if small else [cfg.ckpt, *filter(None, [draft_name])]
        models = [peers.load_transformers(name, getattr(torch, cfg.peer_dtype)).to(first.device) for name in names]
        for count, name in enumerate(["transformers", "transformers, assisted"][: len(models)], start=1):
            decode = peers.with_transformers(*models[:count])
            entries[name] = Contestant({f"{n} thread(s)": partial(in_transformers, decode, n) for n in counts})

    if cfg.peers and cfg.llama_cpp:
        draft = None if small or draft_name == "ngram" else draft_name
        if draft and not load_tokenizer(draft).same_vocabulary(first.tokenizer):
            draft = None  # llama.cpp refuses a draft model with another vocabulary
        for kind in ("F16", "Q8_0") if small else ("F16", "Q8_0", "Q4_K_M"):
            if not f"llama.cpp {kind}".startswith(cfg.skip):
                entries |= in_llama_cpp(LlamaCpp(Path(cfg.llama_cpp)), cfg.ckpt, kind, draft, counts, folder, small)
    return {name: entry for name, entry in entries.items() if not name.startswith(cfg.skip)}


def race(entries: dict[str, Contestant], prompts: list[tuple[str, list[int]]], sampling: SampleConfig) -> None:
    for entry in entries.values():
        entry.laps = {name: [] for name in entry.settings}
    for seed, (text, ids) in enumerate(progress_bar(prompts)):
        for entry in entries.values():
            for name, laps in entry.laps.items():
                time.sleep(0.02)  # until the last contestant's threads have stopped spinning
                laps.append(entry.settings[name](text, ids, replace(sampling, seed=seed)))
            if (seed + 1) % max(1, len(prompts) // 5) == 0:
                entry.laps = {name: entry.laps[name] for name in entry.ranked()[: -(-len(entry.laps) // 2)]}


def print_table(entries: dict[str, Contestant]) -> None:
    titles = "decoder", "tokens/s", "decoding only", "accepted length", "its speed-up (predicted)", "best setting"
    rows = [titles, ("---",) * len(titles)]
    for name, entry in entries.items():
        lap, length, speedup = entry.best, "", ""
        if lap.rounds and (other := entries.get(name.partition(",")[0])):
            plain, length = other.best, f"{lap.tokens / lap.rounds:.2f}"
            predicted = plain.predicted / plain.tokens * lap.tokens / lap.predicted
            speedup = f"{lap.decoding_rate / plain.decoding_rate:.2f} ({predicted:.2f})"
        rows.append((name, f"{lap.rate:.2f}", f"{lap.decoding_rate:.2f}", length, speedup, entry.ranked()[0]))
    print("\n".join("| " + " | ".join(row) + " |" for row in rows), flush=True)


def chart(rates: dict[str, dict[str, float]], title: str, path: str) -> None:
    height = 1.2 + 0.32 * max(map(len, rates.values()))
    figure = figure_class()(figsize=(4.5 + 2.2 * len(rates), height), layout="constrained")
    panels = figure.subplots(1, len(rates), squeeze=False, sharey=True)[0]
    for axes, (benchmark, by_name) in zip(panels, rates.items(), strict=True):
        colours = ["0.65" if name.startswith(("transformers", "llama.cpp")) else "C0" for name in by_name]
        bars = axes.barh(list(by_name), list(by_name.values()), color=colours)
        axes.bar_label(bars, fmt="{:,.0f}" if min(by_name.values()) > 20 else "{:.1f}", padding=2)
        axes.set(xlabel="tokens a second", xmargin=0.18)
        axes.set_title(benchmark, parse_math=False)
    figure.suptitle(title, parse_math=False)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=110)


def main() -> None:
    flags = Flags(__doc__, SpeedConfig, SampleConfig, SpecConfig)
    cfg, sampling, spec = flags.build(SpeedConfig), flags.build(SampleConfig), flags.build(SpecConfig)
    template_options = parse_template_options(PromptConfig(template_option=cfg.template_option))
    first = Generator.load(cfg.ckpt, device=cfg.device, engine="fused" if cfg.device == "cpu" else "torch")
    tokenizer, rates = first.tokenizer, dict[str, dict[str, float]]()
    with TemporaryDirectory() as scratch:
        Path(folder := cfg.work_dir or scratch).mkdir(parents=True, exist_ok=True)
        entries = contestants(cfg, spec, first, Path(folder))
        for benchmark in (cfg.benchmarks or ["stories"]) if cfg.repeats else ():
            prompts = []
            for question in spread(load_questions(benchmark, Path(cfg.data_dir)))[: cfg.num_samples]:
                request = request_for(benchmark, question.turns, [], bool(tokenizer.chat_template))
                ids = tokenise_prompt(request, tokenizer, template_options)
                text = request if isinstance(request, str) else tokenizer.inner.decode(ids, skip_special_tokens=False)
                prompts.append((text, ids))
            if not rates:  # the warm-up; llama.cpp's programs do their own
                for name in [name for name in entries if not name.startswith("llama.cpp")]:
                    for decode in entries[name].settings.values():
                        decode(*prompts[0], replace(sampling, max_new_tokens=8))
            race(entries, prompts * cfg.repeats, sampling)
            rates[benchmark] = {name: entry.best.rate for name, entry in entries.items()}
            memory, arithmetic = memory_bandwidth(first.device) / 1e9, arithmetic_rate(first.device) / 1e9
            print(f"\n{benchmark}: memory gives {memory:.1f} GB/s, and torch {arithmetic:.0f} GFLOP/s\n")
            print_table(entries)
        if cfg.chart:
            chart(rates, Path(cfg.ckpt).name, cfg.chart)
        for name, entry in entries.items():
            if cfg.text and entry.perplexity:
                print(f"perplexity of {name}: {entry.perplexity(Path(cfg.text)):.3f}", flush=True)


if __name__ == "__main__":
    run_script(main)
