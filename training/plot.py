"""loss.png, drawn from log.jsonl."""

import re
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from config import UserError
from dataio.saving import recover_lines, replacing
from support.console import need, note
from support.settings import printable
from training.report import Report


@cache
def figure_class() -> Any:
    """matplotlib's Figure, which has no type here because it is optional, or None without it."""
    try:
        return need("matplotlib.figure", "plot", "drawing a chart").Figure
    except UserError as error:
        note(str(error))
        return None


def as_label(name: str) -> str:
    """A dollar sign would start a formula, and matplotlib's font has no East Asian characters."""
    label = printable(name).replace("$", r"\$")
    return "".join(char if char < "\u2e80" else ascii(char)[1:-1] for char in label)


def save_figure(figure: Any, path: Path, **options: str) -> None:
    with replacing(path) as partial, open(partial, "wb") as file:
        figure.savefig(file, format="png", dpi=110, **options)


def curve(axes: Any, entries: list[Report], key: str, **style: Any) -> None:
    having = [entry for entry in entries if key in entry]
    marker = "o" if len(having) < 40 else ""
    axes.plot([entry["step"] for entry in having], [entry[key] for entry in having], marker=marker, **style)


def plot_loads(axes: Any, evaluations: list[Report]) -> None:
    """A line for each expert, in its layer's colour."""
    steps = [entry["step"] for entry in evaluations]
    loads = np.array([entry["expert_loads"] for entry in evaluations])  # [evaluation, layer, expert]
    for layer in range(loads.shape[1]):
        axes.plot(steps, loads[:, layer], color=f"C{layer % 10}", marker=".", linewidth=0.7, alpha=0.7)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(title="each expert's load, coloured by layer", ylabel="1 is an even share")
    axes.set_ylim(bottom=0)


def plot_log(log: Path, picture: Path, score: str) -> None:
    """The loss, the drafts' acceptance, and the experts' loads. A run that logs no loads shows its `score` instead."""
    if figure_class() is None:
        return
    entries = recover_lines(log)
    newest = entries[-1]
    figure = figure_class()(figsize=(12, 3.4), layout="constrained")
    loss, acceptance, third = figure.subplots(1, 3, sharex=True)

    curve(loss, entries, "loss", label="training", linewidth=1)
    for key in filter(re.compile(r"mtp_loss(_\d+)?").fullmatch, newest):
        curve(loss, entries, key, label=f"training, {key}", linewidth=1)
    if "val_loss" in newest:
        curve(loss, entries, "val_loss", label="validation")
    loss.set(title="loss", ylabel="nats per token")
    loss.legend()

    drafts = [key for key in newest if re.fullmatch(r"(mtp_)?accept(_\d+)?", key)]
    for number, key in enumerate(drafts, start=1):
        curve(acceptance, entries, key, label=f"draft {number}")
    acceptance.set(title="acceptance at temperature 1", ylim=(0, 1))
    if drafts:
        acceptance.legend(ncols=1 + len(drafts) // 6)

    if "expert_loads" in newest:
        plot_loads(third, [entry for entry in entries if "expert_loads" in entry])
    else:
        curve(third, entries, score)
        third.set(title=f"validation: {score}")

    for axes in (loss, acceptance, third):
        axes.set(xlabel="step")
        axes.grid(alpha=0.3)
    save_figure(figure, picture)
