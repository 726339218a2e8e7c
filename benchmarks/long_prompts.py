"""Reading a long prompt, and decoding after it, beside llama-batched-bench. Also the 16-bit cache's perplexity.

    python -m benchmarks.long_prompts --ckpt HuggingFaceTB/SmolLM2-1.7B-Instruct --quantize int8 --text input.txt \\
        --llama-cpp build/bin --gguf SmolLM2-1.7B-Instruct-Q4_K_M.gguf
    python -m benchmarks.long_prompts --ckpt HuggingFaceTB/SmolLM2-1.7B-Instruct --quantize int8 --text input.txt \\
        --perplexity --lengths 256 4096
"""

import time
from dataclasses import asdict, dataclass
from pathlib import Path

from support.cli import Flags, run_script

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.llama_programs import LlamaCpp
from config import LoadConfig, Settings, option, require
from decoding.engine import Engine, TopK
from generate import Generator

NEW_TOKENS = 32


@dataclass(frozen=True)
class LongConfig(Settings):
    """The experiment."""

    text: str = option("input.txt", "the prompts are cut from this file")
    lengths: tuple[int, ...] = option((), "of the prompts, in tokens (default: 512 2048 4096)", nargs="+")
    llama_cpp: str | None = option(None, "the folder with llama-batched-bench")
    gguf: str | None = option(None, "its model")
    perplexity: bool = option(False, "score windows of these lengths with either cache, and time nothing")
    divergence: bool = option(False, "with that, give the KL divergence from the unrounded model, which is less noisy")
    scored_tokens: int = option(4096, "in all the windows of each length", min=1)


def our_rates(engine: Engine, prompt: list[int]) -> tuple[float, float]:
    """Tokens a second, in reading and in decoding. Like llama-batched-bench, it decodes given tokens."""
    cache = engine.new_cache(len(prompt) + NEW_TOKENS)
    top = TopK(1, engine.cfg.vocab_size)
    began = time.perf_counter()
    engine.step(prompt, cache, 1, top=top)
    read = time.perf_counter()
    for token in prompt[:NEW_TOKENS]:
        engine.step([token], cache, 1, top=top)
    return len(prompt) / (read - began), NEW_TOKENS / (time.perf_counter() - read)


def peer_rates(cfg: LongConfig, length: int) -> tuple[float, float]:
    llama = LlamaCpp(Path(str(cfg.llama_cpp)))
    return llama.batched_rates(cfg.gguf, torch.get_num_threads(), length + 256, length, NEW_TOKENS, requests=1)


def predictions(engine: Engine, window: Tensor) -> Tensor:
    """Log-probabilities for every token of the window but the first."""
    context = window[:-1].tolist()
    return torch.as_tensor(engine.step(context, engine.new_cache(len(context)), len(context)).logits).log_softmax(-1)


def score(engine: Engine, windows: Tensor, unrounded: Engine | None = None) -> tuple[Tensor, float]:
    """Each token's loss, and the mean KL divergence from `unrounded`."""
    losses = []
    divergence = 0.0
    for window in windows:
        found = predictions(engine, window)
        losses.append(F.nll_loss(found, window[1:], reduction="none"))
        if unrounded:
            divergence += F.kl_div(found, predictions(unrounded, window), reduction="batchmean", log_target=True).item()
    return torch.cat(losses), divergence / len(windows)


def compare_caches(generator: Generator, tokens: list[int], cfg: LongConfig) -> None:
    from workshop.engines.fused.llama import FusedLlama

    engine = generator.target_engine
    require(isinstance(engine, FusedLlama), "--perplexity needs a Llama model on the fused engine")
    assert isinstance(engine, FusedLlama)
    unrounded = FusedLlama(engine.model) if cfg.divergence else None
    print("| window | float32 cache | float16 cache | change, and its standard error |" + " KL |" * cfg.divergence)
    for size in cfg.lengths or (256, 4096):
        count = max(1, cfg.scored_tokens // size)
        require(count * size <= len(tokens), f"--text {cfg.text} has fewer than {count * size} tokens")
        windows = torch.tensor(tokens[: count * size]).view(count, size)
        engine.cache_type = torch.float32
        wide, wide_divergence = score(engine, windows, unrounded)
        engine.cache_type = torch.float16
        narrow, narrow_divergence = score(engine, windows, unrounded)
        change = narrow - wide
        error = change.std() / len(change) ** 0.5
        row = f"| {size} | {wide.mean().exp():.4f} | {narrow.mean().exp():.4f} | {change.mean():+.3%} ± {error:.3%} |"
        if unrounded:
            row += f" {wide_divergence:.5f} and {narrow_divergence:.5f} |"
        print(row, flush=True)


def main(argv: list[str] | None = None) -> None:
    flags = Flags(__doc__, LongConfig, LoadConfig, argv=argv)
    cfg = flags.build(LongConfig)
    require(bool(cfg.llama_cpp) == bool(cfg.gguf), "give --llama-cpp and --gguf together")
    require(Path(cfg.text).is_file(), f"--text {cfg.text} is not a file")
    generator = Generator.load(**asdict(flags.build(LoadConfig)))
    tokens = generator.tokenizer.encode(Path(cfg.text).read_text("utf-8-sig"))
    if cfg.perplexity:
        compare_caches(generator, tokens, cfg)
        return
    print("| prompt | reading | decoding |" + " llama.cpp, reading | llama.cpp, decoding | ratios |" * bool(cfg.gguf))
    for length in cfg.lengths or (512, 2048, 4096):
        require(length <= len(tokens), f"--text {cfg.text} has fewer than {length} tokens")
        reading, decoding = our_rates(generator.target_engine, tokens[:length])
        row = f"| {length} | {reading:.1f} | {decoding:.1f} |"
        if cfg.gguf:
            theirs = peer_rates(cfg, length)
            row += f" {theirs[0]:.1f} | {theirs[1]:.1f} | {reading / theirs[0]:.2f}, {decoding / theirs[1]:.2f} |"
        print(row, flush=True)


if __name__ == "__main__":
    run_script(main)
