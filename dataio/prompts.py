"""From a prompt, which is text, chat messages or token ids, to its tokens."""

import json
import operator
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from config import DistillConfig, EvalConfig, PromptConfig, ServeConfig, UserError, require
from dataio.bpe import Tokenizer
from dataio.chat_template import END_OF_MESSAGE, Messages, render
from dataio.messages import plain
from support.console import note

MAX_TOKENISED = 2_000_000  # bytes of one text or message, as tokenising takes nearly 200 times that in memory
RESERVED = ("self", "source", "messages", "special_tokens")  # the arguments that a template is rendered with


class ChatPrompt(list[int]):
    """The tokens of a conversation, together with the messages and template options that they were made from."""

    messages: Messages
    options: dict[str, object]


def parse_template_options(ask: PromptConfig | EvalConfig | DistillConfig | ServeConfig) -> dict[str, object]:
    """A value is JSON if it can be, and otherwise text. Python's False is meant as false, not as a true string."""
    options = {}
    for name, equals, value in (pair.partition("=") for pair in ask.template_option):
        require(name and equals, "--template-option takes NAME=VALUE, such as enable_thinking=false")
        require(name not in RESERVED, f"--template-option cannot set {name}; leave it out")
        try:
            options[name] = json.loads({"True": "true", "False": "false"}.get(value, value))
        except ValueError:
            options[name] = value
    return options


def opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeError:
        raise UserError("the prompt holds a lone surrogate, which is no character; read it as UTF-8") from None


def bounded(text: str) -> str:
    """Of a huge text to continue, only the end is kept."""
    data = utf8(text)
    if len(data) > MAX_TOKENISED:
        note(f"warning: a prompt has {len(data):,} bytes; reading only its last {MAX_TOKENISED:,}")
    return data[-MAX_TOKENISED:].decode(errors="ignore")  # the cut may split a character


def tokens_left_unread(text: str, tokenizer: Tokenizer) -> int:
    """How many `bounded` cuts off."""
    unread = utf8(text)[:-MAX_TOKENISED].decode(errors="ignore")
    return sum(len(tokenizer.encode(piece)) for piece in pieces(unread))


def pieces(text: str, size: int = 10_000) -> Iterator[str]:
    """For counting the tokens of a long text. Each cut may add a few."""
    return (text[start : start + size] for start in range(0, len(text), size))


def chat_prompt(messages: Messages, tokenizer: Tokenizer, options: Mapping[str, object]) -> ChatPrompt:
    messages = [plain(message) for message in messages]
    for message in messages:
        size = sum(len(utf8(value)) for value in message.values() if isinstance(value, str))
        require(size <= MAX_TOKENISED, f"a message has over {MAX_TOKENISED:,} bytes; shorten it")
    prompt = ChatPrompt(tokenizer.encode_chat(messages, **options))
    prompt.messages = messages
    prompt.options = dict(options)
    return prompt


def token_ids(prompt: Any) -> list[int]:
    """From any sequence of integers, such as an array or a tensor, which may be a batch of one."""
    require(not isinstance(prompt, bytes | bytearray), "the prompt is bytes; decode it to text")
    try:
        return [*map(operator.index, prompt[0] if getattr(prompt, "ndim", 1) == 2 and len(prompt) == 1 else prompt)]
    except TypeError:
        kinds = "one text, one list of chat messages or one sequence of integer token ids"
        raise UserError(f"the prompt is {reprlib.repr(prompt)} but must be {kinds}") from None


def tokenise_prompt(
    prompt: str | list[Any], tokenizer: Tokenizer, template_options: Mapping[str, object] | None = None
) -> list[int]:
    """From text, chat messages or token ids."""
    if isinstance(prompt, list | tuple) and prompt and all(isinstance(message, dict) for message in prompt):
        ids: list[int] = chat_prompt(prompt, tokenizer, template_options or {})
    elif isinstance(prompt, ChatPrompt) and not template_options:
        ids = prompt
    else:
        require(not template_options, "template_options need chat messages as the prompt; leave them out")
        ids = tokenizer.encode(bounded(prompt), bos=True) if isinstance(prompt, str) else token_ids(prompt)
    require(ids, "the prompt is empty, and this model has no start token; give --prompt some text")
    require(min(ids) >= 0 and max(ids) < tokenizer.vocab_size, "the prompt has tokens outside the vocabulary")
    return ids


def current_turn(prompt: list[int], tokenizer: Tokenizer) -> bytes:
    """The end of the prompt that the model takes for its own words, such as a `<think>` from the chat template."""
    if isinstance(prompt, ChatPrompt) and tokenizer.chat_template:
        *earlier, last = prompt.messages
        if last.get("role") != "assistant" and isinstance(last.get("content"), str):
            marked = [*earlier, {**last, "content": last["content"] + END_OF_MESSAGE}]
            text = render(tokenizer.chat_template, marked, tokenizer.named, **prompt.options)
            if END_OF_MESSAGE in text:
                return text.rpartition(END_OF_MESSAGE)[2].encode()
    start = max((i + 1 for i, token in enumerate(prompt) if token in tokenizer.eos_ids), default=0)
    return b"".join(map(tokenizer.spelling, prompt[start:]))
