import gc

import pytest
import torch

from dataio import checkpoint
from support import console

from helpers.common import ODD, byte_tokenizer, random_model

torch.set_num_threads(1)  # the models here are too small to gain from more

DEVICES = ["cpu"] + ["cuda"] * torch.cuda.is_available() + ["mps"] * torch.backends.mps.is_available()


def pytest_collection_modifyitems(items):
    """Workers start on equal shares of this list, and steal from the ends of each other's.

    With the slow tests first, one worker compiles the fused kernels while another runs the quick tests, and so none is
    compiled twice. The quick tests then even out the finish.
    """
    items.sort(key=lambda item: not (item.get_closest_marker("slow") or item.get_closest_marker("slowest")))


def pytest_collection_finish():
    gc.freeze()  # or every full collection would search all that has been imported


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def fresh_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(console, "quiet", False)
    torch.manual_seed(0)


@pytest.fixture
def small_checkpoint(tmp_path):
    model = random_model(ODD, vocab_size=257, max_seq_len=64)
    checkpoint.write(checkpoint.pack(model, byte_tokenizer(), "Hello", "nothing"), tmp_path / "small.pt")
    return str(tmp_path / "small.pt")
