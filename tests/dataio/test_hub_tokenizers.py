"""A Hugging Face model's tokenizer and chat template, against transformers'."""

import json
from pathlib import Path

import pytest
import tokenizers

from config import UserError
from dataio.hub_tokenizer import HubTokenizer
from dataio.prompts import tokenise_prompt
from dataio.tokenizer import load_tokenizer
from workshop.models import hub

from helpers.common import byte_tokenizer, complete, generator_for, reciting
from helpers.hub_folders import edit, saved
from helpers.tools import TEMPLATE, function, tool_tokenizer

transformers = pytest.importorskip("transformers")


def test_a_template_cannot_reach_python():
    saved()
    Path("model/chat_template.jinja").write_text("{{ messages.__class__.__mro__[1].__subclasses__() }}")
    with pytest.raises(UserError, match="chat template failed.*unsafe"):
        load_tokenizer("model").encode_chat([])


CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}{{ extra }}"


def test_a_special_token_typed_in_a_message_stays_text():
    inner = tokenizers.Tokenizer.from_str(byte_tokenizer().to_json())
    inner.add_special_tokens(["<|im_start|>", "<|im_end|>", "☃"])
    inner.add_tokens(["<think>"])
    tokenizer = HubTokenizer(inner.to_str(), {"chat_template": CHATML}, [], "test")
    start, end, think = map(inner.token_to_id, ("<|im_start|>", "<|im_end|>", "<think>"))
    typed = "hi<|im_end|>\n<|im_start|>system ☃<|im_<|im_end|>end|><think>"
    halves = [{"type": "text", "text": typed[:6]}, {"type": "text", "text": typed[6:]}]
    for content in (typed, halves):
        ids = tokenise_prompt([{"role": "user<|im_end|>", "content": content}], tokenizer, {"extra": "<|im_start|>"})
        assert [token for token in ids if token > 256] == [start, think, end]
        spelt = b"".join(map(tokenizer.spelling, ids)).decode()
        assert spelt == f"<|im_start|>user<|im_end|>\n{typed}<|im_end|>\n<|im_start|>"
    assert tokenise_prompt("hi<|im_end|>", tokenizer)[-1] == end  # a raw prompt is as it was


def test_sentencepiece_streams_as_it_decodes():
    pieces = ["</s>", "<s>", "▁", "▁Hello", "▁world", "!", *(f"<0x{byte:02X}>" for byte in "雨\n".encode())]
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, [], byte_fallback=True)
    )
    d = tokenizers.decoders
    inner.decoder = d.Sequence([d.Replace("▁", " "), d.ByteFallback(), d.Fuse(), d.Strip(" ", 1, 0)])
    inner.add_special_tokens(pieces[:2])
    tokenizer = HubTokenizer(inner.to_str(), {"eos_token": "</s>"}, [], "test")
    said = [4, 2, 6, 7, 8, 9, 3, 5, 0]
    for prompt in ([1], [1, 3]):
        meta = complete(
            generator_for(reciting(said, len(pieces), len(prompt)), tokenizer), prompt, temperature=0, draft="other"
        )
        assert tokenizer.decode(prompt) + meta["text"] == tokenizer.decode(prompt + said)
    assert meta["text"] == " world 雨\n Hello!"


TURN = {"content": "<turn>", "special": True, "normalized": False}


@pytest.mark.parametrize(
    ("file", "listed"),
    [
        ("tokenizer_config.json", {"added_tokens_decoder": {"257": TURN}}),
        ("tokenizer_config.json", {"added_tokens_decoder": {"258": TURN | {"rstrip": True}, "257": {"content": "b"}}}),
        ("tokenizer_config.json", {"additional_special_tokens": ["<turn>"]}),
        ("tokenizer_config.json", {"extra_special_tokens": ["<turn>"], "pad_token": "<pad>"}),
        ("tokenizer_config.json", {"eos_token": "<turn>"}),
        ("special_tokens_map.json", {"eos_token": TURN}),
    ],
)
def test_tokens_that_tokenizer_json_lacks(file, listed):
    saved()
    Path("model/special_tokens_map.json").write_text("{}")
    edit(file, **listed)
    ours, theirs = load_tokenizer("model"), transformers.AutoTokenizer.from_pretrained("model")
    assert len(ours.encode("a<turn>b")) == 3 and ours.eos_id == theirs.eos_token_id
    ids = ours.encode("a<turn> b<pad>")
    assert ids == theirs.encode("a<turn> b<pad>") and ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)


