"""Train a model on your own text, or on synthetic stories if you name none.

python train.py
python train.py --data my_notes/ --minutes 10
python generate.py --spec
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import cli
from config import PRESETS, DataConfig, ModelConfig, RunConfig, StartConfig, TrainConfig, require
from console import note
from dataio.tokens import valid_batches
from devices import fast_dtype
from generate import Generator
from model import DeepSeekFlashMini
from training.fast_loss import head_cross_entropy
from training.optim import set_learning_rates
from training.run import Run
from training.start import new_run, resumed_run
from training.team import Team


class JointLoss(nn.Module):
    """Next-token loss + λ MTP loss + α balance loss. A module, so that DDP and compile can wrap it."""

    def __init__(self, model: DeepSeekFlashMini, cfg: TrainConfig) -> None:
        super().__init__()
        self.model, self.cfg = model, cfg

    def forward(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """From token windows [b, s + 1]: the loss to minimise, and the next-token loss to report."""
        model, head = self.model, self.model.head.weight
        hidden, _ = model.forward_trunk(windows[:, :-1], n_logits=0)
        # This is cross_entropy(model.head(hidden), targets), without all the logits in memory at once.
        main = total = head_cross_entropy(hidden, head, windows[:, 1:])

        # Each MTP module looks one token further, so it has one position fewer to learn from.
        # Its gradient reaches the trunk too, whose states learn to look past the next token.
        for depth in range(model.cfg.n_mtp):
            hidden, _ = model.mtp_forward(hidden[:, :-1], windows[:, depth + 1 : -1], depth=depth, n_logits=0)
            loss = head_cross_entropy(hidden, head, windows[:, depth + 2 :])
            total = total + self.cfg.mtp_weight * loss / model.cfg.n_mtp

        return total + self.cfg.balance_weight * sum(router.imbalance for router in model.routers()), main


def train_step(run: Run, objective: nn.Module) -> float:
    """One optimiser step. Returns the reported loss, averaged over all batches and processes."""
    cfg, team = run.cfg, run.team
    loads = {router: torch.zeros_like(router.bias) for router in run.routers}
    reported = torch.zeros((), device=team.device)
    dtype = fast_dtype(team.device)

    for batch in range(cfg.grad_accum):
        with team.syncing(now=batch == cfg.grad_accum - 1):
            with torch.autocast(team.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
                loss, shown = objective(run.next_batch())
            (loss / cfg.grad_accum).backward()
        reported += shown.detach() / (cfg.grad_accum * team.size)
        for router, load in loads.items():
            load += router.load

    norm = nn.utils.clip_grad_norm_(run.model.parameters(), cfg.grad_clip)
    mean_loss = team.sum(reported).item()
    require(
        math.isfinite(mean_loss) and norm.isfinite(),
        f"the loss is NaN or infinite at step {run.at.step + 1}; saved checkpoints are intact; lower --lr",
    )
    set_learning_rates(run.optimisers, cfg, run.progress(ahead=0.5))
    for optimiser in run.optimisers:
        optimiser.step()
        optimiser.zero_grad()

    # The routers' biases have no gradient. They follow the load of the whole batch.
    for router, load in loads.items():
        router.rebalance(team.sum(load), cfg.bias_rate)
    return mean_loss


@torch.no_grad()
def validate(run: Run) -> dict[str, Any]:
    """Measure the model on held-out text.

    val_bpb      bits per byte of text, which unlike loss per token is comparable across tokenizers
    mtp_accept   Σ min(p, q): the chance that a first draft is accepted, at temperature 1
    min_load, max_load   the idlest and the busiest expert in any layer, where 1 is an even share

    The model has no dropout, so it stays in training mode, in which routers report their load.
    """
    model, data, device = run.model, run.data, run.team.device
    nats, overlap, drafts = 0.0, 0.0, 0
    loads = {router: torch.zeros(model.cfg.n_experts, device=device) for router in model.routers()}
    for windows in valid_batches(data.valid, model.cfg.max_seq_len, batch_size=2):
        windows = windows.to(device)
        hidden, logits = model.forward_trunk(windows[:, :-1])
        nats += F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten(), reduction="sum").item()
        if model.cfg.n_mtp and windows.shape[1] > 2:
            _, draft_logits = model.mtp_forward(hidden[:, :-1], windows[:, 1:-1])
            overlap += torch.minimum(logits[:, 1:].softmax(-1), draft_logits.softmax(-1)).sum().item()
            drafts += draft_logits.shape[:2].numel()
        for router, load in loads.items():
            load += router.load.to(device)

    require(math.isfinite(nats), "the validation loss is NaN or infinite; saved checkpoints are intact; lower --lr")
    report: dict[str, Any] = {"val_bpb": nats / math.log(2) / data.valid_bytes}
    if drafts:
        report["mtp_accept"] = overlap / drafts
    if loads:
        shares = torch.stack([load / load.mean() for load in loads.values()])
        report |= {"min_load": shares.min().item(), "max_load": shares.max().item()}
    generator = Generator(model, data.tokenizer, device, attn_impl="naive")
    report["sample"], _ = generator.generate(data.prompt, max_new_tokens=32, stream=False, seed=0)
    return report


def fit(run: Run, objective: nn.Module, evaluate: Callable[[Run], dict[str, Any]], score: str) -> None:
    """The training loop. best.pt is the model whose evaluation gave the lowest `score`.

    `Run` (training/run.py) holds the batches, the optimisers and the clock, and does the saving.
    """
    objective = run.team.share(objective.train())  # in DDP, if torchrun started several processes
    if run.options.compile:
        objective.compile()
    for _ in run.steps():
        loss = train_step(run, objective)
        evaluation_due = run.finish_step(loss)
        run.record(loss, evaluate(run) if evaluation_due and run.team.leads else None, score)
    run.team.disband()
    if run.progress() >= 1:
        note(f"best {score} {run.at.best:.3f}; try: python generate.py {run.flags_to_try()}")


def main(argv: list[str] | None = None) -> None:
    flags = cli.Flags(
        __doc__, DataConfig, StartConfig, RunConfig, TrainConfig, ModelConfig, argv=argv, defaults=PRESETS["tiny"][1]
    )
    options = flags.build(RunConfig)
    run = (resumed_run if options.resume else new_run)(flags, options, Team(options.device))
    fit(run, JointLoss(run.model, run.cfg), validate, score="val_bpb")


if __name__ == "__main__":
    cli.run(main)
