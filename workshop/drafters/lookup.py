"""Prompt lookup: guessing the next token from what followed the same words earlier in the request."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np


class Guess(NamedTuple):
    token: int
    chance: float  # that the target will write it, as far as the guesser can tell
    source: str


class Lookup:
    """Each earlier place where the text ended as it does now votes for the token that came next there.

    A longer match has a heavier vote. Only the latest places are asked, so a guess costs the same in any text.
    """

    SIZES = (1, 2, 4)  # places are filed under their last 1, 2 and 4 tokens, so that short matches hide no long one
    PLACES = 12  # that are asked, for each size
    LONGEST = 32  # tokens of a match that count
    # The vote of a match of each length, against a vote of 1 for a token that has never followed.
    VOTES = [0.35 * length**1.5 for length in range(LONGEST + 1)]

    def __init__(self) -> None:
        self.places: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)  # an ending -> where its followers are
        self.filed = 0
        self.predicted: list[int] = []  # a text that the answer is expected to repeat, read as if it came first

    def file(self, tokens: list[int]) -> None:
        """Catch up with the text, which must hold no drafts."""
        tokens = self.predicted + tokens if self.predicted else tokens
        for size in self.SIZES:
            for place in range(max(size, self.filed), len(tokens)):
                self.places[tuple(tokens[place - size : place])].append(place)
        self.filed = len(tokens)

    def guess(self, tokens: list[int], forbidden: np.ndarray | None = None) -> Guess | None:
        """`tokens` are those that were filed, and any drafts after them."""
        tokens = self.predicted + tokens if self.predicted else tokens
        places: set[int] = set()
        for size in self.SIZES:
            places.update(self.places.get(tuple(tokens[-size:]), ())[-self.PLACES :])
        if forbidden is not None:
            places = {place for place in places if not forbidden[tokens[place]]}
        if not places:
            return None
        votes: defaultdict[int, float] = defaultdict(float)
        for place in sorted(places, reverse=True):  # a tie goes to the latest
            votes[tokens[place]] += self.VOTES[self.match_length(tokens, place)]
        token = max(votes, key=votes.__getitem__)
        return Guess(token, votes[token] / (1 + sum(votes.values())), "lookup")

    def match_length(self, tokens: list[int], place: int) -> int:
        """How many tokens before `place` are the same as the last ones."""
        length, longest = 1, min(place, self.LONGEST)
        while length < longest and tokens[place - 1 - length] == tokens[-1 - length]:
            length += 1
        return length
