"""The server's memory budget, and requests that could hold up others."""

import ctypes
import json
import socket
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from config import ServeConfig, SpecConfig
from dataio.bpe import Tokenizer, train_tokenizer
from workshop.checking.toys import TableModel
from workshop.serving import memory
from workshop.serving.command import listen

from helpers.common import generator_for, reciting
from helpers.server import HI, chat_tokenizer, openai, serving, until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
ROW = 8  # bytes, in a `TableModel`'s cache


def speaker(n_tokens=10**4):
    """It ends a text at that length."""
    model = reciting([*chat_tokenizer().encode("a") * n_tokens, 0], 257, n_prompt=0)
    model.cfg.max_seq_len = 10**4
    return generator_for(model, chat_tokenizer("{% for m in messages %}{{ m.content }}{% endfor %}"))


def watch(monkeypatch, server):
    """The list that gets, for each pass, the bytes of all caches that are alive and the number of running choices."""
    alive, seen, new_cache, step = weakref.WeakSet(), [], TableModel.new_cache, server.worker.scheduler.step

    def noted(model, capacity):
        alive.add(cache := new_cache(model, capacity))
        return cache

    def watched():
        step()
        seen.append((sum(cache.rows.nbytes for cache in alive), len(server.worker.running)))

    monkeypatch.setattr(TableModel, "new_cache", noted)
    monkeypatch.setattr(server.worker.scheduler, "step", watched)
    return seen


def test_a_draft_model_of_another_tokenizer_stays_within_the_budget(monkeypatch):
    generator, other = speaker(), train_tokenizer(["bc bc"], 258)
    drafter = reciting(other.encode("a"), 258)
    drafter.cfg.max_seq_len = 10**4
    generator.draft_models = {"other": generator_for(drafter, other).target_engine}
    generator.launcher.other_tokenizers["other"] = other
    with serving(generator, spec=SpecConfig(draft="other", draft_length=2), cache_memory=2000 / 1e9) as server:
        seen = watch(monkeypatch, server)
        answer = server.complete(prompt=[f"{number} bc" for number in range(20)], max_tokens=8)
    assert answer.usage.completion_tokens_details.accepted_prediction_tokens > 20
    assert 1000 < max(size for size, _ in seen) <= 2000


def test_answers_that_outgrow_the_budget_together_take_turns_and_all_finish(monkeypatch):
    monkeypatch.setattr("workshop.models.growing_cache.HEADROOM", 4)
    monkeypatch.setattr("workshop.serving.worker.MAX_DRAFTS", 0)
    monkeypatch.setattr("workshop.serving.worker.RESERVED_AHEAD", 2)
    with serving(speaker(), cache_memory=100.5 * ROW / 1e9) as server:
        seen = watch(monkeypatch, server)
        answer = server.complete(prompt=list("wxyz"), max_tokens=60)
        assert [choice.text for choice in answer.choices] == ["a" * 60] * 4
        assert max(size for size, _ in seen) <= 100 * ROW and max(running for _, running in seen) == 4
        pytest.raises(openai.BadRequestError, server.complete, max_tokens=99).match("--cache-memory")
        assert server.chat(max_tokens=None).usage.total_tokens == 100  # with no limit, it is not refused


def test_a_chat_with_no_limit_runs_to_its_end():
    with serving(speaker(1040)) as server:
        (choice,) = server.chat(max_tokens=None).choices
    assert (len(choice.message.content), choice.finish_reason) == (1038, "stop")


def test_under_a_tight_budget_a_turn_reuses_its_cache_and_takes_only_what_it_needs(monkeypatch):
    with serving(speaker(12), cache_memory=8200 * ROW / 1e9) as server:
        seen = watch(monkeypatch, server)
        first = server.chat(max_tokens=5000).choices[0].message
        messages = [*HI, first.model_dump(), {"role": "user", "content": "More"}]
        assert server.chat(max_tokens=5000, messages=messages).usage.prompt_tokens_details.cached_tokens == 12
        assert max(seen)[0] < 300 * ROW
        assert server.chat(max_tokens=2, messages=messages).usage.prompt_tokens_details.cached_tokens == 15
        assert seen[-1][0] == 18 * ROW


def test_the_default_budget_is_the_devices(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (6e9, 24e9))
    assert memory.default_memory(torch.device("cuda")) == 3e9
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 12e9)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 4e9)
    assert memory.default_memory(torch.device("mps")) == 4e9

    def report(status):
        assert ctypes.c_uint32.from_buffer(status).value == ctypes.sizeof(status) == 64
        ctypes.c_uint64.from_buffer(status, 8).value = 6 * 10**9

    windll = SimpleNamespace(kernel32=SimpleNamespace(GlobalMemoryStatusEx=report))
    monkeypatch.setattr(ctypes, "windll", windll, raising=False)
    monkeypatch.setattr(memory, "sys", SimpleNamespace(platform="win32"))
    assert memory.default_memory(torch.device("cpu")) == 2e9


@pytest.mark.parametrize("route", ["completions", "chat/completions"])
def test_a_huge_prompt_holds_up_no_other_request(route, monkeypatch):
    """Its tokenising is kept waiting until a short request has been answered, and then stops early."""
    begun, answered, read, encode = threading.Event(), threading.Event(), [], Tokenizer.encode

    def waiting(self, text, bos=False):
        if "huge" in text:
            read.append(len(text))
            begun.set()
            assert answered.wait(20)
        return encode(self, text, bos)

    monkeypatch.setattr(Tokenizer, "encode", waiting)
    text = "huge " * 390_000
    body = {"prompt": text} if route == "completions" else {"messages": [{"role": "user", "content": text}]}
    with serving(speaker()) as server, ThreadPoolExecutor(1) as pool:
        huge = pool.submit(server.raw, body, route)
        assert begun.wait(20) and server.complete(max_tokens=2).choices[0].text == "aa"
        answered.set()
        status, error = huge.result()
    assert (status, json.loads(error)["error"]["code"]) == (400, "context_length_exceeded")
    assert max(read) <= 10_000 and sum(read) <= 30_000


def test_a_connection_sends_without_delay():
    with listen(ServeConfig(port=0)) as listener, socket.create_connection(listener.getsockname()):
        connection, _ = listener.accept()
        with connection:
            assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_too_many_connections_get_openais_error(monkeypatch):
    monkeypatch.setattr("workshop.serving.app.MOST_CONNECTIONS", 1)
    with serving(speaker()) as server:
        with socket.create_connection(("127.0.0.1", server.port)):
            until(lambda: server.service.connections)
            status, text = server.raw({"prompt": "a"})
            assert (status, json.loads(text)["error"]["type"]) == (503, "server_error")
        until(lambda: not server.service.connections)
        assert server.raw({"prompt": "a"})[0] == 200
