"""The model's own log-probabilities of some tokens, before penalties, temperature and filters."""

import numpy as np

from config import require
from decoding.probabilities import top_k

MOST_ALTERNATIVES = 20


class Scores:
    """For each token, its log-probability, and the `n_top` likeliest tokens at its place with theirs."""

    def __init__(self, n_top: int, vocab_size: int) -> None:
        fits = isinstance(n_top, int | np.integer) and 0 <= n_top <= MOST_ALTERNATIVES
        require(fits, f"top_logprobs is {n_top!r} but must be from 0 to {MOST_ALTERNATIVES}")
        self.n_top = min(int(n_top), vocab_size)
        self.vocab_size = vocab_size
        self.logprobs: list[float | None] = []
        self.top: list[list[tuple[int, float]] | None] = []

    def add(self, token: int, logits: np.ndarray) -> None:
        shifted = logits.astype(np.float64) - logits.max()
        logprobs = shifted - np.log(np.exp(shifted).sum())
        best = top_k(logprobs[: self.vocab_size], self.n_top).tolist() if self.n_top else []
        self.logprobs.append(logprobs.item(token))
        self.top.append([(each, logprobs.item(each)) for each in best])

    def skip(self) -> None:
        """For a prompt's first token, which nothing predicts."""
        self.logprobs.append(None)
        self.top.append(None)

    def keys(self, prefix: str = "") -> dict[str, object]:
        """What they add to `meta`."""
        return {f"{prefix}logprobs": self.logprobs} | ({f"{prefix}top_logprobs": self.top} if self.n_top else {})
