"""A draft model whose tokenizer is not the target's. Its drafts pass through text.

The draft model reads the conversation in its own tokens and writes on greedily. The target's tokenizer then says
which of its tokens that text begins with. Any such guess is safe, as the target verifies it like any other.
"""

from contextlib import suppress
from os.path import commonprefix
from typing import NamedTuple

import numpy as np

from config import UserError
from dataio.bpe import Tokenizer
from dataio.chat_template import options_read
from dataio.prompts import ChatPrompt
from decoding.engine import Candidates, Engine, States, TopK
from decoding.history import History
from decoding.interfaces import Carry
from decoding.probabilities import top_k
from workshop.drafters.guessing import GuessingDrafter
from workshop.drafters.lookup import Guess
from workshop.drafters.retokenise import Transcript, placed_tokens, whole_characters
from workshop.models.growing_cache import GrowingCache, rows_for

Choices = dict[int, float]  # the likeliest next tokens and their probabilities, the best first


class Reader:
    """The draft model and its cache. Asked twice about the same tokens, it runs once."""

    CHOICES = 32

    def __init__(self, model: Engine, vocab_size: int) -> None:
        self.engine = model
        self.top = TopK(min(self.CHOICES, vocab_size), vocab_size)
        self.engine.prepare(rows_for(0, model.cfg.max_seq_len), speculative=True)
        self.cache = GrowingCache(self.engine.new_cache, capacity=1)
        self.cached = 0  # rises only once the rows are written
        self.tokens: list[int] = []
        self.known: dict[int, Choices] = {}  # after so many of the tokens

    def place(self, start: int, tokens: list[int]) -> None:
        """Put `tokens` at position `start`. What was computed from other tokens there is forgotten."""
        same = len(commonprefix([self.tokens[start : start + len(tokens)], tokens]))
        if same < len(tokens):
            self.cached = min(self.cached, start + same)
            for count in range(start + same + 1, len(self.tokens) + 1):
                self.known.pop(count, None)
            self.tokens[start + same :] = tokens[same:]

    def choices(self, count: int) -> Choices:
        """After the first `count` tokens. The same pass gives those of the position before, which healing needs."""
        if count not in self.known:
            n_logits = 1 if count == 1 or count - 1 in self.known else 2
            self.cache.length = self.cached = min(self.cached, count - n_logits)
            unread = self.tokens[self.cached : count]
            rows = self.engine.step(unread, self.cache.with_room(len(unread)), n_logits, top=self.top).logits
            self.cached = count
            for position, row in enumerate(rows, start=count - n_logits + 1):
                if not isinstance(row, Candidates):
                    best = top_k(np.nan_to_num(row[: self.top.vocab_size]), self.top.k)
                    row = Candidates(best, row[best])
                weights = np.exp(row.logits - row.logits[0])
                self.known[position] = dict(zip(row.tokens.tolist(), (weights / weights.sum()).tolist(), strict=True))
        return self.known[count]

    def keep_within(self, rows: int) -> None:
        self.cached = min(self.cached, rows)
        self.cache.capacity = rows
        self.cache.shrink(rows)


class Continuation(NamedTuple):
    """A way for the text to go on, which the draft model writes as `token` at `position`."""

    chance: float
    text: bytes
    token: int
    position: int


class Mark(NamedTuple):
    """Where the transcript stands after one of the target's tokens."""

    length: int
    waiting: bytes  # the start of a character, which the transcript does not have yet


