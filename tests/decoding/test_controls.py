"""Sampling controls, stopping and streaming: each case with plain decoding and with every rule."""

import random

import numpy as np
import pytest

from config import SampleConfig, UserError
from dataio.bpe import train_tokenizer
from decoding.history import History
from decoding.probabilities import probabilities, top_k
from decoding.randomness import Randomness, SharedNoise
from generate import RULES
from workshop.checking.toys import (
    TableModel,  # fmt: skip
    random_table,  # fmt: skip
    toy_tokenizer,  # fmt: skip
)
from workshop.terminal.display import summary

from helpers.common import (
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

BYTES = byte_tokenizer()
ABC = toy_tokenizer("a", "b", "c")
LOSSLESS = ["rejection", "block", "match"]
MODES = [{}] + [{"draft": "other", "draft_length": n, "verify": LOSSLESS[n % 3]} for n in range(1, 6)]
every_mode = pytest.mark.parametrize("mode", MODES, ids=lambda mode: f"{mode.get('draft_length', 0)} drafts")


def saying(text, tokenizer=BYTES, **options):
    script = tokenizer.encode(text) if isinstance(text, str) else text
    return complete(generator_for(reciting(script, tokenizer.vocab_size), tokenizer), temperature=0, **options)


def first_distribution(logits, prompt=(EOS,), **options):
    return probabilities(np.array(logits), History(list(prompt), 9, SampleConfig(**options), ABC)).tolist()


# ---- The distribution


def test_filters_apply_in_order():
    logits = np.log([0.4, 0.3, 0.2, 0.1])
    options = {"temperature": 1, "top_k": 0, "top_p": 1}
    assert first_distribution(logits, **options | {"top_p": 0.65}) == pytest.approx([4 / 7, 3 / 7, 0, 0])
    assert first_distribution(logits, **options | {"top_k": 2, "top_p": 0.55}) == [1, 0, 0, 0]
    assert first_distribution(logits, **options | {"min_p": 0.45}) == pytest.approx([4 / 9, 3 / 9, 2 / 9, 0])
    assert first_distribution(logits, **options | {"min_p": 0.6, "top_p": 0.55}) == pytest.approx([4 / 7, 3 / 7, 0, 0])
    assert first_distribution(logits, **options | {"temperature": 0.5}) == pytest.approx(np.array([16, 9, 4, 1]) / 30)


@pytest.mark.filterwarnings("error")
def test_extreme_settings():
    logits = [0.0, 2.0, -np.inf, 1.0]
    for greedy in ({"temperature": 1e-40}, {"temperature": 5e-324}, {"top_p": 1e-9}, {"top_k": 1}, {"min_p": 1}):
        assert first_distribution(logits, **greedy) == [0, 1, 0, 0]
    for k in (0, 1000):
        expected = np.exp(logits) / np.exp(logits).sum()
        assert first_distribution(logits, temperature=1, top_p=1, top_k=k) == pytest.approx(expected)
    assert first_distribution(logits, temperature=1e308, top_p=1) == pytest.approx([1 / 3, 1 / 3, 0, 1 / 3])


def test_nan_logits_are_an_error_and_not_a_token():
    with pytest.raises(UserError, match="NaN"):
        first_distribution([0, np.nan, 1, 2], temperature=0)


def test_the_repetition_penalty_never_rewards():
    assert first_distribution([-9, -1, -1.5, -9], [1], temperature=0, repetition_penalty=2) == [0, 0, 1, 0]
    assert first_distribution([-9, 2, 1.5, -9], [1], temperature=0, repetition_penalty=2) == [0, 0, 1, 0]


@every_mode
def test_penalties_count_this_rounds_drafts_but_not_the_prompt(mode):
    target = TableModel(lambda _: [-99, 2, 1.5, 0.2], 4, context=32)
    generator = generator_for(target, ABC, constant_table([1, 0, 0]))
    for prompt in ([EOS], [1, 2, 1] * 9):
        meta = complete(generator, prompt, temperature=0, frequency_penalty=1, max_new_tokens=5, **mode)
        assert meta["text"] == "ababc"
    assert complete(generator, temperature=0, presence_penalty=1, max_new_tokens=4, **mode)["text"] == "abaa"


@every_mode
def test_greedy_ignores_soft_ratios(mode):
    generator = generator_for(constant_table([0.42, 0.55, 0.03]), ABC, constant_table([0.4, 0.35, 0.25]))
    assert complete(generator, temperature=0, max_new_tokens=12, **mode)["text"] == "b" * 12


@pytest.mark.parametrize("rule", LOSSLESS)
@pytest.mark.parametrize("u", [0.0, 1 - 2**-53])
def test_extreme_draws_never_give_an_impossible_token(rule, u):
    rng = Randomness(0)
    rng.uniform = lambda: u
    p, q = np.array([0.0, 1.0, 0.0]), np.array([0.5, 0.0, 0.5])
    assert RULES[rule]([0], [q], [p, p], rng, 0) == (0, 1)
    assert rng.choose(np.array([0, 0.1, 0.2, 0]), 0) in (1, 2)


@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_an_empty_residual_falls_back_on_p(rule):
    rng = Randomness(0)
    rng.flip = lambda chance: False
    p = np.array([0.0, 0.5, 0.5])
    assert RULES[rule]([1], [p], [p, p], rng, 0) in [(0, 1), (0, 2)]


def test_shared_noise_depends_on_seed_sample_and_position_alone():
    def draws(seed, sample):
        return [SharedNoise(seed, sample).choose(np.ones(1000), position) for position in range(8)]

    assert draws(1, 0) == draws(1, 0)
    assert draws(1, 0) not in (draws(2, 0), draws(1, 1), draws(0, 1))
    assert len(set(draws(1, 0))) > 5


# ---- Stopping and streaming


@every_mode
@pytest.mark.parametrize("slot", range(6))
def test_the_end_token_inside_a_block(mode, slot):
    meta = saying([1] * slot + [EOS, 2, 3], ABC, **mode)
    assert outcome(meta) == ((1,) * slot + (EOS,), "a" * slot, "eos")


@every_mode
def test_a_rejected_end_token_stops_nothing(mode):
    generator = generator_for(reciting([1], 4), ABC, reciting([EOS], 4))
    assert outcome(complete(generator, temperature=0, max_new_tokens=3, **mode)) == ((1, 1, 1), "aaa", "length")


@every_mode
def test_limits(mode):
    for limit in range(8):
        meta = saying("abcdefghij", max_new_tokens=limit, **mode)
        assert (meta["text"], meta["tokens"], meta["finish_reason"]) == ("abcdefghij"[:limit], limit, "length")
    for limit in (2, 4):
        assert outcome(saying("a!bcd", stop="!", max_new_tokens=limit, **mode))[1:] == ("a", "stop")


@every_mode
def test_min_tokens_and_ignore_eos(mode):
    generator = generator_for(TableModel(lambda _: [3, 2, 1, 0], 4), ABC)
    assert complete(generator, temperature=0, min_tokens=3, **mode)["ids"] == [1, 1, 1, EOS]
    assert saying("a.b.c.d", stop=".", min_tokens=4, **mode)["text"] == "a.b.c"
    assert saying("aENDbEND", stop="END", min_tokens=3, **mode)["text"] == "a"
    assert saying([1, EOS, 2], ABC, ignore_eos=True, max_new_tokens=3, **mode)["text"] == "ab"


@every_mode
@pytest.mark.parametrize("stops", [["!", "."], [".", "!"]])
def test_the_first_stop_wins(mode, stops):
    assert saying("one. two!", stop=stops, **mode)["text"] == "one"
    assert saying([1, 2], toy_tokenizer("on", "e. two!"), stop=stops, **mode)["text"] == "one"


@every_mode
def test_streaming_holds_back_what_may_be_a_stop(mode):
    assert saying("an ENd ENDx", stop="END", **mode)["text"] == "an ENd "
    assert outcome(saying("an END", stop="END", max_new_tokens=5, **mode))[1:] == ("an EN", "length")
    assert saying([*BYTES.encode("an EN"), EOS], stop="END", **mode)["text"] == "an EN"


@every_mode
def test_characters_split_across_tokens(mode):
    assert saying("雨天🙂", max_new_tokens=10, **mode)["text"] == "雨天🙂"
    assert saying("雨天🙂", max_new_tokens=8, **mode)["text"] == "雨天"
    assert saying("雨天🙂", stop="天🙂", **mode)["text"] == "雨"


# ---- Thinking

THINK = toy_tokenizer("x", "<t>", "</", "t", ">", "<", "res>", "tool>", ">x", "y")
X, OPEN, SLASH, T, GT, LT, RES, TOOL, GT_X, Y = range(1, 11)
MARKERS = {"think_start": "<t>", "think_end": "</t>"}


def thinking(script, prompt=(EOS,), drafter=None, **options):
    target = reciting(script, THINK.vocab_size, len(prompt))
    generator = generator_for(target, THINK, drafter and reciting(drafter, THINK.vocab_size, len(prompt)))
    return complete(generator, prompt, temperature=0, **MARKERS | options)["text"]


@every_mode
def test_the_thinking_budget(mode):
    assert thinking([OPEN, X], think_budget=3, max_new_tokens=9, **mode) == "<t>xxx</t>xx"
    assert thinking([OPEN, X], think_budget=0, max_new_tokens=5, **mode) == "<t></t>x"
    assert thinking([X], prompt=[OPEN, Y, Y], think_budget=2, max_new_tokens=6, **mode) == "xx</t>x"
    assert thinking([LT, T, GT, X], think_budget=1, max_new_tokens=8, **mode) == "<t>x</t>x"


@every_mode
def test_closing_early_in_part_twice_or_in_a_rejected_draft(mode):
    assert thinking([OPEN, SLASH, T, GT, X], think_budget=5, max_new_tokens=10, **mode) == "<t></t>xxxxxx"
    assert thinking([OPEN, X, SLASH, X], think_budget=2, max_new_tokens=6, **mode) == "<t>x</t>x"
    assert thinking([OPEN, X, X, X, X, OPEN, X], think_budget=1, max_new_tokens=10, **mode) == "<t>x</t><t>x</t>"
    closer = [OPEN, SLASH, T, GT, X]
    assert thinking([OPEN, X], drafter=closer, think_budget=4, max_new_tokens=9, **mode) == "<t>xxxx</t>x"


@every_mode
def test_no_end_token_while_thinking(mode):
    assert thinking([OPEN, EOS], think_budget=2, **mode) == "<t>xx</t>"


@every_mode
def test_answers_begin_as_allowed(mode):
    generator = generator_for(random_table(THINK.vocab_size, seed=0), THINK, random_table(THINK.vocab_size, seed=1))
    options = {"think_budget": 0, "answer_start": ["<res>", "<tool>"], "max_new_tokens": 5, **MARKERS, **mode}
    texts = {complete(generator, [OPEN], sample, **options)["text"] for sample in range(40)}
    assert texts == {"</t><res>", "</t><tool>", "</t><t"}


@every_mode
def test_a_token_cannot_close_and_stray_at_once(mode):
    assert "</t>x" not in thinking([OPEN, SLASH, T, GT_X], answer_start="y", max_new_tokens=5, **mode)
    assert thinking([OPEN, SLASH, T, GT_X, Y], answer_start="xy", max_new_tokens=5, **mode) == "<t></t>xy"
    assert thinking([X], prompt=[OPEN, SLASH, T, GT], answer_start="y", max_new_tokens=2, **mode) == "yx"


@every_mode
def test_a_wrap_up_phrase_is_forced_only_by_the_budget(mode):
    options = {"think_end": "yy</t>y", "think_budget": 4, "max_new_tokens": 12, **mode}
    assert thinking([OPEN, X], **options) == "<t>xxxxyy</t>yx"
    assert thinking([OPEN, X, SLASH, T, GT, X], **options) == "<t>x</t>xxxxxxx"
    assert thinking([OPEN, X, X, X, SLASH, X], **options) == "<t>xxx</t>yxxxx"
    assert thinking([OPEN, SLASH, T, GT, X], answer_start="t", **options) == "<t></t>ytxxxxxx"
    assert thinking([OPEN, X], answer_start="t", **options | {"max_new_tokens": 13}) == "<t>xxxxyy</t>ytx"


@every_mode
@pytest.mark.parametrize("end_of_turn", ["{{ eos_token }}", "|"])
@pytest.mark.parametrize("opening", ["", "<think>"])
def test_only_a_tag_in_the_models_own_turn_opens_a_block(mode, end_of_turn, opening):
    tokenizer = train_tokenizer([], 257)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}" + end_of_turn + "{% endfor %}" + opening
    generator = generator_for(reciting(tokenizer.encode("x"), 257, n_prompt=0), tokenizer)
    stray = [{"role": "user", "content": "my log has a stray <think> tag"}]
    cut_off = [*stray, {"role": "assistant", "content": "<think>Hm"}, {"role": "user", "content": "go on"}]
    for messages in (stray, cut_off):
        meta = generator.stream(messages, think_budget=3, max_new_tokens=12, **mode).finish()
        assert meta["text"] == ("xxx</think>x" if opening else "x" * 12)
        assert ("warning" in meta) == (not opening)
    chat = generator.chat(think_budget=3, max_new_tokens=12, **mode)
    assert [chat.send(text).finish()["text"] for text in ("<think>", "again")] == [meta["text"]] * 2


