"""The server's answers, refusals and accidents."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import serve
from config import SampleConfig, SpecConfig, UserError
from workshop.runtime.thoughts import ThoughtSplitter
from workshop.serving.command import KEY_VARIABLE

from helpers.common import ODD, ROOT, byte_tokenizer, generator_for, random_model, reciting
from helpers.server import HI, chat_tokenizer, openai, serving, until

# isort: split
from workshop.serving import worker
from workshop.serving.app import MOST_BODY

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions
ENDLESS = {"model": "m", "prompt": "a", "max_tokens": 10**6, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def server():
    with serving() as running:
        yield running


# ---- Answers -----------------------------------------------------------------------------------


def test_the_model_is_listed(server):
    assert [model.id for model in server.client.models.list()] == ["tiny"] == [server.client.models.retrieve("tiny").id]
    assert (
        server.client.models.list().data[0].max_model_len == server.client.models.retrieve("tiny").context_length == 200
    )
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
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None, None, "length"]
    assert chunks[0]["choices"][0]["delta"] == {"role": "assistant"}
    assert [chunk["choices"][0]["delta"].get("role") for chunk in chunks[1:]] == [None, None]
    assert [chunk["usage"] for chunk in chunks] == [None] * 3 and last["choices"] == []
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
    with server.client.chat.completions.stream(model="m", messages=HI, max_tokens=8, n=2, **options) as stream:
        stream.until_done()
        streamed, second = (choice.logprobs.content for choice in stream.current_completion_snapshot.choices)
    assert [each.token for each in second] == [
        each.token for each in server.chat(**options, n=2).choices[1].logprobs.content
    ]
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
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"functions": [{"name": "f"}]}, "functions"),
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
        ({"best_of": 3, "n": 2}, "best_of"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"min_tokens": 9, "max_tokens": 2}, "min_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "1"}]}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "messages"),
        ({"messages": [HI[0] | {"function_call": {"name": "f"}}]}, "messages.0.function_call"),
        ({"messages": [{"role": "user"}]}, "messages"),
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
    harmless = {"store": True, "prompt_cache_retention": "24h", "n": 2, "extra_body": {"best_of": 2}}
    harmless |= {"messages": [HI[0] | {"name": "Ann"}], "stream_options": {"include_obfuscation": True}}
    assert {chunk.choices[0].index for chunk in server.chat(**harmless, stream=True)} == {0, 1}


def test_a_long_list_of_stops(server):
    text = server.complete(seed=1).choices[0].text
    stop = next(char for char in text[2:] if char.isalnum())
    stops = [f"never {number}" for number in range(63)] + [stop]
    assert server.complete(seed=1, stop=stops).choices[0].text == text.partition(stop)[0]
    pytest.raises(openai.BadRequestError, server.complete, stop=[*stops, "more"]).match("at most 64 items")
    pytest.raises(openai.BadRequestError, server.complete, stop="a" * 201).match("at most 200 characters")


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


def test_hosts_and_keys(server, monkeypatch):
    assert server.raw({"prompt": "a"}, Host="localhost:1")[0] == 200
    for host in ("example.invalid", "localhost.example.invalid:80", "127.0.0.1.example.invalid"):
        status, text = server.raw({"prompt": "a"}, Host=host)
        assert status == 403 and "--api-key" in text
    with serving(api_key="secret") as server:
        key = {"Authorization": "Bearer secret"}
        assert server.client.models.list().data and server.raw({"prompt": "a"}, Host="example.invalid", **key)[0] == 200
        assert server.raw({"prompt": "a"}, Host="example.invalid")[0] == 401
        assert server.raw(b"", "/health", "GET") == (200, '{"status":"ok"}')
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
