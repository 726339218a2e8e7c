"""What rounding the weights costs in perplexity, on the start of a text, scored as llama-perplexity scores it.

python -m benchmarks.perplexity --ckpt HuggingFaceTB/SmolLM2-1.7B-Instruct --quantize int8 --llama-cpp build/bin
"""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from support.cli import Flags, run_script

import torch
import torch.nn.functional as F

from benchmarks.llama_cpp import PeerConfig, load_both
from config import LoadConfig, Settings, option, require
from decoding.engine import Engine

WINDOW = 256  # tokens, of which the second half is scored


@dataclass(frozen=True)
class PerplexityConfig(Settings):
    """What to score."""

    text: str = option("input.txt", "a UTF-8 file")
    windows: int = option(16, f"of {WINDOW} tokens; it takes many to show a small change", min=1)


def perplexity(engine: Engine, windows: torch.Tensor) -> float:
    losses = []
    for window in windows:
        scored = window[WINDOW // 2 + 1 :]
        logits = engine.step(window[:-1].tolist(), engine.new_cache(WINDOW), len(scored)).logits
        losses.append(F.cross_entropy(torch.as_tensor(logits), scored).item())
    return math.exp(sum(losses) / len(losses))


def main(argv: list[str] | None = None) -> None:
    flags = Flags(__doc__, PerplexityConfig, LoadConfig, PeerConfig, argv=argv)
    cfg = flags.build(PerplexityConfig)
    text = Path(cfg.text).read_text("utf-8")
    generator, peer = load_both(flags)
    needed = cfg.windows * WINDOW
    tokens = generator.tokenizer.encode(text)[:needed]
    require(len(tokens) == needed, f"--text {cfg.text} has fewer than {needed} tokens; lower --windows")
    print(f"ours: {perplexity(generator.target_engine, torch.tensor(tokens).view(-1, WINDOW)):.3f}", flush=True)
    if peer:
        arguments = ["-m", peer.model, "-f", cfg.text, "-c", WINDOW, "--chunks", cfg.windows]
        (theirs,) = re.findall(r"PPL = (\S+)", peer.run("llama-perplexity", *arguments, ending="PPL ="))
        print(f"{peer.name}: {float(theirs):.3f}")


if __name__ == "__main__":
    run_script(main)