def test_a_tag_before_an_end_token_opens_no_block_in_a_plain_prompt():
    assert thinking([X], prompt=[OPEN, Y, EOS, Y], think_budget=1, max_new_tokens=4) == "xxxx"


def test_a_control_that_never_acts_is_reported():
    def warning(script, **options):
        generator = generator_for(reciting(script, THINK.vocab_size), THINK)
        return summary(complete(generator, temperature=0, max_new_tokens=6, **MARKERS, **options)).partition("\n")[2]

    assert warning([X], answer_start="y").startswith("warning: --answer-start did nothing, as no thinking block")
    assert "--think-budget and --answer-start did nothing" in warning([X], answer_start="y", think_budget=1)
    assert "never closed" in warning([OPEN, X], answer_start="y")
    assert not warning([OPEN, X], think_budget=50)
    assert not warning([OPEN, SLASH, T, GT_X], answer_start="x")


# ---- For random settings, speculation changes nothing


def random_request(rng):
    def text(most):
        return "".join(rng.choices("ab<>", k=rng.randint(1, most)))

    limit = rng.randint(0, 24)
    optional = {
        "top_k": rng.randint(1, 9),
        "top_p": rng.uniform(0.3, 1),
        "min_p": rng.random() / 2,
        "repetition_penalty": rng.uniform(0.7, 2),
        "frequency_penalty": rng.uniform(-0.2, 1),
        "presence_penalty": rng.uniform(-0.2, 1),
        "min_tokens": rng.randint(0, limit),
        "stop": [text(3) + "a" for _ in range(rng.randint(1, 2))],
        "ignore_eos": True,
    }
    options = {name: value for name, value in optional.items() if rng.random() < 0.5}
    if rng.random() < 0.5:
        options |= {"think_budget": rng.randint(0, 4), "think_start": text(2), "think_end": text(3)}
        options["answer_start"] = [text(3) for _ in range(rng.randint(0, 2))]
    prompt = rng.choices(range(8), k=rng.randint(1, 46))
    return options | {"prompt": prompt, "max_new_tokens": limit, "seed": rng.randrange(2**64)}


