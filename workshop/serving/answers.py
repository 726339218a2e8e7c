"""From what the choices write to OpenAI's chunks. An answer that is not streamed is one chunk for each choice."""

import secrets
from bisect import bisect_left
from typing import Any

from dataio.bpe import Tokenizer
from workshop.runtime.completion import Completion
from workshop.serving.echo import Echo
from workshop.serving.tool_format import Call, CallSplitter
from workshop.serving.worker import Progress

Json = dict[str, Any]
FINISH_REASONS = {"eos": "stop", "stop": "stop", "length": "length", "context": "length"}
IMPOSSIBLE = -9999.0  # JSON has no infinity


def token_text(token: int, tokenizer: Tokenizer) -> str:
    spelt = tokenizer.spelling(token)
    try:
        return spelt.decode()
    except UnicodeDecodeError:  # part of a character
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)


def usage(completions: list[Completion], n: int) -> Json:
    """The `n` choices of a prompt count it once."""
    firsts = completions[::n]
    prompt_tokens = sum(len(completion.prompt_ids) for completion in firsts)
    tokens = sum(len(completion.ids) for completion in completions)
    rounds = [each for completion in completions for each in completion.rounds]
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": tokens,
        "total_tokens": prompt_tokens + tokens,
        "prompt_tokens_details": {"cached_tokens": sum(int(each.labels["cached_tokens"]) for each in firsts)},
        "completion_tokens_details": {
            "accepted_prediction_tokens": sum(accepted for _, _, accepted in rounds),
            "rejected_prediction_tokens": sum(drafted - accepted for _, drafted, accepted in rounds),
        },
    }


def role_chunk(index: int) -> Json:
    """Opens a chat's choice in a stream. OpenAI's client would count any log-probability in it twice."""
    return {"index": index, "delta": {"role": "assistant"}, "logprobs": None, "finish_reason": None}


class Answer:
    """One choice. Each call of `chunk` gives what is new since the last."""

    def __init__(self, completion: Completion) -> None:
        self.completion = completion
        self.tokenizer = completion.tokenizer
        self.n_chunks = 0
        self.n_tokens = 0  # whose log-probabilities have been sent
        self.begun = False

    def chunk(self, progress: Progress) -> Json:
        text = "".join(self.completion.chunks[self.n_chunks : progress.n_chunks])
        fields = self.fields(text, progress)
        self.n_chunks = progress.n_chunks
        self.begun = True
        finish_reason = self.finish_reason() if progress.finished else None
        return {"index": progress.choice.index, **fields, "finish_reason": finish_reason}

    def finish_reason(self) -> str:
        return FINISH_REASONS[self.completion.finish_reason]

    def fields(self, text: str, progress: Progress) -> Json:
        raise NotImplementedError

    def tokens_up_to(self, end: int) -> range:
        tokens = range(self.n_tokens, end)
        self.n_tokens = end
        return tokens


class TextAnswer(Answer):
    def __init__(self, completion: Completion, echo: Echo | None) -> None:
        super().__init__(completion)
        self.echo = echo or Echo("", [])
        self.written = 0  # characters sent, after the echo

    def fields(self, text: str, progress: Progress) -> Json:
        completion = self.completion
        self.written += len(text)
        scored: list[tuple[int, int, Any, Any]] = []  # each token, its offset, its log-probability, and the likeliest
        if not self.begun:
            text = self.echo.text + text
            if scores := completion.prompt_scores:
                scored += zip(completion.prompt_ids, self.echo.starts, scores.logprobs, scores.top, strict=True)
        if not (scores := completion.scores):
            return {"text": text, "logprobs": None}

        # A token waits for its text, which a stop string may yet cut off. The end token has none.
        starts = completion.speller.starts
        end = progress.n_tokens if progress.finished else bisect_left(starts, self.written, hi=progress.n_tokens)
        for i in self.tokens_up_to(end):
            start = min(starts[i], self.written) if i < len(starts) else self.written
            scored.append((completion.ids[i], len(self.echo.text) + start, scores.logprobs[i], scores.top[i]))
        logprobs: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, offset, logprob, top in scored:
            logprobs["tokens"].append(token_text(token, self.tokenizer))
            logprobs["text_offset"].append(offset)
            logprobs["token_logprobs"].append(None if logprob is None else max(logprob, IMPOSSIBLE))
            logprobs["top_logprobs"].append(None if top is None else self.by_text([*top, (token, logprob)]))
        return {"text": text, "logprobs": logprobs}

    def by_text(self, scored: list[tuple[int, Any]]) -> dict[str, float]:
        """Two tokens may have the same text, and then the likelier stands for it."""
        texts: dict[str, float] = {}
        for token, logprob in scored:
            texts.setdefault(token_text(token, self.tokenizer), max(logprob, IMPOSSIBLE))
        return texts


class ChatAnswer(Answer):
    def __init__(self, completion: Completion, has_tools: bool) -> None:
        super().__init__(completion)
        self.n_thoughts = 0
        self.splitter = CallSplitter() if has_tools else None
        self.n_calls = 0
        self.has_content = False

    def finish_reason(self) -> str:
        reason = super().finish_reason()
        return "tool_calls" if self.n_calls and reason == "stop" else reason

    def fields(self, text: str, progress: Progress) -> Json:
        message: Json = {}
        if self.splitter:
            text, calls = self.splitter.split(text, progress.finished and self.completion.finish_reason == "eos")
            if calls:
                message["tool_calls"] = [self.next_call(call, progress.choice.streams) for call in calls]
        is_empty = progress.finished and not self.has_content and not self.n_calls  # calls alone have null for content
        if text or is_empty:
            message["content"] = text
            self.has_content = True
        if reasoning := "".join(self.completion.thoughts[self.n_thoughts : progress.n_thoughts]):
            message["reasoning_content"] = reasoning
        self.n_thoughts = progress.n_thoughts
        if not progress.choice.streams:
            message = {"role": "assistant", "content": None, **message, "refusal": None}
        return {"delta" if progress.choice.streams else "message": message, "logprobs": self.logprobs(progress)}

    def next_call(self, call: Call, streams: bool) -> Json:
        index = {"index": self.n_calls} if streams else {}
        self.n_calls += 1
        return index | {"id": "call_" + secrets.token_hex(12), "type": "function", "function": call._asdict()}

    def logprobs(self, progress: Progress) -> Json | None:
        if not (scores := self.completion.scores):
            return None
        tokens = self.tokens_up_to(progress.n_tokens)
        if progress.finished and self.completion.finish_reason == "eos":  # the end token is no part of the message
            tokens = tokens[:-1]
        content = []
        for i in tokens:
            top = [self.entry(*pair) for pair in scores.top[i] or ()]
            content.append(self.entry(self.completion.ids[i], scores.logprobs[i]) | {"top_logprobs": top})
        return {"content": content, "refusal": None}

    def entry(self, token: int, logprob: Any) -> Json:
        spelt = list(self.tokenizer.spelling(token))
        return {"token": token_text(token, self.tokenizer), "logprob": max(logprob, IMPOSSIBLE), "bytes": spelt}
