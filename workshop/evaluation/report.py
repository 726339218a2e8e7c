"""The table, the CSV file and the chart. A row is (model, drafter, benchmark, its figures).

The figures also hold the row's settings, under "point". In a sweep, those that set it apart are keys of their own.
"""

import csv
from pathlib import Path
from typing import Any

import numpy as np

from dataio.saving import replacing
from support.settings import printable
from training.plot import as_label, figure_class, save_figure

Row = tuple[str, str, str, dict[str, Any]]
SWEPT = ("temperature", "block_size", "verify")
FEW_ROUNDS = 30  # the acceptance at a position that fewer rounds reached is too noisy to draw
CSV_FIGURES = (
    "num_samples",
    "total_tokens",
    "avg_accept_length",
    "speedup",
    "throughput",
    "decode_throughput",
    "first_token_ms",
    "identical_to_plain",
    "accuracy",
)
COLUMNS = {
    "temp": ("temperature", "{:g}"),
    "block": ("block_size", "{}"),
    "rule": ("verify", "{}"),
    "prompts": ("num_samples", "{}"),
    "accepted length": ("avg_accept_length", "{:.2f}"),
    "(95%)": ("accept_length_ci95", "({0[0]:.2f}-{0[1]:.2f})"),
    "tokens/s": ("throughput", "{:.1f}"),
    "speed-up": ("speedup", "{:.2f}"),
    "= plain": ("identical_to_plain", "{:.0%}"),
    "accuracy": ("accuracy", "{:.0%}"),
    "accuracy (95%)": ("accuracy_ci95", "({0[0]:.0%}-{0[1]:.0%})"),
    "TTFT ms": ("first_token_ms", "{:.1f}"),
    "decode/s": ("decode_throughput", "{:.1f}"),
    "draft+verify+rest ms": ("round_ms", "{0[draft]:.2f}+{0[verify]:.2f}+{0[rest]:.2f}"),
}


def table(rows: list[Row]) -> str:
    def line(names: tuple[str, str, str], result: dict[str, Any]) -> list[str]:
        cells = ["-" if result.get(key) is None else form.format(result[key]) for key, form in COLUMNS.values()]
        return [printable(text) for text in (*names, *cells)]

    parts = [
        (model, drafter, f"{benchmark}: {category}", {key: result.get(key) for key in SWEPT} | figures)
        for model, drafter, benchmark, result in rows
        for category, figures in result.get("categories", {}).items()
    ]
    lines = [["model", "benchmark", "drafter", *COLUMNS]]
    shown = set()
    for model, drafter, benchmark, result in sorted(rows + parts, key=lambda row: (row[0], row[2])):
        if (group := (model, benchmark, result.get("temperature"))) not in shown:
            shown.add(group)
            plain = {
                "temperature": group[2],
                "num_samples": result["num_samples"],
                "avg_accept_length": 1,
                "speedup": 1 if result["plain"]["throughput"] else None,
            }
            lines.append(line((model, benchmark, "plain"), plain | result["plain"]))
        lines.append(line((model, benchmark, drafter), result))
    columns = [column for column in zip(*lines, strict=True) if set(column[1:]) != {"-"}]
    padded = [[text.ljust(max(map(len, column))) for text in column] for column in columns]
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))


def as_text(name: str) -> str:
    """A spreadsheet would run a name that starts like a formula."""
    name = printable(name)
    return "'" + name if name.lstrip().startswith(("=", "+", "-", "@")) else name


def csv_line(row: Row) -> dict[str, object]:
    model, drafter, benchmark, result = row
    line: dict[str, object] = {"model": as_text(model), "benchmark": as_text(benchmark), "drafter": as_text(drafter)}
    line |= result["point"] | {"verify": as_text(result["point"]["verify"])}
    line |= {key: result.get(key) for key in CSV_FIGURES}
    for name in ("accept_length", "speedup"):
        low, high = result[f"{name}_ci95"] or (None, None)
        line |= {f"{name}_low": low, f"{name}_high": high}
    line |= {f"{part}_ms": (result.get("round_ms") or {}).get(part) for part in ("draft", "verify", "rest")}
    return line | {"plain_throughput": result["plain"]["throughput"]}


def write_csv(rows: list[Row], path: Path) -> None:
    lines = [csv_line(row) for row in rows]
    with replacing(path) as partial, open(partial, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(lines[0]))
        writer.writeheader()
        writer.writerows(lines)


