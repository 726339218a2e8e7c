"""Plain steps in the place of rounds with no drafts change nothing but the time."""

import pytest
import torch

from decoding.interfaces import one_hot

from helpers.common import ENGINES, ODD, UNFILTERED, byte_tokenizer, generator_for, random_model


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("rule", ["rejection", "match", "block"])
def test_a_rest_keeps_the_text_the_rounds_and_what_the_drafter_sees(monkeypatch, engine, rule):
    monkeypatch.setattr("decoding.pace.AutoPace.TRIAL_SHARE", 0.9)  # so that rests are short
    generator = generator_for(random_model(ODD, vocab_size=257), byte_tokenizer(), engine=engine)

    def decode(rests):
        seen = []
        views = []

        class Useless:
            cost = generator.target_engine.cost(1)
            taps = (0, 2)

            def __init__(self, target, capacity):
                pass

            def observe(self, hidden):
                seen.append(hidden)

            def propose(self, history, rng):
                views.append(torch.cat(seen, dim=1).tolist())
                yield 5, one_hot(5, 257)

        request = generator.request("ab", draft=Useless, verify=rule, max_new_tokens=40, ignore_eos=True, **UNFILTERED)
        request.may_rest &= rests
        completion = request.alone()
        return (completion.finish()["ids"], completion.rounds, views), len(seen)

    rested, few = decode(rests=True)
    in_rounds, many = decode(rests=False)
    assert rested == in_rounds
    assert 1 < len(rested[2]) < 20
    assert (few < many / 2) == (rule != "block")  # whose round with no drafts tosses a coin too
