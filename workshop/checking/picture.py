"""The chart of sampled frequencies against exact probabilities."""

from pathlib import Path

import numpy as np

from support.console import need, note
from training.plot import as_label, save_figure
from workshop.checking.sampling import FREQUENT, Samples
from workshop.checking.verdict import FAIL

TICKS = (0.0001, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1)


def require_drawable(picture: str) -> Path:
    """Before the sampling, and not after it."""
    need("matplotlib.figure", "plot", "--picture")
    path = Path(picture).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def draw(panels: dict[str, Samples], path: Path) -> None:
    """A dot for each frequent completion. A right sampler's dots lie in the grey band."""
    size = (max(4.5, 2.4 * len(panels)), 2.9)
    figure = need("matplotlib.figure", "plot", "--picture").Figure(figsize=size, layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (name, samples) in zip(row, panels.items(), strict=True):
        total = samples.seen.total()
        frequent = [tokens for tokens in samples.finished if samples.exact[tokens] * total >= FREQUENT]
        chances = np.array([samples.exact[tokens] for tokens in frequent])
        shares = [max(samples.seen[tokens], 0.5) / total for tokens in frequent]  # 0 has no place on a log scale
        line = np.geomspace(chances.min(initial=1) / 1.2, min(1, 1.2 * chances.max(initial=FREQUENT / total)))
        margin = 3 * np.sqrt(line * (1 - line) / total)
        failed = samples.verdict().status == FAIL
        axes.fill_between(line, line - margin, line + margin, color="0.8", label="3 standard errors")
        axes.loglog(chances, shares, ".", color="C3" if failed else "C0", label="one completion")
        axes.set(title=as_label(name) + " (lossy)" * failed, xlabel="exact probability")
        ticks = [tick for tick in TICKS if line.min() <= tick <= line.max()]
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks], fontsize=8)
        axes.tick_params(axis="x", which="minor", labelbottom=False)  # they collide when the range is narrow
    row[0].set(ylabel="share of the samples")
    row[0].legend(loc="lower right", fontsize=8)
    save_figure(figure, path)
    note(f"wrote {path}")
