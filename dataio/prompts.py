"""Prompts: reading them from the command line, and making them fit the context."""

import io
import json
import operator
import os
import reprlib
import stat
import sys
from bisect import bisect_left
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from config import DistillConfig, EvalConfig, PromptConfig, UserError, require
from dataio.bpe import Tokenizer
from dataio.chat_template import END_OF_MESSAGE, Messages, options_read, render
from dataio.files import encoding_of, open_text
from dataio.messages import plain
from support.console import note

MAX_PROMPT = 2_000_000  # characters
MAX_TOKENISED = 2_000_000  # bytes of one text or message
MOST_PER_TOKEN = 32  # characters; few tokens are longer
RESERVED = ("self", "source", "messages", "special_tokens")  # the arguments that a template is rendered with


class ChatPrompt(list[int]):
    """The tokens of a conversation, together with the messages and template options that they were made from."""

    messages: Messages
    options: dict[str, object]


def given_prompts(ask: PromptConfig) -> list[str]:
    prompts = [ask.prompt] if isinstance(ask.prompt, str) else list(ask.prompt or ())
    if not ask.prompt_file:
        return prompts
    text = read_prompt(ask.prompt_file)
    return [joined(prompt, text) for prompt in prompts] or [text]


def joined(*texts: str) -> str:
    """A message and the files that go with it."""
    return "\n\n".join(filter(None, texts))


def opens_chat(ask: PromptConfig) -> bool:
    """Only a person is waited for. A script that gives no prompt gets the example's answer."""
    one_answer = ask.num_samples == 1 and not ask.compare
    return ask.chat and one_answer and ask.prompt is ask.prompt_file is None and os.isatty(0) and os.isatty(1)


def note_hints(ask: PromptConfig, tokenizer: Tokenizer) -> None:
    if tokenizer.chat_template and not ask.chat:
        note("hint: this model has a chat template; add --chat to have it answer, and not continue, the prompt")
    # Reading the pipe, even to see whether it holds anything, could wait for ever.
    if ask.prompt_file != "-" and sys.stdin and stat.S_IFMT(os.fstat(0).st_mode) in (stat.S_IFIFO, stat.S_IFREG):
        note("hint: standard input is not read; to take the prompt from it, give --prompt-file -")


def read_standard_input() -> str:
    with open(0, "rb", closefd=False) as stream:
        try:
            return io.TextIOWrapper(stream, encoding_of(stream.peek(4), None)).read(MAX_PROMPT + 1)
        except UnicodeError:
            raise UserError("standard input is not UTF-8 text; convert it to UTF-8") from None


def read_prompt(path: str) -> str:
    if path == "-":
        path, text = "standard input", read_standard_input()
    else:
        with open_text(Path(path).expanduser(), remedy="save it as UTF-8") as stream:
            text = stream.read(MAX_PROMPT + 1)
    require(len(text) <= MAX_PROMPT, f"{path} has over {MAX_PROMPT:,} characters; give a shorter prompt")
    require("\0" not in text, f"{path} is not text; save it as UTF-8")
    return text.removesuffix("\n")  # the one that editors add


def parse_template_options(ask: PromptConfig | EvalConfig | DistillConfig) -> dict[str, object]:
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


def bounded(text: str) -> str:
    """Tokenising takes nearly 200 times a text's size in memory, so only the end of a huge one is kept."""
    try:
        data = text.encode()
    except UnicodeError:
        raise UserError("the prompt holds a lone surrogate, which is no character; read it as UTF-8") from None
    if len(data) > MAX_TOKENISED:
        note(f"warning: a prompt has {len(data):,} bytes; reading only its last {MAX_TOKENISED:,}")
    return data[-MAX_TOKENISED:].decode(errors="ignore")  # the cut may split a character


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
        messages = [{k: bounded(v) if isinstance(v, str) else v for k, v in plain(each).items()} for each in prompt]
        chat = ChatPrompt(tokenizer.encode_chat(messages, **template_options or {}))
        chat.messages, chat.options = messages, dict(template_options or {})
        ids: list[int] = chat
    elif isinstance(prompt, ChatPrompt) and not template_options:
        ids = prompt
    else:
        require(not template_options, "template_options need chat messages as the prompt; leave them out")
        ids = tokenizer.encode(bounded(prompt), bos=True) if isinstance(prompt, str) else token_ids(prompt)
    require(ids, "the prompt is empty, and this model has no start token; give --prompt some text")
    require(min(ids) >= 0 and max(ids) < tokenizer.vocab_size, "the prompt has tokens outside the vocabulary")
    return ids


