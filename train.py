"""Train a model on your own text, or on synthetic stories if you name none.

python train.py
python train.py --data my_notes/ --minutes 10
python train.py --data conversations.jsonl --init bundled
python generate.py --spec
"""

import math
from collections.abc import Callable
from functools import partial

from support.cli import Flags, run_script

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import PRESETS, DataConfig, ModelConfig, RunConfig, StartConfig, TrainConfig, require
from dataio.conversations import unmasked
from dataio.tokens import Corpus
from generate import Generator
from model import DeepSeekFlashMini
from support.console import note
from support.devices import fast_dtype
from training.distributed import gradient_sync
from training.prepare import prepare
from training.report import Report, acceptance_report, counting_loads, load_report
from training.run import Run
from training.start import sole_run

OVERFITTING = 0.15  # bits per byte above the best, which is more than an evaluation's noise

# ---- The loss ----------------------------------------------------------------------------------


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The mean over the targets [b, s] that count.

    In a conversation, only the answers are trained on. Its other tokens are stored as negative numbers, which
    are ignored here, and which `unmasked` turns back into ids for the input.
    """
    targets = targets.flatten().clamp(min=-1)
    total = F.cross_entropy(logits.flatten(0, 1).float(), targets, ignore_index=-1, reduction="sum")
    return total / (targets >= 0).sum().clamp(min=1)


class JointLoss(nn.Module):
    """Next-token loss + λ MTP loss + α balance loss, as in DeepSeek-V3 (arXiv:2412.19437).

    It is a module, so that DDP and compile can wrap it.
    """

    def __init__(self, model: DeepSeekFlashMini, cfg: TrainConfig) -> None:
        super().__init__()
        self.model = model
        self.cfg = cfg

    def forward(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """From token windows [b, s + 1]: the loss to minimise, and each head's own loss to report."""
        model = self.model
        tokens = unmasked(windows)
        hidden, logits = model.forward_trunk(tokens[:, :-1])
        losses = [cross_entropy(logits, windows[:, 1:])]
        total = losses[0]

        # Each MTP module looks one token further, so it has one position fewer to learn from.
        # Its gradient reaches the trunk too, whose states learn to look past the next token.
        for depth in range(model.cfg.n_mtp):
            next_tokens = tokens[:, depth + 1 : -1]
            hidden, logits = model.mtp_forward(hidden[:, :-1], next_tokens, depth=depth)
            losses.append(cross_entropy(logits, windows[:, depth + 2 :]))
            total = total + self.cfg.mtp_weight * losses[-1] / model.cfg.n_mtp

        # Each router measured its own imbalance during the passes above.
        imbalance = sum(router.imbalance for router in model.routers())
        return total + self.cfg.balance_weight * imbalance, torch.stack(losses)


# ---- The loop, which distill.py uses too -------------------------------------------------------


def learning_rate_scale(progress: float, cfg: TrainConfig) -> float:
    """As `progress` goes from 0 to 1, the rate warms up, holds, and falls in a straight line to zero."""
    rising = progress / max(cfg.warmup, 1e-9)
    falling = (1 - progress) / max(cfg.decay, 1e-9)
    return max(0.0, min(rising, 1.0, falling))


def train_step(run: Run, objective: nn.Module) -> list[float]:
    """One optimiser step. Returns the reported losses, averaged over all batches and processes.

    `run` holds the model, its optimisers, the tokens and the counters. Without torchrun, `rank` is 0,
    `world_size` is 1, and `all_reduce`, the sum over processes, changes nothing.
    """
    cfg = run.cfg
    dist = run.dist
    device = dist.device

    # Muon trains the layers' matrices, and AdamW the embedding, the head, the routers and the norms.
    scale = learning_rate_scale(run.progress(ahead=0.5), cfg)  # at the middle of this step
    for optimiser, peak in zip(run.optimisers, (cfg.lr, cfg.adam_lr), strict=True):
        for group in optimiser.param_groups:
            group["lr"] = peak * scale

    mixed_precision = fast_dtype(device) == torch.bfloat16
    loads = {router: torch.zeros_like(router.bias) for router in run.routers}
    reported = torch.zeros(1, device=device)
    for micro_step in range(cfg.grad_accum):
        # The batch is the next windows of a seeded shuffle, so the count of windows seen is enough to resume.
        first = run.at.windows + dist.rank * cfg.batch_size
        windows = run.data.train_batch(cfg.seed, first, cfg.batch_size).to(device)
        run.at.windows += dist.world_size * cfg.batch_size

        # Forward and backward. The gradients add up over the micro-steps.
        with gradient_sync(objective, enabled=micro_step == cfg.grad_accum - 1):
            with torch.autocast(device.type, torch.bfloat16, enabled=mixed_precision):
                loss, shown = objective(windows)
            (loss / cfg.grad_accum).backward()
        reported = reported + shown.detach() / (cfg.grad_accum * dist.world_size)
        for router, load in loads.items():
            load += router.load  # the tokens that each expert got

    # Update the weights, unless the run has diverged.
    norm = nn.utils.clip_grad_norm_(run.model.parameters(), cfg.grad_clip)
    losses = dist.all_reduce(reported).tolist()
    finite = math.isfinite(sum(losses)) and norm.isfinite()
    require(finite, f"the loss is NaN or infinite at step {run.at.step + 1}; start again with a lower --lr")
    for optimiser in run.optimisers:
        optimiser.step()
        optimiser.zero_grad()

    # The routers' biases have no gradient. They follow the load of the whole batch.
    for router, load in loads.items():
        router.rebalance(dist.all_reduce(load), cfg.bias_rate)
    return losses


