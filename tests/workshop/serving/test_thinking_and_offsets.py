"""The server's defaults, its handling of reasoning, and where it says that each token stands."""

import pytest
import tokenizers

from config import UserError
from dataio.hub_tokenizer import HubTokenizer

from helpers.common import byte_tokenizer, constant_table, generator_for, reciting
from helpers.sentencepiece import sentencepiece
from helpers.server import chat_tokenizer, serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


def hub_tokenizer(template=None, special=(), normalizer=None):
    inner = tokenizers.Tokenizer.from_str(byte_tokenizer().to_json())
    inner.add_special_tokens(list(special))
    if normalizer:
        inner.normalizer = normalizer
    return HubTokenizer(inner.to_str(), {"chat_template": template, "eos_token": "<|endoftext|>"}, [], "test")


def saying(text, tokenizer, n_prompt):
    script = [5] * n_prompt + [*tokenizer.encode(text), tokenizer.eos_id]
    return generator_for(reciting(script, tokenizer.vocab_size, n_prompt=0), tokenizer)


def reasoning_and_content(server, **options):
    """Streamed or not."""
    options = {"max_tokens": 99} | options
    message = server.chat(**options).choices[0].message
    deltas = [chunk.choices[0].delta for chunk in server.chat(**options, stream=True)]
    whole = (getattr(message, "reasoning_content", ""), message.content)
    assert whole[0] == "".join(getattr(delta, "reasoning_content", "") for delta in deltas)
    assert whole[1] == "".join(delta.content or "" for delta in deltas)
    return whole


def test_a_request_gets_the_models_advice_and_no_hidden_top_k():
    generator = generator_for(constant_table([1 / 256] * 256), chat_tokenizer())

    def highest_token(**options):
        entries = server.chat(max_tokens=20, seed=0, logprobs=True, **options).choices[0].logprobs.content
        return max(byte_tokenizer().spellings.index(bytes(entry.bytes)) for entry in entries)

    with serving(generator) as server:
        assert highest_token() <= 50 < 128 < highest_token(temperature=1, top_p=1)
        generator.checkpoint["generation_config"] = {"top_p": 0.5}
        assert 50 < highest_token() <= 128


@pytest.mark.parametrize(("opening", "text"), [("", "<think>Hm.</think>Yes."), ("<think>", "Hm.</think>Yes.")])
def test_think_tags_that_are_special_tokens(opening, text):
    tokenizer = hub_tokenizer("a" + opening, special=["<think>", "</think>"])
    with serving(saying(text, tokenizer, 1 + bool(opening))) as server:
        assert reasoning_and_content(server) == ("Hm.", "Yes.")


def test_in_a_chat_stops_watch_the_answer_alone():
    with serving(saying("<think>a\n\nb</think>\n\nYes.\n\nNo.", chat_tokenizer("a"), 1)) as server:
        assert reasoning_and_content(server, stop="\n\n") == ("a\n\nb", "Yes.")
        assert server.complete(prompt=[1], stop="\n\n").choices[0].text == "<think>a"
    with serving(saying("<thin", chat_tokenizer("a"), 1)) as server:  # which is held back until the end
        assert reasoning_and_content(server, stop="hi") == ("", "<t")


SWITCHES = [
    {"reasoning_effort": "none"},
    {"enable_thinking": False},
    {"chat_template_kwargs": {"enable_thinking": False}},
]


def test_thinking_can_be_switched_off():
    template = "a{% if enable_thinking is false %}<think></think>{% endif %}"
    generator = saying("<think>Hmmm hmm</think>Yes", chat_tokenizer(template), 1)
    with serving(generator) as server:
        assert [server.chat(extra_body=each).usage.prompt_tokens for each in ({}, *SWITCHES)] == [1, 16, 16, 16]
    with serving(generator, template_option="enable_thinking=false") as server:
        assert [server.chat(extra_body=each).usage.prompt_tokens for each in ({}, {"enable_thinking": True})] == [16, 1]
    with pytest.raises(UserError, match="--template-option: .* no option typo"), serving(template_option="typo=1"):
        pass


@pytest.mark.parametrize(("template", "text"), [("1234567", "Yes"), ("<think>", "12345678Yes")])
def test_thinking_can_be_switched_off_though_the_template_has_no_switch(template, text):
    with serving(saying(text, chat_tokenizer(template), 7)) as server:
        assert {reasoning_and_content(server, extra_body=each) for each in SWITCHES} == {("", "Yes")}


def placed(server, **options):
    """The returned text, cut at each token's offset. Streaming must give the same."""
    options |= {"echo": True, "logprobs": 0}
    (choice,) = server.complete(**options).choices
    offsets = choice.logprobs.text_offset
    chunks = server.complete(**options, stream=True)
    assert offsets == [offset for chunk in chunks for offset in chunk.choices[0].logprobs.text_offset]
    assert offsets[0] == 0 and offsets == sorted(offsets) and offsets[-1] <= len(choice.text)
    return [choice.text[start:end] for start, end in zip(offsets, [*offsets[1:], None], strict=True)]


def test_offsets_of_a_prompt_that_spells_a_special_token_or_is_normalised():
    tokenizer = hub_tokenizer(special=["<|end|>"], normalizer=tokenizers.normalizers.NFKC())
    with serving(saying("x<|end|>yzw", tokenizer, 4)) as server:
        prompt = ["a", "<|end|>", "ｂ", "c"]
        assert placed(server, prompt="".join(prompt)) == [*prompt, "x", "", "y", "z", "w", ""]
        assert placed(server, prompt="".join(prompt), stop="yzw") == [*prompt, "x", "", "", "", ""]


def test_offsets_of_sentencepiece():
    tokenizer = sentencepiece()
    with serving(saying("b a", tokenizer, 4)) as server:
        for prompt in ("a b,", tokenizer.encode("a b,", bos=True)):
            assert placed(server, prompt=prompt) == ["", "a", " b", ",", " b", " a", ""]
        assert placed(server, prompt=[1] * 4) == ["", "", "", "", "b", " a", ""]


def test_offsets_after_a_broken_character():
    tokenizer = byte_tokenizer()
    with serving(saying("b", tokenizer, 2)) as server:
        assert placed(server, prompt=tokenizer.encode("雨")[:1] + tokenizer.encode("a")) == ["\ufffd", "a", "b", ""]
