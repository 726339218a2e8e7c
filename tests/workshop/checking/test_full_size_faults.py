"""Faults that only a large vocabulary or a long text shows, and honest code that might be taken for one."""

from itertools import count

import numpy as np
import pytest
import torch

import generate
from config import SpecConfig
from decoding.interfaces import one_hot
from decoding.probabilities import probabilities
from decoding.rules import block_rule, match_rule
from workshop.checking.enumeration import walk_drafter, walk_rule
from workshop.checking.proofs import check_drafter, check_rule, some_rows
from workshop.checking.toys import random_table, toy_tokenizer
from workshop.checking.wide_rows import check_wide_rows

from helpers.common import ODD, generator_for, random_model
from helpers.students import drafter_with, rule_with

SIZE = 2000
TOKENS = toy_tokenizer(*(f"t{number}" for number in range(1, SIZE)))


@pytest.fixture
def generator():
    return generator_for(random_table(SIZE, seed=0, context=1100), TOKENS)


def largest(weights, k):
    return weights * (weights >= np.sort(weights)[-k:][0])


# ---- Drafters ----------------------------------------------------------------------------------


def drafter_of(propose):
    """`propose(q, history, rng)` yields the drafts, from a heavy-tailed q that depends on the round's newest token."""

    class Mine:
        def __init__(self, target, capacity):
            pass

        def observe(self, hidden):
            pass

        def propose(self, history, rng):
            ranks = np.random.default_rng(history.tokens[-1]).permutation(history.vocab_size) + 1.0
            return propose(ranks**-1.5 / (ranks**-1.5).sum(), history, rng)

    return Mine


def drawing_from(weights):
    def propose(q, history, rng):
        for number in count():
            yield rng.choose(weights(q, history, number), 0), q

    return drafter_of(propose)


def yielding_if(is_wanted):
    def propose(q, history, rng):
        while is_wanted(token := rng.choose(q, 0), q, history):
            yield token, q

    return drafter_of(propose)


def drawing_again_if_unlikely(q, history, rng):
    token = rng.choose(q, 0)
    yield (token if q[token] > 1e-4 else rng.choose(q, 0)), q


def swapping_an_unlikely_draft(q, history, rng):
    token = rng.choose(q, 0)
    yield (token if q[token] > 1e-4 else int(q.argmax())), q


def cutting_a_block_at_an_unlikely_draft(q, history, rng):
    for token in [rng.choose(q, 0) for _ in range(4)]:
        if q[token] < 1e-4:
            return
        yield token, q


def drawing_among_the_best_200(q, history, rng):
    best = np.argsort(-q)[:200]
    yield best[rng.choose(q[best], 0)], q


WRONG_DRAFTERS = {
    "draws from its ten likeliest": drawing_from(lambda q, *_: largest(q, 10)),
    "keeps a draft under 0.03 to itself": yielding_if(lambda token, q, _: q[token] >= 0.03),
    "draws from its thousand likeliest": drawing_from(lambda q, *_: largest(q, 1000)),
    "drops chances under 1e-5": drawing_from(lambda q, *_: q * (q > 1e-5)),
    "draws among the first 1,024 tokens": drawing_from(lambda q, *_: q[:1024]),
    "draws among the best 200": drafter_of(drawing_among_the_best_200),
    "draws again if unlikely": drafter_of(drawing_again_if_unlikely),
    "swaps an unlikely draft": drafter_of(swapping_an_unlikely_draft),
    "cuts a block at an unlikely draft": drafter_of(cutting_a_block_at_an_unlikely_draft),
    "keeps a high token to itself": yielding_if(lambda token, *_: token < 1990),
    "wraps a token to one byte": drafter_with(lambda q, rng: (rng.choose(q, 0) % 256, q)),
    "sharpens past 512 tokens": drawing_from(lambda q, history, _: q ** (1 + (len(history) > 512))),
    "sharpens after 40 new tokens": drawing_from(lambda q, history, _: q ** (1 + (history.generated > 40))),
    "sharpens from the sixth draft": drawing_from(lambda q, _, number: q ** (1 + (number >= 5))),
}


@pytest.mark.parametrize("name", WRONG_DRAFTERS)
def test_a_wrong_drafter_fails(name, generator):
    verdict = check_drafter(generator, SpecConfig(draft=WRONG_DRAFTERS[name]))
    assert verdict.status == "FAIL" and len(verdict.example) == 3, verdict


def in_sorted_order(q, history, rng):
    order = np.argsort(-q)
    yield order[rng.choose(q[order], 0)], q


def among_the_best_200(q, history, rng):
    best = np.argsort(-q)[:200]
    yield best[rng.choose(q[best], 0)], largest(q, 200) / q[best].sum()


