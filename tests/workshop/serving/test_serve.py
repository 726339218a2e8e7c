"""A real server on a free port of this machine, with OpenAI's own client."""

import copy
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import serve
from config import SampleConfig, ServeConfig, SpecConfig, UserError
from dataio.chat_template import CHAT_TEMPLATE
from workshop.runtime.thoughts import ThoughtSplitter
from workshop.serving.command import KEY_VARIABLE, listen

from helpers.common import ODD, ROOT, byte_tokenizer, generator_for, random_model, reciting

pytest.importorskip("fastapi")
openai = pytest.importorskip("openai")

from workshop.serving import worker
from workshop.serving.app import (
    MOST_BODY,
    Service,
    new_server,
)

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions
HI = [{"role": "user", "content": "Hi"}]
ENDLESS = {"model": "m", "prompt": "a", "max_tokens": 10**6, "extra_body": {"ignore_eos": True}}


def chat_tokenizer(template=CHAT_TEMPLATE):
    tokenizer = copy.copy(byte_tokenizer())
    tokenizer.chat_template = template
    return tokenizer


class Running:
    def __init__(self, service, port):
        self.generator, self.worker, self.port = service.generator, service.worker, port
        self.client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="secret", max_retries=0, timeout=60)

    def send(self, body, route="completions", method="POST", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        connection.request(method, f"/v1/{route}", data, {"Content-Type": "application/json"} | headers)
        return connection

    def raw(self, *arguments, **headers):
        response = self.send(*arguments, **headers).getresponse()
        return response.status, response.read().decode()

    def complete(self, **options):
        return self.client.completions.create(**{"model": "m", "prompt": "abc"} | options)

    def chat(self, **options):
        return self.client.chat.completions.create(**{"model": "m", "messages": HI, "max_tokens": 8} | options)

    def solo(self, prompt="abc", sample=0, **options):
        return self.generator.stream(prompt, sample, **{"max_new_tokens": 16} | options).finish()


@contextmanager
def serving(generator=None, flags=None, spec=None, **options):
    model = random_model(ODD, vocab_size=257, max_seq_len=options.pop("context", 200))
    generator = generator or generator_for(model, chat_tokenizer())
    service = Service(generator, "tiny", ServeConfig(**options), flags or {}, spec or SpecConfig(), is_local=True)
    server = new_server(service)
    with listen(ServeConfig(port=0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield Running(service, listener.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def server():
    with serving() as running:
        yield running


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


# ---- Answers -----------------------------------------------------------------------------------


def test_the_model_is_listed(server):
    assert [model.id for model in server.client.models.list()] == ["tiny"] == [server.client.models.retrieve("tiny").id]
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("other")


def test_a_completion_is_its_solo_run_streamed_or_not(server):
    sampling = {"seed": 5, "temperature": 1.2, "top_p": 0.9, "frequency_penalty": 0.5, "presence_penalty": -0.5}
    options = sampling | {"n": 2, "prompt": ["abc", "de"], "extra_body": {"top_k": 9}}
    solos = [server.solo(prompt, sample, top_k=9, **sampling) for prompt in ("abc", "de") for sample in (0, 1)]
    whole = server.complete(**options)
    assert [choice.text for choice in whole.choices] == [meta["text"] for meta in solos] and whole.model == "tiny"
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (7, sum(meta["tokens"] for meta in solos))
    texts = [""] * 4
    for chunk in server.complete(**options, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [meta["text"] for meta in solos]
    assert (
        server.complete(prompt=solos[0]["prompt_ids"], extra_body={"top_k": 9}, **sampling).choices[0].text == texts[0]
    )


def test_concurrent_requests_share_no_random_numbers(server):
    with ThreadPoolExecutor(3) as pool:
        texts = list(pool.map(lambda seed: server.complete(seed=seed).choices[0].text, [7, None, None]))
    assert texts[0] == server.solo(seed=7)["text"] and len(set(texts)) == 3


def test_the_framing_of_a_stream(server):
    body = {
        "messages": HI,
        "max_tokens": 2,
        "stream": True,
        "stream_options": {"include_usage": True},
        "ignore_eos": True,
    }
    status, text = server.raw(body, "chat/completions")
    *events, done, end = text.split("\n\n")
    *chunks, last = (json.loads(event.removeprefix("data: ")) for event in events)
    assert (status, done, end) == (200, "data: [DONE]", "")
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None, "length"]
    assert [chunk["choices"][0]["delta"].get("role") for chunk in chunks] == ["assistant", None]
    assert [chunk["usage"] for chunk in chunks] == [None] * 2 and last["choices"] == []
    assert last["usage"]["completion_tokens"] == 2 and len({chunk["id"] for chunk in (*chunks, last)}) == 1
    assert last["object"] == "chat.completion.chunk"


def test_limits_stops_roles_and_parts_are_obeyed(server):
    messages = [{"role": "system", "content": "Be brief."}, *HI]
    solo = server.solo(messages, seed=1, max_new_tokens=30, ignore_eos=True)
    parts = [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}]
    options = {
        "messages": [{"role": "developer", "content": parts}, *HI],
        "seed": 1,
        "extra_body": {"ignore_eos": True},
    }
    whole = server.chat(**options, max_tokens=None, max_completion_tokens=30).choices[0]
    assert (whole.message.content, whole.finish_reason) == (solo["text"], "length")
    stop = next(char for char in solo["text"][3:] if char.isalnum())
    stopped = server.chat(**options, max_tokens=30, stop=stop).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (solo["text"].partition(stop)[0], "stop")


def test_echo_with_no_new_token_scores_the_prompt(server):
    prompt = [0, *byte_tokenizer().encode("ab雨c")]
    (choice,) = server.complete(prompt=prompt, echo=True, max_tokens=0, logprobs=2).choices
    expected = server.generator.target_model(torch.tensor([prompt]))[0].log_softmax(-1)
    scores = choice.logprobs
    assert (choice.text, choice.finish_reason, scores.token_logprobs[0], scores.top_logprobs[0]) == (
        "ab雨c",
        "length",
        None,
        None,
    )
    assert scores.token_logprobs[1:] == pytest.approx(expected[range(6), prompt[1:]].tolist(), abs=1e-4)
    assert list(scores.top_logprobs[1].values())[:2] == pytest.approx(expected[0].topk(2).values.tolist(), abs=1e-4)
    assert scores.tokens[1:4] == ["a", "b", r"bytes:\xe9"] and scores.text_offset == [0, 0, 1, 2, 2, 2, 3]
    again = (
        server.complete(prompt=prompt, echo=True, max_tokens=1, logprobs=2).choices[0].logprobs
    )  # with rows to reuse
    assert again.token_logprobs[:-1] == scores.token_logprobs


def test_a_chats_log_probabilities_streamed_or_not(server):
    solo = server.solo(HI, seed=2, max_new_tokens=8, logprobs=3)
    options = {"seed": 2, "logprobs": True, "top_logprobs": 3}
    streamed = [each for chunk in server.chat(**options, stream=True) for each in chunk.choices[0].logprobs.content]
    for entries in (server.chat(**options).choices[0].logprobs.content, streamed):
        assert [each.logprob for each in entries] == pytest.approx(solo["logprobs"], abs=1e-4)
        assert [each.bytes for each in entries] == [list(byte_tokenizer().spelling(token)) for token in solo["ids"]]
        assert [top.logprob for top in entries[0].top_logprobs] == pytest.approx(
            [x for _, x in solo["top_logprobs"][0]], abs=1e-4
        )


def test_a_conversation_reuses_its_prefix_and_usage_counts_the_drafts():
    with serving(spec=SpecConfig(draft_length=2), flags={"top_k": 3}) as server:
        first = server.chat(seed=1)
        server.complete(prompt="something else in between")
        messages = [*HI, first.choices[0].message.model_dump(), {"role": "user", "content": "More"}]
        second = server.chat(seed=1, messages=messages)
        solo = server.solo(messages, seed=1, max_new_tokens=8, draft_length=2, top_k=3)
    assert second.choices[0].message.content == solo["text"]
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
    drafts = second.usage.completion_tokens_details
    assert drafts.accepted_prediction_tokens == solo["accepted"]
    assert drafts.accepted_prediction_tokens + drafts.rejected_prediction_tokens == solo["drafted"] > 0


def test_the_last_message_can_be_continued(server):
    messages = [*HI, {"role": "assistant", "content": "Hel"}]
    prompt = chat_tokenizer().encode_chat(HI) + byte_tokenizer().encode("Hel")
    answer = server.chat(messages=messages, seed=3, extra_body={"continue_final_message": True})
    assert answer.choices[0].message.content == server.solo(prompt, seed=3, max_new_tokens=8)["text"]
    assert server.solo(messages, continue_final_message=True)["prompt_ids"] == prompt


THINKING_TEMPLATE = "{{ messages[-1].content }}{% if opens %}<think>{% endif %}"


@pytest.mark.parametrize(
    ("script", "options", "reasoning", "content", "finish_reason"),
    [
        ("<think>\nHm.\n</think>\n\nYes.", {}, "Hm.", "Yes.", "stop"),
        ("<thin air", {}, None, "<thin air", "stop"),
        ("Hmmmmm", {"chat_template_kwargs": {"opens": True}, "max_tokens": 4}, "Hmmm", "", "length"),
        ("Hm12345678Yes", {"chat_template_kwargs": {"opens": True}, "think_budget": 2}, "Hm", "Yes", "stop"),
    ],
)
def test_reasoning_comes_apart_from_the_answer(script, options, reasoning, content, finish_reason):
    n_prompt = 9 if "chat_template_kwargs" in options else 2
    model = reciting([0] * (n_prompt - 1) + [*byte_tokenizer().encode(script), 0], 257)
    with serving(generator_for(model, chat_tokenizer(THINKING_TEMPLATE))) as server:
        (whole,) = server.chat(max_tokens=99, extra_body=options).choices
        deltas = [chunk.choices[0].delta for chunk in server.chat(max_tokens=99, extra_body=options, stream=True)]
    message = whole.message
    assert (getattr(message, "reasoning_content", None), message.content, whole.finish_reason) == (
        reasoning,
        content,
        finish_reason,
    )
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == (reasoning or "")
    assert "".join(delta.content or "" for delta in deltas) == content


def test_reasoning_is_split_alike_however_the_text_is_cut():
    hypothesis = pytest.importorskip("hypothesis")
    pieces = hypothesis.strategies.sampled_from(["<think>", "</think>", "<", "/think", ">", "\n", " ", "a", "雨"])

    @hypothesis.settings(max_examples=300, derandomize=True, deadline=None, database=None)
    @hypothesis.given(hypothesis.strategies.lists(pieces), hypothesis.strategies.booleans())
    def check(parts, thinking):
        text, splitter = "".join(parts), ThoughtSplitter(SampleConfig(), thinking)
        split = [splitter.split(char, False) for char in text] + [splitter.split("", True)]
        assert tuple(map("".join, zip(*split, strict=True))) == ThoughtSplitter(SampleConfig(), thinking).split(
            text, True
        )

    check()


# ---- Refusals ----------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"logit_bias": {"5": 9}}, "logit_bias"),
        (
            {"messages": [{"role": "user", "content": [{"type": "text", "text": "a", "x": 1}]}]},
            "messages.0.content.0.x",
        ),
        ({"draft": "mine.py"}, "draft"),
        ({"verify": "mine.py"}, "verify"),
        ({"temperature": 2.5}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"n": 17}, "n"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"stop": ["a", ""]}, "stop"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"min_tokens": 9, "max_tokens": 2}, "min_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "1"}]}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "messages"),
        ({"messages": [HI[0] | {"tool_calls": [{}]}]}, "messages.0.tool_calls"),
        ({"chat_template_kwargs": {"messages": 1}}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"unread": 1}}, "messages"),
        ({"continue_final_message": True}, "messages"),
    ],
)
def test_what_cannot_be_obeyed_gets_a_400_that_names_it(fields, param, server):
    with pytest.raises(openai.BadRequestError) as refusal:
        server.chat(extra_body=fields)
    assert refusal.value.param == param and param in refusal.value.body["message"]
    assert refusal.value.type == "invalid_request_error"


