"""A conversation: its messages, and the caches that each turn hands to the next."""

from collections.abc import Callable, Mapping

from config import SampleConfig, require
from dataio.bpe import Tokenizer
from dataio.prompts import ChatPrompt, chat_prompt, opening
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
        max_new_tokens: int | None,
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
        # The room to keep for an answer. One with no limit given seldom needs all that it may have.
        usual = max(SampleConfig.max_new_tokens, context // 4) if max_new_tokens is None else context
        self.room = max(1, min(usual, self.answer.cfg.max_new_tokens, context // 2))

    def encode(self, messages: list[dict[str, str]]) -> ChatPrompt:
        return chat_prompt(messages, self.tokenizer, self.template_options or {})

    def send(self, text: str) -> Completion:
        """The answer, which enters `messages` as it is read. An unfinished answer ends here, as they share a cache."""
        require(isinstance(text, str), f"a message must be one text, and not {type(text).__name__}")
        self.answer.interrupt()
        ids = self.encode([*self.messages, {"role": "user", "content": text}])
        whole = len(ids)
        if whole + self.room > self.context:
            # Dropping moves every position, so all must be read again. Freeing half the context keeps that rare.
            ids = without_oldest_turns(ids, self.tokenizer, self.context // 2, self.context)
        self.answer = self.stream(ids, self.turns, prefix=self.prefix)  # each turn has its own random numbers
        if len(ids) < whole:
            self.answer.labels["dropped_tokens"] = whole - len(ids)
        self.answer.message = {"role": "assistant", "content": ""}
        self.messages[:] = [*ids.messages, self.answer.message]
        self.turns += 1
        return self.answer

    def clear(self) -> None:
        """Forget all but the system message. The same messages then get the same answers again."""
        self.answer.interrupt()
        self.turns = 0
        self.messages[:] = [message for message in self.messages if message["role"] == "system"]
