"""Making a prompt fit the context."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from typing import Any

from config import require
from dataio.bpe import Tokenizer
from dataio.chat_template import Messages
from dataio.prompts import ChatPrompt, tokenise_prompt
from support.console import note

MOST_PER_TOKEN = 32  # characters; few tokens are longer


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
