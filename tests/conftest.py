import pytest
import torch
from helpers import ODD, byte_tokenizer, random_model

import console
from dataio import checkpoint

torch.set_num_threads(1)  # the models here are too small to gain from more

DEVICES = ["cpu"] + ["cuda"] * torch.cuda.is_available() + ["mps"] * torch.backends.mps.is_available()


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
