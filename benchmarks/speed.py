"""Tokens a second, plain and with each drafter, beside llama.cpp on the same weights, prompts and sampling.

    python -m benchmarks.speed --ckpt bundled --engine fused --llama-cpp build/bin --llama-type Q8_0

The decoders take turns on each prompt, so that a machine whose speed drifts treats them alike. llama.cpp begins each
set of prompts with several settings, and after each fifth of the set its slower half drops out.
"""

import math
import re
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from support.cli import Flags, run_script

import torch

from benchmarks.llama_cpp import LlamaCpp, PeerConfig, load_both
from config import LoadConfig, PromptConfig, SampleConfig, Settings, option, require
from dataio.bpe import Tokenizer
from dataio.prompts import parse_template_options, tokenise_prompt
from generate import Generator
from support.console import progress_bar
from workshop.evaluation.prompt_sets import load_questions, request_for, spread

# Named in full, so that a model's own defaults cannot change what is timed.
SAMPLING = SampleConfig(max_new_tokens=160, temperature=0.8, top_k=50, top_p=0.95)
# llama.cpp's settings for a draft model: its type, the most drafts, and the probability below which it stops.
LLAMA_DRAFTING = [("Q4_K_M", 3, 0), ("Q8_0", 3, 0), ("Q8_0", 7, 0.5), ("Q8_0", 15, 0.6)]
# Its settings for prompt lookup: the tokens that must match, and the most drafts.
LLAMA_LOOKUP = [(2, 3), (3, 7), (4, 15), (12, 48)]


@dataclass(frozen=True)
class SpeedConfig(Settings):
    """What to race."""

    draft: tuple[str, ...] = option((), "our drafters, as for evaluate.py (default: mtp, else ngram)", nargs="+")
    llama_draft: str | None = option(None, "llama.cpp's drafter: ngram, or a model with the same tokenizer")
    benchmarks: tuple[str, ...] = option((), "as for evaluate.py (default: stories)", nargs="+")
    num_samples: int = option(20, "prompts from each, spread over its categories", min=1)
    data_dir: str = option("data", "as for evaluate.py")
    template_option: tuple[str, ...] = option((), "NAME=VALUE for the chat template; repeatable", text=True)
    max_new_tokens: int = option(160, "for each prompt", min=2)
    temperature: float = option(0.8, "0 is greedy; top-k is always 50, and top-p 0.95", min=0)


class Prompt(NamedTuple):
    text: str
    ids: list[int]


class Lap(NamedTuple):
    """One request, or the sum of several."""

    tokens: int
    reading_seconds: float
    decoding_seconds: float
    rounds: int = 0

    @property
    def rate(self) -> float:
        return self.tokens / (self.reading_seconds + self.decoding_seconds)

    @property
    def decoding_rate(self) -> float:
        return self.tokens / self.decoding_seconds


Decoder = dict[str, Callable[[Prompt, SampleConfig], Lap]]  # in each of its settings


def ours(generator: Generator, draft: str | None, prompt: Prompt, sampling: SampleConfig) -> Lap:
    completion = generator.stream(prompt.ids, draft=draft, **asdict(sampling))
    passes: list[float] = []
    completion.readers.append(lambda record: passes.append(record.verify_seconds))
    meta = completion.finish()
    return Lap(meta["tokens"], passes[0], meta["seconds"] - passes[0], meta["rounds"])


def theirs(peer: LlamaCpp, threads: int, drafting: list[object], prompt: Prompt, sampling: SampleConfig) -> Lap:
    """By the program's own clock, which leaves loading out. `drafting` is a --spec-type and its flags."""
    file = peer.folder / "prompt.txt"
    file.write_bytes(prompt.text.encode())
    flags = ["-m", peer.model, "-t", threads, "-c", 1024, "--binary-file", file, "--no-escape"]
    flags += ["-n", sampling.max_new_tokens, "--seed", sampling.seed, "--temp", sampling.temperature]
    flags += ["--top-k", sampling.top_k, "--top-p", sampling.top_p, "--min-p", 0]
    if drafting:
        log = peer.run("llama-speculative-simple", *flags, "--spec-type", *drafting, ending="decoded")
        (read, reading), (new, decoding) = re.findall(r"(?:en|de)coded +(\d+) tokens in +(\S+) seconds", log)
        lap = Lap(int(new), float(reading), float(decoding))
    else:
        log = peer.run("llama-completion", *flags, "-no-cnv", ending="total time")
        (reading, read), (decoding, steps) = re.findall(r"eval time = +(\S+) ms / +(\d+)", log)
        (choosing,) = re.findall(r"sampling time = +(\S+) ms", log)
        lap = Lap(int(steps) + 1, float(reading) / 1e3, (float(decoding) + float(choosing)) / 1e3)
    require(int(read) == len(prompt.ids), f"llama.cpp read {read} tokens where we read {len(prompt.ids)}")
    return lap


