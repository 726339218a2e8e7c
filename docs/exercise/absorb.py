"""The exercise of chapter 1: absorb the key projection. Then run `python -m pytest docs/exercise/test_absorb.py`."""

from torch import Tensor, einsum


def scores(q_n: Tensor, u_k: Tensor, c: Tensor) -> Tensor:
    """[h, t]: each head's q_n·k_n for one new token and each of t cached ones.

    q_n [h, n] holds the new token's queries, u_k [h, n, c] each head's U_K, and c [t, c] the cached latents.
    """
    # This first attempt is right, but it expands every cached latent into a key for every head.
    k_n = einsum("hnc,tc->htn", u_k, c)
    return einsum("hn,htn->ht", q_n, k_n)
