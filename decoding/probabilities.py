"""From logits to the distribution that a token is drawn from.

Plain decoding, drafting and verifying all call `probabilities`, and it depends on nothing but its
arguments. That is why every control means the same with speculation as without.
"""

import numpy as np

from config import SampleConfig, require
from decoding.history import History
from decoding.interfaces import one_hot


def probabilities(logits: np.ndarray, history: History) -> np.ndarray:
    # Some models pad their vocabulary with rows that spell nothing.
    scores = logits[: history.vocab_size]
    if history.has_controls:
        scores = controlled(scores, history)
    quick = history.fast_filter(scores, history.cfg) if history.fast_filter else None
    return filtered(scores, history.cfg) if quick is None else quick


def controlled(logits: np.ndarray, history: History) -> np.ndarray:
    """Penalties and masks. A mask is a score of -inf."""
    cfg, scores = history.cfg, logits.astype(np.float64)
    if history.generated < cfg.min_tokens:
        scores[history.eos_ids] = -np.inf
    if cfg.repetition_penalty != 1:  # dividing a negative logit would reward the repeat
        lowered = np.where(scores < 0, scores * cfg.repetition_penalty, scores / cfg.repetition_penalty)
        scores = np.where(history.in_prompt | (history.counts > 0), lowered, scores)
    if cfg.frequency_penalty or cfg.presence_penalty:
        scores -= history.counts * cfg.frequency_penalty + (history.counts > 0) * cfg.presence_penalty
    if history.thinking:
        scores[history.thinking.forbidden()] = -np.inf
    return scores


def filtered(scores: np.ndarray, cfg: SampleConfig) -> np.ndarray:
    """Temperature, top-k, top-p and min-p, in that order."""
    best = scores.argmax()
    require(np.isfinite(scores[best]), "the model's logits are NaN or infinite; its weights are damaged")
    if cfg.temperature == 0:
        return one_hot(int(best), len(scores))

    tokens = top_k(scores, cfg.top_k) if 0 < cfg.top_k < len(scores) else np.arange(len(scores))
    gaps = scores[tokens].astype(np.float64) - float(scores[best])
    weights = np.exp(np.maximum(gaps, -800 * cfg.temperature) / cfg.temperature)  # e^-800 is 0; beyond lies overflow
    keep = weights >= cfg.min_p
    if cfg.top_p < 1:
        total = weights.sum()
        # Tokens below this floor cannot reach the nucleus even all together, so need no sorting.
        order = (keep & (weights >= (1 - cfg.top_p) * total / len(weights))).nonzero()[0]
        order = order[(-weights[order]).argsort(kind="stable")]
        keep = order[: weights[order].cumsum().searchsorted(cfg.top_p * total) + 1]
    distribution = np.zeros(len(scores))
    distribution[tokens[keep]] = weights[keep] / weights[keep].sum()
    return distribution


def top_k(scores: np.ndarray, k: int) -> np.ndarray:
    """Ties go to the lower token, as they do in greedy decoding."""
    tokens = (scores >= np.partition(scores, -k)[-k]).nonzero()[0]
    return tokens if len(tokens) == k else tokens[(-scores[tokens]).argsort(kind="stable")[:k]]