def their_drafting(peer: LlamaCpp, draft: str) -> Decoder:
    settings: dict[str, list[object]] = {}
    if draft == "ngram":
        for matched, most in LLAMA_LOOKUP:
            flags = ["--spec-ngram-simple-size-n", matched, "--spec-ngram-simple-size-m", most]
            settings[f"{most} drafts after a match of {matched}"] = ["ngram-simple", *flags]
    else:
        for weight_type, most, least in LLAMA_DRAFTING:
            flags = ["-md", peer.converted(draft, weight_type), "--spec-draft-n-max", most, "--spec-draft-p-min", least]
            settings[f"{most} drafts from {weight_type}, p-min {least}"] = ["draft-simple", *flags]
    return {name: partial(theirs, peer, torch.get_num_threads(), drafting) for name, drafting in settings.items()}


def load_prompts(benchmark: str, cfg: SpeedConfig, tokenizer: Tokenizer) -> list[Prompt]:
    template_options = parse_template_options(PromptConfig(template_option=cfg.template_option))
    prompts = []
    for question in spread(load_questions(benchmark, Path(cfg.data_dir)))[: cfg.num_samples]:
        request = request_for(benchmark, question.turns, [], bool(tokenizer.chat_template), question.system)
        ids = tokenise_prompt(request, tokenizer, template_options)
        text = request if isinstance(request, str) else tokenizer.inner.decode(ids, skip_special_tokens=False)
        prompts.append(Prompt(text, ids))
    return prompts


def total(laps: list[Lap]) -> Lap:
    return Lap(*map(sum, zip(*laps, strict=True)))


def faster_half(laps: dict[str, list[Lap]]) -> dict[str, list[Lap]]:
    ranked = sorted(laps, key=lambda setting: total(laps[setting]).rate, reverse=True)
    return {setting: laps[setting] for setting in ranked[: math.ceil(len(ranked) / 2)]}


def race(decoders: dict[str, Decoder], prompts: list[Prompt], sampling: SampleConfig) -> dict[str, tuple[str, Lap]]:
    """Each decoder's best setting, and the sum of its laps."""
    laps: dict[str, dict[str, list[Lap]]] = {name: {setting: [] for setting in decoders[name]} for name in decoders}
    fifth = max(1, len(prompts) // 5)
    for seed, prompt in enumerate(progress_bar(prompts)):
        for name, decoder in decoders.items():
            for setting in laps[name]:
                time.sleep(0.02)  # until the last decoder's threads have stopped spinning
                laps[name][setting].append(decoder[setting](prompt, replace(sampling, seed=seed)))
            if (seed + 1) % fifth == 0:
                laps[name] = faster_half(laps[name])
    best = {name: next(iter(faster_half(laps[name]))) for name in decoders}
    return {name: (setting, total(laps[name][setting])) for name, setting in best.items()}


def print_table(benchmark: str, results: dict[str, tuple[str, Lap]]) -> None:
    _, plain = results["ours"]
    print(f"\n| {benchmark} | tokens/s | without the prompt | that, over ours | accepted length | best setting |")
    for name, (setting, lap) in results.items():
        speed = f"{lap.rate:.2f} | {lap.decoding_rate:.2f} | {lap.decoding_rate / plain.decoding_rate:.2f}"
        length = f"{lap.tokens / lap.rounds:.2f}" if lap.rounds else ""
        print(f"| {name} | {speed} | {length} | {setting} |", flush=True)


def main(argv: list[str] | None = None) -> None:
    flags = Flags(__doc__, SpeedConfig, LoadConfig, PeerConfig, argv=argv)
    cfg = flags.build(SpeedConfig)
    require("llama_cpp" in flags.values or not cfg.llama_draft, "--llama-draft is for llama.cpp; add --llama-cpp")
    sampling = replace(SAMPLING, max_new_tokens=cfg.max_new_tokens, temperature=cfg.temperature)
    generator, peer = load_both(flags)
    prompts = {name: load_prompts(name, cfg, generator.tokenizer) for name in cfg.benchmarks or ["stories"]}

    decoders: dict[str, Decoder] = {"ours": {"": partial(ours, generator, None)}}
    for draft in cfg.draft or [generator.default_drafter]:
        decoders[f"ours, {draft}"] = {"": partial(ours, generator, draft)}
    first_prompt = next(iter(prompts.values()))[0]
    for decoder in decoders.values():  # the warm-up; llama.cpp's programs do their own
        decoder[""](first_prompt, replace(sampling, max_new_tokens=8))
    if peer:
        counts = (torch.get_num_threads(), 1)  # a small model may run faster on one
        decoders[peer.name] = {f"{threads} thread(s)": partial(theirs, peer, threads, []) for threads in counts}
    if peer and cfg.llama_draft:
        decoders[f"{peer.name}, {cfg.llama_draft}"] = their_drafting(peer, cfg.llama_draft)
    for benchmark in prompts:
        print_table(benchmark, race(decoders, prompts[benchmark], sampling))


if __name__ == "__main__":
    run_script(main)
