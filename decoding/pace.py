"""How many tokens to draft in a round.

The choice rests on earlier rounds and on a fixed model of costs, never on the clock, so the same
command gives the same text. It is made before the round's first draw, so it cannot bias the output.
"""

import math
from typing import Any

from config import require
from decoding.interfaces import Drafter, Model, Round

LONGEST = 8
BOOKKEEPING = 30  # what a round costs beside its steps, in the units of `step_cost`


class FixedPace:
    def __init__(self, length: int) -> None:
        self.length = length

    def rest(self) -> int:
        return 0

    def next_length(self) -> int:
        return self.length

    def update(self, round: Round) -> None:
        pass


class AutoPace:
    """If each draft stands with chance a, n drafts give 1 + a + ... + aⁿ tokens. Pick the best rate."""

    HOPE = 0.8  # the chance that is assumed at first
    MEMORY = 0.97  # per round with drafts
    DOUBT = 0.04  # a loss this small is borne, as the estimate is noisy and resting leaves it as it is
    TRIALS = 0.01  # when drafting does not pay, this share of the time still goes on it: the text may change

    def __init__(self, target: Model, draft_cost: float, round_cost: float = 0.0, longest: int = LONGEST) -> None:
        round_cost += BOOKKEEPING
        self.costs = [step_cost(target, n + 1) + n * draft_cost + (n > 0) * round_cost for n in range(longest + 1)]
        self.accepted, self.judged, self.hoped = 0.0, 0.0, 12.0  # the hope counts for as much as that many drafts
        self.length, self.can_pay = self.best_length(self.HOPE), self.best_length(1.0) > 0
        self.promising, self.patience = False, 1

    def best_length(self, chance: float) -> int:
        tokens, rates = 0.0, []
        for n, cost in enumerate(self.costs):
            tokens += chance**n
            rates.append(tokens / cost if n else (1 - self.DOUBT) / cost)
        return rates.index(max(rates))

    def rest(self) -> int:
        """Plain steps to take before the next round: enough, if it is only a trial, to make its cost small.

        A drafter must also read what it missed, so the wait doubles while trials fail.
        """
        if self.length or self.promising:
            return 0
        return round(self.patience * (self.costs[1] / self.costs[0] - 1) / self.TRIALS)

    def next_length(self) -> int:
        return self.length or 1

    def update(self, round: Round) -> None:
        self.promising = round.accepted > 0 and self.can_pay
        if not round.drafts:
            return
        # The chance that each draft had says more than how its coin fell.
        judged = zip(round.drafts[: round.accepted + 1], round.p, round.q, strict=False)
        chances = [min(1.0, p.item(draft) / q.item(draft)) for draft, p, q in judged]
        self.accepted = self.MEMORY * self.accepted + sum(chances)
        self.judged = self.MEMORY * self.judged + len(chances)
        self.hoped *= self.MEMORY if chances[0] > 0.01 else 0.5  # a guess with no chance at all is telling
        self.patience = 1 if self.length or self.promising else min(4, 2 * self.patience)
        self.length = self.best_length((self.accepted + self.HOPE * self.hoped) / (self.judged + self.hoped))


def choose_pace(length: str | int | None, target: Model, drafter: Drafter) -> AutoPace | FixedPace:
    longest = getattr(drafter, "longest", None)
    if length is None or length == "auto":
        return AutoPace(target, drafter.cost, getattr(drafter, "round_cost", 0.0), longest or LONGEST)
    fits = longest is None or int(length) <= longest
    require(fits, f"{length} drafts were asked for and this drafter's block holds {longest}; lower --draft-length")
    return FixedPace(int(length))


def step_cost(model: Any, tokens: int, mtp: bool = False, n_logits: int | None = None) -> float:
    """Rough microseconds for a step and its sampling, fitted on a two-core CPU. Only ratios matter."""
    cfg = model.cfg
    layers = 1 if mtp else cfg.n_layers
    weights = layers * cfg.active_weights_per_layer + cfg.vocab_size * cfg.dim
    sampling = (tokens if n_logits is None else n_logits) * (30 + cfg.vocab_size * 0.004)
    engine = getattr(model, "engine", "torch")
    if engine == "compiled":  # every verify block is padded to one size; a guess for a GPU
        return 100 + layers * (50 if tokens == 1 else 65) + sampling
    if engine == "torch":  # calling operators, more than running them
        return (
            250 + layers * (400 + 110 * (tokens > 1) + 30 * tokens) + weights * (1.7 + 0.2 * tokens) * 1e-4 + sampling
        )
    if weights < 16e6:  # in the CPU's cache, so arithmetic sets the pace; two cores share the tokens
        return weights * (7 + 4 * math.ceil(tokens / 2)) * 1e-5 + sampling
    memory = 3.3 * model.head.itemsize + 0.35 * tokens + 1.5 * (tokens > 4)  # a fifth token needs a second tile
    return weights * max(memory, 1 + 1.45 * tokens) * 1e-5 + sampling  # the slower of it and arithmetic


def block_costs(network: Any, target: Any) -> tuple[float, float]:
    """Of a block drafter's pass, which always runs in torch, and of each draft that is read from it."""
    size, head = network.cfg.block_size, target.cfg.vocab_size * target.cfg.dim
    per_layer = 400 + 25 * size + network.weights_per_layer * (1.7 + 0.2 * size) * 1e-4
    per_weight = 2e-4 if getattr(target, "engine", "torch") == "torch" else 0.7e-4
    return 700 + network.n_layers * per_layer, 250 + head * per_weight + target.cfg.vocab_size * 0.004
