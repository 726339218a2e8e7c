"""Train a drafter against a frozen model: its own MTP head, or a drafter of whole blocks.

    python distill.py --ckpt checkpoints/best.pt --data my_notes/
    python generate.py --ckpt checkpoints/distilled --spec

    python distill.py --ckpt checkpoints/best.pt --drafter dflash --minutes 10
    python generate.py --ckpt checkpoints/best.pt --draft checkpoints/dflash

train.py teaches the head the text's next token from the trunk's true state. A drafter needs two
other things: to agree with the trunk, right or wrong, and to work from its own states after the
first draft. This trains for both. The trunk does not change, so neither does the output.

The defaults below are for mtp. A block drafter's are --steps 1000 --batch-size 1 --lr 0.01
--adam-lr 0.01 --evals 4.
"""

import hashlib
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path

from support.cli import Flags, run_script

import torch
from torch import nn

from config import (
    BLOCK_DISTILLING,
    DISTILLING,
    DataConfig,
    DistillConfig,
    DrafterConfig,
    SampleConfig,
    TrainConfig,
    UserError,
    flag,
    require,
)
from dataio.drafter_file import fingerprint, new_network, split_name, unpack
from dataio.loading import default_model, open_model, read_drafter
from dataio.prompts import parse_template_options
from dataio.tokenizer import Tokenizer
from dataio.tokens import Corpus
from decoding.completion import Completion
from decoding.costs import step_size
from decoding.drafters import drafter_for
from decoding.randomness import Randomness
from engines import Job, has_numba
from evaluation.prompt_sets import load_questions, request_for
from generate import Generator
from generation.batch import Order
from generation.request import DrafterClass
from model import DeepSeekFlashMini
from support.console import note
from support.devices import keep_freed_memory
from train import fit
from training.block_run import VALID_TOKENS, BlockLoss
from training.head_run import FALLOFF as FALLOFF
from training.head_run import HEAD_VALID_TOKENS, DraftLoss
from training.head_run import unrolled as unrolled
from training.own_text import TOPICS, Texts, collect, token_counts, write_freely
from training.report import Report
from training.run import Run
from training.start import Start, require_same, sole_run
from training.time_limit import affordable, reserve_time, seconds_to_judge, time_to_write
from training.verdict import judge, note_break_even
from zoo.blocks import BlockNetwork
from zoo.llama import LanguageModel, Llama

Prompt = str | list[str]  # alone, or after its system message
PARALLEL = 16  # answers that the model writes at once, on an engine that gains by it
LEAST_WINDOWS = 3  # of its own text, however little time there is
LARGE = 50e6  # weights


