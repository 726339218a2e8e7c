"""A grammar as a drafter. What it forces is drafted for free, and another drafter fills the gaps.

Forced text is still only a draft: the target may split it into other tokens, and so it is verified like any other.
"""

from collections.abc import Iterator

import numpy as np

from decoding.engine import Engine, States
from decoding.history import History
from decoding.interfaces import Distribution, Drafter, Pace, Round, one_hot
from decoding.pace import AutoPace
from decoding.randomness import Randomness
from workshop.drafters.guessing import GuessingDrafter, GuessPace
from workshop.drafters.lookup import Guess
from workshop.grammars.matching import Matcher

SURE = 0.95  # the chance of a forced token, until the pace has a track record of them


class ForcedPace(Pace):
    """`auto` under a grammar. A forced draft costs nothing to make, but must still be worth its place in the pass.

    The other drafter's pace says how many drafts that drafter may add, and learns from those alone.
    """

    def __init__(self, target: Engine, pace: AutoPace) -> None:
        self.pace = pace
        self.ledger = pace if isinstance(pace, GuessPace) else GuessPace(target, 0.0)  # of what the pass will cost
        self.allowed = 0

    def next_length(self) -> int:
        self.allowed = self.pace.next_length()
        return self.ledger.longest

    def takes_forced(self, token: int) -> bool:
        self.ledger.spent += 1  # a round in which nothing is spent counts as a plain step
        return self.ledger.offer(Guess(token, SURE, "grammar"))

    def takes_another(self, cost: float) -> bool:
        """Asked before the drafter draws, as a drawn draft that is held back would bias the output."""
        self.allowed -= 1
        if self.allowed < 0 or self.ledger is self.pace:  # which then weighs each guess by itself
            return self.allowed >= 0
        follows_forced = any(guess.source == "grammar" for guess in self.ledger.sent)
        return not follows_forced or self.ledger.pays(self.ledger.chance(self.drawn(0)), cost)

    def drawn(self, token: int) -> Guess:
        return Guess(token, AutoPace.PRIOR, "drawn")

    def note_drawn(self, token: int) -> None:
        if self.ledger is not self.pace:
            self.ledger.spent += 1
            self.ledger.send(self.drawn(token))

    def update(self, round: Round) -> None:
        if self.ledger is not self.pace:
            self.pace.update(self.without_forced(round))
        self.ledger.update(round)

    def without_forced(self, round: Round) -> Round:
        judged = self.ledger.sent[: round.accepted + 1]
        own = [i for i, guess in enumerate(judged) if guess.source != "grammar"]
        drafts = [round.drafts[i] for i in own]
        accepted = sum(i < round.accepted for i in own)
        return Round(drafts, [round.q[i] for i in own], [round.p[i] for i in own], accepted, round.token)


class ForcedFirst(Drafter):
    """Puts the forced tokens ahead of any drafter's. With no `pace`, it drafts for as long as it is asked."""

    def __init__(self, drafter: Drafter, matcher: Matcher, pace: ForcedPace | None) -> None:
        self.matcher = matcher
        self.drafter = drafter
        self.pace = pace
        self.cost = drafter.cost
        self.taps = drafter.taps

    def observe(self, hidden: States) -> None:
        self.drafter.observe(hidden)

    def propose(self, history: History, rng: Randomness) -> Iterator[tuple[int, Distribution]]:
        pace = self.pace
        drafts = self.drafter.propose(history, rng)
        position = len(history)  # that the drafter's next draft is for
        while not (history.generated and history.tokens[-1] in history.eos_ids):
            forced = self.matcher.forced()
            if forced is not None:
                if pace and not pace.takes_forced(forced):
                    return
                yield forced, one_hot(forced, history.vocab_size)
                continue

            skipped = range(0) if isinstance(self.drafter, GuessingDrafter) else range(position, len(history))
            if pace and not pace.takes_another(self.cost * (len(skipped) + 1)):
                return
            for earlier in skipped:  # such a drafter goes one position at a time, and these drafts are dropped
                later = history.replace(earlier, [])
                next(drafts, None)
                history.replace(earlier, later)
            position = len(history) + 1
            draft = next(drafts, None)
            if draft is None:
                return
            token, q = draft
            forbidden = history.forbidden()
            if forbidden[token]:
                return
            if pace:
                pace.note_drawn(token)
            yield token, q if q[token] == 1 else given_legal(q, forbidden)


def given_legal(q: Distribution, forbidden: np.ndarray) -> Distribution:
    """An illegal draft is never sent, so one that is sent was in effect drawn from the legal part of q."""
    legal = q * ~forbidden
    return legal / legal.sum()
