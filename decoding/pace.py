"""How many tokens to draft in a round.

The choice rests on earlier rounds and on the engine's fixed costs, never on the clock, so the same
command gives the same text. It is made before the round's first draw, so it cannot bias the output.
"""

from typing import Any

from decoding.engine import Engine, TorchEngine
from decoding.interfaces import Round

LONGEST = 8
PER_ROUND = 45  # microseconds of Python in a round with drafts, beside its steps


def round_costs(target: Engine, draft_cost: float, round_cost: float, longest: int) -> list[float]:
    """Of a round with 0 drafts, which is a plain step, and with each number up to `longest`."""
    cost = target.cost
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

    def __init__(self, target: Engine, draft_cost: float, round_cost: float = 0.0, longest: int = LONGEST) -> None:
        longest = min(longest, target.most_drafts or longest)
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


def step_cost(target: Any, tokens: int, mtp: bool = False) -> float:
    """`Engine.cost`, for a drafter to state its own by. A bare model is priced as the torch engine would run it."""
    engine = target if hasattr(target, "cost") else TorchEngine(target)
    return engine.cost(tokens, mtp)
