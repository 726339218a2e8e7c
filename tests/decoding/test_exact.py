"""The proof by enumeration: walk every branch of the real loop, and add up the probabilities.

workshop/checking/walker.py does the walking. check.py runs the same proof on a rule or a drafter of your own.
"""

import inspect

import numpy as np
import pytest

import generate
from decoding import rules
from decoding.probabilities import probabilities
from workshop.checking.toys import random_table, toy_tokenizer
from workshop.checking.walker import every_branch
from workshop.drafters.draft_model import ModelDrafter

from helpers.common import ODD, block_network, constant_table, generator_for, random_model
from helpers.rounds import OPEN, PENALTIES, TOKENS, A, B, distribution, largest_error, pair

THINKING = {"think_budget": 1, "think_start": "<", "think_end": "b>", "answer_start": ["ab", "aa", "<"]}
SETTINGS = {
    "filters": {"prompt": [A], "temperature": 0.8, "top_k": 3, "top_p": 0.75, "min_p": 0.2, "max_new_tokens": 4},
    "penalties": {"prompt": [A, B, A], "top_k": 2, "max_new_tokens": 4, **PENALTIES},
    "stops": {"prompt": [B], "top_k": 3, "min_p": 0.55, "stop": ["ab", ">"], "min_tokens": 1, "max_new_tokens": 4},
    "thinking": {"prompt": [A, OPEN], "top_k": 2, "max_new_tokens": 6, **THINKING},
    "everything": {"prompt": [B, OPEN], "top_k": 2, "stop": "aa", "max_new_tokens": 5, **THINKING, **PENALTIES},
}


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("drafts", [1, 2, 3])
@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_every_sequence_keeps_its_probability(rule, drafts, settings):
    assert largest_error(pair(), SETTINGS[settings], verify=rule, draft_length=drafts) < 1e-12


@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_with_no_filter_and_the_end_token_in_play(rule):
    generator = generator_for(random_table(3, seed=3), toy_tokenizer("a", "b"), random_table(3, seed=4))
    assert largest_error(generator, {"prompt": [A], "max_new_tokens": 4}, verify=rule, draft_length=3) < 1e-12


@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_with_lookup_drafts_of_a_length_that_adapts(rule):
    settings = {"prompt": [A, B, A, A, B, B, A, B], "max_new_tokens": 7}
    generator = generator_for(constant_table([0.6, 0.4, 0, 0]), TOKENS)
    assert largest_error(generator, settings, verify=rule, draft="ngram", draft_length="auto") < 1e-12


@pytest.mark.parametrize("rule", ["rejection", "block"])
@pytest.mark.parametrize("kind", ["dflash", "lora-inject"])
def test_with_a_block_drafter_on_a_real_model(kind, rule):
    model = random_model(ODD, vocab_size=5, tie_embeddings=False)
    generator = generator_for(model, TOKENS, block_network(kind, model).for_decoding())
    settings = {"prompt": [A, B], "top_k": 2, "max_new_tokens": 3, **PENALTIES}
    assert largest_error(generator, settings, verify=rule, draft_length=2) < 1e-5  # its logits are float32


@pytest.mark.parametrize("rule", ["rejection", "block"])
@pytest.mark.parametrize("n_mtp", [1, 2])
def test_with_the_mtp_drafter_on_a_real_model(n_mtp, rule):
    generator = generator_for(random_model(ODD, vocab_size=5, n_layers=1, n_mtp=n_mtp, tie_embeddings=False), TOKENS)
    settings = {"prompt": [A, B], "top_k": 2, "max_new_tokens": 4, "ignore_eos": True, **PENALTIES}
    assert largest_error(generator, settings, verify=rule, draft="mtp", draft_length=3) < 1e-5  # its logits are float32


@pytest.mark.parametrize(("rule", "mean"), [("rejection", 10 / 9), ("block", 11 / 9)])
def test_block_verification_keeps_more_drafts(rule, mean):
    p, q = np.array([1 / 3, 2 / 3]), np.array([2 / 3, 1 / 3])
    kept = every_branch(lambda rng: generate.RULES[rule]([rng.choose(q), rng.choose(q)], [q] * 2, [p] * 3, rng, 0)[0])
    assert sum(count * chance for count, chance in kept.items()) == pytest.approx(mean)


def test_the_verifier_gets_the_filtered_q():
    generator = generator_for(constant_table([0.5, 0.3, 0.2, 0]), TOKENS, constant_table([0.35, 0.4, 0.25, 0]))
    seen = distribution(generator, top_k=2, max_new_tokens=2, draft="other", draft_length=1)
    firsts = [sum(chance for (ids, _, _), chance in seen.items() if ids[0] == token) for token in (1, 2, 3)]
    assert firsts == pytest.approx([0.625, 0.375, 0])


def test_a_uniform_target_is_uniform_at_every_slot():
    generator = generator_for(constant_table([0.25] * 4), TOKENS, constant_table([0.7, 0.3, 0, 0]))
    seen = distribution(generator, max_new_tokens=3, draft="other", draft_length=2)
    assert list(seen.values()) == pytest.approx([1 / 64] * 64)


# The same check must catch each of these faults. tests/decoding/test_statistics.py plants reused noise.


def test_catches_the_lossy_rule():
    assert largest_error(pair(), SETTINGS["penalties"], verify="topp", draft_length=2) > 1e-3


def test_catches_resampling_from_p(monkeypatch):
    monkeypatch.setattr(generate, "residual", lambda p, q: p)
    assert largest_error(pair(), SETTINGS["penalties"], draft_length=2) > 1e-3


def test_catches_a_block_residual_without_its_weight(monkeypatch):
    source = inspect.getsource(rules.block_rule)
    exec(source.replace("w[kept] * p[kept] - q[kept]", "p[kept] - q[kept]"), names := dict(vars(rules)))
    assert largest_error(pair(), SETTINGS["penalties"], verify=names["block_rule"], draft_length=2) > 1e-4


def test_catches_an_unfiltered_q(monkeypatch):
    honest = ModelDrafter.propose

    def propose(self, history, rng):
        for token, _ in honest(self, history, rng):
            weights = np.exp(self.engine.model.table(tuple(history.tokens)))
            yield token, weights / weights.sum()

    monkeypatch.setattr(ModelDrafter, "propose", propose)
    assert largest_error(pair(), {"prompt": [A], "top_k": 2, "max_new_tokens": 3}, draft_length=2) > 1e-3


def test_catches_penalties_that_ignore_this_rounds_drafts(monkeypatch):
    honest = ModelDrafter.propose

    def propose(self, history, rng):
        history.counts_at_start = history.counts.copy()
        return honest(self, history, rng)

    def stale_probabilities(logits, history):
        counts, history.counts = history.counts, getattr(history, "counts_at_start", history.counts)
        result, history.counts = probabilities(logits, history), counts
        return result

    monkeypatch.setattr(ModelDrafter, "propose", propose)
    monkeypatch.setattr("decoding.probabilities.probabilities", stale_probabilities)
    assert largest_error(pair(), SETTINGS["penalties"], draft_length=2) > 1e-3
