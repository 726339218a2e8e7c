"""How many tokens to draft in a round.

The choice rests on earlier rounds and on a fixed model of costs, never on the clock, so the same
command gives the same text. It is made before the round's first draw, so it cannot bias the output.
"""

from typing import Any

from config import require
from decoding.interfaces import Drafter, Model, Round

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
    LEEWAY = 0.05  # the costs are rough and speculation was asked for, so a good drafter wins a close call

    def __init__(self, target: Model, draft_cost: float, round_cost: float = 0.0, longest: int = LONGEST) -> None:
        self.costs = [step_cost(target, n + 1) + n * draft_cost + (n > 0) * round_cost for n in range(longest + 1)]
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
        return 700 + layers * (500 + 100 * (tokens > 1) + 25 * tokens) + weights * (3 + 0.15 * tokens) * 1e-4 + sampling
    if weights < 16e6:  # in the CPU's cache, so arithmetic sets the pace
        return weights * (12 + 2.3 * tokens) * 1e-5 + sampling
    memory = 3.5 * model.head.itemsize
    return weights * max(memory + 0.6 * tokens, 2 + 1.8 * tokens) * 1e-5 + sampling  # the slower of it and arithmetic


def block_costs(network: Any, target: Any) -> tuple[float, float]:
    """Of a block drafter's pass, which always runs in torch, and of each draft that is read from it."""
    size, head = network.cfg.block_size, target.cfg.vocab_size * target.cfg.dim
    per_layer = 400 + 25 * size + network.weights_per_layer * (3 + 0.15 * size) * 1e-4
    per_weight = 3e-4 if getattr(target, "engine", "torch") == "torch" else 0.7e-4
    return 1000 + network.n_layers * per_layer, 400 + head * per_weight + target.cfg.vocab_size * 0.004
