"""A drafter's faults leave the text right and only lower acceptance, so these look at its own output."""

import numpy as np
import pytest
import torch

from config import UserError
from dataio import checkpoint
from dataio.bpe import train_tokenizer
from decoding import probabilities
from decoding.engine import TorchEngine
from generate import Generator
from training.head_run import unrolled
from workshop.checking.toys import toy_tokenizer
from workshop.drafters.across_tokenizers import TextDrafter
from workshop.drafters.draft_model import ModelDrafter
from workshop.drafters.ngram import NgramDrafter
from workshop.drafters.user_drafter import UserDrafter
from workshop.runtime.pacing import choose_pace

from helpers.common import (
    ENGINES,
    EOS,
    ODD,
    byte_tokenizer,
    complete,
    constant_table,
    generator_for,
    outcome,
    random_model,
    reciting,
)
from helpers.rounds import forced_rounds, softmax

TOKENS = toy_tokenizer(*"abcdefg")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("n_mtp", [1, 2, 3])
def test_after_any_rollback_p_and_q_equal_the_training_path(monkeypatch, n_mtp, engine):
    model = random_model(ODD, vocab_size=8, n_mtp=n_mtp)
    generator = generator_for(model, TOKENS, engine=engine)
    for before, drafts, q, p in forced_rounds(monkeypatch, generator, [4, 0, 2, 4, 1, 0, 0, 3], [1, 2], draft_length=4):
        tokens = torch.tensor([[*before, *drafts]])
        hidden, logits = model.forward_trunk(tokens)
        np.testing.assert_allclose(p, softmax(logits[0, -5:]), atol=1e-5)
        expected = [step[0, len(before) - 2] for step in unrolled(model, hidden, tokens, steps=4)]
        np.testing.assert_allclose(q, softmax(torch.stack(expected)), atol=1e-5)
        for depth in range(n_mtp):  # and as train.py runs the modules
            hidden, logits = model.mtp_forward(hidden[:, :-1], tokens[:, depth + 1 :], depth=depth)
            np.testing.assert_allclose(q[depth], softmax(logits[0, len(before) - 2]), atol=1e-5)


def test_a_draft_model_has_no_hole_in_its_cache(monkeypatch):
    drafter = random_model(ODD, seed=1, vocab_size=8)
    generator = generator_for(random_model(ODD, vocab_size=8), TOKENS, drafter)
    for before, drafts, q, _ in forced_rounds(
        monkeypatch, generator, [3, 0, 2, 3, 3, 1], [1], draft="other", draft_length=3
    ):
        logits = drafter.forward_trunk(torch.tensor([before + drafts[:-1]]))[1]
        np.testing.assert_allclose(q, softmax(logits[0, -3:]), atol=1e-5)


@pytest.mark.parametrize("rule", ["rejection", "block", "match"])
def test_a_model_drafting_for_itself_is_always_accepted(rule):
    generator = generator_for(random_model(ODD, vocab_size=8), TOKENS)
    meta = complete(generator, draft="other", draft_length=3, verify=rule, ignore_eos=True, frequency_penalty=0.5)
    assert meta["accepted"] == meta["drafted"] > 30


def test_lookup_copies_what_followed_last_time():
    generator = generator_for(reciting([3, 4, 5, 1, 2] * 4, 8, n_prompt=7), TOKENS)
    meta = complete(generator, [1, 2, 3, 4, 5, 1, 2], temperature=0, draft="ngram", draft_length=9, max_new_tokens=20)
    assert (meta["rounds"], meta["accept_rate"]) == (2, 1.0)


@pytest.mark.parametrize("drafter", ["mtp", "ngram", "other"])
def test_nothing_leaks_between_prompts(drafter):
    def fresh():
        return generator_for(random_model(ODD, vocab_size=8), TOKENS, random_model(ODD, seed=1, vocab_size=8))

    def run(generator, prompt):
        meta = complete(generator, prompt, draft=drafter, ignore_eos=True, presence_penalty=1, max_new_tokens=20)
        return [meta[key] for key in ("ids", "rounds", "drafted", "accepted")]

    used = fresh()
    run(used, [1, 2, 3] * 9)
    assert run(used, [3, 1]) == run(fresh(), [3, 1])


@pytest.mark.parametrize("drafter", ["mtp", "ngram", "other"])
@pytest.mark.parametrize("length", [10, 30, 31])
def test_drafts_never_cross_a_context(drafter, length):
    model, short = (random_model(ODD, seed=size, vocab_size=8, max_seq_len=size) for size in (32, 16))
    generator = generator_for(model, TOKENS, short)
    request = {"prompt": ([1, 2] * 16)[:length], "temperature": 0, "ignore_eos": True}
    meta = complete(generator, draft=drafter, draft_length=5, **request)
    assert outcome(meta) == outcome(complete(generator, **request))
    assert (meta["tokens"], meta["finish_reason"]) == (32 - length, "context")