class TextDrafter(GuessingDrafter):
    LONGEST_TOKEN = 8  # of the draft model's tokens that one of the target's may be made of
    RIVALS = 6  # continuations that are checked against the target's last token
    BEFORE = 4  # of the target's tokens are encoded along with a continuation

    def __init__(
        self,
        model: Engine,
        tokenizer: Tokenizer,
        target_tokenizer: Tokenizer,
        capacity: int,
        rows_per_token: int | None,
    ) -> None:
        """Nobody knows beforehand how many of its tokens a text will take.

        So that its memory can be counted, `rows_per_token` bounds them. Past that bound, it makes no guesses.
        """
        self.capacity = capacity
        self.rows_per_token = rows_per_token
        self.tokenizer, self.target_tokenizer = tokenizer, target_tokenizer
        self.reader = Reader(model, tokenizer.vocab_size)
        self.cost = self.reader.engine.cost(1)
        self.transcript = Transcript(tokenizer, [])
        self.marks: list[Mark] = []  # after the prompt, and after each generated token
        self.verified = self.n_prompt = 0  # in the target's tokens
        self.undisturbed = (
            0  # the reader has this many of the transcript's tokens, and may have tried others after them
        )

    def observe(self, hidden: States) -> None:
        """Only the count matters: marks beyond it were made from drafts that were rejected."""
        self.verified += hidden.shape[1]
        del self.marks[1 + max(0, self.verified - self.n_prompt) :]

    def resume(self, earlier: "TextDrafter", carry: Carry) -> None:
        self.reader = earlier.reader  # which finds out for itself how much of the new prompt it has read
        self.reader.keep_within(self.context)

    @property
    def context(self) -> int:
        context = self.reader.engine.cfg.max_seq_len
        if self.rows_per_token:
            return min(context, self.rows_per_token * rows_for(self.verified, self.capacity))
        return context

    def follow(self, history: History) -> None:
        """Bring the transcript and the reader up to the end of `history`."""
        if not self.marks:
            prompt = translated_prompt(history.prompt, self.target_tokenizer, self.tokenizer)
            self.transcript = Transcript(self.tokenizer, prompt)
            self.marks, self.n_prompt = [Mark(len(self.transcript.text), b"")], history.n_prompt
        kept, more = self.marks[-1].length, b""
        for token in history.tokens[self.n_prompt + len(self.marks) - 1 :]:
            text, waiting = whole_characters(self.marks[-1].waiting + self.target_tokenizer.visible(token))
            more += text
            self.marks.append(Mark(kept + len(more), waiting))
        unchanged = min(self.transcript.rewrite(kept, more), self.undisturbed)
        self.undisturbed = max(0, len(self.transcript.tokens) - 1)
        self.reader.place(unchanged, self.transcript.tokens[unchanged:])

    def guess(self, history: History) -> Guess | None:
        self.follow(history)
        self.reader.keep_within(self.context)
        count = len(self.transcript.tokens)
        if self.marks[-1].waiting or not 0 < count <= self.context - self.LONGEST_TOKEN:
            return None
        before = b"".join(map(self.target_tokenizer.spelling, history.tokens[-self.BEFORE :]))
        if not (best := self.best_continuation(before)):
            return None
        if best.token in self.tokenizer.eos_ids:
            end = self.target_tokenizer.eos_id
            return None if end is None else Guess(end, best.chance, "model")
        return self.first_token(before, best)

    def continuations(self) -> list[Continuation]:
        """The likeliest first. The text may end inside one of the draft model's tokens, such as "\\n" for "\\n   ".

        So its last token is put in doubt, and every longer one that could stand in its place gives a continuation too.
        This is known as token healing.
        """
        count, last = len(self.transcript.tokens), self.transcript.tokens[-1]
        after, found, complete = self.reader.choices(count), [], 1.0
        if count > self.transcript.fixed and count > 1:
            stem, instead = self.tokenizer.spelling(last), self.reader.choices(count - 1)
            complete = instead.get(last, min(instead.values()))
            for token, chance in instead.items():
                if (text := self.tokenizer.visible(token)).startswith(stem) and text != stem:
                    found.append(Continuation(chance, text[len(stem) :], token, count - 1))
        for token, chance in after.items():
            if (text := self.tokenizer.visible(token)) or token in self.tokenizer.eos_ids:
                found.append(Continuation(complete * chance, text, token, count))
        return sorted(found, reverse=True)

    def best_continuation(self, before: bytes) -> Continuation | None:
        """The target has ended a token here, which rules out any text that it would have made part of that token."""
        found = self.continuations()
        ruled_out = [way for way in found[: self.RIVALS] if self.tokens_after(before, way.text) is None]
        allowed = [way for way in found if way not in ruled_out]
        total = sum(way.chance for way in allowed)
        return allowed[0]._replace(chance=allowed[0].chance / total) if total > 0 else None

    def first_token(self, before: bytes, way: Continuation) -> Guess | None:
        """The draft model writes on until the target's first token is seen to end, as "1" may become "120"."""
        text, token, guess, chance = way.text, way.token, None, way.chance
        for position in range(way.position, way.position + self.LONGEST_TOKEN):
            if (tokens := self.tokens_after(before, text)) is None:
                break
            if tokens and not (guess and guess.token == tokens[0]):
                guess = Guess(tokens[0], chance, "model")
            if len(tokens) > 1 or (guess and self.pace and not self.pace.pays(self.pace.chance(guess))):
                break
            self.reader.place(position, [token])
            token, next_chance = next(iter(self.reader.choices(position + 1).items()))
            if not (more := self.tokenizer.visible(token)):
                break
            text, chance = text + more, chance * next_chance
        return guess

    def tokens_after(self, before: bytes, text: bytes) -> list[int] | None:
        """The target's tokens for the whole characters of `text`, or None if the first would start in `before`."""
        if not (text := whole_characters(text)[0]):
            return []
        tokens, starts = placed_tokens(self.target_tokenizer, before + text, len(text))
        return tokens[starts.index(0) :] if 0 in starts else None


def translated_prompt(prompt: list[int], source: Tokenizer, tokenizer: Tokenizer) -> list[int]:
    """The same prompt for another model: through that model's own chat template if it can be, and else as text."""
    if isinstance(prompt, ChatPrompt) and tokenizer.chat_template:
        with suppress(UserError):  # some templates refuse a system message
            read = options_read(tokenizer.chat_template)
            return tokenizer.encode_chat(prompt.messages, **{k: v for k, v in prompt.options.items() if k in read})
    return tokenizer.encode(source.decode(prompt), bos=True)
