"""A grammar's mask is right at every place, and speculation under it has plain decoding's very distribution."""

import json
import re
import warnings
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

pytest.importorskip("llguidance")

from config import SampleConfig, UserError
from decoding.engine import TorchEngine
from decoding.history import History
from decoding.interfaces import one_hot
from decoding.probabilities import probabilities
from workshop.checking.enumeration import ON_NETWORKS, largest_difference
from workshop.checking.toys import TableModel, blurred, random_table, toy_tokenizer
from workshop.grammars.compiling import lark_grammar, regex_grammar
from workshop.grammars.matching import GrammarFailure, Matcher

from helpers.common import (
    ENGINES,
    EOS,
    ODD,
    block_network,
    byte_tokenizer,
    complete,
    constant_table,
    generator_for,
    random_model,
    reciting,
)
from helpers.rounds import distribution

TOKENS = toy_tokenizer("a", "b", "c", "ab")
PATTERN = "ab[bc]|cab(ca)?"  # "ab" is forced in two places, and two sequences of tokens spell it
LANGUAGE = ["abb", "abc", "cab", "cabca"]
BYTES = byte_tokenizer()


def by_brute_force(table, prompt, tokens=(), chance=1.0):
    """Masked decoding of `LANGUAGE`, with no grammar engine and none of our decoding."""
    text = TOKENS.decode(tokens)
    legal = [t for t in range(1, 5) if any(word.startswith(text + TOKENS.decode([t])) for word in LANGUAGE)]
    legal += [EOS] * (text in LANGUAGE)
    weights = np.exp(table((*prompt, *tokens)).astype(float)[legal])
    for token, share in zip(legal, chance * weights / weights.sum(), strict=True):
        if token == EOS:
            yield (*tokens, EOS), share
        else:
            yield from by_brute_force(table, prompt, (*tokens, token), share)


def unmasked(target, capacity):
    """A user's drafter that knows nothing of the grammar."""

    class Unmasked:
        def observe(self, hidden):
            pass

        def propose(self, history, rng):
            q = np.array([0, 0.2, 0.5, 0.3, 0])
            while history.generated < 3:  # or there would be too many branches
                yield rng.choose(q, len(history)), q

    return Unmasked()


def saying(script, n_prompt=1):
    """A drafter that proposes the token of `script` for each position."""

    class Saying:
        def __init__(self, target, capacity):
            pass

        def observe(self, hidden):
            pass

        def propose(self, history, rng):
            while (place := len(history) - n_prompt) < len(script):
                yield script[place], one_hot(script[place], history.vocab_size)

    return Saying


def run(generator, prompt=(EOS,), **options):
    """The finished completion, and its rounds."""
    completion = generator.stream(list(prompt), **{"temperature": 0} | options)
    rounds = []
    completion.readers.append(lambda record: record.round and rounds.append(record.round))
    completion.finish()
    return completion.meta, rounds


@pytest.mark.parametrize(
    "speculation",
    [
        {},
        *({"draft": "other", "draft_length": 2, "verify": rule} for rule in ("rejection", "block", "match")),
        {"draft": "other"},
        {"draft": "ngram"},
        {"draft": "ngram", "draft_length": 5, "verify": "block"},
        {"prediction": "cabca"},
        {"draft": unmasked, "draft_length": 2},
        {"draft": unmasked, "draft_length": 3, "verify": "block"},
    ],
    ids=lambda options: "-".join(getattr(value, "__name__", str(value)) for value in options.values()),
)
def test_every_sequence_of_tokens_has_its_chance_under_plain_masked_decoding(speculation):
    target = random_table(5, seed=1, spread=0.7)
    generator = generator_for(target, TOKENS, blurred(target, seed=2, spread=0.5))
    prompt = (3, 1, 2, 2, 3)
    found = distribution(generator, prompt, regex=PATTERN, max_new_tokens=8, **speculation)
    right = dict(by_brute_force(target.table, prompt))
    assert {(3, 1, 2, EOS), (3, 4, EOS)} < right.keys()  # inserting the forced text would lose one of these
    assert largest_difference({outcome.ids: chance for outcome, chance in found.items()}, right) < 1e-12


