"""The thinking budget and the answer openings, as masks that depend only on the history.

The markers are followed byte by byte, so it does not matter how the model splits them into tokens.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from config import SampleConfig
from dataio.bpe import Tokenizer
from dataio.prompts import current_turn

OUTSIDE, INSIDE, ANSWERING = range(3)


class State(NamedTuple):
    phase: int = OUTSIDE
    matched: bytes = b""  # how much is written of the text that ends this phase
    spent: int = 0  # tokens generated in this block


def closing_tag(start: str, end: str) -> str:
    """The tag that a model closes a block with by itself. `end` may hold more, such as " Time is up.</think>"."""
    opening = start.strip()
    tag = opening[:1] + "/" + opening[1:]
    return tag if tag in end else end


class Markers(NamedTuple):
    start: bytes
    end: bytes  # which a spent budget forces
    openings: tuple[bytes, ...]  # of the answer, each with whatever follows the tag in `end`
    tag: bytes

    @classmethod
    def of(cls, cfg: SampleConfig) -> "Markers":
        tag = closing_tag(cfg.think_start, cfg.think_end)
        openings = tuple((cfg.think_end.partition(tag)[2] + text).encode() for text in cfg.answer_start)
        return cls(cfg.think_start.encode(), cfg.think_end.encode(), openings, tag.encode())

    def rest_of_end(self, matched: bytes) -> bytes:
        """What remains to be forced. If the model has begun the tag by itself, the words before it are left out."""
        text = self.end if self.end.startswith(matched) else self.end[self.end.index(self.tag) :]
        return text[len(matched) :]

    def read(self, state: State, text: bytes, forced: bool = False) -> State | None:
        """The state after `text`, or None if that strays from every allowed opening."""
        phase, matched, spent = state
        for byte in text:
            matched += bytes([byte])
            if phase == ANSWERING:
                if not any(opening.startswith(matched) for opening in self.openings):
                    return None
                if matched in self.openings:
                    phase, matched = OUTSIDE, b""
            elif phase == OUTSIDE:
                matched = begun(matched, self.start)
                if matched == self.start:
                    phase, matched, spent = INSIDE, b"", 0
            else:
                matched = max(begun(matched, self.end), begun(matched, self.end[self.end.index(self.tag) :]), key=len)
                if self.tag in matched and not (forced and self.rest_of_end(matched)):
                    phase, matched = (ANSWERING, matched.partition(self.tag)[2]) if self.openings else (OUTSIDE, b"")
        return State(phase, matched, spent)


def begun(text: bytes, marker: bytes) -> bytes:
    """The longest ending of `text` that `marker` starts with."""
    while not marker.startswith(text):
        text = text[1:]
    return text


class Thinking:
    """One state for each generated token, so that a rejected draft is undone by dropping its own."""

    def __init__(self, prompt: list[int], cfg: SampleConfig, tokenizer: Tokenizer) -> None:
        self.budget, self.tokenizer, self.markers = cfg.think_budget, tokenizer, Markers.of(cfg)
        state = State()
        # A tag in a user's message or an earlier answer opens no block. An answer in the prompt may begin as it likes.
        for byte in current_turn(prompt, tokenizer):
            state = self.markers.read(state, bytes([byte])) or self.markers.read(State(), bytes([byte])) or State()
        self.states = [state]

    @property
    def must_close(self) -> bool:
        phase, _, spent = self.states[-1]
        return phase == INSIDE and self.budget is not None and spent >= self.budget

    def append(self, token: int) -> None:
        state = self.states[-1]
        state = state._replace(spent=state.spent + (state.phase == INSIDE))
        # Only a draft can stray, and as its probability is 0, nothing after it is kept.
        self.states.append(self.markers.read(state, self.tokenizer.spelling(token), self.must_close) or State())

    def pop(self) -> None:
        self.states.pop()

    def forbidden(self) -> np.ndarray:
        phase, matched, _ = self.states[-1]
        budgeted = phase == INSIDE and self.budget is not None
        return forbidden_tokens(self.tokenizer, self.markers, State(phase, matched), budgeted, self.must_close)


@lru_cache(maxsize=256)
def forbidden_tokens(
    tokenizer: Tokenizer, markers: Markers, state: State, budgeted: bool, must_close: bool
) -> np.ndarray:
    """A pass over the vocabulary, but only once for each of the few states."""
    spellings = tokenizer.spellings
    forbidden = np.zeros(len(spellings), bool)
    if must_close:  # allow only the longest token that goes on with the closing text
        rest = markers.rest_of_end(state.matched)
        forbidden[:] = True
        forbidden[np.argmax([len(text) if rest.startswith(text) else 0 for text in spellings])] = False
        return forbidden
    if markers.openings:  # one token can hold both the end of the close and the start of the answer
        near = (i for i, text in enumerate(spellings) if state.phase == ANSWERING or markers.tag[-1] in text)
        forbidden[[i for i in near if markers.read(state, spellings[i]) is None]] = True
    if budgeted or state.phase == ANSWERING:
        forbidden[list(tokenizer.eos_ids)] = True
    return forbidden
