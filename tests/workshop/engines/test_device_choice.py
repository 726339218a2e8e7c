"""Choosing a device, and what it costs, with no device at hand."""

import importlib.util

import numpy as np
import pytest
import torch
from torch.torch_version import TorchVersion

from config import LoadConfig, SampleConfig, UserError
from dataio import checkpoint
from decoding.engine import TopK, TorchEngine, narrowed
from decoding.history import History
from decoding.probabilities import probabilities
from generate import Generator
from support.devices import pick_device, require_compiler
from workshop.checking.toys import toy_tokenizer
from workshop.drafters.draft_model import ModelDrafter
from workshop.engines import launcher
from workshop.models import drafter_file
from workshop.models.llama import Llama, LlamaConfig
from workshop.runtime import pacing

from helpers.common import ODD, block_network, random_model

QWEN3 = {"0.6B": (1024, 28, 16, 3072), "8B": (4096, 36, 32, 12288)}


def qwen3(size):
    """On the meta device, which holds no numbers and is costed as a CUDA card."""
    names = "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"
    common = {"model_type": "qwen3", "vocab_size": 151_936, "num_key_value_heads": 8}
    cfg = LlamaConfig.from_hf(common | dict(zip(names, QWEN3[size], strict=True)))
    return Llama(cfg, {name: torch.empty(shape, device="meta") for name, shape in cfg.shapes().items()})


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.13.0"))


@pytest.fixture
def nvidia(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    torch.backends.cuda.enable_cudnn_sdp(True)


@pytest.mark.parametrize("machine, gpu", [("mac", "mps"), ("nvidia", "cuda")])
def test_beside_a_gpu_a_small_model_decodes_on_the_cpu_and_says_so(machine, gpu, request, capsys):
    request.getfixturevalue(machine)
    assert Generator.load("bundled", engine="torch").device.type == "cpu"
    assert f"--device {gpu}" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{"device": "mps"}, {"engine": "compiled"}, {}], ids=str)
def test_on_a_mac_the_gpu_takes_a_large_model_and_whatever_asks_for_it(options, mac, capsys):
    model = random_model(ODD) if options else qwen3("0.6B")
    assert launcher.decoding_device(LoadConfig(**options), model).type == "mps" and not capsys.readouterr().err


@pytest.mark.parametrize("options", [{"engine": "fused"}, {"quantize": "int8"}], ids=str)
def test_beside_a_gpu_the_fused_engine_needs_no_device_flag(options, nvidia):
    assert launcher.decoding_device(LoadConfig(), qwen3("8B")).type == "cuda"
    assert launcher.decoding_device(LoadConfig(**options), qwen3("8B")).type == "cpu"
    assert launcher.decoding_device(LoadConfig(device="cuda", **options), qwen3("8B")).type == "cuda"  # to be refused


@pytest.mark.parametrize("name", ["auto", "mps"])
def test_mps_is_refused_under_a_torch_whose_attention_sees_the_future(name, mac, monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.12.1"))
    with pytest.raises(UserError, match="torch>=2.13"):
        pick_device(name)
    assert pick_device("cpu").type == "cpu"


def test_cudnn_attention_is_off_on_cuda(nvidia):
    pick_device("cpu")
    assert torch.backends.cuda.cudnn_sdp_enabled()
    pick_device("auto")
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_compiling_for_cuda_names_a_missing_triton(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="--compile needs Triton"):
        require_compiler("--compile", torch.device("cuda"))
    require_compiler("--compile", torch.device("mps"))


@pytest.mark.parametrize("kind", ["model", "dflash"])
@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA out of memory."), RuntimeError("MPS backend out of memory")], ids=str
)
def test_a_drafter_that_does_not_fit_is_not_called_damaged(kind, error, small_checkpoint, tmp_path, monkeypatch):
    generator, draft = Generator.load(small_checkpoint, device="cpu", engine="torch"), small_checkpoint
    if kind == "dflash":
        draft = tmp_path / "drafter.pt"
        checkpoint.write(
            drafter_file.pack(block_network(kind, generator.target_model), small_checkpoint, "nothing"), draft
        )

    def full(*_):
        raise error

    with monkeypatch.context() as patch, pytest.raises(UserError, match="--draft .* does not fit in the memory"):
        patch.setattr(torch.nn.Module, "to", full)
        generator.stream("Hello", draft=str(draft))
    assert generator.stream("Hello", draft=str(draft), draft_length=2, max_new_tokens=4).finish()["drafted"]


def test_the_user_is_told_once_that_a_drafter_cannot_pay(capsys):
    pacing.say_it_cannot_pay.cache_clear()
    target = TorchEngine(qwen3("8B"))
    target.device = torch.device("cpu")
    for _ in range(2):
        assert pacing.choose_pace("auto", target, ModelDrafter(target, 64)).next_length() <= 1
    assert capsys.readouterr().err.count("expect no speed-up: on the torch engine") == 1


def test_on_a_cpu_a_much_smaller_model_pays(capsys):
    pacing.say_it_cannot_pay.cache_clear()
    target, drafter = TorchEngine(qwen3("8B")), TorchEngine(qwen3("0.6B"))
    target.device = drafter.device = torch.device("cpu")
    assert pacing.choose_pace("auto", target, ModelDrafter(drafter, 64)).next_length() >= 2
    assert not capsys.readouterr().err


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("seed", range(30))
def test_narrowed_rows_give_the_same_distribution_to_the_last_bit(seed, dtype):
    rng, tokenizer = np.random.default_rng(seed), toy_tokenizer(*(f"w{i}" for i in range(39)))
    values = [-np.inf, -0.0, 0.0, *rng.normal(0, 3, rng.choice([1, 4, 100]))]  # the fewer, the more ties
    rows = torch.tensor(rng.choice(values, (1, 3, 48))).to(dtype)  # of which the last 8 only pad the vocabulary
    cfg = SampleConfig(
        temperature=float(rng.choice([0, 0.3, 1])), top_k=int(rng.integers(1, 40)),
        top_p=float(rng.choice([0.5, 1])), min_p=float(rng.choice([0, 0.1])),
    )  # fmt: skip
    history = History([1], 9, cfg, tokenizer)
    for candidates, row in zip(narrowed(rows, history.top), rows[0].float().numpy(), strict=True):
        assert probabilities(candidates, history).tobytes() == probabilities(row, history).tobytes()


def test_a_nan_is_not_lost_in_narrowing():
    history = History([1], 9, SampleConfig(top_k=2), toy_tokenizer(*"abc"))
    (candidates,) = narrowed(torch.tensor([[[3.0, 2.0, 1.0, torch.nan]]]), TopK(2, 4))
    with pytest.raises(UserError, match="NaN"):
        probabilities(candidates, history)
