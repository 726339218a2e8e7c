"""For each kind of drafter: its network, its text and its loss, ready for train.py's loop."""

from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import NamedTuple

from support.cli import Flags

from torch import nn

from config import (
    BLOCK_DISTILLING,
    DISTILLING,
    GRAFTING,
    DistillConfig,
    DrafterConfig,
    flag,
    require,
)
from dataio.bpe import Tokenizer
from dataio.checkpoint import Checkpoint, fingerprint, read_any
from dataio.tokens import Corpus
from decoding.costs import step_size
from decoding.engine import TorchEngine
from model import DeepSeekFlashMini
from support.console import note
from support.devices import keep_freed_memory
from training.head_run import HEAD_VALID_TOKENS, DraftLoss
from training.report import Report
from training.run import Run
from training.start import Start, require_same
from workshop.distilling.block_loss import VALID_TOKENS, BlockLoss
from workshop.distilling.graft_loss import GraftLoss, Passages
from workshop.distilling.run import DistillingRun
from workshop.distilling.states import StateFiles
from workshop.distilling.text import load_text
from workshop.distilling.time_limit import WIDE, affordable
from workshop.distilling.warm_start import freeze_merge, warm_start
from workshop.engines.launcher import Job, has_numba
from workshop.models.drafter_file import is_graft, new_graft, new_network, split_name, unpack, unpack_graft
from workshop.models.graft import graft_shape
from workshop.models.llama import LanguageModel, Llama
from workshop.models.loading import default_model, open_model, read_drafter
from workshop.runtime.generator import BaseGenerator

Validate = Callable[[Corpus], Report]
Training = tuple[Run, nn.Module, Validate]
LARGE = 50e6  # weights
BRIEF = 160  # tokens in a typical call of generate.py
GRAFT_TOKENS = 2_000_000  # of its own text, at most, when --minutes decides
# Two drafts teach a head to read its own states, and leave more time for steps. Cooler text suits greedy decoding too.
GRAFT_DEFAULTS = {"unroll": 2, "own_temperature": 0.5}
OWN_HEAD_FLAGS = {"balance_weight", "bias_rate"}
GRAFT_FLAGS = {"init", "max_seq_len", "draft_vocab"}


class Opened(NamedTuple):
    """The frozen model."""

    name: str
    model: LanguageModel
    tokenizer: Tokenizer
    contents: Checkpoint


def rounded_teacher(
    generator_class: type[BaseGenerator], start: Start, model: LanguageModel, tokenizer: Tokenizer
) -> BaseGenerator | None:
    """On a CPU, a large model writes and is read several times as fast in int8. That changes only what is guessed."""
    if start.dist.device.type != "cpu" or not is_large(model) or not has_numba():
        return None
    generator = generator_class(model, tokenizer, "cpu")
    generator.target_engine = generator.launcher.start(model, int8=True)
    return generator


def is_large(model: LanguageModel) -> bool:
    return isinstance(model, Llama) and step_size(model.cfg)[1] > LARGE


def refuse_unused(flags: Flags, names: set[str], drafter: str) -> None:
    """A setting that this kind of drafter has no use for is refused, and not dropped."""
    for name in sorted(flags.values.keys() & names):
        require(False, f"{flag(name)} does nothing for {drafter}; leave it out")


def as_users_decode(generator_class: type[BaseGenerator], model: LanguageModel, run: Run) -> BaseGenerator:
    """On the engine that generate.py would choose. Only a large model is worth waiting for its kernels."""
    job = None if is_large(model) else Job(1, BRIEF, prefers_model_py=True)
    return generator_class(model, run.data.tokenizer, run.dist.device, job=job)


def open_target(start: Start, options: DistillConfig) -> Opened:
    """A paused run of a model's own head holds the whole model. Any other's target may have moved."""
    holds_model = start.last if "drafter" not in start.saved else None
    name = holds_model or options.ckpt or start.task.get("target") or default_model()
    return Opened(name, *open_model(name))


def settle_target(start: Start, name: str) -> None:
    """For a drafter in a file of its own, which names its target."""
    place = Path(name).expanduser().absolute()
    holds_model = start.out.resolve() in (place.resolve(), place.resolve().parent)
    require(not holds_model, f"--out {start.out} holds the model itself; choose another folder")
    start.task["target"] = str(place) if place.exists() else name


def prepare_head(
    generator_class: type[BaseGenerator], start: Start, options: DistillConfig, target: Opened
) -> Training:
    name, model, tokenizer, contents = target
    assert isinstance(model, DeepSeekFlashMini)
    refuse_unused(start.flags, GRAFT_FLAGS, "--drafter mtp on a model with a head of its own")
    start.settle(unroll=options.unroll, ckpt=name, ancestors=contents.get("ancestors", []))
    cfg, unroll, window = start.schedule(DISTILLING), start.task["unroll"], model.cfg.max_seq_len
    require(model.cfg.n_mtp, f"{name} has no MTP head to fit; train it with --n-mtp 1, or use --drafter dflash")
    require(model.cfg.n_mtp <= unroll < window, "--unroll must reach every MTP module and fit the context")
    data = load_text(generator_class, start, model, tokenizer, cfg, window, unroll + 1)
    data.prompt, data.description = contents["prompt"], contents["trained_on"]
    model.requires_grad_(False).mtp.requires_grad_(True)
    objective = DraftLoss(model, unroll, cfg)
    run = start.run(DistillingRun, model, data, cfg)
    run.start_generator = lambda: as_users_decode(generator_class, open_model(run.out / "best.pt")[0], run)
    return run, objective, lambda data: objective.validate(data, affordable(run, HEAD_VALID_TOKENS))


