"""These tests run on standin.py, which changes torch for good, so tests/test_simulated_gpus.py gives them a process.

To run some by themselves: STANDIN=cuda python -m pytest tests/on_device -k resumed
"""

import os

import pytest

KIND = os.environ.get("STANDIN")

if KIND:
    import standin

    DEVICE = standin.install(KIND)
else:
    collect_ignore_glob = ["*"]


@pytest.fixture
def kind():
    """What --device calls it: cuda or mps."""
    return KIND


@pytest.fixture
def device():
    return DEVICE
