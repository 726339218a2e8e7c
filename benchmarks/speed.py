"""Tokens a second, end to end, for our engines and for the peers: same weights, prompts and sampling.

    python -m benchmarks.speed
    python -m benchmarks.speed --ckpt HuggingFaceTB/SmolLM2-1.7B-Instruct --draft HuggingFaceTB/SmolLM2-135M-Instruct \\
        --benchmarks gsm8k humaneval mtbench --num-samples 5 --max-new-tokens 64 --temperature 0.7

The contestants take turns on each prompt, so that a machine whose speed drifts treats them alike.
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numba
import torch

import cli
from benchmarks import peers
from benchmarks.peers import Decoder
from benchmarks.timing import seconds
from config import SampleConfig, Settings, SpecConfig, option
from console import progress_bar
from dataio.loading import is_hugging_face
from dataio.prompts import tokenise_prompt
from evaluation.prompt_sets import load_questions, request_for
from export import export
from generate import Generator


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


@contextmanager
def using(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    numba.set_num_threads(threads)
    torch.set_num_threads(threads)
    yield
    numba.set_num_threads(before)
    torch.set_num_threads(before)


def with_ours(generator: Generator, **speculation: Any) -> Decoder:
    return lambda prompt, cfg: generator.stream(prompt, **asdict(cfg), **speculation).finish()["ids"]


def contestants(
    cfg: SpeedConfig, spec: SpecConfig, fused: Generator, folder: Path
) -> dict[str, list[tuple[int, Decoder]]]:
    """Each with the thread counts to choose among. A large model wants all the cores."""
    small, cores = not is_hugging_face(cfg.ckpt), torch.get_num_threads()
    counts = sorted({1, cores}) if small else [cores]
    decoders = {}
    for generator in [fused, Generator.load(cfg.ckpt, device="cpu", engine="torch")] if small else [fused]:
        decoders[f"{generator.engine}, plain"] = with_ours(generator)
        decoders[f"{generator.engine}, --spec"] = with_ours(generator, **asdict(replace(spec, spec=True)))
    if cfg.peers:
        if small:
            export(cfg.ckpt, "hf", folder / "hf")
        dtype = getattr(torch, cfg.peer_dtype)
        model = peers.load_transformers(str(folder / "hf") if small else cfg.ckpt, dtype)
        decoders["transformers"] = peers.with_transformers(model)
        if spec.draft and is_hugging_face(spec.draft):
            decoders["transformers, assisted"] = peers.with_transformers(
                model, peers.load_transformers(spec.draft, dtype)
            )
    entries = {name: [(n, decode) for n in counts] for name, decode in decoders.items()}
    if cfg.peers and small and peers.HAS_LLAMA_CPP:
        export(cfg.ckpt, "gguf", folder / "f32.gguf")
        for width, path in [("F32", folder / "f32.gguf"), ("F16", peers.narrowed(folder / "f32.gguf"))]:
            entries[f"llama.cpp {width}"] = [(n, peers.with_llama_cpp(peers.load_llama_cpp(path, n))) for n in counts]
    return entries


def fastest(choices: list[tuple[int, Decoder]], prompt: list[int]) -> tuple[int, Decoder]:
    """Also serves as the warm-up."""
    trial = SampleConfig(temperature=0, max_new_tokens=32 if len(choices) > 1 else 3)

    def time_of(choice: tuple[int, Decoder]) -> float:
        with using(choice[0]):
            return min(seconds(lambda: choice[1](prompt[:8], trial)) for _ in range(3 if len(choices) > 1 else 1))

    return min(choices, key=time_of)


def main() -> None:
    flags = cli.Flags(__doc__, SpeedConfig, SampleConfig, SpecConfig)
    cfg, sampling = flags.build(SpeedConfig), flags.build(SampleConfig)
    fused = Generator.load(cfg.ckpt, device="cpu", engine="fused")
    chat = bool(fused.tokenizer.chat_template)
    prompts = {
        name: [
            tokenise_prompt(request_for(name, question.turns, [], chat), fused.tokenizer)
            for question in load_questions(name, Path(cfg.data_dir))[: cfg.num_samples]
        ]
        for name in cfg.benchmarks or ["stories"]
    }
    with TemporaryDirectory() as folder:
        entries = contestants(cfg, flags.build(SpecConfig), fused, Path(folder))
        warm_up = next(iter(prompts.values()))[0]
        chosen = {name: fastest(choices, warm_up) for name, choices in entries.items() if name not in cfg.skip}
        print(
            "| prompts | decoder | threads | tokens/s | per prompt: median (range) | over the first |\n"
            + "| --- " * 6
            + "|"
        )
        for benchmark, requests in prompts.items():
            runs = defaultdict(list)
            for seed, prompt in enumerate(progress_bar(requests, desc=benchmark)):
                for name, (threads, decode) in chosen.items():
                    with using(threads):
                        began = time.perf_counter()
                        runs[name].append(
                            (len(decode(prompt, replace(sampling, seed=seed))), time.perf_counter() - began)
                        )
            rates = {name: sum(n for n, _ in pairs) / sum(t for _, t in pairs) for name, pairs in runs.items()}
            for name, pairs in runs.items():
                each = [n / t for n, t in pairs]
                spread = f"{statistics.median(each):.1f} ({min(each):.1f}-{max(each):.1f})"
                ratio = rates[name] / next(iter(rates.values()))
                print(
                    f"| {benchmark} | {name} | {chosen[name][0]} | {rates[name]:.1f} | {spread} | {ratio:.3f} |",
                    flush=True,
                )


if __name__ == "__main__":
    cli.run(main)
