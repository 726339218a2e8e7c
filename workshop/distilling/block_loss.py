"""Training a block drafter: its loss and its validation."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dataio.conversations import unmasked
from dataio.tokens import Corpus
from decoding.engine import Engine
from support.console import progress_bar
from support.devices import gains_by_bfloat16
from training.draft_loss import TEMPERATURE, draft_loss, masked_mean
from training.report import Report
from workshop.models.blocks import BlockNetwork

VALID_TOKENS = 4096
LIKELY, SAMPLED = 2048, 1024  # tokens that stand for a large vocabulary in training
LARGE_VOCABULARY = 4 * (LIKELY + SAMPLED)


class BlockLoss(nn.Module):
    """Blocks at random anchors, each slot against the target's whole distribution for its token.

    It keeps the target in memory, with a float32 copy of its head. LoRA-Inject also backpropagates through the target,
    which takes about 4 more bytes for each of its weights.
    """

    def __init__(self, network: BlockNetwork, teacher: Engine | None = None) -> None:
        """`teacher` runs the target, where that is faster than the model itself."""
        super().__init__()
        self.network = network
        self.teacher = teacher
        self.head = network.target.head.float()
        # A later slot counts for less, as it matters only if all before it stand.
        size = network.cfg.block_size
        weights = torch.exp(-torch.arange(size - 1, device=self.head.device) / (1 + 3 * size / 8))
        self.weights = weights / weights.sum()

    @torch.compiler.disable
    def choose_anchors(self, tokens: Tensor, scored: Tensor | None = None) -> Tensor:
        """Seeded by the text itself, so that a resumed run chooses as the first would have.

        `scored` [b, t] says which tokens are followed by one that counts. Those come first, as a block that lies
        inside a prompt teaches nothing.
        """
        cfg = self.network.cfg
        rng = torch.Generator().manual_seed(int(tokens.sum()))
        anchors = torch.randperm(tokens.shape[1] - cfg.block_size + 2, generator=rng).to(tokens.device)
        if scored is not None:
            wasted = ~scored.any(0)[anchors]
            anchors = anchors[wasted.int().argsort(stable=True)]
        return anchors[: cfg.anchors]

    @torch.no_grad()
    def target_pass(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The target's tapped states and its logits."""
        taps = self.network.taps
        if not self.teacher:
            return self.network.target.model.forward_trunk(tokens, taps=taps)
        steps = [self.teacher.step(row, self.teacher.new_cache(len(row)), len(row), taps) for row in tokens.tolist()]
        states = torch.cat([torch.as_tensor(step.hidden) for step in steps])
        return states, torch.stack([torch.as_tensor(step.logits) for step in steps])

    def pairs(
        self, tokens: Tensor, anchors: Tensor, temperature: float = 1.0, narrow: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The target's probabilities and the drafter's logits, both [b, anchors, drafts, vocabulary]."""
        network = self.network
        before = anchors[:, None] + torch.arange(network.cfg.block_size - 1, device=anchors.device)  # each draft
        states, logits = self.target_pass(tokens)
        p = (logits.float() / temperature).softmax(-1)
        slots = network(tokens[:, anchors], anchors, network.context_rows(states))
        final = network.given(slots, tokens[:, before])
        if narrow:
            p, logits = self.narrowed(p, final / temperature, seed=int(tokens.sum()))
            return p[:, before], logits
        logits = network.target.model.with_logits(final.flatten(1, 2), None)[1].unflatten(1, before.shape)
        return p[:, before], logits.float() / temperature

    def narrowed(self, p: Tensor, final: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        """A sampled softmax, as a large head would be most of a step's work.

        The tokens that the target finds likeliest in this text are kept, and all the others become one more token.
        Its logit is estimated from a random sample of them.
        """
        order = p.sum((0, 1)).argsort(descending=True)
        likely, others = order[:LIKELY], order[LIKELY:]
        sample = others[torch.randperm(len(others), generator=torch.Generator().manual_seed(seed))[:SAMPLED]]
        p = p[..., likely]
        p_other = (1 - p.sum(-1, keepdim=True)).clamp(min=0)
        logits = F.linear(final, self.head[likely]).float()
        other = F.linear(final, self.head[sample]).float().logsumexp(-1, keepdim=True) + math.log(len(others) / SAMPLED)
        return torch.cat([p, p_other], dim=-1), torch.cat([logits, other], dim=-1)

    def drafted(self, windows: Tensor, temperature: float = 1.0, narrow: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """`pairs` at random anchors, and whether each draft's token is scored or masked."""
        tokens = unmasked(windows[:, :-1])
        anchors = self.choose_anchors(tokens, windows[:, 1:] >= 0)
        places = anchors[:, None] + torch.arange(1, self.network.cfg.block_size, device=anchors.device)
        return *self.pairs(tokens, anchors, temperature, narrow), windows[:, places] >= 0

    def forward(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        narrow = windows.is_cpu and len(self.head) > LARGE_VOCABULARY
        with torch.autocast("cpu", torch.bfloat16, enabled=gains_by_bfloat16(self.head)):
            p, logits, scored = self.drafted(windows, TEMPERATURE, narrow)
        loss, shown = ((masked_mean(rows, scored, (0, 1)) * self.weights).sum() for rows in draft_loss(p, logits))
        return loss, shown

    @torch.no_grad()
    def validate(self, data: Corpus, most_tokens: int = VALID_TOKENS) -> Report:
        """Σ min(p, q) for each draft in a block, and the share of drafts that would be rejected."""
        cfg, overlaps, masks = self.network.cfg, [], []
        batches = data.valid_sample(most_tokens, batch_size=1)
        for windows in progress_bar(batches, desc="validating", leave=False, delay=2):
            if windows.shape[1] >= cfg.block_size:
                p, logits, scored = self.drafted(windows.to(self.head.device))
                overlaps.append(torch.minimum(p, logits.softmax(-1)).sum(-1)[0])
                masks.append(scored[0])
        accept = masked_mean(torch.cat(overlaps), torch.cat(masks), (0,))
        rejected = 1 - (accept @ self.weights).item()
        return {"val_reject": rejected} | {f"accept_{k + 1}": value for k, value in enumerate(accept.tolist())}
