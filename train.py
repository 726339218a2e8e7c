"""Train a model on your own text, or on synthetic stories if you name none.

python train.py
python train.py --data my_notes/ --minutes 10
python train.py --data conversations.jsonl --init bundled
python generate.py --spec
"""

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import cli
from config import FINE_TUNING, PRESETS, DataConfig, ModelConfig, RunConfig, StartConfig, TrainConfig, flag, require
from console import note
from dataio import checkpoint
from dataio.chat_template import CHAT_TEMPLATE
from dataio.conversations import unmasked
from dataio.loading import is_hugging_face
from dataio.tokenizer import Tokenizer, load_tokenizer
from dataio.tokens import Corpus
from devices import fast_dtype
from generate import Generator
from model import DeepSeekFlashMini
from training.distributed import gradient_sync
from training.fast_loss import head_cross_entropy
from training.run import Report, Run
from training.start import LENGTH, Start, sole_run, training_bytes

OVERFITTING = 0.15  # bits per byte above the best, which is more than an evaluation's noise

# ---- The loss ----------------------------------------------------------------------------------


class JointLoss(nn.Module):
    """Next-token loss + λ MTP loss + α balance loss. A module, so that DDP and compile can wrap it."""

    def __init__(self, model: DeepSeekFlashMini, cfg: TrainConfig) -> None:
        super().__init__()
        self.model, self.cfg = model, cfg

    def forward(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """From token windows [b, s + 1]: the loss to minimise, and the next-token loss to report.

        In a conversation, only the answers are trained on. Its other tokens are stored as negative numbers, which
        the loss ignores as targets, and `unmasked` turns back into ids for the input.
        """
        model, head, tokens = self.model, self.model.head.weight, unmasked(windows)
        hidden, _ = model.forward_trunk(tokens[:, :-1], n_logits=0)
        # This is cross_entropy(model.head(hidden), targets), without all the logits in memory at once.
        main = total = head_cross_entropy(hidden, head, windows[:, 1:])

        # Each MTP module looks one token further, so it has one position fewer to learn from.
        # Its gradient reaches the trunk too, whose states learn to look past the next token.
        for depth in range(model.cfg.n_mtp):
            hidden, _ = model.mtp_forward(hidden[:, :-1], tokens[:, depth + 1 : -1], depth=depth, n_logits=0)
            loss = head_cross_entropy(hidden, head, windows[:, depth + 2 :])
            total = total + self.cfg.mtp_weight * loss / model.cfg.n_mtp

        # Each router measured its own imbalance during the passes above.
        return total + self.cfg.balance_weight * sum(router.imbalance for router in model.routers()), main


# ---- The loop, which distill.py uses too -------------------------------------------------------


def train_step(run: Run, objective: nn.Module) -> float:
    """One optimiser step. Returns the reported loss, averaged over all batches and processes.

    `run` holds the model, its optimisers, the tokens and the counters. Without torchrun, `rank` is 0,
    `world_size` is 1, and `all_reduce`, the sum over processes, changes nothing.
    """
    cfg, dist, device = run.cfg, run.dist, run.dist.device

    # The learning rate warms up, holds, and falls in a straight line to zero.
    # Muon trains the layers' matrices, and AdamW the embedding, the head, the routers and the norms.
    progress = run.progress(ahead=0.5)  # from 0 to 1, at the middle of this step
    scale = max(0.0, min(1.0, progress / max(cfg.warmup, 1e-9), (1 - progress) / max(cfg.decay, 1e-9)))
    for optimiser, peak in zip(run.optimisers, (cfg.lr, cfg.adam_lr), strict=True):
        for group in optimiser.param_groups:
            group["lr"] = peak * scale

    loads = {router: torch.zeros_like(router.bias) for router in run.routers}
    reported = torch.zeros((), device=device)
    for micro_step in range(cfg.grad_accum):
        # The batch is the next windows of a seeded shuffle, so the count of windows seen is enough to resume.
        first = run.at.windows + dist.rank * cfg.batch_size
        windows = run.data.train_batch(cfg.seed, first, cfg.batch_size).to(device)
        run.at.windows += dist.world_size * cfg.batch_size

        # Forward and backward. The gradients add up over the micro-steps.
        with gradient_sync(objective, enabled=micro_step == cfg.grad_accum - 1):
            with torch.autocast(device.type, torch.bfloat16, enabled=fast_dtype(device) == torch.bfloat16):
                loss, shown = objective(windows)
            (loss / cfg.grad_accum).backward()
        reported += shown.detach() / (cfg.grad_accum * dist.world_size)
        for router, load in loads.items():
            load += router.load  # the tokens that each expert got

    # Update the weights, unless the run has diverged.
    norm = nn.utils.clip_grad_norm_(run.model.parameters(), cfg.grad_clip)
    mean_loss = dist.all_reduce(reported).item()
    finite = math.isfinite(mean_loss) and norm.isfinite()
    require(finite, f"the loss is NaN or infinite at step {run.at.step + 1}; start again with a lower --lr")
    for optimiser in run.optimisers:
        optimiser.step()
        optimiser.zero_grad()

    # The routers' biases have no gradient. They follow the load of the whole batch.
    for router, load in loads.items():
        router.rebalance(dist.all_reduce(load), cfg.bias_rate)
    return mean_loss


def evaluations_due(run: Run) -> int:
    """How many there should have been by now: --evals in all, evenly spaced, with the last at the very end.

    A short text is learnt by heart long before the first of those, so with early stopping there are
    two more evaluations each time the epochs double, from three epochs on.
    """
    extra = int(2 * math.log2(max(1, run.epochs / 3))) if run.early_stopping else 0
    return int(run.progress() * run.cfg.evals) + extra


def fit(run: Run, objective: nn.Module, evaluate: Callable[[Corpus], Report], score: str) -> None:
    """Step, evaluate and save until the run ends, or until Ctrl-C or --stop-at pauses it."""
    objective = run.dist.wrap(objective.train())
    if run.options.compile:
        objective.compile()
    with run.running():
        while run.progress() < 1 and not run.paused:
            evaluations = evaluations_due(run)
            loss = train_step(run, objective)
            run.count_step(loss)
            if not run.dist.is_main:
                continue

            # Now and then, evaluate on held-out text.
            due = evaluations_due(run) > evaluations
            report = evaluate(run.data) if due else {}
            entry = run.log(loss, report)

            # best.pt is the model with the lowest score. last.pt also holds all that --resume needs.
            if due and float(report[score]) < run.at.best:
                run.at.best = float(report[score])
                run.save("best.pt", metrics=entry)
            if due or run.paused:
                run.save("last.pt", training=run.state())
            if due:
                run.plot(score)
                # With early stopping, this ends the run after its next step.
                run.overfitting = run.epochs > 3 and float(report[score]) > run.at.best + OVERFITTING
    note(run.what_next(score))


# ---- Evaluation --------------------------------------------------------------------------------


@torch.no_grad()
def validate(model: DeepSeekFlashMini, data: Corpus) -> Report:
    """Measure the model on held-out text. In conversations, only the answers count.

    val_bpb      bits per byte of text, which unlike loss per token is comparable across tokenizers
    mtp_accept   Σ min(p, q): the chance that a first draft is accepted, at temperature 1
    min_load, max_load   the idlest and the busiest expert in any layer, where 1 is an even share

    The model has no dropout, so it stays in training mode, in which routers report their load.
    """
    device = model.head.weight.device
    nats, overlap, drafts = 0.0, 0.0, 0
    loads = {router: torch.zeros_like(router.bias) for router in model.routers()}
    for windows in data.valid_batches():
        tokens, scored = unmasked(windows).to(device), (windows >= 0).to(device)
        for router in loads:
            router.load = torch.zeros_like(router.bias)  # a very short window does not reach every MTP module
        hidden, logits = model.forward_trunk(tokens[:, :-1])
        nats += F.cross_entropy(logits[scored[:, 1:]], tokens[:, 1:][scored[:, 1:]], reduction="sum").item()
        for depth in range(min(model.cfg.n_mtp, windows.shape[1] - 2)):
            hidden, draft_logits = model.mtp_forward(hidden[:, :-1], tokens[:, depth + 1 : -1], depth=depth)
            if depth == 0:
                overlap += (
                    torch.minimum(logits[:, 1:].softmax(-1), draft_logits.softmax(-1))[scored[:, 2:]].sum().item()
                )
                drafts += int(scored[:, 2:].sum())
        for router, load in loads.items():
            load += router.load

    require(math.isfinite(nats), "the validation loss is NaN or infinite; start again with a lower --lr")
    report: Report = {"val_bpb": nats / math.log(2) / data.valid_bytes}
    if drafts:
        report["mtp_accept"] = overlap / drafts
    if shares := [load / load.mean() for load in loads.values() if load.any()]:
        report |= {"min_load": torch.cat(shares).min().item(), "max_load": torch.cat(shares).max().item()}
    generator = Generator(model, data.tokenizer, device, attn_impl="naive")
    request = [{"role": "user", "content": data.prompt}] if data.has_conversations else data.prompt
    text = generator.stream(request, max_new_tokens=32).finish()["text"]
    report["sample"] = data.prompt + (" -> " if data.has_conversations else "") + text
    return report


# ---- From flags to a run -----------------------------------------------------------------------


def prepare(flags: cli.Flags) -> tuple[DeepSeekFlashMini, Run]:
    """The model is new, or that of --init, or with --resume that of the run's own last.pt."""
    start, choice = Start(flags, flags.build(RunConfig), "train.py"), flags.build(StartConfig)
    shape, (preset_shape, preset_schedule) = flags.given(ModelConfig), PRESETS[choice.preset]
    cfg = start.schedule(FINE_TUNING if choice.init and "preset" not in flags.values else preset_schedule)
    for name in sorted(flags.values.keys() & {"tokenizer", *shape} - {"max_seq_len"}):
        require(not choice.init, f"{flag(name)} cannot be used with --init, whose checkpoint settles it")

    if path := start.last or choice.init:
        unsupported = f"{path} is no checkpoint here, and --init does not support Hugging Face models"
        require(not is_hugging_face(path), f"{unsupported}; give `bundled` or a .pt file")
        contents = checkpoint.read(path)
        start.require_memory(training_bytes(ModelConfig.from_dict(contents["config"] | shape), cfg.batch_size))
        model, tokenizer = checkpoint.unpack(contents, path, **({} if start.last else shape))
        data = start.load_text(model.cfg.max_seq_len, tokenizer)
        if data.description not in contents["trained_on"]:
            data.description = f"{contents['trained_on']}, then {data.description}"
    else:
        require(not (choice.tokenizer and "vocab_size" in shape), "give --tokenizer or --vocab-size, not both")
        model_cfg = replace(preset_shape, **shape)
        require(model_cfg.max_seq_len > model_cfg.n_mtp, "--max-seq-len must be above --n-mtp")
        start.require_memory(training_bytes(model_cfg, cfg.batch_size))
        vocabulary: Tokenizer | int = model_cfg.vocab_size  # a size means that a tokenizer is trained on the text
        if choice.tokenizer:  # in the form that a checkpoint keeps
            vocabulary = Tokenizer.from_json(load_tokenizer(choice.tokenizer).to_json(), choice.tokenizer)
        data = start.load_text(model_cfg.max_seq_len, vocabulary, fit_vocab="vocab_size" not in shape)
        torch.manual_seed(cfg.seed)
        model = DeepSeekFlashMini(replace(model_cfg, vocab_size=data.tokenizer.vocab_size))

    if data.has_conversations:
        data.tokenizer.chat_template = data.tokenizer.chat_template or CHAT_TEMPLATE
    start.settle(vocab_size=shape.get("vocab_size", model.cfg.vocab_size), **asdict(choice))
    # No early stopping with --steps or --minutes, or on conversations, whose answers improve after the loss turns.
    start.settle(early_stopping=not start.last and not data.has_conversations)
    start.task["early_stopping"] &= not flags.values.keys() & LENGTH
    return model, start.run(model, data, cfg)


def main(argv: list[str] | None = None) -> None:
    groups = DataConfig, StartConfig, RunConfig, TrainConfig, ModelConfig
    flags = cli.Flags(__doc__, *groups, argv=argv, defaults=PRESETS["tiny"][1])
    with sole_run(flags.build(RunConfig)):
        model, run = prepare(flags)
        fit(run, JointLoss(model, run.cfg), partial(validate, model), score="val_bpb")


if __name__ == "__main__":
    cli.run(main)