def block_places(rows: list[Row]) -> dict[int | str, int]:
    """Where each block size of a sweep stands on the chart's axis. `auto` comes after the numbers."""
    sizes = {row[3]["block_size"] for row in rows if "block_size" in row[3]}
    places: dict[int | str, int] = {size: size for size in sorted(sizes - {"auto"})}
    if "auto" in sizes:
        places["auto"] = max(places.values(), default=0) + 2
    return places


def series_of(rows: list[Row]) -> dict[str, list[dict[str, Any]]]:
    """Rows that differ only in their block size, under a label that names what sets them apart from the others."""
    series: dict[str, list[dict[str, Any]]] = {}
    places = block_places(rows)
    for row in sorted(rows, key=lambda row: places.get(row[3].get("block_size", 0), 0)):
        names = [str(row[i]) for i in (0, 2, 1) if i == 1 or len({other[i] for other in rows}) > 1]
        names += [f"temperature {row[3]['temperature']:g}"] if "temperature" in row[3] else []
        names += [row[3]["verify"]] if "verify" in row[3] else []
        names += ["auto"] if row[3].get("block_size") == "auto" else []  # no line leads to it
        series.setdefault(as_label(", ".join(names)), []).append(row[3])
    return series


def chart(rows: list[Row], path: Path) -> None:
    rows = [row for row in rows if row[3]["speedup"]]
    if not rows or figure_class() is None:
        return
    series = series_of(rows)
    places = block_places(rows)
    sweep = bool(places)
    figure = figure_class()(figsize=(12, 7 + 0.15 * len(rows)), layout="constrained")
    length, speedup, position, time = figure.subplots(2, 2).flat
    handles = []
    for number, results in enumerate(series.values()):
        style = {"color": f"C{number % 10}", "marker": "os^Dv"[number // 10 % 5]}
        aside = 0.2 * ((number + 0.5) / len(series) - 0.5)  # so that intervals do not hide each other
        x = [places[result["block_size"]] + aside if sweep else number + 1 for result in results]
        for axes, key, interval in (length, "avg_accept_length", "accept_length"), (speedup, "speedup", "speedup"):
            draw(axes, x, [r[key] for r in results], [r[f"{interval}_ci95"] for r in results], style)
        largest = results[-1]
        shown = sum(count >= FEW_ROUNDS for count in largest["rounds_by_position"])
        shares, intervals = largest["acceptance_by_position"], largest["acceptance_by_position_ci95"]
        handles += draw(position, [i + 1 + aside for i in range(shown)], shares[:shown], intervals[:shown], style)

    for axes, title in (length, "accepted length"), (speedup, "speed-up over plain decoding"):
        axes.axhline(1, color="black", linewidth=0.8)
        ticks = places or {number: number for number in range(1, len(series) + 1)}
        axes.set_xticks(list(ticks.values()), [str(label) for label in ticks])
        axes.set(title=title, xlabel="block size" if sweep else "number in the legend", xmargin=0.15)
    position.set(title="acceptance, given that all earlier drafts were accepted", ylim=(0, 1.02))
    position.set_xlabel(f"draft position, if {FEW_ROUNDS} rounds or more reached it" + ", in the largest block" * sweep)
    position.locator_params(axis="x", integer=True, min_n_ticks=1)
    draw_rounds(time, series)
    labels = [f"{number}. {label}" for number, label in enumerate(series, start=1)]
    figure.legend(handles, labels, loc="outside upper center", ncols=2, title="vertical lines are 95% intervals")
    save_figure(figure, path, bbox_inches="tight")


def draw(axes: Any, x: list[float], y: list[float], intervals: list[list[float] | None], style: dict[str, str]) -> Any:
    for at, interval in zip(x, intervals, strict=True):
        axes.plot([at, at], interval or [np.nan] * 2, color=style["color"], marker="_")
    axes.grid(True, alpha=0.3)
    return axes.plot(x, y, **style)


def draw_rounds(axes: Any, series: dict[str, list[dict[str, Any]]]) -> None:
    bars = {
        f"{number}" + (f", block {result['block_size']}" if "block_size" in result else ""): result["round_ms"]
        for number, results in enumerate(series.values(), start=1)
        for result in results
    }
    left = np.zeros(len(bars))
    for part, grey in {"draft": "0.2", "verify": "0.55", "rest": "0.8"}.items():
        widths = [times[part] if times else 0 for times in bars.values()]
        axes.barh(list(bars), widths, left=left, label=part, color=grey)
        left = left + widths
    axes.set(title="time of a round", xlabel="ms", ylabel="number in the legend", xlim=(0, 1.25 * left.max() or 1))
    axes.invert_yaxis()
    axes.legend(loc="upper right")
