"""The project on CUDA and on MPS, as far as tests/standin.py can show. The tests themselves are in tests/on_device/."""

import os
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, copy_of_the_source

pytestmark = pytest.mark.slowest


def run_on(kind, *arguments, root=ROOT):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--basetemp", os.path.abspath("inner")]
    env = os.environ | {"STANDIN": kind, "OMP_NUM_THREADS": "1"}
    return subprocess.run(
        [*command, *arguments], cwd=root, env=env, capture_output=True, encoding="utf-8", timeout=1800
    )


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_everything_runs_on_the_device(kind):
    result = run_on(kind, "tests/on_device")
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_missing_move_to_the_device_is_caught(tmp_path):
    copy = copy_of_the_source(tmp_path)
    shutil.copytree(ROOT / "tests", copy / "tests")
    source = (copy / "train.py").read_text("utf-8")
    assert ".to(device)" in source
    (copy / "train.py").write_text(source.replace(".to(device)", "", 1), "utf-8")
    result = run_on("cuda", "tests/on_device/test_training.py", "--exitfirst", root=copy)
    assert result.returncode == 1 and "found cuda:0 and cpu" in result.stdout
