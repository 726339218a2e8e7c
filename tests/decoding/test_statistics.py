"""Whole sequences from the real loop, against probabilities from uncached forward passes.

A correct sampler fails one chi-squared test with chance ALPHA, so for a fresh set of seeds this
file would raise a false alarm about once in 280 runs. The seeds are fixed.
"""

from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch

import generate
from decoding.randomness import SharedNoise
from workshop.checking.statistics import ALPHA, chi_squared_p_value, exact_probabilities
from workshop.checking.toys import toy_tokenizer

from helpers.common import ENGINES, ODD, block_network, complete, constant_table, generator_for, random_model

TOKENS = toy_tokenizer("a", "b", "c", "d")
PROMPT = [1, 2, 3, 1, 2, 4, 2, 1, 3, 3, 2, 2, 4, 1, 1, 4, 3, 4, 4, 1, 2]  # every pair recurs, so lookup drafts
TEMPERATURE, TOP_K, LENGTH = 1.6, 4, 3
OTHER_DRAFTERS = [pytest.param(kind, marks=pytest.mark.slow) for kind in ("ngram", "other", "dflash", "lora-inject")]


def p_value(samples=400, attn=None, engine="torch", **speculation):
    model = random_model(ODD, vocab_size=5, seed=5, tie_embeddings=False)

    def next_token(tokens):  # written apart from decoding/probabilities.py
        logits = model.forward_trunk(torch.tensor([PROMPT + list(tokens)]))[1][0, -1].double()
        return (logits / TEMPERATURE).where(logits >= logits.topk(TOP_K).values[-1], -torch.inf).softmax(-1).numpy()

    exact = exact_probabilities(next_token, LENGTH, TOKENS.eos_ids)
    assert sum(chance * samples >= 5 for chance in exact.values()) >= 8
    generator = generator_for(model, TOKENS, attn_impl=attn, engine=engine)
    generator.draft_models["other"] = generator.launcher.start_drafter(random_model(ODD, 6, vocab_size=5, n_layers=1))
    generator.draft_models |= {kind: block_network(kind, model).for_decoding() for kind in ("dflash", "lora-inject")}
    options = {"temperature": TEMPERATURE, "top_k": TOP_K, "max_new_tokens": LENGTH, **speculation}
    runs = [complete(generator, PROMPT, sample, **options) for sample in range(samples)]
    if speculation:
        assert 0 < sum(run["accepted"] for run in runs) < sum(run["drafted"] for run in runs)
    return chi_squared_p_value(Counter(tuple(run["ids"]) for run in runs), exact)


@pytest.mark.parametrize("engine", ENGINES)
def test_plain_decoding(engine):
    assert p_value(engine=engine) > ALPHA


@pytest.mark.parametrize("rule", ["rejection", "block", "match"])
@pytest.mark.parametrize("drafter", ["mtp", *OTHER_DRAFTERS])
@pytest.mark.parametrize("engine", ENGINES)
def test_every_drafter_and_lossless_rule(drafter, rule, engine):
    assert p_value(engine=engine, draft=drafter, verify=rule, draft_length=2) > ALPHA


def test_the_naive_attention_path():
    assert p_value(attn="naive", draft="mtp", draft_length=2) > ALPHA


def test_catches_the_lossy_rule():
    assert p_value(draft="mtp", verify="topp", draft_length=2) < ALPHA


@pytest.mark.parametrize("engine", ENGINES)
def test_catches_resampling_from_p(monkeypatch, engine):
    monkeypatch.setattr(generate, "residual", lambda p, q: p)
    assert p_value(engine=engine, draft="other", draft_length=2) < ALPHA


def p_value_over_rounds(rule):
    generator = generator_for(constant_table([1 / 3, 2 / 3, 0, 0]), TOKENS, constant_table([2 / 3, 1 / 3, 0, 0]))
    options = {"max_new_tokens": 4, "draft": "other", "draft_length": 3, "verify": rule}
    seen = Counter(tuple(complete(generator, sample=sample, **options)["ids"]) for sample in range(1500))
    return chi_squared_p_value(seen, {ids: np.prod(ids) / 3**4 for ids in product((1, 2), repeat=4)})


@pytest.mark.parametrize("rule", ["rejection", "block", "match"])
def test_noise_is_not_reused_across_rounds_or_samples(rule):
    assert p_value_over_rounds(rule) > ALPHA


def test_catches_reused_noise(monkeypatch):
    monkeypatch.setattr("workshop.runtime.generator.Randomness", SharedNoise)
    assert p_value_over_rounds("block") < ALPHA


def test_the_p_value_is_the_chi_squared_tail():
    # A statistic of 4 with one degree of freedom is two standard deviations.
    assert chi_squared_p_value(Counter({(0,): 60, (1,): 40}), {(0,): 0.5, (1,): 0.5}) == pytest.approx(0.0455, abs=1e-4)
    assert chi_squared_p_value(Counter({(0,): 50, (1,): 49, (2,): 1}), {(0,): 0.5, (1,): 0.5}) == 0
