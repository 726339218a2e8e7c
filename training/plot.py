"""loss.png, drawn from log.jsonl."""

from functools import cache
from pathlib import Path
from typing import Any

from config import UserError
from console import need, note
from dataio.saving import recover_lines, replacing


@cache
def figure_class() -> Any:
    """matplotlib's Figure, which has no type here because it is optional, or None without it."""
    try:
        return need("matplotlib.figure", "plot", "drawing a chart").Figure
    except UserError as error:
        note(str(error))
        return None


def save_figure(figure: Any, path: Path, **options: str) -> None:
    with replacing(path) as partial, open(partial, "wb") as file:
        figure.savefig(file, format="png", dpi=110, **options)


def plot_log(log: Path, picture: Path, score: str) -> None:
    if figure_class() is None:
        return
    entries = recover_lines(log)
    accept = "accept_1" if any("accept_1" in entry for entry in entries) else "mtp_accept"
    titles = {"loss": "training loss (nats)", score: "validation: " + score, accept: "acceptance of the first draft"}
    figure = figure_class()(figsize=(11, 3.2), layout="constrained")
    for axes, (key, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        points = [(entry["step"], entry[key]) for entry in entries if key in entry]
        axes.plot(*zip(*points, strict=True), marker="o" if len(points) < 40 else "", linewidth=1)
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.3)
    save_figure(figure, picture)
