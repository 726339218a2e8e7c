"""The cases where speed could go wrong: bad drafters, long texts, and shared cores.

python -m benchmarks.limits drafters      # --draft-length auto when every guess is poor
python -m benchmarks.limits lengths       # ten times the output, and ten times the prompt
python -m benchmarks.limits shared [MODEL DRAFT_MODEL]    # beside a busy process; a pair runs in int8
python -m benchmarks.limits blocks MODEL  # what a block drafter of the published size costs beside it, in int8
"""

import resource
import statistics
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import islice
from multiprocessing import get_context
from typing import Any

from support.cli import run_script

import torch

from benchmarks.timing import seconds
from config import DrafterConfig, SampleConfig
from dataio import checkpoint
from decoding.history import History
from decoding.probabilities import probabilities
from decoding.randomness import Randomness
from generate import Generator
from model import DeepSeekFlashMini, draw_weights
from workshop.drafters.blocks import BlockDrafter
from workshop.evaluation.prompt_sets import STORIES
from workshop.models.drafter_file import new_network


def side_by_side(generator: Generator, prompt: str, sample: int, drafters: list[str | None]) -> list[float]:
    """Each one's seconds. They take turns every few tokens, as the machine drifts by more than they differ."""
    completions = [generator.stream(prompt, sample, draft=name, ignore_eos=True) for name in drafters]
    while not all(completion.finish_reason for completion in completions):
        for completion in completions:
            list(islice(completion, 16))
    return [completion.seconds for completion in completions]


def drafters() -> None:
    """The bundled model with an MTP head of random weights, and other drafters that know nothing."""
    model, tokenizer = checkpoint.unpack(checkpoint.read("bundled"), "bundled")
    torch.manual_seed(0)
    for weight in model.mtp.parameters():
        if weight.ndim > 1:
            draw_weights(weight.data).copy_(weight.data.bfloat16())
    small = DeepSeekFlashMini(replace(model.cfg, n_layers=2, n_mtp=0)).bfloat16().float().eval()
    names = ["mtp", "ngram", "dflash:untrained", "random model"]
    print("| engine | " + " | ".join(names) + " |\n" + "| --- " * (len(names) + 1) + "|")
    for engine, prompts in [("fused", STORIES * 3), ("torch", STORIES[::2])]:
        generator = Generator(model, tokenizer, "cpu", engine=engine)
        generator.draft_models["random model"] = generator.launcher.start_drafter(small)
        laps = [side_by_side(generator, prompt, sample, [None, *names]) for sample, prompt in enumerate(prompts)]
        ratios = [statistics.median(lap[0] / lap[i] for lap in laps) for i in range(1, len(names) + 1)]
        print(f"| {engine} | " + " | ".join(f"{ratio:.2f}" for ratio in ratios) + " |")


def one_length(engine: str, prompt: int, output: int) -> tuple[float, float, float]:
    """Seconds, peak MB, and the multiplications that the weights and attention call for."""
    model, tokenizer = checkpoint.unpack(checkpoint.read("bundled"), "bundled", max_seq_len=8192)
    generator, cfg = Generator(model, tokenizer, "cpu", engine=engine), model.cfg
    ids = (tokenizer.encode(STORIES[0]) * prompt)[:prompt]
    generator.stream(ids[:8], max_new_tokens=8).finish()
    meta = generator.stream(ids, max_new_tokens=output, ignore_eos=True).finish()
    tokens, per_pair = prompt + output, cfg.n_heads * (2 * cfg.kv_rank + cfg.rope_dim)
    work = cfg.n_layers * tokens * (cfg.active_weights_per_layer + per_pair * tokens / 2)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    return meta["seconds"], peak, work + output * cfg.vocab_size * cfg.dim


def lengths() -> None:
    """The bundled weights with a longer context, each case in a process of its own."""
    print("| engine | ten times the | time | arithmetic | peak memory, MB |\n" + "| --- " * 5 + "|")
    for engine in ("fused", "torch"):
        for name, cases in {"output": [(8, 160), (8, 1600)], "prompt": [(500, 1), (5000, 1)]}.items():
            results = []
            for case in cases:
                with ProcessPoolExecutor(1, get_context("spawn")) as process:
                    results.append(process.submit(one_length, engine, *case).result())
            short, long = results
            growth = f"{long[0] / short[0]:.1f}x | {long[2] / short[2]:.1f}x"
            print(f"| {engine} | {name} | {growth} | {short[1]:.0f} to {long[1]:.0f} |", flush=True)


def shared_cores(ckpt: str = "bundled", draft: str | None = None) -> None:
    """By turns, quiet and beside one process that keeps a core busy."""
    generator = Generator.load(ckpt, device="cpu", engine="fused", quantize="int8" if draft else None)
    prompts = STORIES[:2] if draft else STORIES[:10]

    def timed(spec: bool) -> float:
        options: dict[str, Any] = {
            "spec": spec,
            "draft": draft if spec else None,
            "max_new_tokens": 32 if draft else 160,
        }
        return sum(generator.stream(prompt, ignore_eos=True, **options).finish()["seconds"] for prompt in prompts)

    timed(spec=True)
    for spec in (False, True):
        quiet = shared = 0.0
        for _ in range(3):
            quiet += timed(spec)
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
                try:
                    shared += timed(spec)
                finally:
                    busy.kill()
        print(f"{'--spec' if spec else 'plain'}: {shared / quiet:.2f} times as long beside a busy process")


def blocks(ckpt: str) -> None:
    """Five layers of random weights, and blocks of 16. Each round first reads the states of six accepted tokens."""
    generator = Generator.load(ckpt, device="cpu", quantize="int8")
    engine = generator.target_engine
    network = new_network(DrafterConfig("dflash-published", block_size=16, draft_layers=5), generator.target_model)
    drafter = BlockDrafter(generator.launcher.start_drafter(network.for_decoding()), engine, capacity=512)
    prompt = (generator.tokenizer.encode(STORIES[0]) * 128)[:128]
    history = History(prompt, 512, SampleConfig(), generator.tokenizer)
    cache = engine.new_cache(512)
    states = engine.step(prompt[:-1], cache, 0, drafter.taps).hidden
    drafter.observe(states)

    def plain_step() -> None:
        probabilities(engine.step(prompt[:1], cache, 1, top=history.top).logits[0], history)

    def block() -> None:
        drafter.observe(states[:, :6])
        list(drafter.propose(history, Randomness(0)))

    laps = [(seconds(plain_step), seconds(block)) for _ in range(21)][1:]
    step, drafts = map(statistics.median, zip(*laps, strict=True))
    estimate = drafter.round_cost / engine.cost(1)
    print(f"a step: {1e3 * step:.1f} ms; a block: {1e3 * drafts:.1f} ms, {drafts / step:.2f} of a step")
    print(f"the engine's costs expect {estimate:.2f}")


def main() -> None:
    match sys.argv[1:]:
        case ["drafters"]:
            drafters()
        case ["lengths"]:
            lengths()
        case ["blocks", ckpt]:
            blocks(ckpt)
        case ["shared", *models] if len(models) in (0, 2):
            shared_cores(*models)
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    run_script(main)
