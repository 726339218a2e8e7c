"""From logits to the distribution that a token is drawn from.

Plain decoding, drafting and verifying all call `probabilities`, and it depends on nothing but its
arguments. That is why every control means the same with speculation as without.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from config import SampleConfig, require
from decoding.engine import Candidates, Logits, Rows
from decoding.history import History
from decoding.interfaces import Distribution, one_hot


def probabilities(logits: Logits, history: History) -> Distribution:
    """The next token's distribution after `history`: penalties and masks first, and then the filters."""
    if isinstance(logits, Candidates):  # the engine has taken the top k, as no penalty or mask is in use
        return softmax_filtered(logits, history.cfg, history.vocab_size)
    scores = logits[: history.vocab_size]  # some models pad their vocabulary with rows that spell nothing
    if history.has_controls:
        scores = controlled(scores, history)
    return filtered(scores, history.cfg)


def controlled(scores: np.ndarray, history: History) -> np.ndarray:
    """Penalties and masks. A mask is a score of -inf. A new one must also set `History.has_controls`."""
    cfg = history.cfg
    if cfg.repetition_penalty != 1:  # dividing a negative logit would reward the repeat
        scores = scores.astype(np.float64)
        lowered = np.where(scores < 0, scores * cfg.repetition_penalty, scores / cfg.repetition_penalty)
        seen = history.in_prompt | (history.counts > 0)
        scores = np.where(seen, lowered, scores)
    if cfg.frequency_penalty or cfg.presence_penalty:
        scores = scores - (history.counts * cfg.frequency_penalty + (history.counts > 0) * cfg.presence_penalty)
    forbidden = history.forbidden()
    scores = np.where(forbidden, -np.inf, scores)
    if scores.max() == -np.inf:  # a drafter with a small vocabulary knows no legal token, so all are alike to it
        scores[~forbidden] = 0
    return scores


def filtered(scores: np.ndarray, cfg: SampleConfig) -> Distribution:
    """Top-k, and then temperature, top-p and min-p."""
    best = scores.argmax()
    if cfg.temperature == 0 or not math.isfinite(scores[best]):
        tokens = np.array([best])
    elif 0 < cfg.top_k < len(scores):
        tokens = top_k(scores, cfg.top_k)
    else:
        # Tokens below this floor cannot reach the nucleus even all together, so no time goes on sorting them.
        floor = float(scores[best]) + cfg.temperature * math.log((1 - cfg.top_p or 1) / len(scores))
        tokens = (-np.maximum(scores, floor, dtype=np.float64)).argsort(kind="stable")
        tokens = np.concatenate([[best], tokens[tokens != best]])
    candidates = Candidates(tokens, scores[tokens].astype(np.float64))
    return softmax_filtered(candidates, cfg, len(scores))


def top_k(scores: np.ndarray, k: int) -> np.ndarray:
    """The k best tokens, best first. A tie goes to the lower token, as it does in greedy decoding."""
    # Deal the scores into piles. At least k reach the top of the k-th best pile, and few others do.
    piles = min(len(scores), max(1024, 4 * k))
    tops = scores[: len(scores) // piles * piles].reshape(-1, piles).max(axis=0)
    floor = max(np.sort(tops)[-k], np.finfo(scores.dtype).min)  # a mask may leave fewer than k
    tokens = (scores >= floor).nonzero()[0]
    order = (-scores[tokens]).argsort(kind="stable")
    return tokens[order[:k]]


def softmax_filtered(candidates: Candidates, cfg: SampleConfig, vocab_size: int) -> Distribution:
    """Temperature, top-p and min-p over the candidates, which come best first."""
    tokens, logits = candidates
    best = logits.item(0)
    require(math.isfinite(best), "the model's logits are NaN or infinite; its weights are damaged")
    if cfg.temperature == 0:
        return one_hot(tokens.item(0), vocab_size)

    weights = np.exp((logits - best) / max(cfg.temperature, 1e-200))  # a lower one could only overflow
    mass = np.add.accumulate(weights)
    kept = len(mass)
    if cfg.top_p < 1:
        kept = int(mass.searchsorted(cfg.top_p * mass.item(-1))) + 1
    if cfg.min_p:
        weights[weights < cfg.min_p] = 0
        mass = np.add.accumulate(weights)
    distribution = np.zeros(vocab_size)
    distribution[tokens[:kept]] = weights[:kept] / mass.item(kept - 1)
    return distribution


class TargetDistributions(Sequence[Distribution]):
    """The list p of one round: p[j] is the target's distribution after the round's first j drafts.

    Each row is computed when it is first read, as most rules never look past the first rejection.
    """

    def __init__(self, logits: Rows, history: History, start: int, drafts: list[int]) -> None:
        self.logits = logits
        self.history = history
        self.start = start
        self.drafts = drafts
        self.rows: list[Distribution | None] = [None] * len(logits)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, j: Any) -> Any:  # an index or a slice
        if type(j) is slice:
            return [self[i] for i in range(len(self))[j]]
        if self.rows[j] is None:
            # The row must see the history that plain decoding would have had, or penalties would differ.
            earlier_drafts = self.drafts[: j % len(self.rows)]
            replaced = self.history.replace(self.start, earlier_drafts)
            self.rows[j] = probabilities(self.logits[j], self.history)
            self.history.replace(self.start, replaced)
        return self.rows[j]