def test_only_another_vocabulary_and_not_padding_sends_drafts_through_text():
    ours, theirs = train_tokenizer(["ab ab ab"], 258), train_tokenizer(["cd cd cd"], 258)
    for name, tokenizer, size in [("other.pt", theirs, 258), ("padded.pt", ours, 300)]:
        contents = checkpoint.pack(random_model(ODD, vocab_size=size), tokenizer, "", "")
        checkpoint.write(contents, checkpoint.Path(name))
    generator = Generator(random_model(ODD, vocab_size=264), ours, "cpu", engine="torch")
    assert [type(generator.drafter(name, 8)) for name in ("other.pt", "padded.pt")] == [TextDrafter, ModelDrafter]
    meta = complete(generator, "a", draft="padded.pt", draft_length=3, ignore_eos=True)
    assert meta["accepted"] and max(meta["ids"]) < 258


def test_accepted_length():
    target = reciting([1, 2, 3, 4, 5, EOS, 6], 8)
    options = {"temperature": 0, "draft": "other", "draft_length": 3}
    assert complete(generator_for(target, TOKENS), **options)["accept_length"] == 3.0
    wrong = complete(generator_for(target, TOKENS, reciting([7], 8)), **options)
    assert (wrong["accept_length"], wrong["accept_rate"]) == (1.0, 0.0)
    assert complete(generator_for(target, TOKENS), max_new_tokens=0, **options)["accept_length"] == 0


def test_auto_length_follows_acceptance():
    def run(drafter):
        target = reciting([1], 8)
        target.cfg.n_layers = 20  # so that a draft is cheap beside it
        return complete(generator_for(target, TOKENS, drafter), draft="other", max_new_tokens=250)

    assert run(reciting([1], 8))["accept_length"] > 6
    assert run(reciting([2], 8))["drafted"] < 60


def test_auto_length_rests_ever_longer_and_wakes_when_the_text_changes():
    target = reciting([1] * 900 + [2], 8)
    target.cfg.n_layers, target.cfg.max_seq_len = 20, 2000
    drafter = reciting([2], 8)
    drafter.cfg.max_seq_len = 2000
    completion = generator_for(target, TOKENS, drafter).stream([1], draft="other", max_new_tokens=1500)
    completion.finish()
    waits = np.diff([before for before, drafted, _ in completion.rounds if drafted and before < 900])
    assert waits[-1] > 3 * waits[waits > 1][0]
    assert completion.rounds[-2][2] == 8


def test_a_drafter_that_is_right_but_too_dear_gets_only_trials():
    drafter = reciting([1], 8)
    drafter.cfg.n_layers = 2  # to the target's one
    generator = generator_for(reciting([1], 8), TOKENS, drafter)
    assert 0 < complete(generator, draft="other", max_new_tokens=200)["drafted"] < 5


def test_auto_length_asks_the_engine_what_a_verify_pass_costs():
    def length(extra_token):
        target = TorchEngine(random_model(ODD))
        target.cost = lambda tokens: 1e4 * (1 + extra_token * (tokens - 1))
        return choose_pace("auto", target, UserDrafter(NgramDrafter(target, 8))).best_length(0.8)

    assert length(0) == 8 > length(0.3) > length(1) == 0


def test_a_greedy_draft_model_ends_a_round_once_it_is_unsure():
    def first_round(confidence, **options):
        target = reciting([1], 8)
        target.cfg.n_layers = 500
        generator = generator_for(target, TOKENS, constant_table([confidence, *[(1 - confidence) / 6] * 6]))
        completion = generator.stream([1], **{"temperature": 0, "draft": "other", "max_new_tokens": 30} | options)
        assert completion.finish()["text"] == "a" * 30
        return completion.rounds[0][1]

    assert 0 < first_round(0.3) < first_round(0.7) < 16 < first_round(0.999)
    assert first_round(0.3, draft_length=5) == 5
    assert first_round(0.3, temperature=1) == 8


def test_a_row_of_p_is_computed_only_if_it_is_read(monkeypatch):
    rows, honest = [], probabilities.probabilities
    monkeypatch.setattr(probabilities, "probabilities", lambda *arguments: rows.append(1) or honest(*arguments))
    generator = generator_for(reciting([1], 8), TOKENS, reciting([2], 8))
    assert complete(generator, temperature=0, draft="other", draft_length=5, max_new_tokens=9)["rounds"] == len(rows)


def test_a_row_of_p_that_is_read_late_still_sees_its_own_history(monkeypatch):
    generator = generator_for(constant_table([0.5, 0.5]), toy_tokenizer("a", "b"), constant_table([1, 0]))
    options = {"draft": "other", "draft_length": 2, "frequency_penalty": np.log(2)}
    for before, drafts, _, p in forced_rounds(monkeypatch, generator, [0, 2, 1, 0], [EOS], **options):
        for j in (2, 0, 1):
            weights = 0.5 ** np.array([(before + drafts[:j]).count(token) for token in (1, 2)])
            np.testing.assert_allclose(p[j][1:], weights / weights.sum())


def test_a_model_without_a_head_drafts_by_lookup():
    generator = generator_for(random_model(ODD, vocab_size=257, n_mtp=0), byte_tokenizer())
    assert complete(generator, "ababab", spec=True, draft_length=2)["drafted"]
    with pytest.raises(UserError, match="this model has no MTP head"):
        generator.stream("a", draft="mtp")