def write_own_text(
    generator: Generator,
    n_tokens: int,
    seed: int,
    path: Path,
    prompts: Sequence[Prompt] = ("",),
    limit: int | None = None,
    template_options: dict[str, object] | None = None,
    temperature: float = SampleConfig.temperature,
    deadline: float = math.inf,
) -> None:
    """The text that a drafter meets in use is the model's own. At the `deadline`, a few windows are enough."""
    tokenizer = generator.tokenizer
    length = min(limit or generator.context, generator.context)
    answers: Iterator[Completion] | None = None

    def order(sample: int) -> Order:
        prompt = prompts[sample % len(prompts)]
        system, text = ("", prompt) if isinstance(prompt, str) else prompt
        request = request_for("", (text,), [], bool(tokenizer.chat_template), system)
        sampling = {"seed": seed, "max_new_tokens": length, "temperature": temperature}
        return Order(request, sample, {**sampling, "template_options": template_options})

    def write(sample: int, lacking: int) -> Texts:
        nonlocal answers
        if not any(prompts):
            rng = Randomness(seed, sample)
            return write_freely(generator.target_model, tokenizer, lacking, rng, length, temperature, deadline)
        if answers is None:  # no more at once than could be needed
            parallel = min(PARALLEL, -(-lacking // length)) if generator.target_engine.shares_passes else 1
            answers = generator.stream_many(map(order, itertools.count(sample)), parallel)
        meta = next(answers).finish()
        ids = (meta["prompt_ids"] + meta["ids"])[len(tokenizer.encode("", bos=True)) :]
        return [(ids[:-1] if meta["finish_reason"] == "eos" else ids, meta["tokens"])]

    def in_time(written: int) -> bool:
        return written < LEAST_WINDOWS * length or time.perf_counter() < deadline

    collect(write, tokenizer, n_tokens, path, in_time)


def rounded_teacher(start: Start, model: LanguageModel, tokenizer: Tokenizer) -> Generator | None:
    """On a CPU, a large model writes and is read several times as fast in int8. That changes only what is guessed."""
    if start.dist.device.type != "cpu" or not is_large(model) or not has_numba():
        return None
    generator = Generator(model, tokenizer, "cpu")
    generator.target_engine = generator.launcher.start(model, int8=True)
    return generator


def is_large(model: LanguageModel) -> bool:
    return isinstance(model, Llama) and step_size(model.cfg)[1] > LARGE


def own_text_file(
    start: Start, model: LanguageModel, tokenizer: Tokenizer, cfg: TrainConfig, window: int, teacher: Generator | None
) -> Path:
    """It is named after all that it depends on, so that it is written once."""
    prompts = start.task["own_prompts"]
    options = start.task.get("template_options", {})
    temperature = start.task["own_temperature"]
    unusual = options if temperature == SampleConfig.temperature else options | {"own_temperature": temperature}
    identity = (fingerprint(model), prompts, start.task["own_tokens"], cfg.seed, window, *unusual.items())
    key = hashlib.sha256(repr(identity).encode()).hexdigest()
    path = start.out / "tokens" / f"own-{key[:8]}.jsonl"
    n_tokens = start.task.get("written_tokens", start.task["own_tokens"])  # fewer, if --minutes cut the writing short
    with start.dist.main_first():
        if start.dist.is_main and not (path.exists() and sum(token_counts(path)) >= n_tokens):
            engine = None if any(prompts) else "torch"
            job = Job(requests=n_tokens, tokens=1)
            generator = teacher or Generator(model, tokenizer, start.dist.device, engine=engine, job=job)
            with time_to_write(start, cfg.minutes) as deadline:
                write_own_text(generator, n_tokens, cfg.seed, path, prompts, window, options, temperature, deadline)
    start.settle(written_tokens=min(n_tokens, sum(token_counts(path))))
    return path


def load_text(
    start: Start,
    model: LanguageModel,
    tokenizer: Tokenizer,
    cfg: TrainConfig,
    window: int,
    reach: int,
    teacher: Generator | None = None,
) -> Corpus:
    """--data, or else the model's own writing."""
    start.require_memory(4 * cfg.batch_size * window * model.cfg.vocab_size)  # the target's probabilities alone
    options = start.task.get("template_options", {})
    require(
        tokenizer.chat_template or not options, "--template-option needs a model with a chat template; leave it out"
    )
    prompts: Sequence[Prompt]
    if not start.source.data:
        prompts = [""] if tokenizer.encode("", bos=True) and not tokenizer.chat_template else list(TOPICS)
        if file := start.task["prompts"]:
            require(Path(file).expanduser().is_file(), f"--prompts {file} is not a file")
            questions = load_questions(file, Path())
            prompts = [[each.system, each.turns[0]] if each.system else each.turns[0] for each in questions]
            if count := sum(len(each.turns) > 1 for each in questions):
                note(f"{count:,} prompt(s) have several turns, and the model answers only the first")
        start.settle(own_prompts=prompts)  # so that a resumed run can write a lost or damaged file again
    if "own_prompts" in start.task and "data" not in start.flags.values:
        path = own_text_file(start, model, tokenizer, cfg, window, teacher)
        start.source = replace(start.source, data=(str(path),))
        options = {}  # that text is laid out already
    data = start.load_text(window, tokenizer, template_options=options)
    require(len(data.valid) > reach, "the validation text is too short; give --valid more text")
    return data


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
    for name in sorted(flags.values.keys() & {"text_field", "encoding", "raw"}):
        require("data" in flags.values or "resume" in flags.values, f"{flag(name)} describes --data; give that too")


def as_users_decode(model: LanguageModel, tokenizer: Tokenizer, device: torch.device) -> Generator:
    """On the engine that generate.py would choose. Only a large model is worth waiting for its kernels."""
    job = None if is_large(model) else Job(1, SampleConfig.max_new_tokens, prefers_model_py=True)
    return Generator(model, tokenizer, device, job=job)


def fit_and_judge(
    start: Start, run: Run, objective: nn.Module, validate: Callable[[Corpus], Report], model: LanguageModel
) -> None:
    """Says what the drafter must reach, trains it, and says whether it pays."""
    tokenizer = run.data.tokenizer
    device = start.dist.device
    generator = as_users_decode(model, tokenizer, device)
    drafter: str | DrafterClass
    if isinstance(run.model, BlockNetwork):
        longest = run.model.cfg.block_size - 1
        drafter = partial(drafter_for, generator.launcher.start_drafter(copy(run.model)))
    else:
        longest = run.task["unroll"]
        drafter = "mtp"
    note_break_even(generator.stream, generator.context, drafter, longest, run.data.valid)
    if is_large(model) and generator.target_engine.name == "fused" and run.task["drafter"] in ("dflash", "lora-inject"):
        note("hint: this kind runs in torch; --drafter dflash-published runs on the fused kernels, and costs far less")

    def judge_best(draft: str) -> str | None:
        best = as_users_decode(open_model(run.out / "best.pt")[0], tokenizer, device) if draft == "mtp" else generator
        temperature = run.task["own_temperature"]
        return judge(best.stream, best.context, draft, longest, run.data.valid, temperature, seconds_to_judge(run))

    run.judge = judge_best
    reserve_time(start, run)
    fit(run, objective, validate, score="val_reject")


def fit_head(start: Start, options: DistillConfig) -> None:
    name = start.last or options.ckpt or default_model()
    model, tokenizer, contents = open_model(name)
    start.settle(unroll=options.unroll, ckpt=name)
    cfg, unroll, window = start.schedule(DISTILLING), start.task["unroll"], model.cfg.max_seq_len
    if not isinstance(model, DeepSeekFlashMini) or not model.cfg.n_mtp:
        raise UserError(f"{name} has no MTP head to fit; train it with --n-mtp 1, or use --drafter dflash")
    require(model.cfg.n_mtp <= unroll < window, "--unroll must reach every MTP module and fit the context")
    data = load_text(start, model, tokenizer, cfg, window, unroll + 1)
    data.prompt, data.description = contents["prompt"], contents["trained_on"]
    model.requires_grad_(False).mtp.requires_grad_(True)
    objective = DraftLoss(model, unroll, cfg)
    run = start.run(model, data, cfg)
    fit_and_judge(start, run, objective, lambda data: objective.validate(affordable(run, HEAD_VALID_TOKENS)), model)


def fit_block_drafter(start: Start, options: DistillConfig) -> None:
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
    teacher = rounded_teacher(start, model, tokenizer)
    data = load_text(start, model, tokenizer, cfg, window, shape.block_size, teacher)
    run = start.run(network.requires_grad_(True), data, cfg)
    objective = BlockLoss(network, teacher.target_engine if teacher else None)
    keep_freed_memory(any_size=True)  # the target's logits for one window are 100 MB or more

    def validate(data: Corpus) -> Report:
        run.save(f"step-{run.at.step:06}.pt")  # for evaluate.py to compare
        return objective.validate(affordable(run, VALID_TOKENS))

    fit_and_judge(start, run, objective, validate, model)


def main(argv: list[str] | None = None) -> None:
    groups = DrafterConfig, DistillConfig, DataConfig, TrainConfig
    flags = Flags(__doc__, *groups, argv=argv, defaults=DISTILLING)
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
        (fit_head if start.task["drafter"] == "mtp" else fit_block_drafter)(start, options)


if __name__ == "__main__":
    run_script(main)
