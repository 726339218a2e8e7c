"""Red until the function in absorb.py gives the naive path's scores without the naive path's work."""

import torch
from absorb import scores
from torch.utils.flop_counter import FlopCounterMode

H, N, C, T = 4, 32, 64, 500


def test_the_scores_are_the_same_and_no_latent_is_expanded():
    torch.manual_seed(0)
    q_n, u_k, c = torch.randn(H, N), torch.randn(H, N, C), torch.randn(T, C)
    with FlopCounterMode(display=False) as counter:
        found = scores(q_n, u_k, c)
    expected = (q_n[:, None] * (c @ u_k.mT)).sum(-1)
    assert found.shape == (H, T) and torch.allclose(found, expected, atol=1e-2), "these are not the naive path's scores"
    products, enough = counter.get_total_flops() // 2, H * N * C + H * C * T
    assert products <= enough, f"it multiplies {products:,} times, and {enough:,} are enough: let U_K meet q_n first"