@pytest.mark.slow
@pytest.mark.parametrize("draft", ["mtp", "other"])
def test_drafters_that_read_the_targets_states_are_exact_after_forced_drafts(draft):
    model = random_model(ODD, vocab_size=5, n_mtp=2)
    generator = generator_for(model, TOKENS)
    generator.draft_models["other"] = block_network("dflash", model).for_decoding()
    options = {"regex": "cc[bc]", "max_new_tokens": 4, "prompt": (1, 2)}
    found = distribution(generator, draft=draft, draft_length=3, **options)
    assert largest_difference(distribution(generator, **options), found) < ON_NETWORKS


def test_a_drafter_that_counts_its_drafts_is_taken_past_the_forced_ones():
    class Counting:
        def __init__(self, target, capacity):
            pass

        def observe(self, hidden):
            pass

        def propose(self, history, rng):
            for count, token in enumerate([2, 2, 2, 2, 2, 1]):
                assert history.tokens[1:] == [3, 3, 3, 3, 2][:count]
                yield token, one_hot(token, 5)

    generator = generator_for(constant_table([0.2, 0.3, 0.5, 0]), TOKENS)
    request = generator.request([EOS], regex="cccc[abc]{9}", draft=Counting, draft_length=6)
    assert request.speculation.draft() == [EOS, 3, 3, 3, 3, 2, 1]


def test_forced_text_is_not_drafted_where_it_may_merge_with_what_follows_or_the_model_may_think():
    assert Matcher(regex_grammar(TOKENS, "a[ac]"), [EOS], SampleConfig()).forced() == 1
    assert Matcher(regex_grammar(TOKENS, "a[bc]"), [EOS], SampleConfig()).forced() is None
    assert Matcher(regex_grammar(THINKING, "12"), [EOS], SampleConfig()).forced() == ONE
    assert Matcher(regex_grammar(THINKING, "12"), [EOS], SampleConfig(think_budget=3)).forced() is None


def test_the_extra_token_is_masked():
    generator = generator_for(constant_table([0.8, 0.1, 0.05, 0.05]), TOKENS)
    meta, rounds = run(generator, regex="(aa|bb)c", draft=saying([1, 1]), draft_length=2)
    assert (rounds[0].accepted, rounds[0].token, meta["text"]) == (2, 3, "aac")


THINKING = toy_tokenizer("<think>", "</think>", "</", "think>", "x", "1", "2", "\n", "think>x")
OPEN, CLOSE, SLASH, REST, X, ONE, TWO, BREAK, STRADDLING = range(1, 10)


@pytest.mark.parametrize("closing", [[CLOSE], [SLASH, REST], [CLOSE, BREAK, BREAK]])
def test_the_grammar_starts_where_a_thinking_block_closes_among_the_drafts(closing):
    script = [X, *closing, ONE, X]
    generator = generator_for(reciting(script, 10), THINKING)
    meta, rounds = run(generator, [OPEN], regex="[12]{2}", draft=saying(script), draft_length=7)
    assert meta["ids"] == [X, *closing, ONE, ONE, EOS]
    assert rounds[0].accepted == len(closing) + 2
    assert rounds[0].p[0][X] == 1


def test_a_rejected_closing_tag_starts_nothing():
    generator = generator_for(reciting([X, X, X, X, CLOSE, X], 10), THINKING)
    meta, rounds = run(generator, [OPEN], regex="12", draft=saying([X, CLOSE, ONE, TWO]), draft_length=5)
    assert (rounds[0].drafts[:4], rounds[0].accepted) == ([X, CLOSE, ONE, TWO], 1)
    assert meta["text"] == "xxxx</think>12"


