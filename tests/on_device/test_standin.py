"""The stand-in itself: the other tests here mean something only if it refuses and counts as it says."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from config import UserError
from support import devices

from standin import counting
from standin_counts import Attention


@pytest.fixture
def x(device):
    return torch.arange(4.0).to(device)


@pytest.fixture
def cuda_only(kind):
    if kind != "cuda":
        pytest.skip("only CUDA has this")


def test_the_project_takes_it_for_the_real_device(kind, device, x):
    assert devices.pick_device(kind) == device == x.device and device.type == kind
    assert (x.is_cuda, x.is_mps, x.cpu().device.type) == (kind == "cuda", kind == "mps", "cpu")
    assert devices.fast_dtype(device) == (torch.bfloat16 if kind == "cuda" else torch.float32)
    with pytest.raises(UserError, match="not available"):
        devices.pick_device("cuda:99")


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(4),
        lambda x: F.linear(x, torch.ones(4, 4)),
        lambda x: torch.cat([x, torch.ones(4)]),
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: torch.ones(4)[x.long()],
        lambda x: x.gather(0, torch.tensor([1])),
    ],
    ids=["add", "linear", "cat", "in place", "index", "gather"],
)
def test_mixed_devices_are_refused(mix, inference, x):
    with torch.inference_mode(inference), pytest.raises(RuntimeError, match="same device"):
        mix(x)


def test_a_number_or_indices_from_the_host_are_allowed(x):
    assert (x * torch.tensor(2.0))[torch.tensor([3, 1])].tolist() == [6, 2]


def test_a_module_keeps_its_parameters_when_it_moves(device):
    layer = torch.nn.Linear(2, 2)
    weight = layer.weight
    for destination in (device, torch.device("cpu")):
        assert layer.to(destination).weight is weight and weight.device == destination and weight.requires_grad


def test_numpy_is_refused(x):
    with pytest.raises(TypeError, match="to numpy"):
        x.numpy()
    assert x.numpy(force=True).tolist() == [0, 1, 2, 3]


def test_the_cpus_generator_is_refused(device):
    with pytest.raises(RuntimeError, match="generator"):
        torch.randn(3, device=device, generator=torch.Generator())


def test_only_mps_refuses_float64(kind, device, x):
    for widen in (x.double, lambda: torch.ones(1, dtype=torch.float64).to(device)):
        if kind == "mps":
            with pytest.raises(TypeError, match="float64"):
                widen()
        else:
            assert widen().dtype == torch.float64


@pytest.mark.parametrize(
    "transfer",
    [lambda x: x.sum().item(), lambda x: x.cpu(), lambda x: x[x > 1], lambda x: torch.tensor([1], device=x.device)],
    ids=["item", "cpu", "mask", "upload"],
)
def test_a_transfer_is_refused_during_capture(transfer, x, cuda_only):
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="capturing"):
        transfer(x)


def test_a_replay_reads_new_tensors_and_old_python_values(x, cuda_only):
    factor = 2
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = (x[1:] + 1) * factor
    factor = 3
    x.fill_(10)
    with counting() as counts:
        graph.replay()
    assert result.tolist() == [22, 22, 22] and counts.by_operator == {"replay": 1}


def test_autocast_follows_cudas_lists(x, cuda_only):
    with torch.autocast("cuda", torch.bfloat16):
        product = x[:, None] @ x[None]
        assert (product.dtype, (product + 1).dtype) == (torch.bfloat16, torch.bfloat16)
        assert product.softmax(-1).dtype == product.exp().dtype == torch.float32  # the CPU would keep bfloat16


@pytest.mark.parametrize("inference", [False, True])
def test_counts(inference, device):
    with torch.inference_mode(inference), counting() as outer:
        x = torch.ones(2, 3).to(device)
        with counting() as inner:
            product = (x @ x.T).flatten()
            product.cpu()
        (torch.ones(2) + 1).sum().item()
        (product + 1)[0].item()
    assert (inner.by_operator, inner.waits, inner.read_bytes, inner.uploads) == ({"mm": 1}, 1, 16, 0)
    assert (outer.operators, outer.waits, outer.uploads) == (2, 2, 1)


@pytest.mark.parametrize("inference", [False, True])
def test_attention_is_recorded(inference, device):
    q, k = torch.ones(1, 1, 2, 4, device=device), torch.ones(1, 1, 3, 4, device=device)
    with torch.inference_mode(inference), counting() as counts:
        with sdpa_kernel([SDPBackend.MATH, SDPBackend.CUDNN_ATTENTION]):
            F.scaled_dot_product_attention(q, q, q, is_causal=True)
        with sdpa_kernel(SDPBackend.MATH):
            F.scaled_dot_product_attention(q, k, k, q.new_zeros(2, 3))
    assert counts.attention == [Attention(False, True, True, 2, 2), Attention(True, False, False, 2, 3)]
