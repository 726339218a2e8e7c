"""The project on CUDA and on MPS, as far as a stand-in can show. The tests themselves are in tests/on_device/."""

import os
import subprocess
import sys

import pytest

from helpers.common import ROOT

pytestmark = pytest.mark.slowest


def run_on(kind, *arguments):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--basetemp", os.path.abspath("inner")]
    env = os.environ | {"STANDIN": kind, "OMP_NUM_THREADS": "1"}
    return subprocess.run(
        [*command, *arguments], cwd=ROOT, env=env, capture_output=True, encoding="utf-8", timeout=1800
    )


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_everything_runs_on_the_device(kind):
    result = run_on(kind, "tests/on_device")
    assert result.returncode == 0, result.stdout + result.stderr
