"""Training a grafted MTP head. The loss is that of our own model's head, and only the teacher's part differs."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from config import TrainConfig
from dataio.conversations import shuffled, unmasked
from dataio.tokens import Corpus, as_batch
from support.devices import gains_by_bfloat16
from training.head_run import DraftLoss, unrolled
from workshop.distilling.states import StateFiles
from workshop.models.graft import Graft
from workshop.models.llama import linear

PADDING = -(2**31)  # which no token is, masked or not
COUNTED_TOKENS = 10**7  # at most, to choose the vocabulary by


class Passages(Corpus):
    """A row of a batch is one conversation, or one stretch of a text, and is the same in every epoch.

    Windows that were packed or cut anew would each need new states from the target.
    """

    @cached_property
    def spans(self) -> list[np.ndarray]:
        """Of `train` and of `valid`: each passage's first token and its last."""
        if self.starts:
            return [each.spans for each in self.segments]
        starts = [np.arange(0, len(tokens) - 1, self.window) for tokens in (self.train, self.valid)]
        return [np.stack([each, each + self.window], axis=1) for each in starts]

    @cached_property
    def mean_length(self) -> float:
        return np.diff(self.spans[0]).mean()

    def batch(self, tokens: np.ndarray, spans: list[np.ndarray]) -> Tensor:
        """Without the end tokens between documents, which the target does not read when it decodes."""
        bos = self.tokenizer.encode("", bos=True)
        rows = [as_batch([tokens[start:end]])[0] for start, end in spans]
        rows = [row[1:] if self.starts and row[0] not in bos else row for row in rows]
        return pad_sequence(rows, batch_first=True, padding_value=PADDING)

    def train_batch(self, seed: int, first: int, count: int) -> Tensor:
        """As many passages as fill `count` windows, on average."""
        spans = self.spans[0]
        start, end = (int(windows * self.window / self.mean_length) for windows in (first, first + count))
        places = [divmod(index, len(spans)) for index in range(start, end)]
        return self.batch(self.train, [spans[shuffled(len(spans), seed, epoch)[place]] for epoch, place in places])

    def valid_sample(self, most: int, batch_size: int) -> list[Tensor]:
        spans = self.spans[1]
        stride = -(-np.diff(spans).sum() // max(1, most))
        return [self.batch(self.valid, [span]) for span in spans[::stride]]

    def commonest(self, count: int) -> Tensor:
        """A tie goes to the lower token, which a tokenizer's training found commoner."""
        tokens = unmasked(as_batch([self.train[:COUNTED_TOKENS]])[0])
        counts = tokens.bincount(minlength=self.tokenizer.vocab_size)
        return counts.argsort(descending=True, stable=True)[:count].sort().values


class GraftLoss(DraftLoss):
    model: Graft

    def __init__(self, graft: Graft, states: StateFiles, steps: int, cfg: TrainConfig) -> None:
        super().__init__(graft, steps, cfg)
        self.states = states

    def forward(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast("cpu", torch.bfloat16, enabled=gains_by_bfloat16(self.model.head.weight)):
            return super().forward(windows)

    def taught(self, hidden: Tensor, temperature: float) -> Tensor:
        """The target's probabilities of the tokens that can be drafted.

        Training spares itself the whole head, and lets them add up to 1. Validation counts the other tokens as lost.
        """
        if self.training:
            return (self.model.head(hidden).float() / temperature).softmax(-1)
        logits = linear(hidden, self.model.target.head)
        return (logits / temperature).softmax(-1)[..., self.model.vocabulary]

    @torch.compiler.disable  # as every passage has another length
    def drafted(self, windows: Tensor, temperature: float = 1.0) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        passages = [self.drafted_in(row[row != PADDING], temperature) for row in windows]
        for step in zip(*passages, strict=True):
            p, logits, scored = (torch.cat(parts, dim=1) for parts in zip(*step, strict=True))
            yield p, logits, scored

    def drafted_in(self, passage: Tensor, temperature: float) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Drafts begin where the answer does. The prompt is only attended to."""
        passage = F.pad(passage, (0, max(0, self.steps + 2 - len(passage))), value=~0)
        tokens = unmasked(passage[None, :-1])
        scored = passage[None, 1:] >= 0
        hidden = self.states.of(tokens[0].tolist()).to(passage.device)[None]
        count = tokens.shape[1] - self.steps
        first = min(max(0, int(scored.int().argmax()) - 1), count - 1)
        p = self.taught(hidden[:, first:], temperature)
        for k, logits in enumerate(unrolled(self.model, hidden, tokens, self.steps, first)):
            rows = slice(k + 1, k + 1 + logits.shape[1])
            yield p[:, rows], logits.float() / temperature, scored[:, first:][:, rows]
