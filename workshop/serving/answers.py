"""From what the choices write to OpenAI's chunks. An answer that is not streamed is one chunk for each choice."""

import codecs
from typing import Any

from dataio.bpe import Tokenizer
from workshop.runtime.completion import Completion
from workshop.runtime.thoughts import ThoughtSplitter, starts_in_thought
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


class Answer:
    """One choice. Each call of `chunk` gives what is new since the last."""

    def __init__(self, completion: Completion) -> None:
        self.completion = completion
        self.tokenizer = completion.tokenizer
        self.n_chunks = 0
        self.n_tokens = 0
        self.begun = False

    def chunk(self, progress: Progress) -> Json:
        text = "".join(self.completion.chunks[self.n_chunks : progress.n_chunks])
        fields = self.fields(text, range(self.n_tokens, progress.n_tokens), progress)
        self.n_chunks = progress.n_chunks
        self.n_tokens = progress.n_tokens
        self.begun = True
        finish_reason = FINISH_REASONS[self.completion.finish_reason] if progress.finished else None
        return {"index": progress.choice.index, **fields, "finish_reason": finish_reason}

    def fields(self, text: str, tokens: range, progress: Progress) -> Json:
        raise NotImplementedError


class TextAnswer(Answer):
    def __init__(self, completion: Completion, echoed: str | None) -> None:
        super().__init__(completion)
        self.echoed = echoed
        self.offset = 0  # characters before the next token
        self.utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def fields(self, text: str, tokens: range, progress: Progress) -> Json:
        completion = self.completion
        scored: list[tuple[int, Any, Any]] = []  # each token, its log-probability, and the likeliest with theirs
        if self.echoed is not None and not self.begun:
            text = self.echoed + text
            if scores := completion.prompt_scores:
                scored += zip(completion.prompt_ids, scores.logprobs, scores.top, strict=True)
        if not (scores := completion.scores):
            return {"text": text, "logprobs": None}
        scored += [(completion.ids[i], scores.logprobs[i], scores.top[i]) for i in tokens]
        logprobs: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprob, top in scored:
            logprobs["tokens"].append(token_text(token, self.tokenizer))
            logprobs["text_offset"].append(self.offset)
            self.offset += len(self.utf8.decode(self.tokenizer.visible(token)))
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
    def __init__(self, completion: Completion) -> None:
        super().__init__(completion)
        thinking = starts_in_thought(completion.prompt_ids, completion.cfg, self.tokenizer)
        self.splitter = ThoughtSplitter(completion.cfg, thinking)

    def fields(self, text: str, tokens: range, progress: Progress) -> Json:
        reasoning, content = self.splitter.split(text, progress.finished)
        message: Json = {} if self.begun else {"role": "assistant", "content": ""}
        if content:
            message["content"] = content
        if reasoning:
            message["reasoning_content"] = reasoning
        if not progress.choice.streams:
            return {"message": message | {"refusal": None}, "logprobs": self.logprobs(tokens, progress)}
        return {"delta": message, "logprobs": self.logprobs(tokens, progress)}

    def logprobs(self, tokens: range, progress: Progress) -> Json | None:
        if not (scores := self.completion.scores):
            return None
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