def a_block_at_once(q, history, rng):
    yield from [(rng.choose(q, 0), q) for _ in range(1 + len(q) // 400)]


def drawn_and_then_certain(q, history, rng):
    token = rng.choose(q, 0)
    if q[token] > 0.03:
        yield token, one_hot(token, len(q))


def stopping_by_a_coin_or_after_an_unlikely_draft(q, history, rng):
    while True:
        token = rng.choose(q, 0)
        if rng.flip(0.3):
            return
        yield token, q
        if q[token] < 0.03:
            return


def after_a_draw_that_it_ignores(q, history, rng):
    rng.choose(q, 0)
    yield rng.choose(q, 0), q


@pytest.mark.slow
@pytest.mark.parametrize(
    "propose",
    [
        in_sorted_order,
        among_the_best_200,
        a_block_at_once,
        drawn_and_then_certain,
        stopping_by_a_coin_or_after_an_unlikely_draft,
        after_a_draw_that_it_ignores,
    ],
)
def test_an_honest_drafter_passes_however_it_draws(propose, generator):
    verdict = check_drafter(generator, SpecConfig(draft=drafter_of(propose)))
    assert verdict.status == "PASS", verdict


def test_a_true_mixture_of_two_draws_is_not_called_wrong(generator):
    def mixture(q, rng):
        return 1 if rng.flip(0.5) else rng.choose(q, 0), (one_hot(1, len(q)) + q) / 2

    verdict = check_drafter(generator, SpecConfig(draft=drafter_with(mixture)))
    assert verdict.status == "INCONCLUSIVE" and "one call of rng.choose" in verdict.cause


@pytest.mark.parametrize("verify", ["rejection", "match"])
def test_what_the_check_lets_a_drafter_draw_from_works_in_a_real_run(verify, generator):
    draft = drafter_with(lambda q, rng: (rng.choose(torch.tensor(q), 0), q))
    assert generator.stream([1], draft=draft, verify=verify, draft_length=1, max_new_tokens=2).finish()["drafted"]


class TrainedHead:
    """Its weights have the real width and vocabulary."""

    weight = torch.randn(SIZE, ODD.dim, generator=torch.Generator().manual_seed(0))

    def __init__(self, target, capacity):
        self.embed = target.model.embed.weight

    def observe(self, hidden):
        self.state = hidden[0, -1]

    def propose(self, history, rng):
        q = probabilities((self.weight @ (self.state + self.embed[history.tokens[-1]])).numpy(), history)
        yield rng.choose(q, len(history)), q


def test_a_drafter_with_weights_passes_and_is_told_what_was_left_out():
    generator = generator_for(random_model(ODD, vocab_size=SIZE), TOKENS)
    verdict = check_drafter(generator, SpecConfig(draft=TrainedHead), some_rows(generator))
    assert verdict.status == "PASS" and "came from their q" in verdict.figure and "not walked" in verdict.figure


def test_a_drafter_that_changes_the_model_fails():
    class Pruning(TrainedHead):
        def __init__(self, target, capacity):
            super().__init__(target, capacity)
            target.model.blocks[1].attn.out.weight.zero_()

    generator = generator_for(random_model(ODD, vocab_size=SIZE), TOKENS)
    verdict = check_drafter(generator, SpecConfig(draft=Pruning), some_rows(generator))
    assert verdict.status == "FAIL" and "changes target.model" in verdict.cause


def test_only_the_walk_sees_a_drafter_that_changes_the_text(generator):
    def rewriting_the_text(q, history, rng):
        history.tokens[-1] = int(q.argmax())
        yield rng.choose(q, 0), q

    verdict = check_drafter(generator, spec := SpecConfig(draft=drafter_of(rewriting_the_text)))
    assert verdict.status == "FAIL" and verdict == walk_drafter(generator, spec)


# ---- Rules -------------------------------------------------------------------------------------


def correcting_from(weights):
    return rule_with(corrects=lambda p, q, draft, rng: rng.choose(weights(np.maximum(p - q, 0)), 0))


def correcting_among_the_best_100(p, q, draft, rng):
    best = np.argsort(q - p)[:100]
    return best[rng.choose((p - q)[best], 0)]


def with_rows(change):
    return lambda drafts, q, p, rng, position: generate.rejection_rule(drafts, *change(q, p, position), rng, position)


WRONG_RULES = {
    "keeps the residual's five largest": correcting_from(lambda residual: largest(residual, 5)),
    "keeps the residual's 1,500 largest": correcting_from(lambda residual: largest(residual, 1500)),
    "drops a residual under 1e-7": correcting_from(lambda residual: residual * (residual > 1e-7 * residual.max())),
    "corrects among the best 100": rule_with(corrects=correcting_among_the_best_100),
    "corrects among the first 1,024 tokens": correcting_from(lambda residual: residual[:1024]),
    "keeps a draft whose q is under 1e-6": rule_with(keeps=lambda p, q, rng: q < 1e-6 or rng.flip(p / q)),
    "cuts the extra token's row": with_rows(lambda q, p, _: (q, [*p[:-1], largest(p[-1], 50)])),
    "cuts q to 500 tokens": with_rows(lambda q, p, _: ([largest(row, 500) + 1e-300 for row in q], p)),
    "is lenient in a long text": with_rows(lambda q, p, at: ([row / (1 + (at > 4096)) for row in q], p)),
}


@pytest.mark.parametrize("name", WRONG_RULES)
def test_a_wrong_rule_fails_on_wide_rows(name):
    verdict = check_wide_rows(WRONG_RULES[name], SIZE)
    should, does = (float(line.split()[-1]) for line in verdict.example[-2:])
    assert verdict.status == "FAIL" and should < does, verdict


@pytest.mark.slow
def test_the_row_fails_a_rule_that_the_walk_passes(generator):
    rule = WRONG_RULES["keeps the residual's five largest"]
    assert walk_rule(generator, rule).status == "PASS"
    assert check_rule(generator, SpecConfig(verify=rule)).status == "FAIL"


@pytest.mark.slow
@pytest.mark.parametrize("rule", [generate.rejection_rule, block_rule, match_rule])
def test_the_exact_rules_pass_on_wide_rows(rule):
    assert check_wide_rows(rule, SIZE).status == "PASS"


@pytest.mark.slow
def test_a_rule_whose_wide_draw_cannot_be_followed_does_not_pass():
    def backwards(p, q, draft, rng):
        return len(p) - 1 - rng.choose((p - q)[::-1], 0)

    assert check_wide_rows(rule_with(corrects=backwards), SIZE).status == "INCONCLUSIVE"
