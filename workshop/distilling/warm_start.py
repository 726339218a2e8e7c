"""A grafted head's first weights. Least squares finds in seconds what would take gradient descent many minutes."""

import math
import time
from typing import cast

import torch

from config import TrainConfig
from dataio.conversations import unmasked
from model import MTP
from workshop.distilling.graft_loss import PADDING, Passages
from workshop.distilling.states import StateFiles
from workshop.models.graft import Graft

MOST_TOKENS = 300_000  # that it is fitted to
MOST_TIME = 0.1  # of --minutes
RIDGE = 0.1  # for each input, so that little text still gives a sound fit


@torch.no_grad()
def warm_start(graft: Graft, data: Passages, states: StateFiles, cfg: TrainConfig) -> None:
    """Make `merge` the best linear guess at the target's next state. The layer after it begins by adding nothing."""
    deadline = time.perf_counter() + MOST_TIME * 60 * (cfg.minutes or math.inf)
    windows = min(min(MOST_TOKENS, len(data.train)) // data.window, (cfg.steps or MOST_TOKENS) * cfg.batch_size)
    module = cast(MTP, graft.mtp[0])
    merge = module.merge.weight
    gain = graft.norm.weight.where(graft.norm.weight != 0, 1)  # which the module's last norm puts back
    gram = RIDGE * merge.shape[1] * torch.eye(merge.shape[1], device=merge.device)
    moments = torch.zeros_like(merge.T)
    for row in data.train_batch(cfg.seed, 0, max(1, windows)):
        passage = row[row != PADDING][:-1]
        if len(passage) < 2:
            continue
        tokens = unmasked(passage)
        hidden = states.of(tokens.tolist()).to(merge.device)
        answer = (passage[1:] >= 0).to(merge.device)
        embedded = graft.embed.weight[tokens[1:].to(merge.device)]
        pairs = torch.cat([module.token_norm(embedded), module.hidden_norm(hidden[:-1])], dim=-1)[answer]
        gram.addmm_(pairs.T, pairs)
        moments.addmm_(pairs.T, hidden[1:][answer] / gain)
        if time.perf_counter() > deadline:
            break
    merge.copy_(torch.linalg.solve(gram.cpu(), moments.cpu()).T)
    for name in ("attn.out.weight", "mlp.experts.down", "mlp.shared.down"):
        module.get_parameter(f"block.{name}").zero_()


def freeze_merge(graft: Graft) -> None:
    """In a wide head this one matrix would take much of each step's time, and noisy updates would spoil its fit."""
    for name in ("token_norm", "hidden_norm", "merge"):
        graft.get_submodule(f"mtp.0.{name}").requires_grad_(False)
