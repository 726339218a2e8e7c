"""Draw the README's picture: the real output of --trace, in the colours that a terminal gives it.

python -m benchmarks.trace_picture
"""

import shlex
import subprocess
import sys
from pathlib import Path

from training.plot import figure_class

ROOT = Path(__file__).resolve().parent.parent
FLAGS = '--prompt "Once upon a time" --trace --draft-length 3 --max-new-tokens 16'
COLOURS = {
    "accepted": "#7ee787",
    "rejected": "#ff7b72",
    "dropped": "#8b949e",
    "corrected": "#e3b341",
    "extra": "#79c0ff",
}


def main() -> None:
    command = [sys.executable, "generate.py", "--ckpt", "bundled", *shlex.split(FLAGS)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8", check=True)
    rounds = [part.splitlines() for part in result.stderr.split("\n\n") if part.startswith("round")]
    rounds[-1] = [line for line in rounds[-1] if not line.startswith("[")]  # the closing statistics
    half = (len(rounds) + 1) // 2
    columns = [[line for lines in side for line in (*lines, "")] for side in (rounds[:half], rounds[half:])]
    height = max(map(len, columns)) + 4
    placed = [(0.0, 0, f"$ python generate.py {FLAGS}"), (0.0, height - 2, result.stdout.strip().replace("\n", " "))]
    placed += [(side / 2, row, line) for side, lines in enumerate(columns) for row, line in enumerate(lines, start=2)]

    figure = figure_class()(figsize=(12.5, 0.2 * height), facecolor="#0d1117")
    for x, row, line in placed:
        colour = COLOURS.get((line.split() or [""])[0], "#e6edf3")
        figure.text(
            x + 0.015, 1 - (row + 1.2) / height, line, color=colour, family="monospace", size=10, parse_math=False
        )
    figure.savefig(ROOT / "docs/trace.png", dpi=110)


if __name__ == "__main__":
    main()
