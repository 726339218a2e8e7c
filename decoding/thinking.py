"""The thinking budget and the answer openings, as masks that depend only on the history.

The markers are followed byte by byte, so it does not matter how the model splits them into tokens.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from config import SampleConfig
from dataio.tokenizer import Tokenizer

OUTSIDE, INSIDE, ANSWERING = range(3)


class State(NamedTuple):
    phase: int = OUTSIDE
    matched: bytes = b""  # how much is written of the text that ends this phase
    spent: int = 0  # tokens generated in this block


class Markers(NamedTuple):
    start: bytes
    end: bytes
    openings: tuple[bytes, ...]

    def read(self, state: State, text: bytes) -> State | None:
        """The state after `text`, or None if that strays from every allowed opening."""
        phase, matched, spent = state
        for byte in text:
            matched += bytes([byte])
            if phase == ANSWERING:
                if not any(opening.startswith(matched) for opening in self.openings):
                    return None
                if matched in self.openings:
                    phase, matched = OUTSIDE, b""
                continue
            marker = self.start if phase == OUTSIDE else self.end
            while not marker.startswith(matched):
                matched = matched[1:]
            if matched == marker:
                phase = INSIDE if phase == OUTSIDE else ANSWERING if self.openings else OUTSIDE
                matched, spent = b"", 0
        return State(phase, matched, spent)


class Thinking:
    """One state for each generated token, so that a rejected draft is undone by dropping its own."""

    def __init__(self, prompt: list[int], cfg: SampleConfig, tokenizer: Tokenizer) -> None:
        self.budget, self.tokenizer = cfg.think_budget, tokenizer
        openings = tuple(text.encode() for text in cfg.answer_start)
        self.markers = Markers(cfg.think_start.encode(), cfg.think_end.encode(), openings)
        state = State()
        for byte in b"".join(map(tokenizer.spelling, prompt)):  # answers in the prompt may begin as they like
            state = self.markers.read(state, bytes([byte])) or self.markers.read(State(), bytes([byte])) or State()
        self.states = [state]

    def append(self, token: int) -> None:
        state = self.states[-1]
        state = state._replace(spent=state.spent + (state.phase == INSIDE))
        # Only a draft can stray, and as its probability is 0, nothing after it is kept.
        self.states.append(self.markers.read(state, self.tokenizer.spelling(token)) or State())

    def pop(self) -> None:
        self.states.pop()

    def forbidden(self) -> np.ndarray:
        phase, matched, spent = self.states[-1]
        budgeted = phase == INSIDE and self.budget is not None
        must_close = budgeted and spent >= (self.budget or 0)
        return forbidden_tokens(self.tokenizer, self.markers, State(phase, matched), budgeted, must_close)


@lru_cache(maxsize=256)
def forbidden_tokens(
    tokenizer: Tokenizer, markers: Markers, state: State, budgeted: bool, must_close: bool
) -> np.ndarray:
    """A pass over the vocabulary, but only once for each of the few states."""
    spellings = tokenizer.spellings
    forbidden = np.zeros(len(spellings), bool)
    if must_close:  # allow only the longest token that goes on with the closing text
        rest = markers.end[len(state.matched) :]
        forbidden[:] = True
        forbidden[np.argmax([len(text) if rest.startswith(text) else 0 for text in spellings])] = False
        return forbidden
    if markers.openings:  # one token can hold both the end of the close and the start of the answer
        near = (i for i, text in enumerate(spellings) if state.phase == ANSWERING or markers.end[-1] in text)
        forbidden[[i for i in near if markers.read(state, spellings[i]) is None]] = True
    if budgeted or state.phase == ANSWERING:
        forbidden[list(tokenizer.eos_ids)] = True
    return forbidden
