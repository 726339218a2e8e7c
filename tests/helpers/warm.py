"""Runs a script in a process of its own, forked from one that has imported torch. That spares most of a launch.

The project is not imported there, so each script reads the source afresh, and may be an edited copy.
"""

import multiprocessing
import os
import runpy
import sys
from pathlib import Path
from subprocess import CompletedProcess
from tempfile import TemporaryDirectory

TESTS = Path(__file__).resolve().parent.parent
CONTEXT = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
if sys.platform != "win32":
    CONTEXT.set_forkserver_preload(["torch", "torch._dynamo"])  # the optimisers import the second


def as_main(command, path, env, streams):
    import torch

    os.environ.update(env)
    torch.set_num_threads(int(env.get("OMP_NUM_THREADS", 1)))
    for number in (1, 2):
        os.dup2(os.open(f"{streams}/{number}", os.O_WRONLY | os.O_CREAT), number)
    sys.path[:] = path + [entry for entry in sys.path if Path(entry).resolve() not in (TESTS, TESTS.parent)]
    sys.argv[:] = command
    runpy.run_path(command[0], run_name="__main__")


def run(script, *arguments, env=None, imports_first=()):
    """As `python script arguments`, with the folders `imports_first` on the path before the script's own."""
    command = [str(word) for word in (script, *arguments)]
    path = [str(folder) for folder in (*imports_first, Path(script).parent)]
    with TemporaryDirectory() as streams:
        process = CONTEXT.Process(target=as_main, args=(command, path, env or {}, streams))
        process.start()
        process.join(600)
        process.kill()
        return CompletedProcess(command, process.exitcode, *(Path(streams, n).read_text("utf-8") for n in "12"))
