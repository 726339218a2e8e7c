"""The whole, as a user runs it: many short completions from the real model, against their exact probabilities."""

from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from os.path import commonprefix
from typing import Any

import numpy as np

from config import SampleConfig
from dataio.behaviour import disagreement, nudged, tolerance
from decoding.engine import TorchEngine
from decoding.history import History
from decoding.interfaces import Round
from decoding.probabilities import probabilities
from support.console import progress_bar
from workshop.checking.enumeration import Tally
from workshop.checking.invariants import in_parts, rounds_of, with_model
from workshop.checking.statistics import (
    ALPHA,
    Text,
    bins_of,
    chi_squared_p_value,
    exact_probabilities,
    is_finished,
    visible_bias,
)
from workshop.checking.verdict import FAIL, INCONCLUSIVE, MORE_TIME, PASS, Budget, Verdict
from workshop.grammars.compiling import Grammar
from workshop.grammars.matching import Matcher
from workshop.runtime.generator import BaseGenerator
from workshop.runtime.prefix_cache import PrefixCache
from workshop.terminal.near_tie import TIE, is_near_tie

FREQUENT = 20  # a completion that is expected this often gets a bin of its own
MOST_UNSEEN = 0.2  # a test that could miss a larger bias than this has no power worth the name
FEWEST_REJECTED = 10
PILOT_TOKENS = 24
CHAPTER = "docs/5-exactness.md"
CAUSE = "a rule or drafter that is not exact on this model, or random numbers that are used twice"


@dataclass
class Samples:
    """Of one way of decoding."""

    speculative: bool
    seen: Counter[Text] = field(default_factory=Counter)
    tally: Tally = field(default_factory=Tally)
    exact: dict[Text, float] = field(default_factory=dict)
    finished: list[Text] = field(default_factory=list)  # those of `exact` that are whole completions

    @property
    def p_value(self) -> float:
        return chi_squared_p_value(self.seen, self.exact)

    def verdict(self) -> Verdict:
        count = self.seen.total()
        n_bins = len(bins_of(self.seen, self.exact))
        bias = visible_bias(count, n_bins)
        figure = f"p-value {self.p_value:.2g} from {count:,} samples in {n_bins} bins"
        if self.speculative:
            figure += f"; {self.tally.judged:,} drafts judged and {self.tally.rejected:,} rejected"
        if self.p_value < ALPHA:
            return Verdict(FAIL, figure, CAUSE, CHAPTER)
        if self.speculative and self.tally.rejected < FEWEST_REJECTED:
            found = "so few drafts were rejected" if self.tally.judged else "nothing was drafted"
            remedy = "give a --prompt on which the drafter drafts, and is sometimes wrong"
            return Verdict(INCONCLUSIVE, figure, f"{found}, so the rule was not put to the test; {remedy}")
        if n_bins == 1:
            why = "no outcome is frequent" if self.seen.most_common(1)[0][1] < count / 2 else "one outcome is certain"
            remedy = f"{MORE_TIME} or --samples, or give another --prompt or --temperature"
            return Verdict(INCONCLUSIVE, figure, f"{why}, so no bias could have been seen; {remedy}")
        figure += f"; it would see {bias:.0%} of the probability moved"
        if bias > MOST_UNSEEN:
            return Verdict(INCONCLUSIVE, figure, f"too few samples to rule out a large bias; {MORE_TIME} or --samples")
        return Verdict(PASS, figure)


def exact_for(
    generator: BaseGenerator, prompt: list[int], sampling: SampleConfig, floor: float, grammar: Grammar | None = None
) -> dict[Text, float]:
    """With no drafter, rule or random draw."""
    engine = generator.target_engine
    capacity = len(prompt) + sampling.max_new_tokens
    cache = engine.new_cache(capacity)
    if prompt[:-1]:
        engine.step(prompt[:-1], cache, 0)

    def next_token(tokens: Text) -> np.ndarray:
        matcher = Matcher(grammar, prompt, sampling) if grammar else None
        history = History(prompt, capacity, sampling, generator.tokenizer, matcher)
        for token in tokens:
            history.append(token)
        cache.length = len(prompt) - 1
        return probabilities(engine.step(history.tokens[cache.length :], cache, 1).logits[0], history)

    return exact_probabilities(next_token, sampling.max_new_tokens, end_tokens(generator, sampling, grammar), floor)


