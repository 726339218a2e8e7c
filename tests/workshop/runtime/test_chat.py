"""Conversations: the caches that carry over, the context that fills, and a real terminal."""

import json
import os
import re
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import generate
from config import UserError
from dataio import checkpoint
from dataio.bpe import train_tokenizer
from dataio.chat_template import CHAT_TEMPLATE
from decoding.probabilities import probabilities
from model import Cache
from workshop.engines.compiled import Compiled
from workshop.models.growing_cache import GrowingCache
from workshop.runtime.batch import Order

from helpers.common import (
    ENGINES,
    ODD,
    ROOT,
    UNFILTERED,
    block_network,
    generator_for,
    random_llama,
    random_model,
    reciting,
)
from helpers.processes import Terminal

SHAPE = replace(ODD, vocab_size=257, max_seq_len=300)
BRIEF = "{% for m in messages %}{{ m.role[0] + m.content + eos_token }}{% endfor %}a"
# As Qwen3's drops old thoughts, this one cuts answers short once they are no longer the last.
REWRITING = BRIEF.replace("m.content", "(m.content[:3] if m.role == 'assistant' and loop.revindex > 2 else m.content)")
WITH_OPTION = BRIEF + "{% if thinking is false %}!{% endif %}{{ mood }}"
REQUEST = UNFILTERED | {"max_new_tokens": 12, "min_tokens": 12, "logprobs": True}


def only_letters(monkeypatch, tokenizer):
    """Makes a model write the letters a to c, whose text gives back the same tokens."""
    mask = np.full(tokenizer.vocab_size, -np.inf)
    mask[tokenizer.encode("abc")] = 0
    monkeypatch.setattr("decoding.probabilities.controlled", lambda logits, _: logits + mask)


def chat_tokenizer(template=BRIEF):
    tokenizer = train_tokenizer([], 257)
    tokenizer.chat_template = template
    return tokenizer


class TheirDrafter:
    """Written to the released interface. Its q depends on every state that it has observed, in order."""

    cost = 1.0

    def __init__(self, target, capacity):
        self.target, self.caches, self.states = target, "its own", torch.empty(1, 0, target.cfg.dim)

    def observe(self, hidden):
        self.states = torch.cat([self.states, hidden], dim=1)

    def propose(self, history, rng):
        assert self.states.shape[1] == len(history) - 1
        mixed = (self.states * torch.linspace(0, 1, self.states.shape[1])[:, None]).mean(1, keepdim=True)
        logits = self.target.with_logits(mixed, 1)[1][0, 0].numpy()
        while True:
            q = probabilities(logits, history)
            yield rng.choose(q, len(history)), q


def pair(kind, engine, monkeypatch, template=BRIEF):
    """A generator, the options that pick this kind of drafter, and the list that every round's q goes to."""
    if engine == "fused":
        pytest.importorskip("numba")
    monkeypatch.setattr(Compiled, "backend", "eager")
    monkeypatch.setitem(generate.DRAFTERS, "theirs", TheirDrafter)
    target, tokenizer, other = random_model(SHAPE, n_mtp=1 + 2 * (kind == "three mtp")), chat_tokenizer(template), None
    if kind == "llama":
        target = random_llama(257)
        target.cfg = replace(target.cfg, max_seq_len=300)
    if kind in ("model", "llama"):
        other = random_model(SHAPE, seed=1, n_layers=1)
    if kind in ("dflash", "lora-inject"):
        other = block_network(kind, target).for_decoding()
    only_letters(monkeypatch, tokenizer)
    generator, drafted = generator_for(target, tokenizer, other, engine=engine), []
    if other:
        generator.draft_models["other"] = generator.launcher.start_drafter(other)

    def rule(drafts, q, *rest):
        drafted.extend(q)
        return generate.rejection_rule(drafts, q, *rest)

    monkeypatch.setitem(generate.RULES, "rejection", rule)
    how = {} if kind == "plain" else {"draft": "other" if other else kind.split()[-1], "draft_length": 3}
    return generator, REQUEST | how, drafted


def send_and_check(chat, text, generator, options, drafted):
    """The turn's tokens, log-probabilities and every q are those of a request that starts from nothing."""
    drafted.clear()
    sample, meta = chat.turns, chat.send(text).finish()
    carried = np.array(drafted)
    drafted.clear()
    fresh = generator.stream(chat.messages[:-1], sample, **options).finish()
    assert all(meta[key] == fresh[key] for key in ("prompt_ids", "ids", "drafted", "accepted"))
    assert meta["logprobs"] == pytest.approx(fresh["logprobs"], abs=1e-4)
    np.testing.assert_allclose(carried, np.array(drafted), atol=1e-4)
    assert chat.messages[-2:] == [{"role": "user", "content": text}, {"role": "assistant", "content": meta["text"]}]
    return meta


