"""The tokens so far, with the running counts that the controls need."""

from typing import Protocol

import numpy as np

from config import SampleConfig
from dataio.bpe import Tokenizer
from decoding.engine import TopK
from decoding.thinking import Thinking


class Constraint(Protocol):
    """A mask that follows the generated tokens, and rolls back with them. thinking.py has one."""

    def append(self, token: int) -> None: ...

    def pop(self) -> None: ...

    def forbidden(self) -> np.ndarray:
        """For each token, whether it must not come next."""


class History:
    """Drafts are appended and taken back like any token, each at a cost that ignores the length.

    `len(history)` is the position of the next token, and `capacity` the most tokens there will be.
    """

    def __init__(
        self,
        prompt: list[int],
        capacity: int,
        cfg: SampleConfig,
        tokenizer: Tokenizer,
        grammar: Constraint | None = None,
    ) -> None:
        self.tokens = list(prompt)
        self.capacity = capacity
        self.cfg = cfg
        self.prompt = prompt  # as it was given, which may be a `ChatPrompt`
        self.n_prompt = len(prompt)
        self.vocab_size = tokenizer.vocab_size
        self.eos_ids = list(tokenizer.eos_ids)

        # For the controls: penalties and masks.
        self.counts = np.zeros(self.vocab_size, np.int32)  # of generated tokens only
        self.in_prompt = np.zeros(self.vocab_size, bool)
        self.in_prompt[prompt] = True
        self.thinking = Thinking(prompt, cfg, tokenizer) if cfg.watches_thinking else None
        self.grammar = grammar
        self.constraints: list[Constraint] = [each for each in (self.thinking, grammar) if each]
        has_penalty = cfg.repetition_penalty != 1 or cfg.frequency_penalty or cfg.presence_penalty
        has_mask = cfg.min_tokens or self.constraints
        self.has_controls = bool(has_penalty or has_mask)

        # A control can bring any token to the top. Without one, an engine may drop all but the k best logits.
        k = cfg.top_k if cfg.temperature else 1
        self.top = TopK(k, self.vocab_size) if 0 < k < self.vocab_size and not self.has_controls else None

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.n_prompt

    @property
    def room(self) -> int:
        return self.capacity - len(self.tokens)

    def forbidden(self) -> np.ndarray:
        """For each token, whether a mask rules it out here. If together they leave nothing, the grammar decides."""
        forbidden = np.zeros(self.vocab_size, bool)
        if self.generated < self.cfg.min_tokens or (self.grammar and self.cfg.ignore_eos):
            forbidden[self.eos_ids] = True
        for constraint in self.constraints:
            forbidden |= constraint.forbidden()
        return self.grammar.forbidden() if self.grammar and forbidden.all() else forbidden

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.counts[token] += 1
        for constraint in self.constraints:
            constraint.append(token)

    def truncate(self, length: int) -> None:
        while len(self.tokens) > length:
            token = self.tokens.pop()
            self.counts[token] -= 1
            for constraint in self.constraints:
                constraint.pop()

    def replace(self, start: int, tokens: list[int]) -> list[int]:
        """Put `tokens` in the place of those from position `start` on, and return those."""
        replaced = self.tokens[start:]
        if replaced != tokens:
            self.truncate(start)
            for token in tokens:
                self.append(token)
        return replaced