def test_a_value_that_asks_for_nothing_is_no_error(server):
    nothing = {"tools": [], "response_format": {"type": "text"}, "logit_bias": None, "store": False, "user": "me"}
    assert server.chat(extra_body=nothing | {"tool_choice": "none", "top_p": 0, "seed": -1}).choices


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"{", 400),
        (b"[]", 400),
        (b"\xff", 400),
        (b"[" * 9999, 400),
        (b'{"prompt": "a", "temperature": NaN}', 400),
        (b'{"prompt": "\\ud800"}', 400),
        (b'{"prompt": []}', 400),
        (b'{"prompt": [257]}', 400),
        (b'{"prompt": [1, "a"]}', 400),
        (json.dumps({"prompt": ["a"] * 65}).encode(), 400),
        (b" " * (MOST_BODY + 1), 413),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_body_gets_openais_error(body, status, server):
    found, text = server.raw(body)
    assert found == status and set(json.loads(text)["error"]) == {"message", "type", "param", "code"}


def test_other_routes_and_content_types_get_openais_error(server):
    assert server.raw({}, "embeddings")[0] == 404 and "message" in json.loads(server.raw({}, "models")[1])["error"]
    assert server.raw({"prompt": "a"}, **{"Content-Type": "text/plain"})[0] == 415