def test_every_answer_with_thinking_has_the_allowed_form_and_plain_decodings_chance():
    generator = generator_for(random_table(10, seed=3), THINKING, random_table(10, seed=4))
    options = {"regex": "1x?", "think_budget": 0, "max_new_tokens": 8}
    plain = distribution(generator, **options)
    leads = ["", *(f"<think></think>{breaks}" for breaks in ("", "\n", "\n\n"))]
    assert {outcome.text for outcome in plain} == {lead + answer for lead in leads for answer in ("1", "1x")}
    assert largest_difference(plain, distribution(generator, draft="other", draft_length=1, **options)) < 1e-12


def test_no_token_carries_free_text_past_the_closing_tag_and_no_answer_ends_before_it():
    matcher = Matcher(regex_grammar(THINKING, "1"), [OPEN], SampleConfig())
    matcher.append(SLASH)
    assert matcher.forbidden().nonzero()[0].tolist() == [EOS, STRADDLING]


def test_only_a_model_that_thinks_may_open_a_block_and_only_once_in_a_turn():
    def may_open(prompt, **settings):
        return not Matcher(regex_grammar(THINKING, "1"), prompt, SampleConfig(**settings)).forbidden()[OPEN]

    assert may_open([X], think_budget=5)
    assert not may_open([X])
    assert not may_open([OPEN, CLOSE], think_budget=5)


@pytest.mark.parametrize("tag", [[2], [3, 4]])
def test_a_lazy_grammar_starts_at_its_trigger(tag):
    grammar = lark_grammar(THINKING, 'start: head "12"\nhead[lazy]: /(.|\\n)*<\\/think>/')
    script = [X, *tag, X, X, X]
    meta, rounds = run(
        generator_for(reciting(script, 10), THINKING), grammar=grammar, draft=saying(script), draft_length=5
    )
    assert meta["text"] == "x</think>12" and rounds[0].accepted >= len(tag) + 2


def test_a_special_token_is_illegal_unless_it_is_shown_as_text():
    tokenizer = toy_tokenizer.__wrapped__("a", "<", ">", "<a>")
    tokenizer.inner.add_special_tokens(["<a>"])
    tokenizer = type(tokenizer)(tokenizer.inner)
    generator = generator_for(constant_table([0.1, 0.1, 0.1, 0.7]), tokenizer)
    for shown, ids in [((), [2, 1, 3, EOS]), (("<a>",), [4, EOS])]:
        meta, _ = run(generator, grammar=lark_grammar(tokenizer, 'start: "<a>"', shown))
        assert (meta["ids"], meta["text"]) == (ids, "<a>")


@pytest.mark.parametrize("kept", range(6))
def test_the_mask_is_that_of_the_kept_text_however_many_drafts_were_kept(kept):
    def rule(drafts, q, p, rng, position):
        count = min(kept, len(drafts))
        list(p)  # which takes the parser to the end of the drafts
        return count, rng.choose(p[count], position + count)

    text = '{"a": [{"b": 1}, {"b": 22}], "c": "{"}'
    script = [*BYTES.encode(text), EOS]
    generator = generator_for(reciting(script, 257), BYTES)
    meta, _ = run(generator, json_schema={"type": "object"}, draft=saying(script), draft_length=5, verify=rule)
    assert (meta["text"], meta["finish_reason"]) == (text, "eos")


def test_the_mask_after_any_detour_is_that_of_the_text_alone():
    grammar = regex_grammar(TOKENS, PATTERN)
    wanderer = Matcher(grammar, [EOS], SampleConfig())
    for tokens in product(range(5), repeat=4):
        for count, token in enumerate(tokens, 1):
            wanderer.append(token)
            wanderer.forced()
            text = TOKENS.decode(tokens[:count])
            if EOS not in tokens[:count] and any(word.startswith(text) for word in LANGUAGE):
                longer = [any(word.startswith(text + TOKENS.decode([t])) for word in LANGUAGE) for t in range(1, 5)]
                assert (~wanderer.new_mask()).tolist() == [text in LANGUAGE, *longer]
        for _ in tokens:
            wanderer.pop()


