"""A conversation: its messages, and the caches that each turn hands to the next."""

from collections.abc import Callable, Mapping

from config import require
from dataio.bpe import Tokenizer
from dataio.prompts import opening, tokenise_prompt
from support.console import note
from workshop.runtime.completion import Completion
from workshop.runtime.fitting import without_oldest_turns
from workshop.runtime.prefix_cache import PrefixCache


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
        ids = self.encode(messages)
        half = self.context // 2
        if len(ids) + max(1, min(self.answer.cfg.max_new_tokens, half)) <= self.context:
            return messages, ids
        kept = without_oldest_turns(messages, lambda kept: len(self.encode(kept)) <= half)
        ids = self.encode(kept)
        sizes = f"this message makes a prompt of {len(ids):,} tokens and the context holds {self.context:,}"
        require(len(ids) < self.context, f"{sizes}; shorten it, or the system message")
        before, after = (sum(message["role"] == "user" for message in each) for each in (messages, kept))
        if after < before:
            note(f"the context is full, so the oldest {before - after} of {before - 1} turns were dropped")
        return kept, ids

    def clear(self) -> None:
        """Forget all but the system message. The same messages then get the same answers again."""
        self.answer.interrupt()
        self.turns = 0
        self.messages[:] = [message for message in self.messages if message["role"] == "system"]
