"""The command `python distill.py`: from its flags to a trained drafter."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from support.cli import Flags

from torch import nn

from config import (
    BLOCK_DISTILLING,
    DISTILLING,
    DataConfig,
    DistillConfig,
    DrafterConfig,
    TrainConfig,
    UserError,
    flag,
    require,
)
from dataio.bpe import Tokenizer
from dataio.prompts import parse_template_options
from dataio.tokens import Corpus
from decoding.costs import step_size
from model import DeepSeekFlashMini
from support.console import note
from support.devices import keep_freed_memory
from training.head_run import HEAD_VALID_TOKENS, DraftLoss
from training.report import Report
from training.run import Run
from training.start import Start, require_same, sole_run
from workshop.distilling.block_loss import VALID_TOKENS, BlockLoss
from workshop.distilling.run import DistillingRun
from workshop.distilling.text import load_text
from workshop.distilling.time_limit import affordable, reserve_time
from workshop.engines.launcher import Job, has_numba
from workshop.models.drafter_file import new_network, split_name, unpack
from workshop.models.llama import LanguageModel, Llama
from workshop.models.loading import default_model, open_model, read_drafter
from workshop.runtime.generator import BaseGenerator

Validate = Callable[[Corpus], Report]
Training = tuple[Run, nn.Module, Validate]
Fit = Callable[[Run, nn.Module, Validate, str], None]  # train.py's loop
LARGE = 50e6  # weights
BRIEF = 160  # tokens in a typical call of generate.py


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


def check_flags(flags: Flags, kind: str) -> None:
    """A setting that this kind of drafter has no use for is refused, and not dropped."""
    blocks = {"init", "block_size", "max_seq_len", "anchors"}
    uses = {
        "mtp": {"unroll", "balance_weight", "bias_rate"},
        "dflash": blocks | {"draft_layers", "token_bias"},
        "dflash-published": blocks | {"draft_layers"},
        "lora-inject": blocks | {"lora_rank"},
    }
    for name in sorted(flags.values.keys() & set().union(*uses.values()) - uses[kind]):
        require(False, f"{flag(name)} does nothing for --drafter {kind}; leave it out")
    for name in sorted(flags.values.keys() & {"own_tokens", "own_temperature", "prompts"}):
        require("data" not in flags.values, f"give --data or {flag(name)}, not both")
    for name in sorted(flags.values.keys() & {"text_field", "encoding", "raw", "no_chat"}):
        require("data" in flags.values or "resume" in flags.values, f"{flag(name)} describes --data; give that too")
    for name in sorted(flags.values.keys() & {"question_template", "answer_template"}):
        require(flags.values.keys() & {"data", "prompts", "resume"}, f"{flag(name)} needs --data or --prompts")


def as_users_decode(generator_class: type[BaseGenerator], model: LanguageModel, run: Run) -> BaseGenerator:
    """On the engine that generate.py would choose. Only a large model is worth waiting for its kernels."""
    job = None if is_large(model) else Job(1, BRIEF, prefers_model_py=True)
    return generator_class(model, run.data.tokenizer, run.dist.device, job=job)


def prepare_head(generator_class: type[BaseGenerator], start: Start, options: DistillConfig) -> Training:
    name = start.last or options.ckpt or default_model()
    model, tokenizer, contents = open_model(name)
    start.settle(unroll=options.unroll, ckpt=name)
    cfg, unroll, window = start.schedule(DISTILLING), start.task["unroll"], model.cfg.max_seq_len
    if not isinstance(model, DeepSeekFlashMini) or not model.cfg.n_mtp:
        raise UserError(f"{name} has no MTP head to fit; train it with --n-mtp 1, or use --drafter dflash")
    require(model.cfg.n_mtp <= unroll < window, "--unroll must reach every MTP module and fit the context")
    data = load_text(generator_class, start, model, tokenizer, cfg, window, unroll + 1)
    data.prompt, data.description = contents["prompt"], contents["trained_on"]
    model.requires_grad_(False).mtp.requires_grad_(True)
    objective = DraftLoss(model, unroll, cfg)
    run = start.run(DistillingRun, model, data, cfg)
    run.start_generator = lambda: as_users_decode(generator_class, open_model(run.out / "best.pt")[0], run)
    return run, objective, lambda data: objective.validate(data, affordable(run, HEAD_VALID_TOKENS))


def prepare_block_drafter(generator_class: type[BaseGenerator], start: Start, options: DistillConfig) -> Training:
    name = options.ckpt or start.task.get("target") or default_model()  # a paused run's target may have moved
    model, tokenizer, _ = open_model(name)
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
        network = unpack(contents, earlier, model, baseline).float()
        shape = network.cfg
    else:
        network = new_network(replace(shape, max_seq_len=window), model, seed=cfg.seed)
    window = network.cfg.max_seq_len
    require(shape.block_size <= window, f"--block-size must fit the training window of {window} tokens")

    place = Path(name).expanduser().absolute()
    holds_model = start.out.resolve() in (place.resolve(), place.resolve().parent)
    require(not holds_model, f"--out {start.out} holds the model itself; choose another folder")
    start.settle(max_seq_len=shape.max_seq_len)
    start.task["target"] = str(place) if place.exists() else name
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


def run_command(generator_class: type[BaseGenerator], fit: Fit, doc: str | None, argv: list[str] | None) -> None:
    groups = DrafterConfig, DistillConfig, DataConfig, TrainConfig
    flags = Flags(doc, *groups, argv=argv, defaults=DISTILLING)
    require("mtp_weight" not in flags.values, "--mtp-weight is for train.py; here the drafter's loss is the only one")
    options, kind = flags.build(DistillConfig), flags.build(DrafterConfig).drafter
    if kind != "mtp" and "out" not in flags.values:
        options = replace(options, out=f"checkpoints/{kind}")
    with sole_run(options):
        start = Start(flags, options, "distill.py")
        start.settle(drafter=kind, own_tokens=options.own_tokens, prompts=options.prompts, init=options.init)
        start.settle(own_temperature=options.own_temperature)
        start.settle(template_option=list(options.template_option), template_options=parse_template_options(options))
        check_flags(flags, start.task["drafter"])
        prepare = prepare_head if start.task["drafter"] == "mtp" else prepare_block_drafter
        run, objective, validate = prepare(generator_class, start, options)
        reserve_time(start, run)
        fit(run, objective, validate, "val_reject")
