"""Running the real loop with chosen verdicts, or along every branch."""

from itertools import islice

import pytest

import generate
from workshop.checking import enumeration
from workshop.checking.toys import blurred, random_table, toy_tokenizer

from helpers.common import (
    EOS,
    UNFILTERED,
    generator_for,
)


def forced_rounds(monkeypatch, generator, keeps, prompt, **options):
    """Run the real loop with a rule that keeps keeps[i] drafts in round i. Yields (tokens before, drafts, q, p)."""
    rounds, script = [], iter(keeps)

    def rule(drafts, q, p, rng, position):
        rounds.append((position, drafts, q, p))
        return next(script), rng.choose(p[0], position)

    monkeypatch.setitem(generate.RULES, "rejection", rule)
    completion = generator.stream(prompt, temperature=1, top_k=0, top_p=1, ignore_eos=True, **options)
    tokens = prompt + list(islice(completion.tokens, sum(keeps) + len(keeps)))
    assert len(rounds) == len(keeps)
    return [(tokens[:position], *rest) for position, *rest in rounds]


def softmax(logits):
    return logits.double().softmax(-1).numpy()


TOKENS = toy_tokenizer("a", "b", "<", ">")
A, B, OPEN, CLOSE = 1, 2, 3, 4


def distribution(generator, prompt=(EOS,), **options):
    totals = enumeration.distribution(generator, list(prompt), **UNFILTERED | options)
    assert sum(totals.values()) == pytest.approx(1, abs=1e-12)
    return totals


def largest_error(generator, settings, **speculation):
    plain = distribution(generator, **settings)
    speculative = distribution(generator, **settings, **{"draft": "other"} | speculation)
    assert len(plain) > 3
    return enumeration.largest_difference(plain, speculative)


def pair():
    """A drafter that is like the target, but not the same."""
    target = random_table(5, seed=1, spread=0.7)
    return generator_for(target, TOKENS, blurred(target, seed=2, spread=0.5))


PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.6, "presence_penalty": 0.3}
