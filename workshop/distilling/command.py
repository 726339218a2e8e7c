"""The command `python distill.py`: from its flags to a trained drafter."""

from collections.abc import Callable
from dataclasses import replace

from support.cli import Flags

from torch import nn

from config import (
    DISTILLING,
    DataConfig,
    DistillConfig,
    DrafterConfig,
    TrainConfig,
    flag,
    require,
)
from dataio.prompts import parse_template_options
from training.run import Run
from training.start import Start, sole_run
from workshop.distilling.kinds import (
    GRAFT_FLAGS,
    OWN_HEAD_FLAGS,
    Validate,
    open_target,
    prepare_block_drafter,
    prepare_graft,
    prepare_head,
    refuse_unused,
)
from workshop.distilling.time_limit import reserve_time
from workshop.models.llama import Llama
from workshop.runtime.generator import BaseGenerator

Fit = Callable[[Run, nn.Module, Validate, str], None]  # train.py's loop


def check_flags(flags: Flags, kind: str) -> None:
    blocks = {"init", "block_size", "max_seq_len", "anchors"}
    uses = {
        "mtp": {"unroll"} | OWN_HEAD_FLAGS | GRAFT_FLAGS,
        "dflash": blocks | {"draft_layers", "token_bias"},
        "dflash-published": blocks | {"draft_layers"},
        "lora-inject": blocks | {"lora_rank"},
    }
    refuse_unused(flags, set().union(*uses.values()) - uses[kind], f"--drafter {kind}")
    for name in sorted(flags.values.keys() & {"own_tokens", "own_temperature", "prompts"}):
        require("data" not in flags.values, f"give --data or {flag(name)}, not both")
    for name in sorted(flags.values.keys() & {"text_field", "encoding", "raw", "no_chat"}):
        require("data" in flags.values or "resume" in flags.values, f"{flag(name)} describes --data; give that too")
    for name in sorted(flags.values.keys() & {"question_template", "answer_template"}):
        require(flags.values.keys() & {"data", "prompts", "resume"}, f"{flag(name)} needs --data or --prompts")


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
        target = open_target(start, options)
        prepare_mtp = prepare_graft if isinstance(target.model, Llama) else prepare_head
        prepare = prepare_mtp if start.task["drafter"] == "mtp" else prepare_block_drafter
        run, objective, validate = prepare(generator_class, start, options, target)
        reserve_time(start, run)
        fit(run, objective, validate, "val_reject")