def end_tokens(generator: BaseGenerator, sampling: SampleConfig, grammar: Grammar | None) -> frozenset[int]:
    return frozenset() if sampling.ignore_eos and not grammar else generator.tokenizer.eos_ids


def draw_samples(
    generator: BaseGenerator,
    prompt: list[int],
    sampling: SampleConfig,
    speculation: dict[str, Any],
    most: int,
    budget: Budget | None = None,
    grammar: Grammar | None = None,
) -> Samples:
    """Up to `most` of them, or as many as the budget allows. With no `speculation` they are plain decoding's."""
    samples = Samples(speculative=bool(speculation))
    prefix = PrefixCache(generator.target_engine)  # so that the prompt is read once
    options = asdict(sampling) | speculation
    for sample in progress_bar(range(most), desc="sampling", leave=False):
        completion = generator.stream(prompt, sample, prefix=prefix, grammar=grammar, **options)
        samples.seen[tuple(completion.finish()["ids"])] += 1
        samples.tally.add(completion.rounds)
        if budget and budget.left < budget.seconds / 10:  # the rest is for the exact probabilities
            break
    samples.exact = exact_for(generator, prompt, sampling, FREQUENT / samples.seen.total(), grammar)
    ends = end_tokens(generator, sampling, grammar)
    samples.finished = [tokens for tokens in samples.exact if is_finished(tokens, sampling.max_new_tokens, ends)]
    return samples


def worth_testing(round: Round) -> float:
    """Highest where the first draft is as often rejected as not, and some token is frequent."""
    acceptance = np.minimum(round.p[0], round.q[0]).sum()
    return min(acceptance, 1 - acceptance) * min(0.3, round.p[0].max())


def telling_prompt(
    generator: BaseGenerator, example: list[int], sampling: SampleConfig, speculation: dict[str, Any]
) -> list[int]:
    """Write on from the example, and take the place that will test the most. A lookup needs the text a second time."""
    room = generator.context - sampling.max_new_tokens
    options: dict[str, Any] = asdict(sampling) | speculation | {"max_new_tokens": PILOT_TOKENS, "ignore_eos": True}
    prompt = example[:room]
    places = [(0.0, prompt)]
    for _ in range(2):
        completion = generator.stream(prompt, 1, **options)  # sample 0 would give the lossy rule's warning
        for before, round in rounds_of(completion):
            if round.drafts and len(before) <= room:
                places.append((worth_testing(round), before))
        if max(places)[0] > 0.05:
            break
        prompt = (prompt + completion.ids + example[1:] + completion.ids[:2])[:room]
    return max(places)[1]


def untied(generator: BaseGenerator, prompt: list[int]) -> BaseGenerator:
    """The generator, or one with nudged routers if rounding would choose its experts on this prompt."""
    model = generator.target_model
    if not hasattr(model, "routers"):
        return generator
    rows = [in_parts(TorchEngine(nudged(model, seed, TIE)), [prompt]) for seed in range(4)]
    if all(disagreement(each, rows[0]) <= tolerance() for each in rows):
        return generator
    view = nudged(model, seed=0)
    return with_model(generator, view, generator.launcher.start(view, int8=bool(generator.launcher.quantize)))


def check_greedy(
    generator: BaseGenerator,
    prompt: list[int],
    sampling: SampleConfig,
    speculation: dict[str, Any],
    grammar: Grammar | None = None,
) -> Verdict:
    """At temperature 0 there is only one right text, so one long text tests more than many short ones."""
    long = replace(sampling, max_new_tokens=64, ignore_eos=True)
    plain = partial(generator.stream, prompt, 1, grammar=grammar, **asdict(long))
    completion = plain(**speculation)
    found = completion.finish()["ids"]
    expected = plain().finish()["ids"]
    tally = Tally()
    tally.add(completion.rounds)
    agreed = len(commonprefix([found, expected]))
    figure = f"{agreed} of {len(expected)} greedy tokens are plain decoding's"
    figure += f"; {tally.judged} drafts judged and {tally.rejected} rejected"
    if found != expected:
        if is_near_tie(generator, plain, partial(plain, **speculation), 1, agreed):
            return Verdict(INCONCLUSIVE, figure, "rounding decided a near-tie there; give another --prompt")
        return Verdict(FAIL, figure, CAUSE, CHAPTER)
    if not tally.rejected:
        return Verdict(INCONCLUSIVE, figure, "no draft was rejected; give a --prompt on which one is")
    return Verdict(PASS, figure)
