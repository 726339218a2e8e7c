"""This checkout against another, by turns: compiling the kernels, and plain decoding of the bundled model.

git worktree add ../older COMMIT
python -m benchmarks.versus ../older
"""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from workshop.evaluation.prompt_sets import STORIES

DECODER = """
import json, sys, time
from generate import Generator
began = time.perf_counter()
generator = Generator.load("bundled", engine="fused", device="cpu")
print(time.perf_counter() - began, flush=True)
for line in sys.stdin:
    meta = generator.stream(*json.loads(line)).finish()
    print(meta["tokens"], meta["seconds"], flush=True)
"""


def reply(process: "subprocess.Popen[str]") -> list[float]:
    assert process.stdout
    return [float(word) for word in process.stdout.readline().split()]


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    folders = [Path(__file__).resolve().parent.parent, Path(sys.argv[1])]
    with ExitStack() as stack:
        processes, compiling, laps = [], [], []
        for folder in folders:
            env = os.environ | {"NUMBA_CACHE_DIR": stack.enter_context(TemporaryDirectory())}
            command, pipe = [sys.executable, "-c", DECODER], subprocess.PIPE
            process = subprocess.Popen(command, cwd=folder, env=env, stdin=pipe, stdout=pipe, text=True)
            processes.append(stack.enter_context(process))
            compiling += reply(process)
        for sample, prompt in enumerate(STORIES * 10):
            for process in processes:
                time.sleep(0.02)  # until the other's threads have stopped spinning
                print(json.dumps([prompt, sample]), file=process.stdin, flush=True)
                laps.append(reply(process))
    rates = [sum(lap[0] for lap in laps[i::2]) / sum(lap[1] for lap in laps[i::2]) for i in (0, 1)]
    for name, (ours, theirs) in {"first start, seconds": compiling, "plain, tokens/s": rates}.items():
        print(f"{name}: {ours:.1f} here and {theirs:.1f} there, a ratio of {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
