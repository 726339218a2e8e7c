"""The command `python evaluate.py`."""

from collections.abc import Collection
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from support.cli import Flags

from config import EvalConfig, LoadConfig, SampleConfig, SpecConfig, require
from dataio import checkpoint, synthetic
from dataio.hub_files import is_hugging_face
from support.console import note
from support.settings import printable
from workshop.engines.launcher import Job
from workshop.evaluation.line_up import DRAFT_LENGTH, subject_for
from workshop.evaluation.prompt_sets import Question, load_questions, spread
from workshop.evaluation.race import run_benchmark
from workshop.evaluation.results import block_size, open_journal, write_results
from workshop.evaluation.scoring import NEXT_TASK
from workshop.models.drafter_file import split_name
from workshop.models.loading import default_model, is_block_drafter
from workshop.runtime.defaults import sampling_for
from workshop.runtime.generator import BaseGenerator
from workshop.runtime.user_code import require_rule

WORKED_ANSWER = 512  # tokens; a model that is not chatting seldom stops by itself, and so gets less than a chat


def changed_at(name: str) -> list[int]:
    """So that samples from a checkpoint's earlier self are not taken for its own. A typo fails here, early."""
    if name.endswith(".py"):
        return [path.stat().st_mtime_ns] if (path := Path(name).expanduser()).is_file() else []
    if is_hugging_face(folder := split_name(name)[0]):
        return [file.stat().st_mtime_ns for file in sorted(Path(folder).expanduser().glob("*.safetensors"))]
    return [checkpoint.locate(split_name(name)[0]).stat().st_mtime_ns]


def note_unlike_stories(model: str, trained_on: str) -> None:
    """A model drafts and writes badly on prompts that are unlike its text, and the figures then mislead."""
    if not trained_on.endswith((checkpoint.BUNDLED_TRAINED_ON, synthetic.DESCRIPTION)):
        note(
            f"note: the prompts are the built-in story openings, but {printable(model)} was trained on "
            f"{printable(trained_on)}; to measure on such text, give --benchmarks a .txt file of prompts"
        )


def choose_questions(name: str, cfg: EvalConfig) -> list[Question]:
    everything = load_questions(name, Path(cfg.data_dir).expanduser(), cfg.question_template, cfg.answer_template)
    chosen = (spread(everything) if cfg.spread else everything)[: 20 if cfg.quick else cfg.num_samples]
    covered, categories = (len({question.category for question in questions}) for questions in (chosen, everything))
    if covered < categories:
        remedy = f"use {'' if cfg.spread else '--spread, and '}{categories} prompts or more"
        note(f"the {len(chosen)} prompt(s) of {name} cover {covered} of its {categories} categories; {remedy}")
    return chosen


def over_the_usual(given: dict[str, Any]) -> dict[str, Any]:
    """The flags, checked, over the defaults of `SampleConfig`. They name a journal, and are an old one's settings."""
    checked = sampling_for(given, {}, is_chat=True)
    return asdict(SampleConfig()) | {name: getattr(checked, name) for name in given}


def settings_of(
    generator: BaseGenerator, given: dict[str, Any], chat: bool, benchmarks: Collection[str]
) -> dict[str, Any]:
    if not chat and NEXT_TASK.keys() & set(benchmarks):
        given = {"max_new_tokens": WORKED_ANSWER} | given
    return asdict(generator.sampling(given, chat))


def identity_of(
    cfg: EvalConfig,
    models: list[str],
    load: dict[str, Any],
    samplings: list[dict[str, Any]],
    benchmarks: dict[str, list[Question]],
    built_in: Collection[str],
) -> tuple[object, ...]:
    """All that the samples depend on. A part is added only where it matters, so that older journals are found."""
    length = (cfg.draft_lengths or [DRAFT_LENGTH])[0]
    settings = samplings[0] | {"draft_length": length, "verify": cfg.rules[0], "block_size": block_size(length)}
    ages = [[] if name in built_in else changed_at(name) for name in (*models, *cfg.draft)]
    identity: tuple[object, ...] = (models, cfg.draft, cfg.chat, load, settings, benchmarks, ages)

    files = [name for name in cfg.draft if name not in built_in]
    if cfg.baselines or any(name.endswith(".py") or is_block_drafter(name) for name in files):
        identity += (cfg.baselines, bool(cfg.draft_lengths))
    temperatures = [sampling["temperature"] for sampling in samplings]
    systems = [question.system for questions in benchmarks.values() for question in questions if question.system]
    for part in [
        (temperatures[1:], cfg.block_sizes[1:], systems, cfg.template_option),
        (cfg.draft_length[1:], cfg.rules[1:], [changed_at(rule) for rule in cfg.rules if rule.endswith(".py")]),
    ]:
        if any(part):
            identity += part
    return identity if cfg.parallel == 1 else (*identity, "untimed")


def run_command(generator_class: type[BaseGenerator], doc: str | None, argv: list[str] | None) -> None:
    flags = Flags(doc, EvalConfig, LoadConfig, SampleConfig, SpecConfig, argv=argv)
    cfg = flags.build(EvalConfig)
    require("prediction" not in flags.values, "--prediction is for one answer, and not a benchmark; leave it out")
    for rule in cfg.rules:
        require_rule(rule, generator_class.lesson().rules)
    common = {name: value for name, value in flags.given(SampleConfig).items() if name != "temperature"}
    sweep = [common | {"temperature": temperature} for temperature in dict.fromkeys(cfg.temperature)] or [common]
    usual = [over_the_usual(given) for given in sweep]
    load = {name: value for name, value in flags.given(LoadConfig).items() if name != "ckpt"}
    benchmarks = {name: choose_questions(name, cfg) for name in cfg.benchmarks or ["stories"]}
    models = list(dict.fromkeys(cfg.ckpt or [default_model()]))
    counts = {"temperature": len(sweep), "block_size": len(cfg.draft_lengths), "verify": len(cfg.rules)}
    swept = tuple(setting for setting, count in counts.items() if count > 1)

    turns = sum(len(question.turns) for questions in benchmarks.values() for question in questions)
    trials = max(1, len(cfg.draft)) * max(1, len(cfg.draft_lengths)) * len(cfg.rules)
    tokens = common.get("max_new_tokens", SampleConfig.max_new_tokens)
    job = Job(requests=turns * len(sweep) * (1 + trials), tokens=tokens)
    subjects = []
    finished = False
    identity = identity_of(cfg, models, load, usual, benchmarks, generator_class.lesson().drafters)
    with open_journal(Path(cfg.out).expanduser(), identity, list(sweep[0])) as journal:
        try:
            for model in models:
                generator = generator_class.load(model, job=job, **{"engine": journal.engines.get(model)} | load)
                base = subject_for(model, generator, cfg)
                if "stories" in benchmarks:
                    note_unlike_stories(model, generator.checkpoint.get("trained_on", "other text"))
                for given in usual if journal.is_old else sweep:
                    sampling = settings_of(generator, given, base.chat, benchmarks)
                    subject = replace(base, about=sampling | base.about, swept=swept)
                    sampling = journal.settle(subject, sampling)
                    subject.about |= sampling
                    subjects.append(subject)
                    for name, questions in benchmarks.items():
                        run_benchmark(generator, subject, name, questions, sampling, journal)
                del generator  # before the next model needs the memory
            finished = True
        finally:
            if journal.done and subjects:
                write_results(subjects, benchmarks, journal, finished)