def prepare_graft(
    generator_class: type[BaseGenerator], start: Start, options: DistillConfig, target: Opened
) -> Training:
    refuse_unused(start.flags, OWN_HEAD_FLAGS, "--drafter mtp on a model of the Llama family")
    settle_target(start, target.name)
    model, tokenizer = target.model.to(start.dist.device), target.tokenizer
    cfg = start.schedule(GRAFTING)
    if not start.last:
        start.task |= {name: value for name, value in GRAFT_DEFAULTS.items() if name not in start.flags.values}
    start.settle(unroll=options.unroll, draft_vocab=options.draft_vocab)
    start.settle(max_seq_len=start.flags.build(DrafterConfig).max_seq_len)
    window = min(start.task["max_seq_len"], model.cfg.max_seq_len)
    require(start.task["unroll"] + 1 < window, f"--unroll must fit the training window of {window} tokens")
    if cfg.minutes and not start.last and "own_tokens" not in start.flags.values:
        start.task["own_tokens"] = GRAFT_TOKENS

    graft = None
    if earlier := start.last or options.init:
        contents = read_any(earlier)
        require(is_graft(contents), f"--init {earlier} must be an MTP head that distill.py made for this model")
        graft = unpack_graft(contents, earlier, model)
    if options.init and not start.last:
        refuse_unused(start.flags, {"draft_vocab"}, "--init, whose head keeps its vocabulary")

    teacher = rounded_teacher(generator_class, start, model, tokenizer)
    folder = start.out / "tokens" / f"states-{fingerprint(model)[:8]}"
    states = StateFiles(folder, teacher.target_engine if teacher else TorchEngine(model))
    text = load_text(generator_class, start, model, tokenizer, cfg, window, start.task["unroll"] + 1, teacher, states)
    data = Passages(**{field.name: getattr(text, field.name) for field in fields(text)})
    if graft is None:
        vocabulary = data.commonest(start.task["draft_vocab"])
        graft = new_graft(graft_shape(model, len(vocabulary)), model, vocabulary, cfg.seed)
        warm_start(graft, data, states, cfg)
    if model.cfg.dim >= WIDE:
        freeze_merge(graft)
    run = start.run(DistillingRun, graft, data, cfg)
    run.start_generator = lambda: as_users_decode(generator_class, model, run)
    objective = GraftLoss(graft, states, start.task["unroll"], cfg)
    return run, objective, lambda data: objective.validate(data, affordable(run, VALID_TOKENS))


def prepare_block_drafter(
    generator_class: type[BaseGenerator], start: Start, options: DistillConfig, target: Opened
) -> Training:
    name, model, tokenizer, _ = target
    cfg, shape = start.schedule(BLOCK_DISTILLING), start.flags.build(DrafterConfig)
    model, window = model.to(start.dist.device), min(shape.max_seq_len, model.cfg.max_seq_len)
    if earlier := start.last or options.init:
        path, baseline = split_name(earlier)
        contents = read_drafter(path, model)
        require("drafter" in contents and not contents["merged"], f"--init {path} must be a block drafter, not merged")
        if "fingerprint" not in contents:  # a published folder sets only the shape
            contents["drafter"] = start.flags.given(DrafterConfig) | {"max_seq_len": window} | contents["drafter"]
        if not start.last:
            require_same(start.flags, contents["drafter"], "with --init")
        network = unpack(contents, earlier, model, baseline, target.contents.get("ancestors", ())).float()
        shape = network.cfg
    else:
        network = new_network(replace(shape, max_seq_len=window), model, seed=cfg.seed)
    window = network.cfg.max_seq_len
    require(shape.block_size <= window, f"--block-size must fit the training window of {window} tokens")

    settle_target(start, name)
    start.settle(max_seq_len=shape.max_seq_len)
    teacher = rounded_teacher(generator_class, start, model, tokenizer)
    data = load_text(generator_class, start, model, tokenizer, cfg, window, shape.block_size, teacher)
    run = start.run(DistillingRun, network.requires_grad_(True), data, cfg)
    if teacher and shape.drafter != "dflash-published":
        note("hint: this kind runs in torch; --drafter dflash-published runs on the fused kernels, and costs far less")
    objective = BlockLoss(network, teacher.target_engine if teacher else None)
    keep_freed_memory(any_size=True)  # the target's logits for one window are 100 MB or more

    def validate(data: Corpus) -> Report:
        run.save(f"step-{run.at.step:06}.pt")  # for evaluate.py to compare
        return objective.validate(data, affordable(run, VALID_TOKENS))

    run.start_generator = lambda: as_users_decode(generator_class, model, run)
    return run, objective, validate
