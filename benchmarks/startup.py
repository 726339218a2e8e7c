"""The time and peak memory of a whole generate.py command, beside `import torch`. Linux and macOS.

python -m benchmarks.startup --ckpt bundled --spec    # all flags go to generate.py
"""

import os
import statistics
import subprocess
import sys
import time
from tempfile import TemporaryDirectory


def run(arguments: list[str], kernels_cached: bool) -> tuple[float, float]:
    """Seconds, and peak resident megabytes."""
    with TemporaryDirectory() as empty:
        env = os.environ | ({} if kernels_cached else {"NUMBA_CACHE_DIR": empty})
        began, null = time.perf_counter(), subprocess.DEVNULL
        _, status, usage = os.wait4(
            subprocess.Popen([sys.executable, *arguments], env=env, stdout=null, stderr=null).pid, 0
        )
        if status:
            sys.exit(f"this failed: python {' '.join(arguments)}")
        return time.perf_counter() - began, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main() -> None:
    command = ["generate.py", *sys.argv[1:]]
    cases = {
        "import torch": (["-c", "import torch"], True),
        "generate.py, no kernels cached": (command, False),
        "generate.py --engine fused, kernels cached": ([*command, "--engine", "fused"], True),
    }
    if "--engine" in command:  # which would compile every time
        del cases["generate.py, no kernels cached"]
    laps = [[run(*case) for case in cases.values()] for _ in range(4)][1:]  # the first may compile
    times = [statistics.median(seconds for seconds, _ in results) for results in zip(*laps, strict=True)]
    for name, taken, results in zip(cases, times, zip(*laps, strict=True), strict=True):
        print(f"{name}: {taken:.2f} s ({taken / times[0]:.1f}x), peak memory {max(mb for _, mb in results):.0f} MB")


if __name__ == "__main__":
    main()