@pytest.mark.parametrize("engine", ["torch", pytest.param("fused", marks=pytest.mark.slow)])
@pytest.mark.parametrize("seed", range(12))
def test_greedy_and_match_equal_plain_decoding(seed, engine, device):
    if engine == "fused" and device.type != "cpu":
        pytest.skip("the fused engine runs on a CPU")
    rng = random.Random(seed)
    model = random_model(ODD, seed, vocab_size=8, n_mtp=rng.randint(1, 3))
    drafter = random_model(ODD, seed + 1, vocab_size=11, n_layers=1, max_seq_len=rng.choice([20, 48])).to(device)
    tokenizer = toy_tokenizer("a", "b", "<", ">", "ab", "><", "雨")
    generator = generator_for(model, tokenizer, drafter, device, engine=engine)
    for _ in range(8):
        request = random_request(rng)
        speculation = {"draft": rng.choice(["mtp", "ngram", "other"]), "draft_length": rng.choice([1, 2, 5, "auto"])}
        for temperature, rule in [(0, rng.choice(LOSSLESS)), (rng.uniform(0.5, 2), "match")]:
            plain = complete(generator, temperature=temperature, **request)
            speculative = complete(generator, temperature=temperature, verify=rule, **request, **speculation)
            assert outcome(speculative) == outcome(plain), request | speculation


@pytest.mark.parametrize("legal", [1e-3, 0.03, 1])
@pytest.mark.parametrize("k", [1, 50, 1000, 4999])
def test_the_top_k_of_a_wide_row_are_those_of_a_stable_sort_without_the_masked(k, legal):
    rng = np.random.default_rng(k)
    scores = np.where(rng.random(5000) < legal, rng.normal(size=5000).round(1), -np.inf).astype(np.float32)
    scores[-1] = 9  # which no pile holds
    best = (-scores).argsort(kind="stable")[:k]
    assert top_k(scores, k).tolist() == best[np.isfinite(scores[best])].tolist()
