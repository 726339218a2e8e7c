"""A grammar as a mask that depends only on the history, like the thinking controls."""

from os.path import commonprefix
from typing import NamedTuple

import numpy as np

from config import MAX_DRAFTS, SampleConfig, UserError
from workshop.grammars.compiling import Grammar, cause_in
from workshop.grammars.lead_in import CLOSED, THINKING, LeadIn, lead_in_after, tokens_that_stray


class GrammarFailure(UserError):
    """A grammar that compiled has reached a dead end, or one of llguidance's limits, in the middle of an answer."""


class State(NamedTuple):
    """Text such as "<" may yet become either a lead-in or the answer, so both are followed."""

    lead_in: LeadIn | None
    start: int | None  # how many generated tokens come before the answer; None if there can be no answer here


class Matcher:
    """llguidance's parser is moved only when a mask is wanted, and then to wherever the history stands.

    So it cannot fall behind or run ahead, however drafts come and go.
    """

    def __init__(self, grammar: Grammar, prompt: list[int], cfg: SampleConfig) -> None:
        self.grammar = grammar
        self.tokenizer = grammar.tokenizer
        self.parser = grammar.at_start.deep_copy()
        self.parsed: list[int] = []
        self.tokens: list[int] = []  # those generated
        lead_in = lead_in_after(prompt, cfg, self.tokenizer)
        self.states = [State(lead_in, None if lead_in and lead_in.phase == THINKING else 0)]
        self.masks: dict[tuple[int, ...], np.ndarray] = {}  # the latest, in bits; verifying wants those of drafting

    def append(self, token: int) -> None:
        self.tokens.append(token)
        lead_in, start = self.states[-1]
        lead_in = lead_in and lead_in.after(self.tokenizer.spelling(token))
        if token in self.tokenizer.eos_ids or (lead_in and lead_in.phase == THINKING):
            start = None
        elif lead_in and lead_in.phase == CLOSED:
            start = len(self.tokens)
        self.states.append(State(lead_in, start))

    def pop(self) -> None:
        self.tokens.pop()
        self.states.pop()

    @property
    def may_think(self) -> bool:
        """Whether a thinking block, or a line break after one, could come next."""
        lead_in = self.states[-1].lead_in
        return lead_in is not None and not tokens_that_stray(self.tokenizer, lead_in).all()

    def parse(self) -> bool:
        """Bring the parser to the end of the answer so far. False if there is none, or it holds an illegal token."""
        start = self.states[-1].start
        if start is None:
            return False
        answer = self.tokens[start:]
        if answer[: len(self.parsed)] != self.parsed:
            kept = len(commonprefix([answer, self.parsed]))
            self.parser.rollback(len(self.parsed) - kept)
            del self.parsed[kept:]
        unread = answer[len(self.parsed) :]
        self.parsed += unread[: self.parser.try_consume_tokens(unread)]
        return len(self.parsed) == len(answer)

    def forbidden(self) -> np.ndarray:
        key = tuple(self.tokens)
        if key not in self.masks:
            if len(self.masks) > MAX_DRAFTS:
                del self.masks[next(iter(self.masks))]
            self.masks[key] = np.packbits(self.new_mask())
        return np.unpackbits(self.masks[key], count=self.tokenizer.vocab_size).view(bool)

    def new_mask(self) -> np.ndarray:
        lead_in = self.states[-1].lead_in
        masks = [tokens_that_stray(self.tokenizer, lead_in)] if lead_in else []
        if self.parse():
            illegal = ~np.frombuffer(self.parser.compute_bitmask(), np.uint8)
            masks.append(np.unpackbits(illegal, count=self.tokenizer.vocab_size, bitorder="little").view(bool))
        if self.parser.is_error():
            raise GrammarFailure(f"the grammar could not be followed further: {cause_in(self.parser.get_error())}")
        if not masks:  # after an end token or an illegal draft, where nothing is ever kept
            return np.zeros(self.tokenizer.vocab_size, bool)
        return masks[0] & masks[-1]

    def forced(self) -> int | None:
        """The token that the model is likeliest to begin with, if the grammar dictates the text that comes next."""
        forced = self.parser.compute_ff_bytes() if self.parse() else b""
        text = forced.decode(errors="ignore")  # it may start or end inside a character
        if not text or self.may_think:
            return None
        spellings = self.tokenizer.spellings
        legal = (~self.forbidden()).nonzero()[0].tolist()
        longest = max(legal, key=lambda token: len(spellings[token]))
        if not forced.startswith(spellings[longest]):  # the text may merge with what follows, which a drafter can guess
            return None
        usual = self.tokenizer.encode(text)[:1]
        return usual[0] if usual and usual[0] in legal else longest  # SentencePiece would begin with a space
