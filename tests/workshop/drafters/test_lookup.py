"""The lookup's guesses, and the pace that decides which guesses are sent."""

import numpy as np
import pytest

from decoding.pace import AutoPace
from workshop.checking.toys import random_table, toy_tokenizer
from workshop.drafters.guessing import GuessPace
from workshop.drafters.lookup import Lookup

from helpers.common import complete, constant_table, generator_for, reciting

TOKENS = toy_tokenizer(*"abcdefghijklmnopqrstuvwxyz")


def guess(text):
    lookup, tokens = Lookup(), list(text.encode())
    lookup.file(tokens)
    found = lookup.guess(tokens)
    return found and (chr(found.token), found.chance)


def test_followers_are_counted_and_a_longer_match_counts_for_more():
    assert guess("abc") is None
    assert guess("1ax 2ax 3ay 4a")[0] == "x"  # though y is the latest
    assert guess("1ax 2ay 3a")[0] == "y"
    assert guess("longax 2ay 3ay 4ay longa")[0] == "x"
    assert guess("very longax" + "-ay" * 100 + " very longa")[0] == "x"
    assert guess("ax-a")[1] < guess("bax-ba")[1] < 0.5 < 0.95 < guess("abcdefghijklmnopx-abcdefghijklmnop")[1] < 1


def test_filing_in_parts_changes_nothing():
    hypothesis = pytest.importorskip("hypothesis")
    st = hypothesis.strategies

    @hypothesis.settings(derandomize=True, deadline=None, database=None)
    @hypothesis.given(st.lists(st.integers(0, 3), min_size=1, max_size=80), st.integers(1, 9))
    def check(tokens, size):
        whole, in_parts = Lookup(), Lookup()
        whole.file(tokens)
        for end in range(size, len(tokens) + size, size):
            in_parts.file(tokens[:end])
        assert in_parts.guess(tokens) == whole.guess(tokens)
        assert (whole.guess(tokens) is None) == (tokens[-1] not in tokens[:-1])

    check()


def test_a_guess_asks_a_bounded_number_of_places(monkeypatch):
    asked, match_length = [], Lookup.match_length
    monkeypatch.setattr(Lookup, "match_length", lambda *arguments: asked.append(1) or match_length(*arguments))
    assert guess("ab" * 5000)[0] == "a"
    assert len(asked) <= len(Lookup.SIZES) * Lookup.PLACES


def costing(model, extra_token, drafter=None, step=1e5):
    generator = generator_for(model, TOKENS, drafter)
    generator.target_engine.cost = lambda tokens: step * (1 + extra_token * (tokens - 1))
    return generator


def rounds(generator, prompt, **options):
    completion = generator.stream(prompt, **{"temperature": 0, "draft": "ngram", "ignore_eos": True} | options)
    completion.finish()
    return completion.rounds


TEXT = np.random.default_rng(0).integers(1, 27, 100).tolist()


def test_a_long_match_drafts_far_and_only_as_far_as_the_engine_makes_worthwhile():
    def drafted(extra_token):
        generator = costing(reciting(TEXT[12:], 27, n_prompt=112), extra_token)
        return rounds(generator, TEXT + TEXT[:12], max_new_tokens=80)[0][1]

    assert drafted(0.02) == GuessPace.LONGEST > drafted(0.7) > drafted(1.0) == 0


def test_a_drafter_that_loses_at_the_prior_drafts_only_for_a_clear_gain():
    pace = AutoPace(costing(random_table(27, seed=0), extra_token=0.3).target_engine, draft_cost=0.55e5)
    assert pace.length == pace.lengths[90] == 0  # one draft would give 1.9 tokens for 1.85 steps
    cheaper = AutoPace(costing(random_table(27, seed=0), extra_token=0.3).target_engine, draft_cost=0.45e5)
    assert cheaper.length and cheaper.lengths[75]


def test_the_lookup_goes_before_a_draft_model_which_is_asked_only_where_it_is_unsure():
    script, passes = TEXT[12:50] + [1, 1, 2, 2, 3, 3] * 2, []
    drafter = reciting(script, 27, n_prompt=62)
    forward = drafter.forward_trunk
    drafter.forward_trunk = lambda *arguments: passes.append(1) or forward(*arguments)
    generator = costing(reciting(script, 27, n_prompt=62), 0.02, drafter)
    assert len(rounds(generator, TEXT[:50] + TEXT[:12], draft="other", max_new_tokens=30)) == 1
    assert not passes
    found = rounds(generator, TEXT[:50] + TEXT[:12], draft="other", max_new_tokens=50)
    assert len(found) <= 4 and 5 <= len(passes) < 20


@pytest.mark.parametrize("drafter", ["ngram", "other"])
@pytest.mark.parametrize("step", [100, 1e4, 1e5])
def test_guesses_that_keep_failing_soon_cost_next_to_nothing(drafter, step, monkeypatch):
    spent, update = [], GuessPace.update

    def noting(self, round):
        spent.append(self.spent + self.passes[len(round.drafts)])
        update(self, round)

    monkeypatch.setattr(GuessPace, "update", noting)
    generator = costing(random_table(27, seed=0, context=700), 0.3, constant_table([1] + [0] * 25), step)
    meta = complete(generator, TEXT, temperature=0, draft=drafter, ignore_eos=True, max_new_tokens=600)
    assert len(spent) > 0.9 * meta["tokens"]  # they did fail
    assert sum(spent) < 1.1 * step * meta["tokens"]  # the draft model is certain, and is believed at first
    assert sum(spent[-300:]) < 1.03 * step * 300
