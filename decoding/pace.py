"""How many tokens to draft in a round.

The choice rests on earlier rounds and on a fixed model of costs, never on the clock, so the same
command gives the same text. It is made before the round's first draw, so it cannot bias the output.
"""

from typing import Any

from decoding.interfaces import Model, Round

LONGEST = 8


class FixedPace:
    def __init__(self, length: int) -> None:
        self.length = length

    def next_length(self) -> int:
        return self.length

    def update(self, round: Round) -> None:
        pass


class AutoPace:
    """If each draft stands with chance a, n drafts give 1 + a + ... + aⁿ tokens. Pick the best rate."""

    MEMORY = 0.95  # per round with drafts
    LEEWAY = 0.125  # the costs are rough and speculation was asked for, so a good drafter wins a close call

    def __init__(self, target: Model, draft_cost: float) -> None:
        self.costs = [step_cost(target, n + 1) + n * draft_cost for n in range(LONGEST + 1)]
        self.accepted, self.judged = 6.8, 8.0  # a hopeful start, which one rejection does not undo
        self.idle, self.patience = 0, 8

    def next_length(self) -> int:
        chance, tokens, rates = self.accepted / self.judged, 0.0, []
        for n, cost in enumerate(self.costs):
            tokens += chance**n
            rates.append(tokens / cost)
        rates[0] /= 1 + self.LEEWAY * chance
        # When drafting does not pay, still try one now and then: the text may have changed.
        return rates.index(max(rates)) or int(self.idle >= self.patience)

    def update(self, round: Round) -> None:
        if not round.drafts:
            self.idle += 1
            return
        if self.idle >= self.patience:
            self.patience = 2 if round.accepted else min(2 * self.patience, 64)
        self.idle = 0
        self.accepted = self.MEMORY * self.accepted + round.accepted
        self.judged = self.MEMORY * self.judged + min(round.accepted + 1, len(round.drafts))


def step_cost(model: Any, tokens: int, mtp: bool = False) -> float:
    """Rough microseconds for a step and its sampling, fitted on a two-core CPU. Only ratios matter."""
    cfg = model.cfg
    layers = 1 if mtp else cfg.n_layers
    weights = layers * cfg.active_weights_per_layer + cfg.vocab_size * cfg.dim
    sampling = tokens * (30 + cfg.vocab_size * 0.004)
    if getattr(model, "engine", "torch") == "torch":  # calling operators, more than running them
        return 300 + layers * (500 + 25 * tokens) + weights * (3 + 0.15 * tokens) * 1e-4 + sampling
    if weights < 16e6:  # in the CPU's cache, so arithmetic sets the pace
        return 30 + weights * (10 + 4 * tokens) * 1e-5 + sampling
    return weights * max(7 + 0.6 * tokens, 2 + 1.8 * tokens) * 1e-5 + sampling  # the slower of memory and arithmetic
