"""What people pass to the Python interface either works or is refused by name."""

import copy
import json
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from support.cli import run_script

import numpy as np
import pytest
import torch

import generate
from config import SampleConfig, SpecConfig, UserError
from dataio.chat_template import CHAT_TEMPLATE
from generate import Generator

from helpers.common import ODD, byte_tokenizer, generator_for, random_model

IDS = [5, 70, 9]
MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def generator():
    tokenizer = copy.copy(byte_tokenizer())
    tokenizer.chat_template = CHAT_TEMPLATE
    return generator_for(random_model(ODD, vocab_size=257), tokenizer)


def result(generator, prompt, **options):
    """By way of JSON, which holds no NumPy numbers."""
    meta = generator.stream(prompt, **{"max_new_tokens": 8, "ignore_eos": True} | options).finish()
    return json.dumps([meta[key] for key in ("prompt_ids", "ids", "drafted", "finish_reason")])


@pytest.mark.parametrize(
    "ids",
    [np.array(IDS), np.array(IDS, np.uint8), torch.tensor(IDS), torch.tensor([IDS]), [*np.array(IDS)], tuple(IDS)],
    ids=repr,
)
def test_ids_may_come_from_numpy_or_torch(generator, ids):
    assert result(generator, ids, spec=True) == result(generator, IDS, spec=True)


@pytest.mark.parametrize("prompt", [MESSAGES, IDS, torch.tensor(IDS)], ids=repr)
def test_generate_gives_the_answer_alone_for_messages_or_ids(generator, prompt, capsys):
    expected = generator.stream(prompt, max_new_tokens=8, seed=1, ignore_eos=True).finish()["text"]
    text, meta = generator.generate(prompt, 8, seed=1, stop_on_eos=False)
    assert expected and text == meta["text"] == expected and capsys.readouterr().out == expected + "\n"


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        (["One", "Two"], r"is \['One', 'Two'\] but must be one text"),
        (b"Hi", "is bytes; decode it"),
        (None, "is None but"),
        (MESSAGES[0], "list of chat messages"),
        ([*MESSAGES, "Hi"], "list of chat messages"),
        (np.array([1.0, 2.0]), "integer token ids"),
        (torch.tensor([IDS, IDS]), "one sequence"),
        (np.array([], int), "is empty"),
        (torch.tensor([257]), "outside the vocabulary"),
        ("caf\udce9", "lone surrogate"),
        ([{"role": "user", "content": "caf\udce9"}], "lone surrogate"),
    ],
    ids=ascii,
)
def test_what_is_no_prompt_is_refused(generator, prompt, cause):
    for ask in (generator.stream, generator.generate):
        with pytest.raises(UserError, match=cause):
            ask(prompt)


@pytest.mark.parametrize("message", [b"Hi", ["Hi"], MESSAGES], ids=repr)
def test_a_message_that_is_no_text_leaves_the_chat_as_it_was(generator, message):
    chat = generator.chat(max_new_tokens=3, ignore_eos=True)
    answer = chat.send("Hi")
    with pytest.raises(UserError, match=f"one text, and not {type(message).__name__}"):
        chat.send(message)
    assert answer.finish()["tokens"] == 3 and len(chat.messages) == 2


def test_a_misspelt_keyword_is_named(generator):
    for call in (partial(generator.stream, "Hi"), partial(generator.generate, "Hi"), generator.chat, Generator.load):
        with pytest.raises(UserError, match="unknown settings: temprature;"):
            call(temprature=0.5)


def test_a_subclass_of_settings_may_take_keywords_of_its_own():
    class Greedy(SampleConfig):
        def __init__(self, length=5):
            super().__init__(max_new_tokens=length, temperature=0)

    class Cool(SampleConfig):
        def __init__(self, **options):
            super().__init__(temperature=options.pop("heat") / 2, **options)

    assert Greedy(length=9).max_new_tokens == 9 and Cool(heat=1).temperature == 0.5


def test_a_script_can_run_in_a_thread():
    with ThreadPoolExecutor(1) as pool, pytest.raises(SystemExit, match="^error: --top-k is -1"):
        pool.submit(run_script, lambda: SampleConfig(top_k=-1)).result()


def test_an_error_line_holds_no_terminal_commands():
    with pytest.raises(SystemExit) as ended:
        run_script(lambda: generate.main(["--prompt-file", "雨\x1b[2J.txt"]))
    assert r"雨\x1b[2J.txt" in str(ended.value) and "\x1b" not in str(ended.value)


def test_endless_samples_begin_at_once(small_checkpoint, monkeypatch):
    monkeypatch.setattr("workshop.terminal.command.output", lambda *_: sys.exit("the first sample"))
    with pytest.raises(SystemExit, match="the first sample"):
        generate.main(["--ckpt", small_checkpoint, "--engine", "torch", "--num-samples", str(10**400)])


def test_settings_can_still_be_copied():
    cfg = SampleConfig(7, stop="x")
    assert pickle.loads(pickle.dumps(cfg)) == copy.deepcopy(cfg) == cfg


@pytest.mark.parametrize(
    "number", [lambda x: np.array(x)[()], np.array, torch.tensor], ids=["scalar", "array", "torch"]
)
def test_settings_may_be_numpy_or_torch_numbers(generator, number):
    options = {"max_new_tokens": 6, "temperature": 1.5, "top_k": 9, "seed": 3, "draft_length": 2, "ignore_eos": True}
    assert result(generator, IDS, **{k: number(v) for k, v in options.items()}) == result(generator, IDS, **options)


@pytest.mark.parametrize(
    "options",
    [
        *({"draft_length": value} for value in ("None", True, 2.0, 0, 65)),
        *({"max_new_tokens": value} for value in (None, 2.0, "2", np.float32(2), np.int64(-1))),
        *({"stop": value} for value in (5, [5], b"x")),
        {"temperature": None},
        {"top_p": np.float32("nan")},
    ],
    ids=repr,
)
def test_a_setting_of_the_wrong_kind_is_named(generator, options):
    with pytest.raises(UserError, match=f"{next(iter(options)).replace('_', '-')} is .* but must be"):
        generator.stream("Hi", **options)


def test_true_counts_as_one():
    assert repr(SampleConfig(top_k=True)) == repr(SampleConfig(top_k=1))


def test_none_means_no_draft_length_and_no_stop():
    assert SpecConfig(draft_length=None) == SpecConfig() and SampleConfig(stop=None) == SampleConfig()


@pytest.mark.parametrize("flags", ["--draft-length None", "--draft-length True", "--draft-length 2.0"])
def test_an_absurd_flag_is_refused_in_one_line_before_the_model_is_looked_for(flags):
    with pytest.raises(SystemExit, match=f"^error: {flags.split()[0]} is .* but must be .*$"):
        run_script(lambda: generate.main(["--ckpt", "missing.pt", *flags.split()]))


def test_huge_limits_only_mean_no_limit(small_checkpoint, capsys):
    flags = f"--engine torch --json --ignore-eos --max-new-tokens {10**400} --top-k {10**400}"
    generate.main(["--ckpt", small_checkpoint, *flags.split()])
    assert json.loads(capsys.readouterr().out)["finish_reason"] == "context"
