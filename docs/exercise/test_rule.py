"""Red until the function in rule.py is both exact and useful. Each test walks every branch, so none depends on luck."""

import numpy as np
import pytest
from rule import rule

from workshop.checking.walker import every_branch

from helpers.rounds import A, B, distribution, pair

P = np.array([0.5, 0.3, 0.2])
Q = np.array([0.2, 0.2, 0.6])


def one_round(rng):
    """With one draft: whether it was kept, and the first token that comes out."""
    draft = rng.choose(Q, 0)
    kept, token = rule([draft], [Q], [P, P], rng, 0)
    return kept, draft if kept else token


def test_1_the_first_token_follows_p():
    chances = np.zeros(len(P))
    for (_, token), chance in every_branch(one_round).items():
        chances[token] += chance
    assert np.allclose(chances, P), f"with q = {Q}, tokens should come out with chances {P}, and not {chances}"


def test_2_a_draft_is_kept_as_often_as_exactness_allows():
    kept = sum(chance for (kept, _), chance in every_branch(one_round).items() if kept)
    best = np.minimum(P, Q).sum()
    assert kept == pytest.approx(best), f"the draft should be kept with chance Σ min(p, q) = {best:.2f}, not {kept:.2f}"


def test_3_whole_texts_keep_their_probability_in_the_real_loop():
    request = {"prompt": [A, B], "top_k": 3, "max_new_tokens": 3}
    plain = distribution(pair(), **request)
    mine = distribution(pair(), **request, draft="other", draft_length=2, verify=rule)
    worst = max(plain | mine, key=lambda text: abs(plain[text] - mine[text]))
    found = f"the tokens {worst[0]} should come out with chance {plain[worst]:.4f}, and not {mine[worst]:.4f}"
    assert abs(plain[worst] - mine[worst]) < 1e-12, f"{found}; if test 1 passes, check which rows of p and q you use"
