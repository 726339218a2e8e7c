"""The table and the chart. A row is (model, drafter, benchmark, its figures)."""

from pathlib import Path
from typing import Any

from training.plot import figure_class

Row = tuple[str, str, str, dict[str, Any]]


def table(rows: list[Row]) -> str:
    def cell(value: float | None, pattern: str) -> str:
        return "-" if value is None else format(value, pattern)

    lines = [
        (
            "model",
            "benchmark",
            "drafter",
            "prompts",
            "accepted length (95%)",
            "tokens/s",
            "speed-up",
            "= plain",
            "accuracy",
        )
    ]
    shown = set()
    for model, drafter, benchmark, result in sorted(rows, key=lambda row: (row[0], row[2])):
        count, plain = str(result["num_samples"]), result["plain"]
        if (model, benchmark) not in shown:
            shown.add((model, benchmark))
            rate, accuracy = cell(plain["throughput"], ".1f"), cell(plain.get("accuracy"), ".0%")
            lines.append((model, benchmark, "plain", count, "1.00", rate, "1.00", "-", accuracy))
        interval = " ({:.2f}-{:.2f})".format(*result["accept_length_ci95"]) if result["accept_length_ci95"] else ""
        lines.append((
            model, benchmark, drafter, count, cell(result["avg_accept_length"], ".2f") + interval,
            cell(result["throughput"], ".1f"), cell(result["speedup"], ".2f"),
            cell(result.get("identical_to_plain"), ".0%"), cell(result.get("accuracy"), ".0%"),
        ))  # fmt: skip
    columns = [column for column in zip(*lines, strict=True) if set(column[1:]) != {"-"}]
    padded = [[text.ljust(max(map(len, column))) for text in column] for column in columns]
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))


def chart(rows: list[Row], path: Path) -> None:
    rows = [row for row in rows if row[3]["speedup"]]
    if not rows or figure_class() is None:
        return
    several = len({row[0] for row in rows}) > 1
    labels = [
        " / ".join(Path(name).name for name in (benchmark, drafter)) + f"\n{model}" * several
        for model, drafter, benchmark, _ in rows
    ]
    figure = figure_class()(figsize=(12, 2.4 + 0.35 * len(rows)), layout="constrained")
    length, speedup, position = figure.subplots(1, 3)
    colours = [f"C{i % 10}" for i in range(len(rows))]
    for axes, key, title in [
        (length, "avg_accept_length", "accepted length"),
        (speedup, "speedup", "speed-up over plain"),
    ]:
        axes.bar_label(axes.barh(range(len(rows)), [row[3][key] for row in rows], color=colours), fmt="%.2f", padding=2)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=title, yticks=[], xmargin=0.15)
        axes.invert_yaxis()
    length.set_yticks(range(len(rows)), labels, parse_math=False)  # a file's name may hold dollar signs
    for row, colour in zip(rows, colours, strict=True):
        shares = row[3]["acceptance_by_position"]
        position.plot(range(1, len(shares) + 1), shares, marker="o", color=colour)
    position.set(title="acceptance, if all before stood", xlabel="draft", ylim=(0, 1.02))
    position.locator_params(axis="x", integer=True)
    figure.savefig(path, dpi=110)
