"""Tokens a second in reading a long prompt, and in decoding after it, beside llama-batched-bench.

python -m benchmarks.long_prompts --ckpt HuggingFaceTB/SmolLM2-1.7B-Instruct --quantize int8 --llama-cpp build/bin
"""

import time
from dataclasses import dataclass
from pathlib import Path

from support.cli import Flags, run_script

from benchmarks.llama_cpp import PeerConfig, load_both
from config import LoadConfig, Settings, option, require
from decoding.engine import Engine, TopK

NEW_TOKENS = 32


@dataclass(frozen=True)
class LongConfig(Settings):
    """What to read."""

    text: str = option("input.txt", "the prompts are cut from this UTF-8 file")
    lengths: tuple[int, ...] = option((), "of the prompts, in tokens (default: 512 2048 4096)", nargs="+")


def our_rates(engine: Engine, prompt: list[int]) -> tuple[float, float]:
    """Like llama-batched-bench, it decodes given tokens, and samples none."""
    cache = engine.new_cache(len(prompt) + NEW_TOKENS)
    top = TopK(1, engine.cfg.vocab_size)
    began = time.perf_counter()
    engine.step(prompt, cache, 1, top=top)
    read = time.perf_counter()
    for token in prompt[:NEW_TOKENS]:
        engine.step([token], cache, 1, top=top)
    return len(prompt) / (read - began), NEW_TOKENS / (time.perf_counter() - read)


def main(argv: list[str] | None = None) -> None:
    flags = Flags(__doc__, LongConfig, LoadConfig, PeerConfig, argv=argv)
    cfg = flags.build(LongConfig)
    text = Path(cfg.text).read_text("utf-8-sig")
    generator, peer = load_both(flags)
    tokens = generator.tokenizer.encode(text)
    longest = min(len(tokens), generator.context - NEW_TOKENS)
    print("| tokens in the prompt | decoder | reading | decoding |")
    for length in cfg.lengths or (512, 2048, 4096):
        require(NEW_TOKENS <= length <= longest, f"give --lengths from {NEW_TOKENS} to {longest} with this text")
        rates = {"ours": our_rates(generator.target_engine, tokens[:length])}
        if peer:
            rates[peer.name] = peer.batched_rates(1, length, NEW_TOKENS, context=length + 256)
        for name, (reading, decoding) in rates.items():
            print(f"| {length} | {name} | {reading:.1f} | {decoding:.1f} |", flush=True)


if __name__ == "__main__":
    run_script(main)