def evaluations_due(run: Run) -> int:
    """How many there should have been by now: --evals in all, evenly spaced, with the last at the very end.

    A short text is learnt by heart long before the first of those, so with early stopping there are
    two more evaluations each time the epochs double, from three epochs on.
    """
    due = int(run.progress() * run.cfg.evals)
    if run.early_stopping and run.epochs > 3:
        due += int(2 * math.log2(run.epochs / 3))
    return due


def fit(run: Run, objective: nn.Module, evaluate: Callable[[Corpus], Report], score: str) -> None:
    """Step, evaluate and save until the run ends, or until Ctrl-C or --stop-at pauses it."""
    objective = run.dist.wrap(objective.train())
    if run.options.compile:
        objective.compile()
    with run.running():
        while run.progress() < 1 and not run.paused:
            evaluations = evaluations_due(run)
            losses = train_step(run, objective)
            run.count_step(losses[0])
            if not run.dist.is_main:
                continue

            # Now and then, evaluate on held-out text, with any dropout off.
            due = evaluations_due(run) > evaluations
            report: Report = {}
            if due:
                objective.eval()
                report = evaluate(run.data)
                objective.train()
            entry = run.log(losses, report)

            # best.pt is the model with the lowest score. last.pt also holds all that --resume needs.
            if due and report[score] < run.at.best:
                run.at.best = report[score]
                run.save("best.pt", metrics=entry)
            if due or run.paused:
                run.save("last.pt", training=run.state())
            if due:
                run.plot(score)
                # With early stopping, this ends the run after its next step.
                run.overfitting = run.epochs > 3 and report[score] > run.at.best + OVERFITTING
    note(run.what_next(score))


# ---- Evaluation --------------------------------------------------------------------------------


@torch.no_grad()
def validate(model: DeepSeekFlashMini, data: Corpus) -> Report:
    """Measure the model on held-out text. In conversations, only the answers count.

    docs/training.md explains each figure, and says what is normal.
    """
    device = model.head.weight.device
    nats = 0.0
    n_targets = 0
    overlaps: list[list[Tensor]] = [[] for _ in model.mtp]  # for each module, a draft's chance at each position
    with counting_loads(model.routers()) as loads:
        for windows in data.valid_batches():
            tokens = unmasked(windows).to(device)
            scored = (windows >= 0).to(device)
            hidden, logits = model.forward_trunk(tokens[:, :-1])
            targets = tokens[:, 1:][scored[:, 1:]]
            nats += F.cross_entropy(logits[scored[:, 1:]], targets, reduction="sum").item()
            n_targets += len(targets)

            # A draft from q is accepted with chance Σ min(p, q), where p is the trunk's for the same token.
            for depth in range(min(model.cfg.n_mtp, windows.shape[1] - 2)):
                hidden, draft_logits = model.mtp_forward(hidden[:, :-1], tokens[:, depth + 1 : -1], depth=depth)
                p = logits[:, depth + 1 :].softmax(-1)
                q = draft_logits.softmax(-1)
                overlap = torch.minimum(p, q).sum(-1)
                overlaps[depth].append(overlap[scored[:, depth + 2 :]])

    require(math.isfinite(nats), "the validation loss is NaN or infinite; start again with a lower --lr")
    chances = [torch.cat(parts) for parts in overlaps if parts]
    return {
        "val_loss": nats / max(1, n_targets),
        "val_bpb": nats / math.log(2) / data.valid_bytes,
        **acceptance_report([each.mean().item() for each in chances if len(each)]),
        **load_report(loads),
        "sample": sample(model, data),
    }


def sample(model: DeepSeekFlashMini, data: Corpus) -> str:
    """A few tokens, for a person to judge by."""
    generator = Generator(model, data.tokenizer, model.head.weight.device, attn_impl="naive")
    request = [{"role": "user", "content": data.prompt}] if data.has_conversations else data.prompt
    meta = generator.stream(request, max_new_tokens=32).finish()
    separator = " -> " if data.has_conversations else ""
    return data.prompt + separator + meta["text"]


def main(argv: list[str] | None = None) -> None:
    groups = DataConfig, StartConfig, RunConfig, TrainConfig, ModelConfig
    flags = Flags(__doc__, *groups, argv=argv, defaults=PRESETS["tiny"][1])
    with sole_run(flags.build(RunConfig)):
        model, run = prepare(flags)  # reads the text, and builds or loads the model
        fit(run, JointLoss(model, run.cfg), partial(validate, model), score="val_bpb")


if __name__ == "__main__":
    run_script(main)
