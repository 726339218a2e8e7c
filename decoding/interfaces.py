"""All that the decoding loops know about a model, a drafter and a rule."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from decoding.history import History
from decoding.randomness import Randomness
from model import Cache

# Probabilities are float64 NumPy vectors on the host, whatever device the model is on.
Distribution = np.ndarray


class Model(Protocol):
    """`DeepSeekFlashMini`, or any other architecture or engine with the same steps."""

    cfg: Any  # with vocab_size, max_seq_len and n_mtp

    def new_cache(self, capacity: int, *, mtp: bool = False) -> Cache: ...

    def forward_trunk(
        self, tokens: Tensor, cache: Cache, n_logits: int, taps: tuple[int, ...] = ()
    ) -> tuple[Tensor, Tensor]: ...

    def with_logits(self, hidden: Tensor, n_logits: int | None) -> tuple[Tensor, Tensor]: ...

    def mtp_forward(
        self, hidden: Tensor, next_tokens: Tensor, cache: Cache, depth: int, n_logits: int
    ) -> tuple[Tensor, Tensor]: ...


class Drafter(Protocol):
    """Made anew for each request. It may guess however it likes, so long as it reports q truly.

    It may also have `taps`, the layers whose states it would observe in place of the final ones;
    `round_cost`, paid once in a round that has any drafts; and `longest`, the most it can give.
    """

    cost: float  # of one draft, in the units of `step_cost`

    def observe(self, hidden: Tensor) -> None:
        """Take the target's states [1, s, d] for the next s tokens that are settled."""

    def propose(self, history: History, rng: Randomness) -> Iterator[tuple[int, Distribution]]:
        """Yield drafts, each with the distribution it was drawn from.

        The loop appends a draft to `history` before it asks for the next, and may stop asking.
        """


# (drafts, q, p, rng, the first draft's position) -> (how many drafts to keep, the token after them)
Rule = Callable[[list[int], list[Distribution], list[Distribution], Randomness, int], tuple[int, int]]


@dataclass
class Round:
    """One verification pass. `p` has a row for each draft and one for the token after them."""

    drafts: list[int]
    q: list[Distribution]
    p: list[Distribution]
    accepted: int
    token: int


def step(
    model: Model, tokens: list[int], cache: Cache, n_logits: int, taps: tuple[int, ...] = ()
) -> tuple[Tensor, np.ndarray]:
    """One forward step for one sequence: its states [1, s, d], and the last logits [n_logits, vocab]."""
    if direct := getattr(model, "direct_step", None):  # an engine may have its own
        return direct(tokens, cache, n_logits, taps)
    wanted = {"taps": taps} if taps else {}  # a model without taps still serves the other drafters
    hidden, logits = model.forward_trunk(as_batch(tokens, cache), cache, n_logits, **wanted)
    return hidden, on_host(logits)


def as_batch(tokens: list[int], cache: Cache) -> Tensor:
    return torch.from_numpy(np.array([tokens], np.int64)).to(cache.rows.device)


def on_host(logits: Tensor) -> np.ndarray:
    return logits.float().numpy(force=True)[0]


def one_hot(token: int, size: int) -> Distribution:
    distribution = np.zeros(size)
    distribution[token] = 1.0
    return distribution
