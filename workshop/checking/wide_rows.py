"""A rule on wide and heavy-tailed p and q, where a cut tail or a small threshold shows.

The rule is given every draft that q allows, and each of its coins falls both ways. A draw among thousands of tokens
is not walked whole. A few outcomes stand for the others, and if the rule returns those, its weights are added up.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from decoding.interfaces import Distribution, Rule, one_hot
from workshop.checking.verdict import FAIL, INCONCLUSIVE, PASS, Verdict
from workshop.checking.walker import Path, Walker, as_chances, branches

CHAPTER = "docs/5-exactness.md"
CAUSE = "the rule's two routes to a token, keeping a draft and correcting one, do not add up to p"
LIMIT = 1e-12  # of the probability, for float64's rounding
NARROW = 24  # a draw among this many tokens is walked whole
WIDE = 1024  # tokens that p and q both have
MOST_BRANCHES = 3000  # for one draft


class Rows(NamedTuple):
    """One round, in which `sure` drafts that p and q are both certain of come before the one that is tested."""

    p: Distribution
    q: Distribution
    extra: Distribution  # p after that draft
    sure: int
    position: int


def heavy_tailed(size: int, p_tokens: int, q_tokens: int, power: float, sure: int, position: int) -> Rows:
    """Chances fall as a power of their rank. q is like p, but also has tokens that p rules out."""
    numbers = np.random.default_rng([size, sure])
    order = numbers.permutation(size)
    weights = np.zeros(size)
    weights[order[:p_tokens]] = np.arange(1, p_tokens + 1.0) ** -power
    drafted = order[np.unique(np.geomspace(1, p_tokens, q_tokens).astype(int)) - 1] if q_tokens < p_tokens else order
    q = np.zeros(size)
    q[drafted] = weights[drafted] * numbers.lognormal(size=len(drafted))
    weights[drafted[5]] = 0
    return Rows(as_chances(weights), as_chances(q), as_chances(numbers.permutation(weights)), sure, position)


def cases(vocab_size: int) -> Iterator[Rows]:
    size = max(vocab_size, WIDE)
    for sure, position in [(0, 1), (5, 100_000)]:  # the first draft of a short text, and a late one of a long text
        yield heavy_tailed(NARROW, NARROW, NARROW, 7.0, sure, position)
        yield heavy_tailed(size, size, 48, 1.5, sure, position)
    yield heavy_tailed(WIDE, WIDE, WIDE, 1.1, 0, 1)


class Lump(NamedTuple):
    """An outcome of a wide draw, which with a few others stands for all the `rest`."""

    outcome: int
    rest: Distribution
    stand_ins: int


class Lumping(Walker):
    """Of a wide draw, it walks the draft and three other outcomes, which share the chance of all the rest."""

    def __init__(self, draft: int, path: Path, unexplored: list[Path]) -> None:
        super().__init__(path, unexplored)
        self.draft = draft
        self.lumps: list[Lump] = []

    def choose(self, weights: Any, position: int) -> int:  # type: ignore[override]  # as the real one insists
        rest = as_chances(weights)
        if np.count_nonzero(rest) <= NARROW:
            return super().choose(rest)
        coarse = np.zeros(len(rest))
        if self.draft < len(rest):
            coarse[self.draft] = rest[self.draft]
            rest[self.draft] = 0
        possible = rest.nonzero()[0]
        stand_ins = list({int(rest.argmax()), int(possible[rest[possible].argmin()]), int(possible[-1])})
        coarse[stand_ins] = rest.sum() / len(stand_ins)
        outcome = super().choose(coarse)
        if outcome in stand_ins:
            self.lumps.append(Lump(outcome, rest / rest.sum(), len(stand_ins)))
        return outcome


class Written:
    """The tokens that come out at one place. Where a draw cannot be followed, `chances` is only a lower bound."""

    def __init__(self, p: Distribution) -> None:
        self.p = p
        self.chances = np.zeros(len(p))
        self.reached = 0.0  # the chance that the round gets this far; if not, the next round writes the token

    def add(self, token: int, chance: float, lumps: list[Lump]) -> None:
        self.reached += chance
        if len(lumps) == 1 and lumps[0].outcome == token and len(lumps[0].rest) == len(self.p):
            self.chances += chance * lumps[0].rest
        else:  # only this very outcome is known to give the token
            self.chances[token] += chance * np.prod([rest[outcome] * stand_ins for outcome, rest, stand_ins in lumps])

    @property
    def excess(self) -> np.ndarray:
        return np.maximum(self.chances - self.reached * self.p, 0)


def written_by(rule: Rule, rows: Rows) -> tuple[Written, Written]:
    """In the draft's place, and in the place after it."""
    certain = [one_hot(0, len(rows.p))] * rows.sure

    def judge(walker: Lumping) -> tuple[int, int, list[Lump]]:
        q = [row.copy() for row in (*certain, rows.q)]  # as a rule may change its rows
        p = [row.copy() for row in (*certain, rows.p, rows.extra)]
        kept, token = rule([0] * rows.sure + [walker.draft], q, p, walker, rows.position)
        return kept - rows.sure, token, walker.lumps

    first = Written(rows.p)
    second = Written(rows.extra)
    for draft in rows.q.nonzero()[0].tolist():
        for (kept, token, lumps), chance in branches(judge, partial(Lumping, draft), MOST_BRANCHES):
            if kept == 0:
                first.add(token, rows.q[draft] * chance, lumps)
            elif kept == 1:
                first.add(draft, rows.q[draft] * chance, [])
                second.add(token, rows.q[draft] * chance, lumps)
    return first, second


def check_wide_rows(rule: Rule, vocab_size: int) -> Verdict:
    worst = 0.0
    unfollowed = 0.0
    for rows in cases(vocab_size):
        for place, written in zip(
            ("the last draft's place", "the place after it"), written_by(rule, rows), strict=True
        ):
            moved = written.excess.sum()
            if moved > LIMIT:
                figure = f"{moved:.2g} of the probability goes to the wrong tokens, and {LIMIT:g} is allowed"
                return Verdict(FAIL, figure, CAUSE, CHAPTER, counter_example(rows, place, written))
            worst = max(worst, moved)
            unfollowed = max(unfollowed, written.reached - written.chances.sum())
    if unfollowed > LIMIT:
        why = "it does not return the very token that it draws; give rng.choose a weight for every token"
        return Verdict(INCONCLUSIVE, "its wide draws cannot be followed", why, CHAPTER)
    return Verdict(PASS, f"heavy-tailed rows of up to {max(vocab_size, WIDE):,} tokens keep p to {worst:.0e}")


def counter_example(rows: Rows, place: str, written: Written) -> tuple[str, ...]:
    token = written.excess.argmax()
    sizes = f"a p of {np.count_nonzero(rows.p):,} tokens and a q of {np.count_nonzero(rows.q):,}"
    return (
        f"with {sizes}, draft length {rows.sure + 1}, after {rows.position:,} token(s):",
        f"token {token} comes out too often in {place}",
        f"its chance should be  {written.p[token]:.12f}",
        f"              and is  {written.chances[token] / written.reached:.12f}",
    )
