"""How many tokens to draft in a round.

The choice rests on earlier rounds and on the engine's fixed costs, never on the clock, so the same
command gives the same text. It is made before the round's first draw, so it cannot bias the output.
"""

from functools import cache

from config import require
from decoding.costs import torch_prices
from decoding.engine import as_engine
from decoding.interfaces import Drafter, Model, Round, as_drafter
from decoding.interfaces import Pace as Pace
from support.console import note
from zoo.blocks import BlockNetwork

LONGEST = 8
LONGEST_IF_SURE = 16
PER_ROUND = 45  # microseconds of Python in a round with drafts, beside its steps


def round_costs(target: Model, draft_cost: float, round_cost: float, longest: int) -> list[float]:
    """Of a round with 0 drafts, which is a plain step, and with each number up to `longest`."""
    cost = as_engine(target).cost
    return [cost(n + 1) + n * draft_cost + (n > 0) * (round_cost + PER_ROUND) for n in range(longest + 1)]


class FixedPace:
    def __init__(self, length: int) -> None:
        self.length = length

    def next_length(self) -> int:
        return self.length

    def update(self, round: Round) -> None:
        pass


class AutoPace:
    """If each draft is accepted with chance a, n drafts give 1 + a + ... + aⁿ tokens. Pick the best rate.

    The acceptance rate a is a running average that starts from a prior. While no draft would pay,
    rounds have none, apart from a rare trial in case the text has changed.
    """

    PRIOR = 0.8  # the acceptance rate assumed at first
    PRIOR_WEIGHT = 12.0  # how many drafts that counts for
    DECAY = 0.97  # of the average and the prior, in each round with drafts
    TOLERANCE = 0.04  # an expected loss this small is borne, as the estimate is noisy and only drafting improves it
    CLEAR_GAIN = 1.2  # a drafter that loses at the prior must promise this, as a lucky streak soon ends
    TRIAL_SHARE = 0.01  # of the time, for trials
    FIRST_TRIAL = 2.0  # plain steps; a trial that costs no more than this is made at once

    def __init__(self, target: Model, draft_cost: float, round_cost: float = 0.0, longest: int = LONGEST) -> None:
        longest = min(longest, as_engine(target).most_drafts or longest)
        self.costs = round_costs(target, draft_cost, round_cost, longest)
        self.accepted = 0.0
        self.judged = 0.0
        self.prior_weight = self.PRIOR_WEIGHT
        self.least_speedup = 1 - self.TOLERANCE
        self.trial_interval = (self.costs[1] / self.costs[0] - 1) / self.TRIAL_SHARE
        self.until_trial = self.trial_interval - self.FIRST_TRIAL / self.TRIAL_SHARE
        self.backoff = 1
        if self.speedup(self.PRIOR) <= 1:
            self.least_speedup = self.CLEAR_GAIN
            self.trial_interval *= 3  # later trials are unlikely to repay the drafter's catching up
        self.lengths = [self.best_length(percent / 100) for percent in range(101)]
        self.length = self.best_length(self.PRIOR)
        self.can_pay = self.lengths[100] > 0

    def best_length(self, acceptance: float) -> int:
        best = 0
        best_rate = self.least_speedup / self.costs[0]
        tokens = 1.0
        for n in range(1, len(self.costs)):
            tokens = 1 + acceptance * tokens
            rate = tokens / self.costs[n]
            if rate > best_rate:
                best = n
                best_rate = rate
            elif best:  # past the peak
                break
        return best

    def speedup(self, acceptance: float) -> float:
        """Over plain decoding, at the best length."""
        n = self.best_length(acceptance)
        return sum(acceptance**i for i in range(n + 1)) * self.costs[0] / self.costs[n]

    def next_length(self) -> int:
        return self.length or int(self.until_trial <= 0)

    def update(self, round: Round) -> None:
        if not round.drafts:
            self.until_trial -= 1
            return
        self.accepted *= self.DECAY
        self.judged *= self.DECAY
        for i, draft in enumerate(round.drafts[: round.accepted + 1]):
            # The chance that a draft had says more than how its coin fell.
            chance = min(1.0, round.p[i].item(draft) / round.q[i].item(draft))
            self.accepted += chance
            self.judged += 1
            if i == 0:
                self.prior_weight *= self.DECAY if chance > 0.01 else 0.5  # a guess with no chance at all is telling
        # A drafter must catch up on the tokens that it missed, so the wait doubles while trials fail.
        promising = self.can_pay and round.accepted
        self.backoff = 1 if self.length or promising else min(4, 2 * self.backoff)
        self.until_trial = 0 if promising else self.backoff * self.trial_interval
        acceptance = (self.accepted + self.PRIOR * self.prior_weight) / (self.judged + self.prior_weight)
        self.length = self.lengths[int(100 * acceptance)]


class ConfidencePace(AutoPace):
    """For a drafter that ends a round by itself. While it is sure, it may go to twice the best fixed length."""

    def next_length(self) -> int:
        return min(2 * self.length, len(self.costs) - 1) or super().next_length()


def average_pace(target: Model, drafter: Drafter, greedy: bool) -> AutoPace:
    # With sampling, an unsure drafter is often accepted all the same, as the target is unsure too.
    if greedy and drafter.stop_when_unsure():
        return ConfidencePace(target, drafter.cost, drafter.round_cost, LONGEST_IF_SURE)
    return AutoPace(target, drafter.cost, drafter.round_cost, drafter.longest or LONGEST)


def choose_pace(
    length: str | int | None, target: Model, drafter: Drafter, greedy: bool = False
) -> AutoPace | FixedPace:
    own_pace = getattr(drafter, "own_pace", None)  # see guessing.py
    drafter = as_drafter(drafter)
    if length is None or length == "auto":
        pace = (own_pace and own_pace(target, greedy)) or average_pace(target, drafter, greedy)
        if pace.speedup(pace.PRIOR) < 1 + pace.TOLERANCE:
            say_it_cannot_pay(as_engine(target).name, pace.costs[1] / pace.costs[0])
        return pace
    require(
        int(length) <= (drafter.longest or int(length)),
        f"{length} drafts were asked for and this drafter's block holds {drafter.longest}; lower --draft-length",
    )
    return FixedPace(int(length))


@cache  # once is enough
def say_it_cannot_pay(engine: str, steps: float) -> None:
    note(
        f"expect no speed-up: on the {engine} engine, a round with one draft from this drafter costs about {steps:.1f} "
        "plain steps; try a cheaper --draft or another --engine"
    )


def step_cost(model: Model, tokens: int, mtp: bool = False, n_logits: int | None = None) -> float:
    """`Engine.cost`, for a bare model too. `n_logits` is accepted for older callers, and not used."""
    return as_engine(model).cost(tokens, mtp)


def block_costs(network: BlockNetwork, target: Model) -> tuple[float, float]:
    """Of a block drafter's pass, and of each draft that the target's head reads from it."""
    if network.kernels:
        return network.kernels.cost(), 0.0
    prices = torch_prices(network.mask_embedding.device)
    size = network.cfg.block_size
    block = prices.cost(network.n_layers, network.n_layers * network.weights_per_layer, size)
    head = target.cfg.vocab_size * target.cfg.dim
    if network.reads_drafts:
        return block, prices.cost(0, head, 1)
    return block + prices.cost(0, head, size - 1), 0.0