KINDS = ["plain", "mtp", "three mtp", "ngram", "model", "llama", "dflash", "lora-inject", "theirs"]
every_kind = pytest.mark.parametrize("kind", KINDS)
every_engine = pytest.mark.parametrize("engine", ENGINES)


@every_kind
@pytest.mark.parametrize("engine", [*ENGINES, pytest.param("compiled", marks=pytest.mark.slow)])
def test_each_turn_equals_a_fresh_pass_though_the_template_rewrites_earlier_ones(kind, engine, monkeypatch):
    generator, options, drafted = pair(kind, engine, monkeypatch, REWRITING)
    chat = generator.chat("Be", **options)
    metas = [send_and_check(chat, text, generator, options, drafted) for text in ("one", "two", "three", "four")]
    assert metas[0]["cached_tokens"] == 0 and metas[1]["cached_tokens"] >= len(metas[0]["prompt_ids"]) + 11
    assert 0 < metas[2]["cached_tokens"] < len(metas[1]["prompt_ids"])
    del chat.messages[-2:]
    again = send_and_check(chat, "four", generator, options, drafted)
    assert again["cached_tokens"] == len(again["prompt_ids"]) - 1
    chat.clear()
    assert spelt(send_and_check(chat, "five", generator, options, drafted)["prompt_ids"]) == "sBe|ufive|a"


@every_kind
def test_a_late_turn_computes_no_more_rows_than_an_early_one(kind, monkeypatch):
    generator, options, _ = pair(kind, "torch", monkeypatch)
    chat, claims, claim = generator.chat(**options), [], Cache.claim

    def counted(cache, count):
        if (
            "mtp" not in kind or cache is chat.prefix.cache.inner
        ):  # an MTP module, which is one layer, reads the text again
            claims.append(count)
        return claim(cache, count)

    monkeypatch.setattr(Cache, "claim", counted)
    for _ in range(10):  # each turn outgrows the caches
        claims.clear()
        meta = chat.send("Hi").finish()
        assert max(claims) <= 18  # one turn's tokens
    assert meta["cached_tokens"] > 150 and chat.prefix.cache.rows.shape[-2] == len(meta["prompt_ids"]) + 12


@every_engine
@pytest.mark.parametrize("kind", ["mtp", "three mtp", "model", "dflash"])
def test_after_a_stop_inside_an_accepted_block(kind, engine, monkeypatch):
    generator, options, drafted = pair(kind, engine, monkeypatch)
    options |= {"stop": "ab", "min_tokens": 1}
    chat, inside = generator.chat(**options), 0
    for text in "uvwxyz":
        meta = send_and_check(chat, text, generator, options, drafted)
        before, _, accepted = chat.answer.rounds[-1]
        inside += meta["finish_reason"] == "stop" and meta["tokens"] <= before + accepted
    assert inside


@every_engine
@pytest.mark.parametrize("kind", ["plain", "mtp", "three mtp", "model", "dflash", "theirs"])
def test_after_ctrl_c_in_the_middle_of_a_step(kind, engine, monkeypatch):
    generator, options, drafted = pair(kind, engine, monkeypatch)
    options |= {"max_new_tokens": 18, "min_tokens": 18}
    chat, claim = generator.chat(**options), Cache.claim
    chat.send("Hi").finish()
    for steps in range(5):
        countdown = iter(range(steps, -1, -1))

        def interrupted(cache, count, countdown=countdown):
            start = claim(cache, count)
            if next(countdown):
                return start
            with torch.inference_mode():
                cache.rows[..., start : cache.length, :] = 7  # claimed, and never written
            raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(Cache, "claim", interrupted)
            answer = chat.send("Go")
            with pytest.raises(KeyboardInterrupt):
                answer.finish()
        meta = send_and_check(chat, "On", generator, options, drafted)
        assert meta["cached_tokens"] >= answer.meta["cached_tokens"] > 0
        assert answer.finish()["finish_reason"] == "interrupted"