def translated_prompt(prompt: list[int], source: Tokenizer, tokenizer: Tokenizer) -> list[int]:
    """The same prompt for another model: through that model's own chat template if it can be, and else as text."""
    if isinstance(prompt, ChatPrompt) and tokenizer.chat_template:
        with suppress(UserError):  # some templates refuse a system message
            read = options_read(tokenizer.chat_template)
            return tokenizer.encode_chat(prompt.messages, **{k: v for k, v in prompt.options.items() if k in read})
    return tokenizer.encode(source.decode(prompt), bos=True)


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


def without_oldest_turns(messages: Messages, fits: Callable[[Messages], bool]) -> Messages:
    """With as few whole turns dropped as will make it fit. What precedes the first turn stays, and so does the last."""
    starts = [i for i, message in enumerate(messages) if message.get("role") == "user"] or [0]

    def from_turn(start: int) -> Messages:
        return messages[: starts[0]] + messages[start:]

    return from_turn(starts[bisect_left(starts, True, hi=len(starts) - 1, key=lambda start: fits(from_turn(start)))])


def shortened_chat(prompt: ChatPrompt, tokenizer: Tokenizer, keep: int, context: int) -> list[int]:
    """Old turns go first, and then the beginning of the last user's message. The template's own text always stays."""

    def encoded(messages: Messages) -> list[int]:
        return tokenise_prompt(messages, tokenizer, prompt.options)

    messages = without_oldest_turns(prompt.messages, lambda kept: len(encoded(kept)) <= keep)
    last = max((i for i, message in enumerate(messages) if message.get("role") == "user"), default=len(messages) - 1)
    text = str(messages[last].get("content"))[-MOST_PER_TOKEN * context :]

    def cut_at(start: int) -> list[int]:
        return encoded([*messages[:last], messages[last] | {"content": text[start:]}, *messages[last + 1 :]])

    bare = len(cut_at(len(text)))
    require(
        bare + 1 < context, f"the system message and the chat template fill the context of {context:,}; shorten them"
    )
    keep = max(keep, (bare + context) // 2)  # a long system message still leaves the user half of what is free
    return cut_at(bisect_left(range(len(text)), True, key=lambda start: len(cut_at(start)) <= keep))


def encode_prompt(
    prompt: str | list[Any],
    tokenizer: Tokenizer,
    context: int,
    max_new_tokens: int,
    template_options: Mapping[str, object] | None = None,
) -> list[int]:
    """A prompt that leaves room for a token is never shortened. A longer one keeps its end."""
    ids = tokenise_prompt(prompt, tokenizer, template_options)
    if len(ids) + min(1, max_new_tokens) <= context:
        return ids
    keep = context - max(1, min(max_new_tokens, context // 2))
    if isinstance(ids, ChatPrompt):
        shorter = shortened_chat(ids, tokenizer, keep, context)
        sizes = f"the prompt has {len(ids):,} tokens and the context holds {context:,}"
        note(f"warning: {sizes}; keeping {len(shorter):,}, with the system message and the end of the conversation")
        return shorter
    note(f"warning: the prompt has {len(ids):,} tokens and the context holds {context:,}; keeping its last {keep:,}")
    if ids[0] == tokenizer.bos_id != tokenizer.eos_id:  # a model that always saw its start token is lost without it
        ids[-keep] = ids[0]
    return ids[-keep:]
