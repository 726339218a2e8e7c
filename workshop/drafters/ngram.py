"""Prompt lookup as a drafter."""

from decoding.engine import Engine
from decoding.history import History
from workshop.drafters.guessing import PER_LOOKUP, GuessingDrafter, GuessPace
from workshop.drafters.lookup import Guess


class NgramDrafter(GuessingDrafter):
    """Guesses that the text repeats. It is the lookup of lookup.py, with no model behind it."""

    cost = PER_LOOKUP

    def __init__(self, target: Engine, capacity: int) -> None:
        pass

    def guess(self, history: History) -> Guess | None:
        return self.copy(history)

    def best_guess(self, history: History, pace: GuessPace) -> Guess | None:
        pace.spent += self.cost
        return self.guess(history)
