"""Drafting across tokenizers. A fault here would mostly leave the text right, so these look at the drafts too."""

import numpy as np
import pytest
import tokenizers
import torch

from dataio import checkpoint
from dataio.bpe import BYTE_OF, END_OF_TEXT, Tokenizer, train_tokenizer
from dataio.prompts import tokenise_prompt
from generate import Generator
from workshop.checking.toys import TableModel, random_table
from workshop.drafters.across_tokenizers import Reader, TextDrafter, translated_prompt
from workshop.drafters.retokenise import Transcript

from helpers.common import ENGINES, EOS, ODD, byte_tokenizer, complete, generator_for, outcome, random_model
from helpers.rounds import PENALTIES, largest_error
from helpers.sentencepiece import sentencepiece

SPELL = {byte: char for char, byte in BYTE_OF.items()}


def merging(*merges, alphabet=None, added=(), template=None):
    """A BPE with these merges, each a pair of texts or of bytes. Token 0 is the end of text."""

    def name(piece):
        return "".join(SPELL[byte] for byte in (piece if isinstance(piece, bytes) else piece.encode()))

    pairs = [(name(left), name(right)) for left, right in merges]
    names = [END_OF_TEXT, *(alphabet or SPELL.values()), *(left + right for left, right in pairs)]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({name: i for i, name in enumerate(names)}, pairs))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens([END_OF_TEXT])
    inner.add_tokens(list(added))
    tokenizer = Tokenizer(inner)
    tokenizer.chat_template = template
    return tokenizer


def spelt(tokenizer, tokens):
    return b"".join(map(tokenizer.visible, tokens))


def writing(text, tokenizer, **options):
    """A model that knows one text by heart, in its tokenizer's own tokens. After it, or off it, it ends."""
    script = tokenizer.encode(text, bos=True)

    def table(tokens):
        follows = list(tokens) == script[: len(tokens)] and len(tokens) < len(script)
        return 30.0 * (np.arange(tokenizer.vocab_size) == (script[len(tokens)] if follows else tokenizer.eos_id))

    return TableModel(table, tokenizer.vocab_size, **options)


def across(target, target_tokenizer, drafter, tokenizer, **options):
    generator = generator_for(target, target_tokenizer, drafter, **options)
    generator.launcher.other_tokenizers["other"] = tokenizer
    return generator


def watch_passes(model):
    """The tokens of each pass that the model runs from now on."""
    passes, forward = [], model.forward_trunk
    model.forward_trunk = lambda tokens, *rest: passes.append(tokens[0].tolist()) or forward(tokens, *rest)
    return passes


# ---- Exactness

AB = merging(("a", "b"), alphabet="ab<")  # a b < ab
BA = merging(("b", "a"), ("a", "a"), alphabet="<ba")  # < b a ba aa
THINKING = {"think_budget": 1, "think_start": "<", "think_end": "bb", "answer_start": ["ab", "<"]}
SETTINGS = {
    "unfiltered": {"prompt": [1], "max_new_tokens": 4},
    "filters": {"prompt": [1, 2], "temperature": 0.6, "top_k": 3, "top_p": 0.9, "min_p": 0.1, "max_new_tokens": 5},
    "penalties": {"prompt": [4, 1, 4], "top_k": 2, "max_new_tokens": 5, **PENALTIES},
    "stops": {"prompt": [2], "top_k": 3, "stop": ["ba", "<"], "min_tokens": 2, "max_new_tokens": 4},
    "thinking": {"prompt": [1, 3], "top_k": 2, "max_new_tokens": 6, **THINKING},
}


def tiny_pair():
    target = random_table(AB.vocab_size, seed=1, spread=0.7)
    target.cfg.n_layers = 50  # so that `auto` finds drafts worth their cost
    return across(target, AB, random_table(BA.vocab_size, seed=2, spread=2), BA)


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("length", [3, "auto"])
@pytest.mark.parametrize("rule", ["rejection", "block", "match"])
@pytest.mark.slow
def test_every_sequence_keeps_its_probability(rule, length, settings):
    generator, options = tiny_pair(), {"verify": rule, "draft_length": length}
    runs = [complete(generator, sample=i, draft="other", **options, **SETTINGS[settings]) for i in range(20)]
    assert 0 < sum(run["accepted"] for run in runs) < sum(run["drafted"] for run in runs)
    assert largest_error(generator, SETTINGS[settings], **options) < 1e-12


def test_the_enumeration_catches_a_guess_that_claims_the_draft_models_probability(monkeypatch):
    monkeypatch.setattr("workshop.drafters.guessing.one_hot", lambda token, size: np.full(size, 1 / size))
    assert largest_error(tiny_pair(), SETTINGS["unfiltered"], draft_length=2) > 1e-3


