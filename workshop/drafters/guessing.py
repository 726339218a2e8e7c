"""Drafters that make one best guess at a time and know its chance, and the pace that goes by those chances.

A guess is fixed by the text before it, so its q is 1. That is also why it may be held back without biasing the output.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property

from decoding.engine import Engine, States
from decoding.history import History
from decoding.interfaces import Distribution, Drafter, Round, one_hot
from decoding.pace import AutoPace, round_costs
from decoding.randomness import Randomness
from workshop.drafters.lookup import Guess, Lookup

# Microseconds of Python: to file a token, to look a guess up, and to make its q and judge it.
PER_TOKEN, PER_LOOKUP, PER_DRAFT = 2.0, 30.0, 30.0


class GuessPace(AutoPace):
    """A guess is sent if the time that it should save is more than the time that it adds to the verify pass.

    Guessing takes time even when nothing is sent. So a balance is kept of what rounds should have saved over
    plain steps, and while it is negative, rounds are plain steps.
    """

    LONGEST = 31  # drafts
    CREDIT, MOST_CREDIT = 0.5, 8.0  # the balance at first and at most, in plain steps
    GRADES = 5  # guesses of about the same chance, from the same source, share a track record
    CLAIM_WEIGHT = 12.0  # how many verified guesses a guess's own estimate counts for

    def __init__(self, target: Engine, draft_cost: float) -> None:
        super().__init__(target, draft_cost + PER_DRAFT, longest=self.LONGEST)
        self.longest = len(self.costs) - 1
        self.passes = round_costs(target, PER_DRAFT, 0.0, self.longest)  # the time spent on guessing is counted apart
        self.tried: Counter[tuple[str, int]] = Counter()
        self.hits: defaultdict[tuple[str, int], float] = defaultdict(float)
        self.balance = self.CREDIT * self.passes[0]
        self.allowance = self.TRIAL_SHARE * self.passes[0] - PER_TOKEN  # for each round, so that a pause ends
        self.time, self.tokens = self.passes[0], 1.0  # running sums, whose ratio is what a token is worth
        self.start_round()

    def start_round(self) -> None:
        self.sent: list[Guess] = []
        self.spent = 0.0  # on guessing
        self.all_kept = 1.0  # the chance that every draft so far is accepted
        self.expected = 1.0  # tokens from this round

    def grade(self, guess: Guess) -> tuple[str, int]:
        return guess.source, int(guess.chance * self.GRADES)

    def chance(self, guess: Guess) -> float:
        """The guess's own estimate, corrected by how such guesses have fared."""
        grade = self.grade(guess)
        return (self.hits[grade] + guess.chance * self.CLAIM_WEIGHT) / (self.tried[grade] + self.CLAIM_WEIGHT)

    def pays(self, chance: float, cost: float = 0.0) -> bool:
        """Whether one more draft with this chance is worth verifying, and `cost` to make."""
        n = len(self.sent)
        saving = self.all_kept * chance * self.time / self.tokens
        return n < self.longest and saving > self.passes[n + 1] - self.passes[n] + cost

    def send(self, guess: Guess) -> None:
        self.sent.append(guess)
        self.all_kept *= self.chance(guess)
        self.expected += self.all_kept

    def offer(self, guess: Guess) -> bool:
        """Send it if it pays."""
        pays = self.pays(self.chance(guess))
        if pays:
            self.send(guess)
        return pays

    def next_length(self) -> int:
        return self.longest if self.balance >= 0 else 0

    def update(self, round: Round) -> None:
        self.balance += self.allowance
        if not self.spent:
            return
        plain = self.passes[0]
        time = self.spent + self.passes[len(self.sent)]
        self.balance = min(self.balance + self.expected * plain - time, self.MOST_CREDIT * plain)
        self.time = self.DECAY * self.time + min(time, self.expected * plain)  # a token is never worth over a step
        self.tokens = self.DECAY * self.tokens + self.expected
        for i, guess in enumerate(self.sent[: round.accepted + 1]):
            self.tried[self.grade(guess)] += 1
            self.hits[self.grade(guess)] += round.p[i].item(guess.token)
        self.start_round()


class GuessingDrafter(Drafter):
    """With a fixed draft length, every draft comes from `guess`. With `auto`, the lookup is asked first."""

    SURE = 0.7  # a copy with this chance is sent without asking the drafter
    pace: GuessPace | None = None

    @cached_property
    def lookup(self) -> Lookup:
        return Lookup()

    def guess(self, history: History) -> Guess | None:
        """The drafter's own guess at the token after `history`, which costs `self.cost`."""
        raise NotImplementedError

    def own_pace(self, target: Engine, greedy: bool) -> GuessPace | None:
        self.pace = GuessPace(target, self.cost)
        return self.pace

    def observe(self, hidden: States) -> None:
        pass

    def propose(self, history: History, rng: Randomness) -> Iterator[tuple[int, Distribution]]:
        self.lookup.file(history.tokens)  # at once, since a grammar's drafts may come before the first guess
        return self.guesses(history)

    def guesses(self, history: History) -> Iterator[tuple[int, Distribution]]:
        while guess := self.paying_guess(history, self.pace) if self.pace else self.guess(history):
            yield guess.token, one_hot(guess.token, history.vocab_size)

    def paying_guess(self, history: History, pace: GuessPace) -> Guess | None:
        guess = self.best_guess(history, pace)
        return guess if guess and pace.offer(guess) else None

    def copy(self, history: History) -> Guess | None:
        """The lookup's guess among the tokens that a grammar allows."""
        return self.lookup.guess(history.tokens, history.forbidden() if history.grammar else None)

    def best_guess(self, history: History, pace: GuessPace) -> Guess | None:
        pace.spent += PER_LOOKUP
        copy = self.copy(history)
        if (copy and pace.chance(copy) >= self.SURE) or not pace.pays(pace.PRIOR, self.cost):
            return copy
        pace.spent += self.cost
        own = self.guess(history)
        if own and history.grammar and history.forbidden()[own.token]:
            return copy
        if copy and own and copy.token == own.token:
            return Guess(own.token, 1 - (1 - own.chance) * (1 - copy.chance), "both")
        return max(filter(None, (own, copy)), key=pace.chance, default=None)
