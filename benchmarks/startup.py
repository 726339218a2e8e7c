"""Time to the first token and peak memory of generate.py, beside `import torch`. Linux and macOS.

python -m benchmarks.startup --ckpt bundled --spec    # all flags go to generate.py
"""

import os
import statistics
import subprocess
import sys
import time

PROMPT = "Once upon a time"


def run(*arguments: str) -> tuple[float, float]:
    """Seconds until something follows the prompt on standard output, and peak resident megabytes."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    assert process.stdout
    process.stdout.read(len(PROMPT) + 1)
    first = time.perf_counter() - began
    process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"this failed: python {' '.join(arguments)}")
    return first, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main() -> None:
    commands = {
        "import torch": ["-c", f"import torch; print({PROMPT!r}, flush=True)"],
        "generate.py": ["generate.py", "--prompt", PROMPT, *sys.argv[1:]],
    }
    laps = [[run(*command) for command in commands.values()] for _ in range(4)][1:]  # the first may compile
    for name, results in zip(commands, zip(*laps, strict=True), strict=True):
        times, peaks = zip(*results, strict=True)
        print(f"{name}: first output after {statistics.median(times):.2f} s, peak memory {max(peaks):.0f} MB")


if __name__ == "__main__":
    main()