@pytest.mark.parametrize("engine", ENGINES)
def test_a_checkpoint_with_another_vocabulary_drafts_from_its_name(engine):
    ours, theirs = train_tokenizer(["ab ab ab"], 258), train_tokenizer(["cd cd cd"], 259)
    checkpoint.write(checkpoint.pack(random_model(ODD, vocab_size=300), theirs, "", ""), checkpoint.Path("other.pt"))
    generator = Generator(random_model(ODD, seed=1, vocab_size=264), ours, "cpu", engine=engine)
    request = {"prompt": "ab cd", "ignore_eos": True, "max_new_tokens": 20}
    meta = complete(generator, draft="other.pt", draft_length=3, verify="match", **request)
    assert meta["drafted"] and outcome(meta) == outcome(complete(generator, **request))


# ---- The drafts

HELLO = [("h", "e"), ("he", "l"), ("l", "o")]
RAIN = "雨".encode()
CASES = {
    "a word in two pieces": ("x hello hello!", [*HELLO, ("hel", "lo")], HELLO),
    "two pieces in a word": ("x hello hello!", HELLO, [*HELLO, ("hel", "lo")]),
    "digits": ("x 120 + 12 = 132", [("1", "2"), ("12", "0"), ("1", "3"), ("13", "2")], []),
    "indentation": ("x:\n  y:\n  z", [(":", "\n"), (" ", " ")], [("\n", " "), ("\n ", " ")]),
    "characters in bytes": ("x雨雨y", [(RAIN[:1], RAIN[1:2]), (RAIN[:2], RAIN[2:])], []),
}