@pytest.mark.parametrize("draft", ["ngram", saying([1, 3, 1, 1, 1], n_prompt=6)], ids=["lookup", "user's"])
def test_illegal_drafts_are_pruned(draft):
    generator = generator_for(constant_table([0.3, 0.1, 0.6, 0]), TOKENS)
    meta, rounds = run(generator, [2, 1, 3, 1, 1, 2], regex="[ab]{5}", draft=draft, draft_length=5)
    assert meta["text"] == "aaaaa"
    assert rounds[0].drafts[0] == 1 and not any(3 in round.drafts for round in rounds)


def test_drafts_past_the_end_give_a_normal_stop():
    script = [*BYTES.encode("{}"), EOS, *BYTES.encode("{}")]
    generator = generator_for(reciting(script, 257), BYTES)
    meta, rounds = run(generator, json_schema={"type": "object"}, draft=saying(script), draft_length=5)
    assert (meta["text"], meta["finish_reason"], meta["ids"], len(rounds)) == ("{}", "eos", script[:3], 1)
    assert "warning" not in meta


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("spec", [False, True])
def test_the_mask_comes_before_top_k(engine, spec):
    generator = generator_for(random_model(ODD, vocab_size=257), BYTES, engine=engine)
    prompt = BYTES.encode("ab")
    logits = generator.target_engine.step(prompt, generator.target_engine.new_cache(2), 1).logits[0]
    digits = BYTES.encode("0123456789")
    assert logits.argmax() not in digits
    meta = complete(generator, prompt, regex=r"\d{3}", top_k=1, spec=spec)
    assert meta["ids"][0] == max(digits, key=logits.__getitem__) and re.fullmatch(r"\d{3}", meta["text"])


FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": False}


@pytest.mark.parametrize("spec", [False, True])
def test_controls_that_collide_with_a_grammar(spec):
    generator = generator_for(random_table(257, seed=1), BYTES)
    for control in [{"min_tokens": 50}, {"ignore_eos": True}]:
        meta = complete(generator, json_schema=FLAG, spec=spec, **control)
        assert meta["finish_reason"] == "eos" and meta["text"] in ('{"ok": true}', '{"ok": false}')
    assert complete(generator, regex="a{1,30}", spec=spec, ignore_eos=True)["text"] == "a" * 30
    for control, reason, text in [({"stop": ":"}, "stop", '{"ok"'), ({"max_new_tokens": 3}, "length", '{"o')]:
        meta = complete(generator, json_schema=FLAG, spec=spec, **control)
        assert (meta["finish_reason"], meta["text"]) == (reason, text) and "may not fit" in meta["warning"]
    with pytest.raises(UserError, match="--answer-start"):
        generator.stream([EOS], json_schema=FLAG, answer_start="a")


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("control", [{"regex": "[12]{3}"}, {"answer_start": ("1", "2"), "think_budget": 0}])
def test_a_drafter_that_knows_no_legal_token_takes_them_all_as_alike(control, temperature):
    narrow = TableModel(lambda _: np.where(np.arange(10) == X, 0, -np.inf), 10)
    generator = generator_for(random_table(10, seed=1), THINKING, narrow)
    options = {"temperature": temperature, "top_k": 5, "repetition_penalty": 1.2, "max_new_tokens": 4, **control}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        meta, rounds = run(
            generator, [OPEN] if "think_budget" in control else [X], draft="other", draft_length=3, **options
        )
    assert re.match("(</think>)?[12]", meta["text"])
    q = next(q for q in rounds[0].q if q[ONE])
    assert q[[ONE, TWO]].tolist() == ([0.5, 0.5] if temperature else [1, 0])


