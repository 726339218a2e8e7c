"""Real processes get real signals. Each is sent once a file shows that the run has come far enough."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch

import distill
import evaluate
from dataio import checkpoint, synthetic
from dataio.saving import locked

from helpers.common import ROOT
from helpers.runs import SMALL

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and sends signals")]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}
HELD = """
import time
from pathlib import Path
from workshop.drafters.ngram import NgramDrafter

class Held(NgramDrafter):
    def propose(self, history, rng):
        while Path("hold").exists() and any(file.read_bytes() for file in Path("results").glob("unfinished-*")):
            Path("holding").write_text("\\n")
            time.sleep(0.05)
        return super().propose(history, rng)
"""


def has_a_line(pattern):
    with suppress(FileNotFoundError):  # the run may rename the file at any moment
        return any(b"\n" in file.read_bytes() for file in Path().glob(pattern))


@contextmanager
def started(command, until):
    """Yields the process once a file that matches `until` has a line. Then kills it, with its children."""
    process = subprocess.Popen([sys.executable, *command], env=ONE_THREAD, stdout=subprocess.PIPE, text=True)
    try:
        while not has_a_line(until):
            assert process.poll() is None, "the run ended too soon"
            time.sleep(0.01)
        yield process
    finally:
        for children in Path(f"/proc/{process.pid}/task").glob("*/children"):
            for child in children.read_text().split():
                with suppress(ProcessLookupError):
                    os.kill(int(child), signal.SIGKILL)
        process.kill()
        process.communicate(timeout=60)


def torchrun(flags):
    command = [sys.executable, *TORCHRUN, ROOT / "train.py", *f"{SMALL} {flags}".split()]
    return subprocess.run(command, env=ONE_THREAD, capture_output=True, text=True, timeout=300)


def assert_same_and_tidy(a, b):
    first, second = (checkpoint.read_any(f"{folder}/last.pt") for folder in (a, b))
    key = "weights" if "drafter" in first else "model"
    torch.testing.assert_close(first[key], second[key], atol=0, rtol=0)
    assert not [file for file in Path(b).rglob("*") if file.suffix in (".partial", ".new", ".lock")]


@pytest.mark.parametrize("kind", ["mtp", "dflash"])
def test_distilling_is_killed_as_it_writes_and_again_as_it_trains(kind, small_checkpoint):
    Path("prompts.txt").write_text("a\nb\n")
    flags = f"--ckpt small.pt --drafter {kind} --prompts prompts.txt --own-tokens 500 --steps 20 --evals 2 --device cpu"
    command = [ROOT / "distill.py", *flags.split(), "--out", "killed"]
    distill.main([*flags.split(), "--out", "whole"])
    for until in ("killed/tokens/own-*", "killed/last.pt"):
        with started(command, until):
            pass
    distill.main(["--resume", "--out", "killed", "--device", "cpu"])
    assert_same_and_tidy("whole", "killed")


@pytest.mark.slowest
def test_a_killed_torchrun_resumes():
    synthetic.write_stories(Path("stories.txt"), count=20)
    flags = "--steps 20 --evals 2 --out"
    assert torchrun(f"{flags} whole").returncode == 0
    with started([*TORCHRUN, ROOT / "train.py", *f"{SMALL} {flags} killed".split()], "killed/last.pt"):
        pass
    assert torchrun(f"{flags} killed --resume").returncode == 0
    assert_same_and_tidy("whole", "killed")


def test_a_second_torchrun_is_refused():
    with locked(Path("checkpoints/.training.lock")):
        result = torchrun("")
    assert result.returncode and result.stderr.count("error: another run") == 1 and "[rank1]" not in result.stderr
    assert not Path("checkpoints").exists()


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_stopped_evaluation_reports_and_carries_on(name, small_checkpoint, capsys):
    number = getattr(signal, name)  # Windows has no SIGKILL
    # The drafter holds the run in its second prompt for as long as the file `hold` exists.
    Path("held.py").write_text(HELD)
    Path("hold").touch()
    flags = "--ckpt small.pt --engine torch --max-new-tokens 4 --num-samples 3 --draft held.py".split()
    with started([ROOT / "evaluate.py", *flags], "holding") as process:
        process.send_signal(number)
        table = process.communicate(timeout=120)[0]
    assert ("held.py" in table) == (number != signal.SIGKILL) and process.returncode in (128 + number, -number)
    Path("hold").unlink()
    evaluate.main(flags)
    assert "carrying on from the 1 samples" in capsys.readouterr().err
    results = [json.loads(file.read_text()) for file in Path("results").glob("*.json")]
    counts = sorted((result["complete"], result["stories"]["num_samples"]) for result in results)
    assert counts == [(False, 1)] * (number != signal.SIGKILL) + [(True, 3)]
    assert all(name.startswith("eval-") for name in os.listdir("results"))
