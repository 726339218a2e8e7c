"""Where tokens become text. Both loops feed this one token at a time, and it alone decides to stop."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from config import SampleConfig
from dataio.bpe import Tokenizer
from decoding.thinking import closing_tag
from workshop.grammars.compiling import Grammar
from workshop.runtime.record import Record
from workshop.runtime.scores import Scores
from workshop.runtime.speller import Speller
from workshop.runtime.thoughts import ThoughtSplitter, idle_controls

CUT_BY = {"length": "--max-new-tokens", "context": "the end of the context", "stop": "a stop string"}


class Completion:
    """Iterate over it for the text as it comes. After that, `meta` has the result and its statistics."""

    def __init__(
        self,
        prompt_ids: list[int],
        limit: int,
        cfg: SampleConfig,
        tokenizer: Tokenizer,
        grammar: Grammar | None = None,
        **labels: str | int,
    ) -> None:
        self.prompt_ids = prompt_ids
        self.limit = limit
        self.cfg = cfg
        self.tokenizer = tokenizer
        self.grammar = grammar
        self.labels = labels
        self.end_ids = tokenizer.eos_ids if grammar or not cfg.ignore_eos else ()  # nothing follows a grammar
        self.tokens: Iterator[int] = iter(())  # the loop that feeds it
        self.ids: list[int] = []
        self.chunks: list[str] = []
        self.rounds: list[tuple[int, int, int]] = []  # (tokens before it, drafted, accepted)
        self.readers: list[Callable[[Record], None]] = []  # are given the record of each pass
        self.driver: Callable[[], None] | None = None  # feeds it in place of `tokens`, if it shares its passes
        self.shown = 0  # chunks that have been iterated over
        self.error: Exception | None = None
        self.scores: Scores | None = None  # of `ids`, if they are wanted
        self.prompt_scores: Scores | None = None
        self.scored: Record | None = None  # the newest pass, if `scores` are wanted
        self.message: dict[str, str] = {}  # in a chat, the answer so far
        self.finish_reason = ""
        self.seconds = 0.0
        self.held = ""  # text that may yet turn out to be the start of a stop string
        self.splitter: ThoughtSplitter | None = None  # takes the reasoning out of the text, before stops see it
        self.thoughts: list[str] = []  # that reasoning, in chunks
        watched = (*cfg.stop, cfg.think_start, closing_tag(cfg.think_start, cfg.think_end))
        shown = {token for token, added in tokenizer.added.items() if any(added.content in text for text in watched)}
        shown |= grammar.shown if grammar else set()
        self.speller = Speller(tokenizer, not any(map(tokenizer.visible, prompt_ids)), shown)

    def __iter__(self) -> Iterator[str]:
        while True:
            while self.shown < len(self.chunks):
                self.shown += 1
                yield self.chunks[self.shown - 1]
            if self.error:
                raise self.error
            if self.finish_reason:
                return
            try:
                (self.driver or self.advance)()
            except BaseException:  # such as Ctrl-C; a loop that it has passed through cannot go on
                self.interrupt()
                raise

    def advance(self) -> None:
        began = time.perf_counter()
        self.take(next(self.tokens) if self.limit else None)
        self.seconds += time.perf_counter() - began

    def take(self, token: int | None) -> None:
        """The next token. A request that may have none is given None, once."""
        chunk = "" if token is None else self.add(token)
        if not self.finish_reason and len(self.ids) == self.limit:
            self.finish_reason = "length" if self.limit == self.cfg.max_new_tokens else "context"
        if self.finish_reason:
            self.let_go()
            if self.finish_reason != "stop":  # the bytes of a character that was cut short are dropped
                chunk += self.release("", is_last=True)
        if chunk:
            self.chunks.append(chunk)
            if self.message:
                self.message["content"] += chunk

    def let_go(self) -> None:
        """Of the loop, and so of its caches."""
        self.tokens = iter(())
        self.driver = None
        self.scored = None

    def add(self, token: int) -> str:
        """The text that is safe to show after this token."""
        if self.scores and self.scored:
            self.scores.add(token, self.scored.row(len(self.prompt_ids) + len(self.ids)))
        self.ids.append(token)
        if token in self.end_ids:
            self.finish_reason = "eos"
            return ""
        return self.release(self.speller.add(token), is_last=False)

    def release(self, text: str, is_last: bool) -> str:
        """Of the held text and this after it, what is neither reasoning nor perhaps part of a stop string."""
        if self.splitter:
            thought, text = self.splitter.split(text, is_last)
            self.thoughts.append(thought)
        text = self.held + text
        stops = self.cfg.stop
        if not stops:
            return text
        if len(self.ids) > self.cfg.min_tokens:
            # A stop must end in the new text. The first to end wins, however the text is split into tokens.
            starts = ((text.find(stop, max(0, len(self.held) - len(stop) + 1)), len(stop)) for stop in stops)
            if found := [(start + size, start) for start, size in starts if start >= 0]:
                self.finish_reason = "stop"
                return text[: min(found)[1]]
        begun = (n for stop in stops for n in range(1, min(len(stop), len(text) + 1)) if text.endswith(stop[:n]))
        safe = len(text) if is_last else len(text) - max(begun, default=0)
        self.held = text[safe:]
        return text[:safe]

    def read(self, record: Record) -> None:
        if record.round:
            self.rounds.append((len(self.ids), len(record.round.drafts), record.round.accepted))
        elif self.rounds:  # a plain step that stands for a round with no drafts
            self.rounds.append((len(self.ids), 0, 0))
        if self.scores:
            self.scored = record
        for reader in self.readers:
            reader(record)

    def interrupt(self) -> None:
        self.finish_reason = self.finish_reason or "interrupted"
        self.let_go()

    def fail(self, error: Exception) -> None:
        self.error = error
        self.interrupt()

    def finish(self) -> dict[str, Any]:
        for _ in self:
            pass
        return self.meta

    @property
    def meta(self) -> dict[str, Any]:
        tokens = len(self.ids)
        rounds = len(self.rounds)
        drafted = sum(count for _, count, _ in self.rounds)
        accepted = sum(count for _, _, count in self.rounds)
        warning = self.cfg.watches_thinking and idle_controls(self.prompt_ids, self.ids, self.cfg, self.tokenizer)
        if self.grammar and self.finish_reason in CUT_BY:
            warning = f"the answer may not fit its schema or pattern, as {CUT_BY[self.finish_reason]} ended it"
        return {
            "text": "".join(self.chunks),
            "ids": self.ids,
            "prompt_ids": list(self.prompt_ids),
            "tokens": tokens,
            "seconds": self.seconds,
            "tok_per_s": tokens / self.seconds if self.seconds else 0.0,
            **self.labels,
            "rounds": rounds,
            "drafted": drafted,
            "accepted": accepted,
            "accept_rate": accepted / drafted if drafted else 0.0,
            "accept_length": tokens / rounds if rounds else 1.0 if tokens else 0.0,
            "finish_reason": self.finish_reason,
            **(self.scores.keys() if self.scores else {}),
            **(self.prompt_scores.keys("prompt_") if self.prompt_scores else {}),
            **({"warning": warning} if warning else {}),
        }


def show(prompt: str, chunks: Iterable[str]) -> None:
    print(prompt, end="", flush=True)
    for chunk in chunks:
        print(chunk, end="", flush=True)
    print(flush=True)
