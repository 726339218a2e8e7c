"""What a request gets where it says nothing: the same in Python and on the command line."""

import copy
import json
from pathlib import Path

import pytest

import generate
from config import SampleConfig, UserError
from workshop.checking.toys import TableModel
from workshop.runtime.defaults import sampling_for

from helpers.common import byte_tokenizer, constant_table, generator_for, reciting

HI = [{"role": "user", "content": "Hi"}]
SMOLLM3 = {"eos_token_id": 0, "temperature": 0.6, "top_p": 0.95, "do_sample": True}
QWEN = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.05, "max_new_tokens": 2048}


@pytest.mark.parametrize(
    ("given", "advice", "expected"),
    [
        ({}, {}, {}),
        ({}, {"eos_token_id": 2, "top_k": None}, {}),
        ({"temperature": 1}, {}, {"temperature": 1, "top_k": 0}),
        ({"top_p": 1}, {}, {"top_p": 1, "top_k": 0}),
        ({"top_p": 1, "top_k": 50}, {}, {"top_p": 1}),
        ({}, SMOLLM3, {"temperature": 0.6, "top_k": 0}),
        ({"temperature": 0.8, "top_k": 50}, SMOLLM3, {}),
        ({"top_p": 1}, QWEN, {"temperature": 0.7, "top_p": 1, "top_k": 20, "repetition_penalty": 1.05}),
        ({}, {"do_sample": False, "temperature": 1.0}, {"temperature": 0, "top_k": 0}),
        ({"top_k": 50}, {"top_k": -1}, {}),
    ],
)
def test_flags_come_first_and_then_the_models_advice(given, advice, expected):
    assert sampling_for(given, advice, is_chat=False) == SampleConfig(**expected)


def test_bad_advice_is_traced_to_its_file():
    with pytest.raises(UserError, match="generation_config.json, --top-k is -1"):
        sampling_for({}, {"top_k": -1}, is_chat=False)


def chatting(model, monkeypatch, **advice):
    """Also what the command line loads."""
    tokenizer = copy.copy(byte_tokenizer())
    tokenizer.chat_template = "{{ messages[-1].content }}:"
    generator = generator_for(model, tokenizer)
    generator.checkpoint = {"trained_on": "nothing", "generation_config": advice}
    monkeypatch.setattr(generate.Generator, "load", lambda *_, **__: generator)
    return generator


def command(capsys, flags):
    generate.main(["--json", *flags.split()])
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def every_answer(generator, capsys, **options):
    flags = "".join(f" --{name.replace('_', '-')} {value}" for name, value in options.items())
    return [
        generator.stream(HI, **options).finish(),
        generator.generate(HI, stream=False, seed=0, **options)[1],
        generator.generate_many([HI], **options)[0],
        generator.chat(**options).send("Hi").finish(),
        command(capsys, "--chat --prompt Hi" + flags),
    ]


def test_a_chat_answer_runs_to_its_end_and_a_bare_text_to_160_tokens(monkeypatch, capsys):
    model = reciting([5] * 270 + [0], 257, n_prompt=3)
    model.cfg.max_seq_len = 10**5
    generator = chatting(model, monkeypatch)
    assert {(meta["tokens"], meta["finish_reason"]) for meta in every_answer(generator, capsys)} == {(271, "eos")}
    assert generator.generate("ab")[1]["tokens"] == command(capsys, "--prompt ab")["tokens"] == 160
    assert command(capsys, "--chat --prompt Hi --min-tokens 200")["tokens"] == 271


def test_a_chat_answer_has_at_most_4096_tokens_and_takes_no_memory_for_them_beforehand(monkeypatch):
    model, sizes, new_cache = reciting([0], 257), [], TableModel.new_cache
    model.cfg.max_seq_len = 10**5
    monkeypatch.setattr(TableModel, "new_cache", lambda self, size: sizes.append(size) or new_cache(self, size))
    answer = chatting(model, monkeypatch).stream(HI, draft="other", draft_length=2)
    assert answer.finish()["finish_reason"] == "eos" and answer.limit == 4096 and max(sizes) < 300


def test_every_way_in_follows_the_models_advice_with_no_hidden_top_k(monkeypatch, capsys):
    generator = chatting(constant_table([1 / 256] * 256), monkeypatch, temperature=0.6, top_p=0.5)
    expected = generator.stream(HI, max_new_tokens=20, temperature=0.6, top_p=0.5, top_k=0).finish()["ids"]
    assert 50 < max(expected) <= 128
    assert [meta["ids"] for meta in every_answer(generator, capsys, max_new_tokens=20)] == [expected] * 5
    assert all(max(meta["ids"]) > 128 for meta in every_answer(generator, capsys, max_new_tokens=20, top_p=1))


def test_an_instruction_is_never_cut_and_a_bare_text_says_how_much_went(monkeypatch, capsys):
    chatting(reciting([0], 257), monkeypatch)
    Path("long.txt").write_text("x" * 300)
    for flags in ("--prompt Summarise:", "--chat", "--chat --prompt Summarise:"):
        with pytest.raises(UserError, match="the context holds 256; shorten it"):
            command(capsys, f"{flags} --prompt-file long.txt")
    for flags in ("", "--compare"):
        meta = command(capsys, f"--prompt-file long.txt --max-new-tokens 6 {flags}")
        assert (len(meta["prompt_ids"]), meta["dropped_tokens"]) == (250, 51)
