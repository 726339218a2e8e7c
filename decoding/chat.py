"""A conversation, in Python and on a terminal."""

import re
import sys
from bisect import bisect_left
from collections.abc import Callable, Mapping

from config import UserError, require
from dataio.bpe import Tokenizer
from dataio.prompts import opening, tokenise_prompt
from decoding.completion import Completion
from decoding.display import summary
from decoding.prefix_cache import PrefixCache
from support.console import note

KEYS = "Ctrl-C stops an answer, /clear starts a new conversation, and Ctrl-D leaves"


class Chat:
    """Made by `Generator.chat`. `messages` is the conversation so far, and may be edited between turns."""

    def __init__(
        self,
        stream: Callable[..., Completion],
        tokenizer: Tokenizer,
        context: int,
        prefix: PrefixCache,
        system: str | None,
        template_options: Mapping[str, object] | None,
    ) -> None:
        self.stream = stream
        self.tokenizer = tokenizer
        self.context = context
        self.prefix = prefix
        self.messages = opening(system)
        self.template_options = template_options
        self.turns = 0
        # A request that is never run finds a bad option now, and loads the drafter.
        self.answer = stream(self.encode([*self.messages, {"role": "user", "content": ""}]), 1, trace=False)

    def encode(self, messages: list[dict[str, str]]) -> list[int]:
        return tokenise_prompt(messages, self.tokenizer, self.template_options)

    def send(self, text: str) -> Completion:
        """The answer, which enters `messages` as it is read. An unfinished answer ends here, as they share a cache."""
        require(isinstance(text, str), f"a message must be one text, and not {type(text).__name__}")
        self.answer.interrupt()
        messages, ids = self.fitted([*self.messages, {"role": "user", "content": text}])
        self.answer = self.stream(ids, self.turns, prefix=self.prefix)  # each turn has its own random numbers
        self.answer.message = {"role": "assistant", "content": ""}
        self.messages[:] = [*messages, self.answer.message]
        self.turns += 1
        return self.answer

    def fitted(self, messages: list[dict[str, str]]) -> tuple[list[dict[str, str]], list[int]]:
        """Without the oldest turns, if there is no room for the answer.

        Dropping moves every position, so all must be read again. Freeing half the context keeps that rare.
        """
        ids, half = self.encode(messages), self.context // 2
        if len(ids) + max(1, min(self.answer.cfg.max_new_tokens, half)) <= self.context:
            return messages, ids
        starts = [i for i, message in enumerate(messages) if message["role"] == "user"]
        choices = [messages[: starts[0]] + messages[start:] for start in starts]
        dropped = bisect_left(choices[:-1], True, key=lambda kept: len(self.encode(kept)) <= half)
        ids = self.encode(choices[dropped])
        sizes = f"this message makes a prompt of {len(ids):,} tokens and the context holds {self.context:,}"
        require(len(ids) < self.context, f"{sizes}; shorten it, or the system message")
        if dropped:
            note(f"the context is full, so the oldest {dropped} of {len(starts) - 1} turns were dropped")
        return choices[dropped], ids

    def clear(self) -> None:
        """Forget all but the system message."""
        self.messages[:] = [message for message in self.messages if message["role"] == "system"]


def converse(chat: Chat, output: Callable[[Completion], None]) -> None:
    if sys.platform != "win32":  # whose console edits lines by itself
        import readline  # which gives `input` its editing and history

        readline.parse_and_bind("set enable-bracketed-paste on")  # so that pasted lines are one message
    note(KEYS)
    while True:
        try:
            line = input(">>> ").encode(errors="surrogateescape").decode()
            if line.strip() == "/clear":
                chat.clear()
                note("the conversation is cleared")
            elif line.strip():
                require(not re.fullmatch(r"/[a-z?]+", line.strip()), f"{line.strip()} is no command; {KEYS}")
                take_turn(chat, line, output)
        except KeyboardInterrupt:
            note("")
        except UnicodeError:
            note("error: that line is not UTF-8 text; set the terminal to UTF-8")
        except UserError as error:
            note(f"error: {error}")
        except EOFError:
            return note("")


def take_turn(chat: Chat, line: str, output: Callable[[Completion], None]) -> None:
    answer = chat.send(line)
    try:
        output(answer)
    except KeyboardInterrupt:
        answer.interrupt()
        output(answer)  # which ends the line, or gives the JSON of what there is
        if not answer.chunks:  # the message is taken back, as a model would imitate an empty answer
            del chat.messages[-2:]
    meta = answer.meta
    note(summary(meta).splitlines()[0])
    if "warning" in meta:
        note(f"warning: {meta['warning']}")
