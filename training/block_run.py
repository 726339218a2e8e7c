"""Training a block drafter from zoo/: its loss and its validation."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dataio.conversations import unmasked
from dataio.tokens import Corpus, thinned, valid_batches
from training.draft_loss import TEMPERATURE, draft_loss
from training.fast_loss import masked_mean
from training.report import Report
from zoo.blocks import BlockNetwork

VALID_TOKENS = 4096


class BlockLoss(nn.Module):
    """Blocks at random anchors, each slot against the target's whole distribution for its token."""

    def __init__(self, network: BlockNetwork) -> None:
        super().__init__()
        self.network, self.head = network, network.target.head.float()
        # A later slot counts for less, as it matters only if all before it stand.
        size = network.cfg.block_size
        weights = torch.exp(-torch.arange(size - 1, device=self.head.device) / (1 + 3 * size / 8))
        self.weights = weights / weights.sum()

    @torch.compiler.disable
    def choose_anchors(self, tokens: Tensor) -> Tensor:
        """Seeded by the text itself, so that a resumed run chooses as the first would have."""
        cfg, rng = self.network.cfg, torch.Generator().manual_seed(int(tokens.sum()))
        return torch.randperm(tokens.shape[1] - cfg.block_size + 2, generator=rng)[: cfg.anchors].to(tokens.device)

    def pairs(self, tokens: Tensor, anchors: Tensor, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        """The target's probabilities and the drafter's logits, both [b, anchors, drafts, vocabulary]."""
        network = self.network
        before = anchors[:, None] + torch.arange(network.cfg.block_size - 1, device=anchors.device)  # each draft
        with torch.no_grad():
            states, logits = network.target.model.forward_trunk(tokens, taps=network.taps)
            p = (logits.float() / temperature).softmax(-1)[:, before]
        slots = network(tokens[:, anchors], anchors, network.context_rows(states))
        return p, F.linear(network.given(slots, tokens[:, before]) / temperature, self.head).float()

    def drafted(self, windows: Tensor, temperature: float = 1.0) -> tuple[Tensor, Tensor, Tensor]:
        """`pairs` at random anchors, and whether each draft's token is scored or masked."""
        tokens = unmasked(windows[:, :-1])
        anchors = self.choose_anchors(tokens)
        places = anchors[:, None] + torch.arange(1, self.network.cfg.block_size, device=anchors.device)
        return *self.pairs(tokens, anchors, temperature), windows[:, places] >= 0

    def forward(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        p, logits, scored = self.drafted(windows, TEMPERATURE)
        loss, shown = ((masked_mean(rows, scored, (0, 1)) * self.weights).sum() for rows in draft_loss(p, logits))
        return loss, shown

    @torch.no_grad()
    def validate(self, data: Corpus) -> Report:
        """Σ min(p, q) for each draft in a block, and the share of drafts that would be rejected."""
        cfg, overlaps, masks = self.network.cfg, [], []
        for windows in valid_batches(thinned(data.valid, VALID_TOKENS, cfg.max_seq_len), cfg.max_seq_len, 1):
            if windows.shape[1] >= cfg.block_size:
                p, logits, scored = self.drafted(windows.to(self.head.device))
                overlaps.append(torch.minimum(p, logits.softmax(-1)).sum(-1)[0])
                masks.append(scored[0])
        accept = masked_mean(torch.cat(overlaps), torch.cat(masks), (0,))
        rejected = 1 - (accept @ self.weights).item()
        return {"val_reject": rejected} | {f"accept_{k + 1}": value for k, value in enumerate(accept.tolist())}
