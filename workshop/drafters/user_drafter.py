"""Wraps a user's drafter. A q that is no distribution is refused, since a rule would go wrong in silence."""

import operator
import reprlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from config import UserError
from decoding.engine import Engine, States
from decoding.history import History
from decoding.interfaces import Distribution, Drafter
from decoding.randomness import Randomness

SLACK = 0.01  # in the sum of q, which a softmax in 16 bits needs


def checked_draft(draft: Any, q: Any, vocab_size: int) -> tuple[int, np.ndarray]:
    """The token, and q in float64 with a sum of exactly 1, which is how `rng.choose` read it."""
    try:
        token = operator.index(draft)
        q = np.asarray(q.cpu().double() if isinstance(q, torch.Tensor) else q, np.float64)
    except (TypeError, ValueError):
        raise UserError(
            f"the drafter yielded {reprlib.repr((draft, q))}; yield an integer token and a vector"
        ) from None
    total = q.sum()
    if q.shape != (vocab_size,):
        fault = f"has the shape {q.shape}; give it one number for each of the history.vocab_size = {vocab_size} tokens"
    elif not np.isfinite(total):
        fault = "holds NaN or infinity; it must be the probabilities that the draft was drawn from"
    elif q.min() < 0:
        fault = "holds a negative number; it must be probabilities, and not logits"
    elif abs(total - 1) > SLACK:
        fault = f"sums to {total:.3g}; divide it by its sum"
    elif not (0 <= token < vocab_size and q[token] > 0):
        fault = f"gives its own draft, token {token}, no chance; it must be the distribution that the draft came from"
    else:
        return token, q / total
    raise UserError(f"the drafter's q {fault}")


class Target:
    """What a user's drafter is given as its `target`. It has the same names whichever engine is behind it."""

    OF_THE_ENGINE = (
        "model",
        "cfg",
        "name",
        "precision",
        "new_cache",
        "prepare",
        "step",
        "step_many",
        "mtp_step",
        "cost",
    )
    OF_THE_MODEL = ("forward_trunk", "mtp_forward", "with_logits")  # which the fused engine runs on its kernels

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def __getattr__(self, name: str) -> Any:
        if name not in self.OF_THE_ENGINE + self.OF_THE_MODEL:
            raise AttributeError(
                f"a drafter's target has no {name}; the model is target.model, so try target.model.{name}"
            )
        return getattr(self.engine if hasattr(self.engine, name) else self.engine.model, name)


class UserDrafter(Drafter):
    """Wraps a drafter of your own, which then needs only the two methods.

    On every engine it runs without gradients, and is given the target's states as a tensor. Its q is checked.
    """

    cost = 0.0

    def __init__(self, drafter: Drafter) -> None:
        self.drafter = drafter
        for name in ("cost", "round_cost", "longest", "taps"):
            if hasattr(drafter, name):
                setattr(self, name, getattr(drafter, name))

    @torch.inference_mode()
    def observe(self, hidden: States) -> None:
        self.drafter.observe(torch.as_tensor(hidden))

    @torch.inference_mode()
    def propose(self, history: History, rng: Randomness) -> Iterator[tuple[int, Distribution]]:
        for draft, q in self.drafter.propose(history, rng):
            yield checked_draft(draft, q, history.vocab_size)
