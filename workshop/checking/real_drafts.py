"""A drafter on the real model, held to its own draws. All its randomness is `rng`'s, so no sampling is needed.

A stand-in for `rng` records the weights of each draw, and forces outcomes that samples would seldom meet. Two things
must then hold. Each draft is the outcome of a draw whose weights are the q that came with it. And whether a draw
becomes a draft does not depend on how it fell. A draft with a one-hot q is exact however it was chosen.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from decoding.interfaces import Distribution
from decoding.randomness import Randomness
from workshop.checking.verdict import FAIL, INCONCLUSIVE, PASS, Verdict
from workshop.checking.walker import OWN_RANDOMNESS, as_chances
from workshop.runtime.generator import BaseGenerator

CHAPTER = "docs/6-drafters.md"
RELATIVE, ABSOLUTE = 1e-4, 1e-12  # by which a chance may differ, as it may have been through float32
OWN_TOKENS = 32  # that the model writes, of which the prompts are made
LONG = 1024  # tokens in the long text, if the context holds them
MOST_REPLAYED = 6  # draws that became no draft
UNFILTERED = {"temperature": 1.0, "top_k": 0, "top_p": 1.0}
FILTERED = {"temperature": 0.7, "top_k": 50, "top_p": 0.95, "repetition_penalty": 1.3, "frequency_penalty": 0.6}

Place = tuple[int, int]  # of a draw: its round, and its number in that round


@dataclass(eq=False)
class Draw:
    place: Place
    chances: np.ndarray
    outcome: int
    is_coin: bool = False

    def gave(self, token: int, q: Distribution) -> bool:
        """A drafter may draw among some of the tokens, or in another order, and then look the token up."""
        if len(self.chances) == len(q) and are_close(self.chances, q):
            return token == self.outcome
        size = max(len(q), len(self.chances))
        ours, theirs = (np.sort(np.pad(each, (0, size - len(each)))) for each in (self.chances, q))
        return are_close(ours, theirs) and are_close(self.chances[self.outcome], q[token])

    def other_outcomes(self) -> set[int]:
        possible = self.chances.nonzero()[0]
        extremes = (self.chances.argmax(), possible[self.chances[possible].argmin()], possible[0], possible[-1])
        return set(map(int, extremes)) - {self.outcome}


def are_close(first: Any, second: Any) -> bool:
    return np.allclose(first, second, rtol=RELATIVE, atol=ABSOLUTE)


@dataclass
class Drafted:
    """One round. Each draft is paired with the first unused draw that gave it, if any did."""

    position: int
    drafts: list[int]
    q: list[Distribution]
    draws: list[Draw]
    took_a_number: bool  # from `rng.uniform`, with which it may have done anything

    def __post_init__(self) -> None:
        self.unused = list(self.draws)
        self.sources: dict[Place, int] = {}  # from a draw to the number of its draft
        self.unexplained: list[int] = []
        for number, (token, q) in enumerate(zip(self.drafts, self.q, strict=True)):
            source = next((draw for draw in self.unused if draw.gave(token, q)), None)
            if source:
                self.unused.remove(source)
            if np.count_nonzero(q) == 1:
                continue
            if source:
                self.sources[source.place] = number
            else:
                self.unexplained.append(number)


class Forcing(Randomness):
    """Is the request's `rng` and its rule. In a round, one draw gets an odd outcome, and the others their likeliest."""

    def __init__(self, length: int, special: list[int], forced: dict[Place, int]) -> None:
        super().__init__(seed=0)
        self.length = length
        self.special = special  # tokens that a drafter might treat apart
        self.forced = forced
        self.rounds: list[Drafted] = []
        self.draws: list[Draw] = []
        self.took_a_number = False

    def uniform(self) -> float:
        self.took_a_number = True
        return super().uniform()

    def flip(self, chance: float) -> bool:
        chance = min(max(float(chance), 0.0), 1.0)
        outcome = bool(self.stream.random() < chance)
        place = len(self.rounds), len(self.draws)
        self.draws.append(Draw(place, np.array([1 - chance, chance]), int(outcome), is_coin=True))
        return outcome

    def choose(self, weights: Any, position: int) -> int:
        chances = as_chances(weights)
        round = len(self.rounds)
        place = round, len(self.draws)
        is_odd = sum(not draw.is_coin for draw in self.draws) == round % self.length
        outcome = self.odd_outcome(chances, round) if is_odd else int(chances.argmax())
        self.draws.append(Draw(place, chances, self.forced.get(place, outcome)))
        return self.draws[-1].outcome

    def odd_outcome(self, chances: np.ndarray, round: int) -> int:
        """Seven kinds take turns, so that in time each meets each place in a round."""
        possible = chances.nonzero()[0]
        ranked = possible[np.argsort(-chances[possible], kind="stable")]
        by_rank = [ranked[int(len(ranked) ** power) - 1] for power in (1, 0.7, 0.4)]
        special = [token if token in possible else possible[0] for token in self.special]
        return int([*by_rank, possible[-1], *special, ranked[min(1, len(ranked) - 1)]][round % 7])

    def rule(
        self, drafts: list[int], q: list[Distribution], p: Sequence[Distribution], rng: Randomness, position: int
    ) -> tuple[int, int]:
        """Keeps all the drafts in some rounds and few in most, so that the drafter must take some back."""
        kept = min(len(drafts), (0, 1, len(drafts), 0, 2)[len(self.rounds) % 5])
        self.rounds.append(Drafted(position, drafts, q, self.draws, self.took_a_number))
        self.draws = []
        self.took_a_number = False
        return kept, Randomness(position).choose(p[kept], position)