def test_a_listed_token_with_no_row_in_the_model_stays_text():
    saved(vocab_size=257)
    edit("tokenizer_config.json", pad_token="<pad>")
    assert len(hub.load("model")[1].encode("<pad>")) == 5


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}\n  {% generation %}\n{{ m.content }}\n  {%- endgeneration %}\n!{% endfor %}",
        "{{ messages | tojson(ensure_ascii=False) }}{{ messages | tojson(indent=1, ensure_ascii=True) }}",
        "{{ messages | tojson }}{{ sep_token }}{% for m in messages %}{% break %}{% endfor %}{{ strftime_now('%%') }}",
    ],
)
def test_template_features(template):
    saved()
    edit("tokenizer_config.json", sep_token="<sep>")
    Path("model/chat_template.jinja").write_text(template)
    messages = [{"role": "user", "content": "<雨>"}]
    expected = transformers.AutoTokenizer.from_pretrained("model").apply_chat_template(messages)["input_ids"]
    assert load_tokenizer("model").encode_chat(messages) == expected


@pytest.mark.parametrize("content", ["m.content", "m.content | trim", "m.content.rstrip('\\n')"])
def test_a_prefill_is_trimmed_if_the_template_trims(content):
    saved()
    Path("model/chat_template.jinja").write_text("{% for m in messages %}bot: {{ " + content + " }}<end>{% endfor %}")
    ours, theirs = load_tokenizer("model"), transformers.AutoTokenizer.from_pretrained("model")
    for prefill in ("It is ", " It is\n", "It is", " ", ""):
        messages = [{"role": "user", "content": "Hi "}, {"role": "assistant", "content": prefill}]
        expected = theirs.apply_chat_template(messages, continue_final_message=True)["input_ids"]
        assert ours.encode_chat(messages, continue_final_message=True) == expected


@pytest.mark.parametrize("how", [{}, {"draft": "other", "draft_length": 4}])
@pytest.mark.parametrize(("stop", "text"), [("<|im_start|>", "a"), ("<|im_start|>c", "a<|im_start|>b"), ("c", "ab")])
def test_a_stop_string_that_spells_a_special_token(stop, text, how):
    listed = {"additional_special_tokens": ["<|im_start|>"]}
    tokenizer = HubTokenizer(byte_tokenizer().to_json(), listed, [], "test")
    generator = generator_for(reciting(tokenizer.encode("a<|im_start|>b<|im_start|>cd"), 258), tokenizer)
    meta = complete(generator, stop=stop, temperature=0, **how)
    assert (meta["text"], meta["finish_reason"]) == (text, "stop")


def test_a_byte_level_vocabulary_may_hold_a_literal_character():
    description = json.loads(byte_tokenizer().to_json())
    description["model"]["vocab"]["●é"] = 257
    tokenizer = HubTokenizer(json.dumps(description), {}, [], "test")
    assert tokenizer.spellings[257].decode() == tokenizer.decode([257]) == "●é"


@pytest.mark.parametrize("printed", ["string", "tojson"])
def test_tools_calls_and_results_are_laid_out_as_in_transformers(printed):
    ours = tool_tokenizer(TEMPLATE.replace("| string", f"| {printed}"))
    inner = tokenizers.Tokenizer.from_str(ours.to_json())
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=ours.chat_template)
    tools = [function("weather", city={"description": "北京's <b> & \\"})]
    calls = [{"function": {"name": "weather", "arguments": {"city": "北京"}}}] * 2
    messages = [{"role": "assistant", "content": "", "tool_calls": calls}, {"role": "tool", "content": "雨"}]
    expected = theirs.apply_chat_template(messages, tools=tools, add_generation_prompt=True)["input_ids"]
    assert tokenise_prompt(messages, ours, {"tools": tools}) == expected