@every_kind
@every_engine
def test_caches_grow_with_the_answer_and_change_nothing_in_it(kind, engine, monkeypatch):
    generator, options, _ = pair(kind, engine, monkeypatch)
    expected = generator.stream("Hi", **options).finish()
    sizes, resize = [], GrowingCache.resize
    monkeypatch.setattr(GrowingCache, "resize", lambda cache, size: sizes.append(size) or resize(cache, size))
    monkeypatch.setattr("workshop.models.growing_cache.HEADROOM", 2)
    for meta in (generator.stream("Hi", **options).finish(), *generator.generate_many(["Hi"], **options)):
        assert all(meta[key] == expected[key] for key in ("ids", "drafted", "accepted"))
        assert meta["logprobs"] == pytest.approx(expected["logprobs"], abs=1e-4)
    assert min(sizes) < 15


def test_a_full_context_drops_whole_turns_and_keeps_the_system_message(monkeypatch, capsys):
    generator, options, drafted = pair("mtp", "torch", monkeypatch)
    generator.context = 100
    chat, lengths = generator.chat("Be", **options), []
    for turn in range(9):
        before = chat.messages[1:]
        assert send_and_check(chat, f"t{turn}", generator, options, drafted)["tokens"] == 12
        kept = chat.messages[1:-2]
        assert chat.messages[0]["content"] == "Be" and kept == before[len(before) - len(kept) :]
        assert ("dropped" in capsys.readouterr().err) == (kept != before) == ("dropped_tokens" in chat.answer.meta)
        lengths.append(len(kept) / 2)
    assert lengths == [0, 1, 2, 3, 4, 2, 3, 4, 2]
    before = list(chat.messages)
    with pytest.raises(UserError, match="shorten it"):
        chat.send("x" * 100)
    assert chat.messages == before
    assert send_and_check(chat, "x" * 88, generator, options, drafted)["finish_reason"] == "context"


def test_turns_do_not_share_their_random_numbers(monkeypatch):
    generator, options, _ = pair("mtp", "torch", monkeypatch)
    chat = generator.chat(**options)
    first = chat.send("Hi").finish()["text"]
    del chat.messages[:]
    assert chat.send("Hi").finish()["text"] != first == generator.chat(**options).send("Hi").finish()["text"]
    chat.clear()
    assert chat.send("Hi").finish()["text"] == first


@pytest.mark.parametrize("parallel", [1, 2])
def test_finishing_after_ctrl_c_gives_what_there_is(parallel, monkeypatch):
    generator, claim, steps = generator_for(random_model(SHAPE), chat_tokenizer()), Cache.claim, iter(range(9, -1, -1))

    def interrupted(cache, count):
        if not next(steps):
            raise KeyboardInterrupt
        return claim(cache, count)

    monkeypatch.setattr(Cache, "claim", interrupted)
    completions = generator.stream_many([Order("Hi", 0, {"ignore_eos": True})] * parallel, parallel)
    first = next(completions)
    with pytest.raises(KeyboardInterrupt):
        first.finish()
    assert first.finish()["tokens"] and {each.finish()["finish_reason"] for each in (first, *completions)} == {
        "interrupted"
    }


def test_fitting_a_long_history_takes_little_memory():
    chat = generator_for(random_model(SHAPE), chat_tokenizer()).chat("Be", max_new_tokens=1)
    chat.messages += [{"role": role, "content": "a"} for _ in range(8000) for role in ("user", "assistant")]
    tracemalloc.start()
    prompt = chat.send("Hi").finish()["prompt_ids"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6 and spelt(prompt).startswith("sBe|ua|aa|")


def test_a_chat_prompt_that_is_too_long_loses_whole_turns_and_never_part_of_a_message(capsys):
    generator = generator_for(random_model(SHAPE), chat_tokenizer(), max_seq_len=100)
    system, question = {"role": "system", "content": "Be"}, {"role": "user", "content": "x" * 80}
    old = [{"role": "user", "content": "old"}, {"role": "assistant", "content": "older" * 4}]
    meta = generator.stream([system, *old, question]).finish()
    assert spelt(meta["prompt_ids"]) == f"sBe|u{'x' * 80}|a" and meta["dropped_tokens"] == 27
    assert "1 of 1 turns were dropped" in capsys.readouterr().err
    for messages in ([system, *old, question | {"content": "x" * 500}], [system | {"content": "B" * 99}, question]):
        with pytest.raises(UserError, match="the context holds 100; shorten it"):
            generator.stream(messages)


def test_with_no_limit_a_chat_keeps_its_turns_until_the_context_is_mostly_full():
    model = reciting([0], 257)
    model.cfg.max_seq_len = 1000
    chat = generator_for(model, chat_tokenizer()).chat()
    assert [len(chat.send("x" * 235).finish()["prompt_ids"]) for _ in range(4)] == [238, 477, 716, 477]


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"draft": "typo"}, "--draft typo"), ({"top_k": -1}, "--top-k"), ({"template_options": {"typo": 1}}, "typo")],
)
def test_a_bad_option_is_refused_before_the_first_message(options, cause):
    with pytest.raises(UserError, match=cause):
        generator_for(random_model(SHAPE), chat_tokenizer()).chat(**options)