class Request(NamedTuple):
    prompt: list[int]
    rounds: int
    length: int  # drafts in a round
    sampling: dict[str, Any]


class Audit:
    def __init__(self, generator: BaseGenerator, draft: Any) -> None:
        self.generator = generator
        self.draft = draft

    def requests(self) -> list[Request]:
        """Many rounds after a short prompt, and long rounds at the end of a long text. Both repeat, for a lookup."""
        generator = self.generator
        longest = generator.drafter(self.draft, capacity=2).longest or 8
        example = generator.tokenizer.encode(generator.checkpoint.get("prompt", ""), bos=True)[:8] or [0]
        options: dict[str, Any] = FILTERED | {"max_new_tokens": OWN_TOKENS, "ignore_eos": True}
        text = example + generator.stream(example[: generator.context // 2], **options).finish()["ids"]
        short = (text + text[:8])[: generator.context // 3]
        end = min(LONG, generator.context)
        long = (text * end)[: max(end // 2, end - 24)]
        return [Request(short, 28, min(3, longest), UNFILTERED), Request(long, 8, min(8, longest), FILTERED)]

    def run(self, request: Request, rounds: int, forced: dict[Place, int] | None = None) -> list[Drafted]:
        special = [min(self.generator.tokenizer.eos_ids, default=0), request.prompt[-1]]
        forcing = Forcing(request.length, special, forced or {})
        limit = min(request.rounds * (request.length + 1), self.generator.context - len(request.prompt))
        completion = self.generator.stream(
            request.prompt,
            rng=forcing,
            verify=forcing.rule,
            draft=self.draft,
            draft_length=request.length,
            max_new_tokens=limit,
            ignore_eos=True,
            **request.sampling,
        )
        while len(forcing.rounds) < rounds and not completion.finish_reason:
            completion.advance()
        return forcing.rounds

    def verdict(self) -> Verdict:
        runs = [(request, self.run(request, request.rounds)) for request in self.requests()]
        doubt = None
        for fault in self.faults(runs):
            if fault.status == FAIL:
                return fault
            doubt = doubt or fault
        return doubt or coverage([round for _, rounds in runs for round in rounds])

    def faults(self, runs: list[tuple[Request, list[Drafted]]]) -> Iterator[Verdict]:
        for request, rounds in runs:
            wrong = [number for number, round in enumerate(rounds) if round.unexplained]
            if wrong and not any(rounds[number].draws for number in wrong):
                again = self.run(request, len(rounds))
                if [round.drafts for round in again] != [round.drafts for round in rounds]:
                    yield Verdict(INCONCLUSIVE, "its draws cannot be followed", OWN_RANDOMNESS, CHAPTER)
                    return
            yield from (untrue_q(rounds[number]) for number in wrong)

        unused = [
            (request, round, draw)
            for request, rounds in runs
            for round in rounds
            for draw in round.unused
            if not draw.is_coin
        ]
        unused.sort(key=lambda each: each[2].outcome == each[2].chances.argmax())  # the odd outcomes first
        for request, round, draw in unused[:MOST_REPLAYED]:
            for outcome in draw.other_outcomes():
                other = self.run(request, draw.place[0] + 1, {draw.place: outcome})[-1]
                if draw.place in other.sources and other.drafts != round.drafts:
                    yield held_back(round, draw, outcome)


def untrue_q(round: Drafted) -> Verdict:
    number = round.unexplained[0]
    token = round.drafts[number]
    q = round.q[number]
    may_be_a_mixture = any(draw.is_coin for draw in round.unused) or len(round.unused) > len(round.unexplained)
    if round.took_a_number or may_be_a_mixture:
        why = "no single draw gave a draft; draw each by one call of rng.choose, with the q that you report"
        return Verdict(INCONCLUSIVE, "its draws cannot be followed", why, CHAPTER)
    if round.unused:
        draw = round.unused[0]
        possible = np.count_nonzero(draw.chances)
        drawn = f"number {draw.outcome}, with chance {draw.chances[draw.outcome]:.6g} among {possible:,}"
    else:
        drawn = "nothing, so its q must be one-hot"
    example = (
        f"after {round.position:,} tokens, for draft {number + 1} of the round:",
        f"it drew     {drawn}",
        f"it reports  token {token}, with chance {q[token]:.6g} among {np.count_nonzero(q):,}",
    )
    cause = "the drafter reports another q than the one that it drew from, or yields another token than it drew"
    return Verdict(FAIL, "a draft did not come from its q", cause, CHAPTER, example)


def held_back(round: Drafted, draw: Draw, outcome: int) -> Verdict:
    example = (
        f"after {round.position:,} tokens, in the same draw:",
        f"it yields      number {outcome}, which has chance {draw.chances[outcome]:.3g}",
        f"it holds back  number {draw.outcome}, which has chance {draw.chances[draw.outcome]:.3g}",
    )
    cause = "the drafter looks at a draft before it decides to yield it; decide to stop before drawing"
    return Verdict(FAIL, "it yields only some of what it draws", cause, CHAPTER, example)


def coverage(rounds: list[Drafted]) -> Verdict:
    drafting = [round for round in rounds if round.drafts]
    if not drafting:
        return Verdict(INCONCLUSIVE, "no draft was judged", "it drafted nothing, although the texts repeat", CHAPTER)
    count = sum(len(round.drafts) for round in drafting)
    where = f"{count} drafts on the real model, after up to {max(round.position for round in drafting):,} tokens,"
    chances = [round.q[number][round.drafts[number]] for round in rounds for number in round.sources.values()]
    if not chances:
        return Verdict(PASS, f"{where} each had a one-hot q")
    return Verdict(PASS, f"{where} came from their q, at chances down to {min(chances):.0e}")
