from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from config import ModelConfig, UserError
from model import MoE, Router

from helpers.common import ODD, SHAPES, random_model


def in_parts(model, tokens, parts, cache):
    return torch.cat([model.forward_trunk(part, cache)[1] for part in tokens.split(parts, dim=1)], dim=1)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("attn", ["naive", "absorb"])
@pytest.mark.parametrize("parts", [[9], [5, 4], [5, 1, 3], [1] * 9])
def test_any_split_on_a_cache_equals_one_pass(shape, attn, parts, device):
    model, tokens = random_model(SHAPES[shape]).to(device), torch.randint(53, (2, 9)).to(device)
    expected = model.forward_trunk(tokens)[1]
    model.set_attn_impl(attn)
    torch.testing.assert_close(in_parts(model, tokens, parts, model.new_cache(9, batch=2)), expected, atol=1e-4, rtol=0)


def test_both_paths_share_one_cache_and_rollback_is_its_length():
    model, tokens = random_model(ODD), torch.randint(53, (1, 9))
    cache = model.new_cache(12)
    model.forward_trunk(torch.cat([tokens[:, :5], torch.randint(53, (1, 7))], dim=1), cache)
    cache.length = 5
    model.set_attn_impl("absorb")
    torch.testing.assert_close(
        model.forward_trunk(tokens[:, 5:], cache, n_logits=2)[1], model.forward_trunk(tokens)[1][:, -2:]
    )
    with pytest.raises(UserError, match="do not fit"):
        model.forward_trunk(tokens, cache)


@pytest.mark.parametrize("heads", [1, 3, 16])
def test_the_cache_is_compressed(heads):
    assert random_model(ODD, n_heads=heads).new_cache(10).rows.numel() == 480


def test_both_ways_of_mixing_experts_agree():
    moe, x = MoE(ODD), torch.randn(1, 40, ODD.dim)
    chosen, weights = moe.router(x)
    torch.testing.assert_close(moe.mix_all(x[0], chosen[0], weights[0]), moe.mix_chosen(x[0], chosen[0], weights[0]))


def test_the_router_learns():
    router = Router(replace(ODD, n_experts=4))
    router.rebalance(torch.tensor([10.0, 2, 2, 2]), rate=0.001)
    assert router.bias.tolist() == pytest.approx([-0.001, 0.001, 0.001, 0.001])

    model = random_model(ODD).requires_grad_(True)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model.forward_trunk(torch.randint(53, (2, 20)))[1].square().sum().backward()
    assert model.routers()[0].weight.grad.abs().sum() > 0
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_dropped_groups_lose_even_to_negative_scores():
    router = Router(replace(ODD, n_experts=4, n_groups=2))
    router.bias = torch.tensor([-0.1, -0.2, -0.4, -0.5]) - 0.5
    chosen, weights = router(torch.zeros(1, 1, ODD.dim))
    assert chosen.flatten().tolist() == [0, 1]
    assert weights.flatten().tolist() == pytest.approx([ODD.route_scale / 2] * 2)


def test_a_bfloat16_model_keeps_its_bias_exact():
    model = random_model(ODD)
    bias = model.routers()[0].bias.clone()
    assert torch.equal(model.bfloat16().routers()[0].bias, bias)
    assert model.forward_trunk(torch.randint(53, (1, 20)))[1].dtype == torch.bfloat16


def test_no_tensor_is_left_on_the_wrong_device(monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # it does not know this device
    model = random_model(SHAPES["groups"]).to("meta")  # which, like a GPU, refuses to mix with the CPU
    tokens, cache = torch.zeros(1, 3, dtype=torch.long, device="meta"), model.new_cache(6)
    for attn in ("naive", "absorb"):
        model.set_attn_impl(attn)
        hidden, _ = model.forward_trunk(tokens, cache)
    assert model.mtp_forward(hidden, tokens, model.new_cache(6, mtp=True), depth=1)[1].shape == (1, 3, 53)


@pytest.mark.parametrize(
    "values",
    [{"rope_dim": 3}, {"n_active": 9}, {"dim": 0}, {"dim": 1.5}, {"n_groups": 3}, {"norm_eps": float("nan")}, {"x": 1}],
)
def test_impossible_shapes_are_refused(values):
    with pytest.raises(UserError, match=next(iter(values)).replace("_", "-")):
        ModelConfig.from_dict(values)