def test_a_prompt_beyond_the_context_is_not_cut(server):
    assert server.complete(prompt=[1] * 199, max_tokens=9, extra_body={"ignore_eos": True}).usage.completion_tokens == 1
    assert server.complete(prompt=[1] * 200, max_tokens=0, echo=True, logprobs=0).usage.prompt_tokens == 200
    with pytest.raises(openai.BadRequestError) as refusal:
        server.complete(prompt=[1] * 200)
    assert refusal.value.code == "context_length_exceeded"


def test_a_model_with_no_template_says_which_route_to_use():
    with serving(generator_for(random_model(ODD, vocab_size=257), byte_tokenizer())) as server:
        pytest.raises(openai.BadRequestError, server.chat).match("use /v1/completions")


def test_hosts_and_keys(monkeypatch):
    with serving(api_key="secret") as server:
        key = {"Authorization": "Bearer secret"}
        assert server.client.models.list().data and server.raw({"prompt": "a"}, Host="localhost:1", **key)[0] == 200
        for host in ("example.invalid", "localhost.example.invalid:80", "127.0.0.1.example.invalid"):
            assert server.raw({"prompt": "a"}, Host=host, **key)[0] == 403
        for wrong in (
            {},
            {"Authorization": "Bearer secre"},
            {"Authorization": "Bearer é"},
            {"Authorization": "secret"},
        ):
            assert server.raw(b"", "models", "GET", **wrong)[0] == 401
        with pytest.raises(UserError, match="choose another --host or --port"):
            serve.main(["--port", str(server.port)])
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: sys.exit("it would have listened"))
    with pytest.raises(UserError, match="give --api-key"):
        serve.main(["--host", "0.0.0.0"])
    monkeypatch.setenv(KEY_VARIABLE, "secret")
    with pytest.raises(SystemExit, match="would have listened"):
        serve.main(["--host", "0.0.0.0"])


