"""A checkpoint holds weights and no code. So it also records a few of the logits that its own model.py gave.

An edit that computes the same, such as a renaming or a faster formula, gives the same logits and goes unremarked.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from model import DeepSeekFlashMini
from zoo.comparison import disagreement, nudged, tolerance

LONGEST = 512  # tokens; an edit that acts only beyond them is not seen
PLACES = 16  # positions whose logits are kept
WIDTH = 16  # logits kept at each
TRIALS = 2  # a near-tie between experts may spoil one of them, and an edit spoils both


@torch.no_grad()
def some_logits(model: DeepSeekFlashMini, length: int, trial: int) -> list[Tensor]:
    """Of the trunk and then of each MTP module, for fixed tokens, as training computes them."""
    view = nudged(model, seed=trial)
    tokens = torch.from_numpy(np.random.RandomState(trial).randint(model.cfg.vocab_size, size=(1, length))).long()
    hidden, _ = view.forward_trunk(tokens, n_logits=0)
    states = [hidden]
    for depth in range(min(model.cfg.n_mtp, length - 1)):
        hidden, _ = view.mtp_forward(hidden[:, :-1], tokens[:, depth + 1 :], depth=depth, n_logits=0)
        states.append(hidden)
    spaced = [each[:, torch.linspace(0, each.shape[1] - 1, PLACES).long()] for each in states]
    return [view.with_logits(each, None)[1][0, :, :WIDTH].clone() for each in spaced]


def record(model: DeepSeekFlashMini) -> dict[str, Any]:
    length = min(LONGEST, model.cfg.max_seq_len)
    return {"length": length, "logits": [some_logits(model, length, trial) for trial in range(TRIALS)]}


def has_changed(model: DeepSeekFlashMini, recorded: dict[str, Any]) -> bool:
    for trial, expected in enumerate(recorded["logits"]):
        pairs = zip(some_logits(model, recorded["length"], trial), expected, strict=True)
        if all(disagreement(*pair) <= tolerance() for pair in pairs):
            return False
    return True
