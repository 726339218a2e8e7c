"""The tokens so far, with the running counts that the controls need."""

import numpy as np

from config import SampleConfig
from dataio.tokenizer import Tokenizer
from decoding.thinking import Thinking


class History:
    """Drafts are appended and taken back like any token, each at a cost that ignores the length.

    `len(history)` is the position of the next token, and `capacity` the most tokens there will be.
    """

    def __init__(
        self, prompt: list[int], capacity: int, cfg: SampleConfig, tokenizer: Tokenizer, model: object = None
    ) -> None:
        self.fast_filter = getattr(model, "fast_filter", None)  # an engine may have its own `filtered`
        self.tokens, self.n_prompt, self.capacity, self.cfg = list(prompt), len(prompt), capacity, cfg
        self.vocab_size, self.eos_ids = tokenizer.vocab_size, list(tokenizer.eos_ids)
        self.counts = np.zeros(self.vocab_size, np.int32)  # of generated tokens only
        self.in_prompt = np.zeros(self.vocab_size, bool)
        self.in_prompt[prompt] = True
        self.thinking = Thinking(prompt, cfg, tokenizer) if cfg.watches_thinking else None
        penalties = cfg.repetition_penalty != 1, cfg.frequency_penalty, cfg.presence_penalty
        self.has_controls = any((*penalties, cfg.min_tokens, cfg.watches_thinking))

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.n_prompt

    @property
    def room(self) -> int:
        return self.capacity - len(self.tokens)

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.counts[token] += 1
        if self.thinking:
            self.thinking.append(token)

    def truncate(self, length: int) -> None:
        while len(self.tokens) > length:
            self.counts[self.tokens.pop()] -= 1
            if self.thinking:
                self.thinking.pop()
