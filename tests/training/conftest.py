"""A short text to train on, and no charts unless a test is about them."""

from pathlib import Path

import pytest

from dataio import synthetic
from training import run
from workshop.evaluation import report


@pytest.fixture
def stories(small_checkpoint, monkeypatch, request):
    synthetic.write_stories(Path("stories.txt"), count=20)
    if "picture" not in request.node.name:
        monkeypatch.setattr(run, "plot_log", lambda *_: None)
        monkeypatch.setattr(report, "chart", lambda *_: None)
