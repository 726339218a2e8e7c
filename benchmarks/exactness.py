"""Sample many short completions, and compare their frequencies with the exact probabilities.

python -m benchmarks.exactness --prompt "在深夜，" --picture docs/exactness.png
"""

from collections import Counter
from dataclasses import asdict, dataclass, replace
from typing import Any

from support.cli import Flags, run_script

import numpy as np

from benchmarks.audit import Sequence, chi_squared_p_value, exact_probabilities
from config import LoadConfig, SampleConfig, Settings, option, require
from dataio.prompts import tokenise_prompt
from decoding.history import History
from decoding.interfaces import step
from decoding.probabilities import probabilities
from generate import RULES, Generator
from support.console import need, progress_bar


@dataclass(frozen=True)
class AuditConfig(Settings):
    """The experiment."""

    prompt: str = option("One day, a little", "text to continue", text=True)
    max_new_tokens: int = option(3, "tokens in a completion", min=2, max=8)
    samples: int = option(10_000, "completions for each way of decoding", min=100)
    draft: str | None = option(None, "as for generate.py")
    picture: str = option("exactness.png", "where to draw the chart")


def draw(exact: dict[Sequence, float], seen: dict[str, Counter[Sequence]], cfg: AuditConfig) -> None:
    figure = need("matplotlib.figure", "plot", "the chart").Figure(figsize=(12, 2.9), layout="constrained")
    common = [tokens for tokens, chance in exact.items() if chance * cfg.samples >= 20]
    chances = np.array([exact[tokens] for tokens in common])
    line = np.geomspace(chances.min(), chances.max())
    margin = 3 * np.sqrt(line * (1 - line) / cfg.samples)
    panels = figure.subplots(1, len(seen), sharey=True)
    for axes, (name, counts) in zip(panels, seen.items(), strict=True):
        axes.fill_between(line, line - margin, line + margin, color="0.8", label="3 standard errors")
        shares = [max(counts[tokens], 0.5) / cfg.samples for tokens in common]  # 0 has no place on a log scale
        axes.loglog(chances, shares, ".", color="C3" if name == "topp" else "C0", label="one completion")
        axes.set(title=name + " (lossy)" * (name == "topp"), xlabel="exact probability")
        axes.tick_params(which="minor", labelsize=7)  # larger ones collide when the range is narrow
    panels[0].set(ylabel=f"share of {cfg.samples:,} samples")
    panels[0].legend(loc="lower right", fontsize=8)
    figure.savefig(cfg.picture, dpi=100)


def main() -> None:
    flags = Flags(__doc__, AuditConfig, LoadConfig, SampleConfig)
    cfg, load = flags.build(AuditConfig), flags.build(LoadConfig)
    sampling = replace(flags.build(SampleConfig), max_new_tokens=cfg.max_new_tokens)
    require(not sampling.stop, "--stop is not supported here; tests/test_exact.py covers it")
    generator = Generator.load(**asdict(load) | {"ckpt": load.ckpt or "bundled"})
    prompt, tokenizer = tokenise_prompt(cfg.prompt, generator.tokenizer), generator.tokenizer

    def next_token(tokens: Sequence) -> np.ndarray:
        """From one fresh pass over the whole text, with nothing cached or rolled back."""
        history = History(prompt, len(prompt) + len(tokens), sampling, tokenizer)
        for token in tokens:
            history.append(token)
        return probabilities(
            step(generator.target_engine, history.tokens, generator.target_engine.new_cache(len(history)), 1)[1][0],
            history,
        )

    ends = frozenset() if sampling.ignore_eos else tokenizer.eos_ids
    exact = exact_probabilities(next_token, cfg.max_new_tokens, ends, floor=1 / cfg.samples)
    seen = {}
    print("| decoding | chi-squared p-value |\n| --- | --- |")
    for name in ("plain", *RULES):
        options: dict[str, Any] = asdict(sampling)
        if name != "plain":
            options |= {"draft": cfg.draft, "verify": name, "draft_length": cfg.max_new_tokens - 1}
        samples = progress_bar(range(cfg.samples), desc=name, leave=False)
        seen[name] = Counter(tuple(generator.stream(prompt, sample, **options).finish()["ids"]) for sample in samples)
        print(f"| {name} | {chi_squared_p_value(seen[name], exact):.2g} |", flush=True)
    draw(exact, seen, cfg)


if __name__ == "__main__":
    run_script(main)
