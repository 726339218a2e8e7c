"""Fitting the MTP head to a frozen trunk: its loss and its validation."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from config import TrainConfig
from dataio.conversations import unmasked
from dataio.tokens import Corpus
from model import Cache, DeepSeekFlashMini
from support.console import progress_bar
from training.draft_loss import TEMPERATURE, draft_loss, masked_mean
from training.report import Report, acceptance_report

HEAD_VALID_TOKENS = 20_000
FALLOFF = 0.6  # a later draft counts for less, as it matters only if all before it stand


class Placed(Cache):
    """Gives a pass the rotations, the mask and the rows that it was made with, in place of the usual ones."""

    def __init__(self, rope: Tensor, mask: Tensor, rows: Tensor) -> None:
        self.placing = rope, mask, rows

    def place(self, x: Tensor, rope: Tensor) -> tuple[Tensor, Tensor | None, list[Tensor | None]]:
        rope, mask, rows = self.placing
        return rope, mask, [rows]


def unrolled(model: DeepSeekFlashMini, hidden: Tensor, tokens: Tensor, steps: int, first: int = 0) -> Iterator[Tensor]:
    """Draft from every position at once, just as `MTPDrafter` would if each draft were the true token.

    At step k, position i gives the logits for token i + k + 2, which the trunk predicts at i + k + 1.
    The positions before `first` give none, and are only attended to.
    """
    count, last = tokens.shape[1] - steps, model.cfg.n_mtp - 1
    drafting = count - first
    hidden = hidden[:, :count]
    everything = hidden.new_full((count, count), -torch.inf)
    causal, own_row = everything.triu(1), everything.clone().fill_diagonal_(0)
    blank = hidden.new_zeros(len(hidden), count, model.cfg.kv_rank + model.cfg.rope_dim)
    for k in range(steps):
        if k <= last:  # a module's first step sees the rows up to its own, as in train.py
            rows, mask = blank.clone(), causal
        else:  # later steps add only the row's own earlier drafts; the other rows' never existed for it
            rows = torch.cat([rows, blank[:, first:]], dim=1)
            mask = torch.cat([mask[-drafting:], own_row[first:, first:]], dim=1)
        read = slice(-len(mask), None)
        rope = model.rope[max(0, k - last) :][:count][read]
        next_tokens = tokens[:, k + 1 : k + 1 + count][:, read]
        cache = Placed(rope, mask, rows)
        hidden, logits = model.mtp_forward(hidden[:, read], next_tokens, cache, min(k, last), n_logits=drafting)
        yield logits


class DraftLoss(nn.Module):
    """How far each draft's distribution is from the trunk's whole one."""

    def __init__(self, model: DeepSeekFlashMini, steps: int, cfg: TrainConfig) -> None:
        super().__init__()
        self.model, self.steps, self.cfg = model, steps, cfg

    def train(self, mode: bool = True) -> "DraftLoss":
        """The frozen trunk teaches as it will decode, with any dropout off."""
        self.training = mode
        self.model.eval().mtp.train(mode)
        return self

    def drafted(self, windows: Tensor, temperature: float = 1.0) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For each step: the trunk's probabilities, the head's logits, and which rows are scored and not masked."""
        tokens = unmasked(windows[:, :-1])
        with torch.no_grad():
            hidden, logits = self.model.forward_trunk(tokens)
            p = (logits.float() / temperature).softmax(-1)
        for k, draft_logits in enumerate(unrolled(self.model, hidden, tokens, self.steps)):
            rows = slice(k + 1, k + 1 + draft_logits.shape[1])
            yield p[:, rows], draft_logits.float() / temperature, windows[:, 1:][:, rows] >= 0

    def forward(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        routers, losses, passes = self.model.routers()[-self.model.cfg.n_mtp :], [], defaultdict(list)
        for k, (p, logits, scored) in enumerate(self.drafted(windows, TEMPERATURE)):
            losses.append(masked_mean(torch.stack(draft_loss(p, logits)), scored, (-2, -1)))
            router = routers[min(k, len(routers) - 1)]
            passes[router].append((router.load, router.imbalance))
        for router, records in passes.items():  # a router remembers one pass, and the last module makes several
            loads, imbalances = map(torch.stack, zip(*records, strict=True))
            router.load, router.imbalance = loads.sum(0), imbalances.mean()
        weights = FALLOFF ** torch.arange(self.steps, device=windows.device)
        loss, shown = (torch.stack(losses, dim=1) * weights).sum(1) / weights.sum()
        return loss + self.cfg.balance_weight * sum(router.imbalance for router in routers), shown

    @torch.no_grad()
    def validate(self, data: Corpus, most_tokens: int = HEAD_VALID_TOKENS) -> Report:
        """Σ min(p, q) for each draft in a row, and the share of drafts that would be rejected."""
        overlaps, rows = torch.zeros(self.steps), torch.zeros(self.steps)
        batches = data.valid_sample(most_tokens, batch_size=2)
        for windows in progress_bar(batches, desc="validating", leave=False, delay=2):
            if windows.shape[1] > self.steps + 1:
                for k, (p, logits, scored) in enumerate(self.drafted(windows.to(self.model.head.weight.device))):
                    overlaps[k] += torch.minimum(p, logits.softmax(-1))[scored].sum().item()
                    rows[k] += scored.sum().item()
        accept = (overlaps / rows.clamp(min=1)).tolist()
        return {"val_reject": 1 - sum(accept) / self.steps, **acceptance_report(accept)}