def test_a_text_that_no_token_can_go_on_with_fails_that_request_alone():
    generator = generator_for(random_table(5, seed=1), TOKENS)
    with pytest.raises(GrammarFailure, match="no text can go on"):
        complete(generator, regex="cz")
    assert complete(generator, regex="cc")["text"] == "cc"


def test_damaged_logits_are_still_reported_under_a_mask():
    history = History([X], 9, SampleConfig(min_tokens=2), THINKING)
    with pytest.raises(UserError, match="NaN"):
        probabilities(np.full(10, np.nan), history)


class Priced(TorchEngine):
    """A pass costs 1,000 microseconds, and `each` for every token."""

    def cost(self, tokens, mtp=False):
        return 1000 + self.each * tokens


@pytest.mark.parametrize("draft", ["ngram", "other"])
def test_auto_sends_forced_drafts_for_as_long_as_verifying_them_pays(draft):
    def drafts_in_first_round(each):
        generator = generator_for(random_table(257, seed=1), BYTES, random_table(257, seed=2))
        generator.target_engine = Priced(generator.target_model)
        generator.target_engine.each = each
        meta, rounds = run(generator, regex="abcdefghijklmnopqrstuvwxyz", draft=draft, temperature=1)
        assert meta["accept_rate"] == 1 or not meta["drafted"]
        return len(rounds[0].drafts)

    assert drafts_in_first_round(1) >= 25 > drafts_in_first_round(1000) > 5
    assert drafts_in_first_round(1e6) == 0


def test_auto_judges_a_drafter_by_its_own_drafts_and_goes_on_with_the_forced_ones_once_it_has_given_up():
    generator = generator_for(constant_table([0.5, 0, 0.5, 0]), TOKENS)
    always_wrong = saying([2] * 100)
    always_wrong.cost = 80.0
    meta, rounds = run(generator, regex="(cccc[ab]){20}", draft=always_wrong)
    assert meta["text"] == "cccca" * 20
    assert rounds[0].drafts[:5] == [3, 3, 3, 3, 2] and rounds[-2].drafts == [3, 3, 3, 3]

    request = generator.request([EOS], regex="cccc[ab]c", draft=always_wrong)
    request.alone().finish()
    own = request.drafting.pace.pace
    assert (own.judged, own.accepted) == (1, 0)


def test_the_lookup_takes_the_best_of_the_legal_tokens():
    generator = generator_for(constant_table([0.3, 0.6, 0.1, 0]), TOKENS)
    request = generator.request([1, 2, 1, 3, 1, 3, 1], regex="[ab]", draft="ngram", draft_length=1)
    assert request.speculation.draft() == [1, 2]


def test_a_prediction_is_drafted_and_changes_no_token():
    text = "The quick brown fox jumps over the lazy dog."
    generator = generator_for(reciting([*BYTES.encode(text), EOS], 257), BYTES)
    predicted, rounds = run(generator, prediction=text.replace("brown", "red"), draft_length=16)
    assert predicted["text"] == text and rounds[0].accepted == 10 and len(rounds) < 12
    assert run(generator, spec=True, draft_length=16)[0]["rounds"] > 35
    with pytest.raises(UserError, match="--prediction .* --draft"):
        generator.stream([EOS], prediction=text, draft="other")


def test_requests_that_share_a_grammar_and_their_passes_write_what_they_would_alone():
    generator = generator_for(random_model(replace(ODD, max_seq_len=64), vocab_size=257), BYTES)
    options = {"json_schema": FLAG, "spec": True, "draft": "ngram"}
    together = generator.generate_many(["a", "bc", "def"], parallel=3, **options)
    assert [meta["ids"] for meta in together] == [
        generator.stream(p, **options).finish()["ids"] for p in ["a", "bc", "def"]
    ]
    assert all(isinstance(json.loads(meta["text"])["ok"], bool) for meta in together)
