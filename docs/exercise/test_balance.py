"""Red until the function in balance.py evens out a lopsided router, whatever the size of a batch."""

import torch
from balance import new_bias

from config import ModelConfig
from model import Router

RATE = 0.001


@torch.no_grad()
def test_the_loads_even_out_in_small_steps():
    torch.manual_seed(0)
    router = Router(ModelConfig(n_experts=4, n_active=1))
    x = torch.randn(1, 1000, 128) + 3 * router.weight[0]  # every token leans towards expert 0
    for _ in range(300):
        router(x)
        bias = new_bias(router.bias.clone(), router.load, RATE)
        step = (bias - router.bias).abs().max()
        assert step < 1.01 * RATE, f"a bias moved by {step:.3g}; move it by the rate alone, however large the load is"
        router.bias = bias
    assert router.load.max() < 1.1 * router.load.mean(), f"the loads are still uneven: {router.load.int().tolist()}"