def save(model, template):
    checkpoint.write(checkpoint.pack(model, chat_tokenizer(template), "Hello", "nothing"), Path("chat.pt"))


@pytest.fixture
def flags():
    save(random_model(SHAPE), WITH_OPTION)
    return ["--ckpt", "chat.pt", "--engine", "torch", "--device", "cpu", "--max-new-tokens", "40", "--ignore-eos"]


@pytest.mark.parametrize(
    ("given", "prompt"),
    [
        ("", "|Hello"),
        ("--chat", "uHello|a"),
        ("--system Be --prompt {{7*7}}", "sBe|u{{7*7}}|a"),
        ("--template-option thinking=false --template-option mood=a=b", "uHello|a!a=b"),
        ("--template-option thinking=False", "uHello|a!"),
    ],
)
def test_the_system_message_the_template_options_and_the_hint(flags, capsys, given, prompt):
    generate.main([*flags, "--json", *given.split()])
    out, err = capsys.readouterr()
    assert spelt(json.loads(out)["prompt_ids"]) == prompt and ("add --chat" in err) == (not given)


def test_the_example_in_the_docs_runs(flags, capsys):
    snippet = re.search(r"```py\n(.*?)```", (ROOT / "docs/chat.md").read_text("utf-8"), re.DOTALL)[1]
    exec(snippet.replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', '"chat.pt", engine="torch"'), {})
    assert capsys.readouterr().out.strip()


def spelt(ids):
    return b"".join(map(chat_tokenizer().spelling, ids)).decode(errors="replace").replace("<|endoftext|>", "|")


def test_template_options_are_refused_for_plain_text():
    with pytest.raises(UserError, match="need chat messages"):
        generator_for(random_model(SHAPE), chat_tokenizer()).stream("Hi", template_options={"thinking": False})


@pytest.fixture
def terminal(flags):
    pytest.importorskip("termios")
    started = []
    yield lambda *more: started.append(Terminal(*flags, *more)) or started[0]
    os.close(started[0].screen)  # which hangs up on the program, if a failure has left it running


def test_editing_history_commands_and_mistakes_on_a_terminal(terminal):
    screen = terminal("--system", "Be", "--json", "--spec")
    assert "Ctrl-D" in screen.type("")
    assert spelt(screen.ask("i 雨\x01H\r")) == "sBe|uHi 雨|a"  # Ctrl-A goes to the start of the line
    assert re.fullmatch(r"sBe\|uHi 雨\|a.+\|uHi 雨!\|a", spelt(screen.ask("\x1b[A!\r")), re.DOTALL)  # the up arrow
    assert "no command" in screen.type("/typo\r") and "no command" in screen.type("/save x\r")
    assert "/clear " in screen.type("/help\r")
    assert "shorten it" in screen.type("x" * 300 + "\r", "system message") + screen.type("")
    assert "cleared" in screen.type("/clear\r")
    assert spelt(screen.ask("/usr/bin?\r")) == "sBe|u/usr/bin?|a"
    assert spelt(screen.ask(" /clear\r")).endswith("|u /clear|a")
    Path("my notes.md").write_bytes("雨\r\n".encode("utf-16"))
    assert "No such file" in screen.type("/read missing.md\r")
    assert "will follow" in screen.type("/read 'my notes.md'\r")
    assert spelt(screen.ask("\x1b[200~a\rb\x1b[201~\r")).endswith("|ua\nb\n\n雨|a")  # a paste of two lines
    screen.type("/exit\r", "\n")
    assert os.waitpid(screen.pid, 0)[1] == 0


def test_ctrl_c_stops_the_answer_and_not_the_conversation(terminal):
    save(random_model(SHAPE, max_seq_len=8192), CHAT_TEMPLATE)
    screen = terminal("--chat", "--max-new-tokens", "4000")
    screen.type("")
    for cached in ("0", r"[1-9]\d*"):
        screen.type("Hi\r", "\n")
        screen.type("", "a")  # the answer streams
        assert re.search(rf" {cached} of \d+ prompt tokens cached, finish: interrupted", screen.type("\x03"))
    screen.type("\x04", "\n")
    assert os.waitpid(screen.pid, 0)[1] == 0