# ---- Load and accidents ------------------------------------------------------------------------


def test_a_client_that_hangs_up_stops_its_work_whether_it_runs_or_waits(monkeypatch):
    monkeypatch.setattr(worker, "MOST_WAITING", 2)
    body = {"prompt": "a", "max_tokens": 10**6, "ignore_eos": True}
    with serving(parallel=1, context=10**5) as server:
        stream = server.complete(**ENDLESS, stream=True)
        next(stream)
        waiting = [server.send(body), server.send(body | {"stream": True})]
        until(lambda: len(server.worker.waiting) == 2)
        with pytest.raises(openai.RateLimitError):
            server.complete()
        (running,), queued = server.worker.running, list(server.worker.waiting)
        for connection in waiting:
            connection.close()
        until(lambda: all(choice.cancelled for choice in queued))
        stream.close()
        assert server.complete(seed=1).choices[0].text == server.solo(seed=1)["text"]
        assert running.completion.finish_reason == "interrupted" and not any(choice.completion for choice in queued)


def test_all_caches_stay_within_their_memory(monkeypatch):
    per_token = 4 * ODD.n_layers * (ODD.kv_rank + ODD.rope_dim)
    with serving(cache_memory=(100.5 * per_token) / 1e9) as server:
        pool, held, step = server.worker.pool, [], server.worker.scheduler.step
        monkeypatch.setattr(
            server.worker.scheduler, "step", lambda: held.append(pool.rows(True) + pool.rows(False)) or step()
        )
        answer = server.complete(prompt=[f"{letter}bc" for letter in "abcdefgh"], seed=1, max_tokens=20)
        assert answer.choices[7].text == server.solo("hbc", seed=1, max_new_tokens=20)["text"] and max(held) == 96
        pytest.raises(openai.BadRequestError, server.complete, max_tokens=99).match("--cache-memory")


def test_a_failing_request_gets_an_error_and_harms_no_other(capsys):
    model = reciting([5], 257)
    honest = model.table
    model.table = lambda tokens: 1 / 0 if tokens[0] == 7 and len(tokens) > 2 else honest(tokens)
    with serving(generator_for(model, byte_tokenizer())) as server:
        good = server.complete(max_tokens=200, stream=True)
        pytest.raises(openai.InternalServerError, server.complete, prompt=[7]).match("log has the cause")
        pytest.raises(openai.APIError, list, server.complete(prompt=[7], stream=True))
        assert len("".join(chunk.choices[0].text for chunk in good)) == 200
    assert "a request failed: ZeroDivisionError" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_with_no_flags_it_serves_the_bundled_model_and_sigterm_ends_it_cleanly():
    pytest.importorskip("numba")
    command = [sys.executable, ROOT / "serve.py", "--port", "0", "--device", "cpu"]
    env = os.environ | {"OMP_NUM_THREADS": "1", KEY_VARIABLE: ""}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env, cwd=Path.cwd()) as process:
        try:
            url = next(line.split()[-1] for line in process.stderr if line.startswith("serving at"))
            client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)
            assert url.startswith("http://127.0.0.1:") and client.models.list().data[0].id == "bundled"
            stream = client.completions.create(**ENDLESS | {"prompt": ["a"] * 4}, n=16, stream=True)
            next(stream)
            process.send_signal(signal.SIGTERM)
            pytest.raises(openai.APIError, list, stream).match("shutting down")
            assert process.wait(20) == 143 and process.stderr.read() == "\nterminated\n"
        finally:
            process.kill()
