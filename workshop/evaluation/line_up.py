"""From evaluate.py's flags to the drafters, lengths and rules that are to race."""

from itertools import product

from config import EvalConfig, require
from dataio.prompts import parse_template_options
from support.console import note
from workshop.evaluation import conditions
from workshop.evaluation.results import Subject, Trial, block_size
from workshop.models.drafter_file import BASELINES, split_name
from workshop.runtime.generator import BaseGenerator

DRAFT_LENGTH = 4  # unless a flag or a block drafter says otherwise


def line_up(generator: BaseGenerator, cfg: EvalConfig) -> dict[str, int | None]:
    """Each drafter to run, with the drafts in its block if it has one."""

    def longest(name: str) -> int | None:
        return generator.drafter(name, capacity=2).longest

    names = list(cfg.draft or [generator.default_drafter])
    if cfg.baselines:
        blocks = [
            name for name in names if longest(name) and name in generator.draft_models and not split_name(name)[1]
        ]
        require(blocks, "--baselines is for block drafters, and --draft names none")
        names += [f"{name}:{baseline}" for name in blocks for baseline in BASELINES]
    return {name: longest(name) for name in names}


def trials_of(draft: str, longest: int | None, cfg: EvalConfig) -> dict[str, Trial]:
    """Each length with each rule, under a name that says what sets it apart."""
    for size in cfg.block_sizes:
        most = (longest or size) + 1
        require(size <= most, f"--block-size {size} is more than {draft} can draft; lower it to {most} or less")
    lengths = cfg.draft_lengths or [longest or DRAFT_LENGTH]
    trials = {}
    for length, rule in product(lengths, cfg.rules):
        name = draft
        if len(lengths) > 1:
            name += f"@{block_size(length) or 'auto'}"
        if len(cfg.rules) > 1:
            name += f"/{rule}"
        trials[name] = Trial(draft, length, rule)
    return trials


def subject_for(model: str, generator: BaseGenerator, cfg: EvalConfig) -> Subject:
    """Loads, checks and warms up the drafters before any clock starts."""
    chat = bool(generator.tokenizer.chat_template) if cfg.chat is None else cfg.chat
    require(chat or not cfg.template_option, "--template-option needs a chat template in use; leave it out")
    about = {
        "engine": generator.target_engine.name,
        "quantize": generator.launcher.quantize,
        "template_options": parse_template_options(cfg),
        "precision": conditions.precision(generator.target_engine),
        "spread": cfg.spread,
        "parallel": cfg.parallel,
    }
    subject = Subject(model, chat, about)
    for rule in cfg.rules:
        generator.rule(rule)
    most_drafts = max((int(length) for length in cfg.draft_length if length != "auto"), default=1)
    for draft, longest in line_up(generator, cfg).items():
        subject.trials |= trials_of(draft, longest, cfg)
        generator.stream("Hello", draft=draft, max_new_tokens=4, draft_length=most_drafts).finish()
        engine = generator.target_engine if draft == "mtp" else generator.draft_models.get(draft)
        subject.precisions[draft] = conditions.precision(engine) if engine else None
        if draft != "mtp" and subject.precisions[draft] == "int8":
            note(f"{draft} is rounded to int8, which may lower its accepted length; --draft-as-stored turns that off")
    subject.about |= conditions.machine(generator.device)  # last, as it lists the libraries that were loaded
    return subject
