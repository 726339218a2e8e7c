"""The cases where speed could go wrong: bad drafters, long texts, and rounded weights.

python -m benchmarks.limits drafters      # --draft-length auto when every guess is poor
python -m benchmarks.limits lengths       # ten times the output, and ten times the prompt
python -m benchmarks.limits int8 MODEL TEXT_FILE
"""

import math
import resource
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import islice
from multiprocessing import get_context
from pathlib import Path

import torch
import torch.nn.functional as F

import cli
from config import require
from dataio import checkpoint, corpus
from evaluation.prompt_sets import STORIES
from generate import Generator
from model import DeepSeekFlashMini, draw_weights

WINDOWS, WINDOW = 4, 512  # of text, for perplexity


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


@torch.inference_mode()
def int8(ckpt: str, file: str) -> None:
    perplexities = []
    for quantize in (None, "int8"):
        generator = Generator.load(ckpt, device="cpu", engine="fused", quantize=quantize)
        ids: list[int] = []
        for document in corpus.read_documents(Path(file)):
            ids += generator.tokenizer.encode("".join(document)[: 20 * WINDOWS * WINDOW] + "\n\n")
            if len(ids) >= WINDOWS * WINDOW:
                break
        require(len(ids) >= WINDOWS * WINDOW, f"{file} has fewer than {WINDOWS * WINDOW} tokens")
        losses, model = [], generator.runner
        for window in torch.tensor(ids[: WINDOWS * WINDOW]).view(WINDOWS, 1, WINDOW):
            logits = torch.as_tensor(model.step(window[0].tolist(), model.new_cache(WINDOW), WINDOW).logits)
            losses.append(F.cross_entropy(logits[:-1], window[0, 1:]).item())
        perplexities.append(math.exp(sum(losses) / WINDOWS))
    stored, rounded = perplexities
    print(f"perplexity {stored:.3f} as stored and {rounded:.3f} in int8: {rounded / stored - 1:+.2%}")


def main() -> None:
    match sys.argv[1:]:
        case ["drafters"]:
            drafters()
        case ["lengths"]:
            lengths()
        case ["int8", ckpt, file]:
            int8(ckpt, file)
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    cli.run(main)