@pytest.mark.parametrize("length", [1, 2, 20])
@pytest.mark.parametrize("case", CASES)
def test_a_drafter_that_knows_the_text_is_always_accepted_however_it_splits_it(case, length):
    text, ours, theirs = CASES[case]
    ours, theirs = merging(*ours), merging(*theirs)
    generator = across(writing(text, ours), ours, writing(text, theirs), theirs)
    completion = generator.stream("x", temperature=0, draft="other", draft_length=length)
    meta = completion.finish()
    assert "x" + meta["text"] == text
    assert meta["rounds"] == -(-meta["tokens"] // (length + 1))
    assert all(accepted >= min(length, meta["tokens"] - before) for before, _, accepted in completion.rounds)


def test_half_a_character_is_never_drafted_as_a_replacement_character():
    text, tokenizer = "x🙂雨🙂 and 雨", merging(("a", "n"))
    generator = across(writing(text, byte_tokenizer()), byte_tokenizer(), writing(text, tokenizer), tokenizer)
    meta = complete(generator, "x", temperature=0, draft="other", draft_length=2, max_new_tokens=len(text.encode()) - 1)
    assert "x" + meta["text"] == text
    assert meta["accepted"] == meta["drafted"] > 3


def test_the_drafters_end_token_becomes_the_targets_and_an_added_token_is_text():
    ours, text = merging(added=["</think>"]), "a</think>ab , b"
    generator = across(writing(text, ours), ours, writing(text, sentencepiece()), sentencepiece())
    completion = generator.stream("a", temperature=0, draft="other", draft_length=20)
    meta = completion.finish()
    assert (meta["ids"][0], meta["ids"][-1]) == (ours.inner.token_to_id("</think>"), EOS)
    assert [accepted for _, _, accepted in completion.rounds][:1] == [0]  # "<" was drafted, which began no tag
    assert meta["rounds"] == 2 and completion.rounds[1][2] >= meta["tokens"] - 1


def test_a_sentencepiece_drafter_reads_one_start_token_and_the_same_bytes(monkeypatch):
    text, read, guess = "a , b , ab  a\nb , b a b , a b", [], TextDrafter.guess

    def noting(self, history):
        result = guess(self, history)
        read.append((spelt(byte_tokenizer(), history.tokens), list(self.transcript.tokens)))
        return result

    monkeypatch.setattr(TextDrafter, "guess", noting)
    drafter = random_table(sentencepiece().vocab_size, seed=0)
    generator = across(writing(text, byte_tokenizer()), byte_tokenizer(), drafter, sentencepiece())
    assert "a" + complete(generator, "a", temperature=0, draft="other", draft_length=1)["text"] == text
    assert len(read) > 20
    for so_far, tokens in read:
        assert tokens == sentencepiece().encode(so_far.decode(), bos=True)


def test_a_transcript_is_what_encoding_afresh_gives():
    hypothesis = pytest.importorskip("hypothesis")
    st = hypothesis.strategies

    @hypothesis.settings(derandomize=True, deadline=None, database=None)
    @hypothesis.given(st.data(), st.sampled_from(["bytes", "sentencepiece"]))
    def check(data, kind):
        tokenizer = (
            sentencepiece() if kind == "sentencepiece" else train_tokenizer(["a ab  ba\n\n\n b,, 雨雨"] * 3, 275)
        )
        text = "a"
        transcript = Transcript(tokenizer, tokenizer.encode(text, bos=True))
        added = len(transcript.text) - len(text)
        for _ in range(8):
            kept = text[: max(1, len(text) - data.draw(st.integers(0, 6)))]
            more = data.draw(st.text("ab ,\n雨", max_size=12))
            before, text = list(transcript.tokens), kept + more
            unchanged = transcript.rewrite(added + len(kept.encode()), more.encode())
            assert transcript.tokens == tokenizer.encode(text, bos=True)
            assert transcript.tokens[:unchanged] == before[:unchanged]

    check()


@pytest.mark.parametrize("engine", ENGINES)
def test_the_drafters_logits_are_those_of_a_fresh_pass_over_its_own_tokens(monkeypatch, engine):
    model, asked, choices = random_model(ODD, vocab_size=BA.vocab_size, max_seq_len=600), [], Reader.choices

    def noting(self, count):
        asked.append((self.tokens[:count], choices(self, count)))
        return asked[-1][1]

    monkeypatch.setattr(Reader, "choices", noting)
    monkeypatch.setattr("workshop.models.growing_cache.HEADROOM", 4)  # so that its cache grows on the way
    runner = Generator(model, BA, "cpu", engine=engine).target_engine
    generator = across(random_table(AB.vocab_size, seed=0, context=900), AB, runner, BA)
    prompt = [1, 3] * 250 + [4, 4, 1]
    complete(generator, prompt, draft="other", draft_length=3, max_new_tokens=24, min_tokens=24)
    assert len(asked[0][0]) + 8 < len(asked[-1][0])
    for tokens, found in asked[::3]:
        expected = model.forward_trunk(torch.tensor([tokens]), n_logits=1)[1][0, 0].softmax(0)
        np.testing.assert_allclose(list(found.values()), expected[list(found)], atol=1e-4)


@pytest.mark.parametrize("length", [10, 30, 90])
def test_past_the_drafters_context_decoding_is_plain(length):
    generator = across(random_table(AB.vocab_size, 0), AB, random_table(BA.vocab_size, 1, context=40), BA)
    request = {"prompt": [1, 3] * (length // 2), "temperature": 0, "max_new_tokens": 60, "min_tokens": 60}
    meta = complete(generator, draft="other", draft_length=4, **request)
    assert outcome(meta) == outcome(complete(generator, **request))
    assert bool(meta["drafted"]) == (length < 40)


def test_a_rounds_work_does_not_grow_with_the_text(monkeypatch):
    encoded, encode = [], Tokenizer.encode
    monkeypatch.setattr(
        Tokenizer, "encode", lambda self, text, **k: encoded.append(len(text)) or encode(self, text, **k)
    )
    drafter = random_table(BA.vocab_size, 1, context=2000)
    passes = watch_passes(drafter)
    generator = across(random_table(AB.vocab_size, 0, context=2000), AB, drafter, BA)
    complete(generator, [1, 3] * 300, draft="other", draft_length=3, max_new_tokens=200, min_tokens=200)
    assert (encoded[0], len(passes[0])) == (600, 601)
    assert max(map(len, passes[1:])) < 12 and max(encoded[1:]) < 40


# ---- Chat

OURS = "{% for m in messages %}[{{ m.content }}]{% endfor %}{% if brief %}!{% endif %}>"
THEIRS = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "


def test_the_drafter_reads_its_own_template_and_keeps_its_cache_across_turns():
    ours, theirs = merging(("a", "b"), template=OURS), merging(("u", "s"), template=THEIRS)
    letters = 30.0 * np.isin(np.arange(ours.vocab_size), ours.encode("xyz"))
    drafter = random_table(theirs.vocab_size, 0)
    passes = watch_passes(drafter)
    generator = across(TableModel(lambda _: letters, ours.vocab_size), ours, drafter, theirs)
    chat = generator.chat(template_options={"brief": True}, draft="other", draft_length=2, max_new_tokens=12)
    answer = chat.send("a long first question").finish()["text"]
    assert theirs.decode(passes[0]) == "user: a long first question\nassistant: "
    passes.clear()
    chat.send("more").finish()
    second = theirs.decode(passes[0])
    assert second.endswith("\nuser: more\nassistant: ") and answer[:8] not in second


@pytest.mark.parametrize("template", [None, "{{ raise_exception('no system messages') }}", "{% broken"])
def test_without_a_template_that_works_the_drafter_reads_the_targets_prompt_as_text(template):
    ours, theirs = merging(template=OURS), merging(("H", "i"), template=template)
    prompt = tokenise_prompt([{"role": "user", "content": "Hi"}], ours)
    assert translated_prompt(prompt, ours, theirs) == theirs.encode("[Hi]>", bos=True)
