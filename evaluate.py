"""Measure drafters: accepted length, speed-up and accuracy, beside plain decoding on the same prompts.

    python evaluate.py --ckpt bundled --draft mtp ngram dflash
    python evaluate.py --draft mtp my_drafter.py --block-size 2 4 8 --temperature 0 1
    python evaluate.py --draft checkpoints/dflash/step-*.pt
    python evaluate.py --draft checkpoints/dflash --baselines
    python evaluate.py --ckpt HuggingFaceTB/SmolLM2-360M-Instruct --draft HuggingFaceTB/SmolLM2-135M-Instruct \\
        --benchmarks gsm8k humaneval mtbench --quick --spread --temperature 0

Each sample is saved as it finishes. After an interruption the same command carries on.
"""

from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import cli

from config import EvalConfig, LoadConfig, SampleConfig, SpecConfig, require
from console import note, printable, progress_bar
from dataio import checkpoint
from dataio.drafter_file import BASELINES, split_name
from dataio.loading import default_model, is_block_drafter, is_hugging_face
from dataio.prompts import parse_template_options, tokenise_prompt
from dataio.saving import locked
from decoding.interfaces import UserDrafter
from decoding.thinking import starts_in_thought
from engines import Job
from evaluation import conditions, report, scoring
from evaluation.prompt_sets import Question, load_questions, request_for, spread
from evaluation.results import PLAIN, Journal, Subject, block_size, open_journal, write_result
from evaluation.stopwatch import Stopwatch
from generate import DRAFTERS, Generator


def timed_turn(generator: Generator, ids: list[int], index: int, options: dict[str, Any]) -> dict[str, Any]:
    make_drafter = generator.drafter
    with Stopwatch() as watch:
        watch.replace(generator, "drafter", lambda *args: watch.drafting(make_drafter(*args)))
        watch.replace(generator.runner, "step", watch.timed("verify_seconds", generator.runner.step))
        completion = generator.stream(ids, index, **options)
        completion.tokens = watch.after_prefill(completion.tokens)
        meta = completion.finish()
    return {
        "drafter": options.get("draft"),
        "block_size": block_size(options.get("draft_length")),
        **{key: meta[key] for key in ("text", "ids", "finish_reason", "seconds", "warning") if key in meta},
        "starts_in_thought": starts_in_thought(ids, completion.cfg, generator.tokenizer),
        **watch.seconds,
        "drafted": [drafted for _, drafted, _ in completion.rounds],
        "accepted": [accepted for _, _, accepted in completion.rounds],
        "rounds": completion.rounds,
    }


def answer(
    generator: Generator, subject: Subject, benchmark: str, question: Question, index: int,
    sampling: dict[str, Any], speculation: dict[str, Any],
) -> dict[str, scoring.Sample] | None:  # fmt: skip
    """Plain decoding and each drafter in turn, so that a drifting clock treats all alike. None if it does not fit."""
    runs: dict[str, scoring.Sample] = {name: [] for name in (PLAIN, *subject.drafts)}
    for _ in question.turns:
        answers = [turn["text"] for turn in runs[PLAIN]]  # everyone goes on from the same conversation
        request = request_for(benchmark, question.turns, answers, subject.chat, question.system)
        ids = tokenise_prompt(request, generator.tokenizer, subject.about["template_options"])
        if len(ids) >= generator.context:
            return None
        for name, turns in runs.items():
            options = sampling if name == PLAIN else sampling | subject.speculation(name, speculation)
            turns.append({"prompt": request} | timed_turn(generator, ids, index, options))
    return runs


def fresh_stem(out: Path) -> Path:
    stamp = f"eval-{datetime.now():%Y%m%d-%H%M%S}"
    while any(out.glob(stamp + "*")):
        stamp += "x"
    return out / stamp


def changed_at(name: str) -> list[int]:
    """So that samples from a checkpoint's earlier self are not taken for its own. A typo fails here, early."""
    if name.endswith(".py"):
        return [path.stat().st_mtime_ns] if (path := Path(name).expanduser()).is_file() else []
    if is_hugging_face(folder := split_name(name)[0]):
        return [file.stat().st_mtime_ns for file in sorted(Path(folder).expanduser().glob("*.safetensors"))]
    return [] if name in DRAFTERS else [checkpoint.locate(split_name(name)[0]).stat().st_mtime_ns]


def line_up(generator: Generator, cfg: EvalConfig) -> dict[str, int | None]:
    """Each drafter to run, with the drafts in its block if it has one."""

    def longest(name: str) -> int | None:
        return UserDrafter(generator.drafter(name, capacity=2)).longest

    names = list(cfg.draft or [generator.default_drafter])
    if cfg.baselines:
        blocks = [
            name for name in names if longest(name) and name in generator.draft_models and not split_name(name)[1]
        ]
        require(blocks, "--baselines is for block drafters, and --draft names none")
        names += [f"{name}:{baseline}" for name in blocks for baseline in BASELINES]
    return {name: longest(name) for name in names}


def subject_for(model: str, generator: Generator, cfg: EvalConfig, length: str | int | None) -> Subject:
    """Loads, checks and warms up the drafters before any clock starts. `length` is that of --draft-length."""
    launcher, chat = generator.launcher, bool(generator.tokenizer.chat_template) if cfg.chat is None else cfg.chat
    require(chat or not cfg.template_option, "--template-option needs a chat template in use; leave it out")
    about = {"engine": generator.engine, "quantize": launcher.quantize, "template_options": parse_template_options(cfg)}
    subject = Subject(model, chat, about | {"precision": conditions.precision(generator.runner, launcher)})
    for draft, longest in line_up(generator, cfg).items():
        for size in cfg.block_sizes:
            most = (longest or size) + 1
            require(size <= most, f"--block-size {size} is more than {draft} can draft; lower it to {most} or less")
        generator.stream(
            "Hello", draft=draft, max_new_tokens=4, draft_length=length if block_size(length) else 1
        ).finish()
        runner = generator.runner if draft == "mtp" else generator.draft_models.get(draft)
        subject.precisions[draft] = conditions.precision(runner, launcher) if runner else None
        if draft != "mtp" and subject.precisions[draft] == "int8":
            note(f"{draft} is rounded to int8, which may lower its accepted length; --draft-as-stored turns that off")
        if len(cfg.block_sizes) > 1:
            subject.lengths |= {f"{draft}@{size}": size - 1 for size in cfg.block_sizes}
            subject.drafts |= {f"{draft}@{size}": draft for size in cfg.block_sizes}
        else:
            subject.drafts[draft] = draft
            if longest and not (cfg.block_size or length):
                subject.lengths[draft] = longest
    return replace(subject, about=subject.about | conditions.machine(generator.device))


def choose_questions(name: str, cfg: EvalConfig) -> list[Question]:
    everything = load_questions(name, Path(cfg.data_dir).expanduser())
    chosen = (spread(everything) if cfg.spread else everything)[: 20 if cfg.quick else cfg.num_samples]
    covered, categories = (len({question.category for question in questions}) for questions in (chosen, everything))
    if covered < categories:
        remedy = f"use {'' if cfg.spread else '--spread, and '}{categories} prompts or more"
        note(f"the {len(chosen)} prompt(s) of {name} cover {covered} of its {categories} categories; {remedy}")
    return chosen


def write_results(
    subjects: list[Subject], benchmarks: dict[str, list[Question]], journal: Journal, settings: dict[str, Any],
    finished: bool,
) -> None:  # fmt: skip
    rows, pairs = [], [(subject, drafter) for subject in subjects for drafter in subject.drafts]
    with locked(journal.path.with_name(".results.lock")):  # so that no other evaluation takes the same names
        for scratch in journal.path.parent.glob("eval-*.partial"):  # a killed one's
            scratch.unlink()
        stem = fresh_stem(journal.path.parent)
        for number, pair in enumerate(pairs, start=1):
            rows += write_result(*pair, benchmarks, journal, settings, str(stem) + f"-{number}" * (len(pairs) > 1))
        report.chart(rows, Path(f"{stem}.png"))
        if finished:  # last, so that after a failure above the same command finds the samples
            journal.path.rename(f"{stem}-samples.jsonl")
    if too_long := len({key[:3] for key, runs in journal.done.items() if runs is None}):
        note(f"{too_long} prompt(s) did not fit the context and were left out")
    print(report.table(rows))


def main(argv: list[str] | None = None) -> None:
    flags = cli.Flags(__doc__, EvalConfig, LoadConfig, SampleConfig, SpecConfig, argv=argv)
    cfg, length = flags.build(EvalConfig), flags.values.get("draft_length")
    temperatures = list(dict.fromkeys(cfg.temperature or [SampleConfig.temperature]))
    common = SampleConfig(**{name: value for name, value in flags.given(SampleConfig).items() if name != "temperature"})
    samplings = [asdict(replace(common, temperature=temperature)) for temperature in temperatures]
    load = {name: value for name, value in flags.given(LoadConfig).items() if name != "ckpt"}
    require(not cfg.block_size or length is None, "give --block-size or --draft-length, not both")
    shared = flags.values.get("draft_length", (cfg.block_sizes or [5])[0] - 1)
    speculation = {"draft_length": shared, "verify": flags.values.get("verify", "rejection")}
    SpecConfig(**speculation)
    settings = samplings[0] | speculation | {"block_size": block_size(shared)}

    benchmarks = {name: choose_questions(name, cfg) for name in cfg.benchmarks or ["stories"]}
    models, out = list(dict.fromkeys(cfg.ckpt or [default_model()])), Path(cfg.out).expanduser()
    # Each later part is added only where it matters, so that an older version's journal is still found.
    ages = [changed_at(name) for name in (*models, *cfg.draft)]
    identity: tuple[object, ...] = (models, cfg.draft, cfg.chat, load, settings, benchmarks, ages)
    if cfg.baselines or any(
        name.endswith(".py") or is_block_drafter(name) for name in cfg.draft if name not in DRAFTERS
    ):
        identity += (cfg.baselines, bool(cfg.block_size or length))
    systems = [question.system for questions in benchmarks.values() for question in questions if question.system]
    later = (temperatures[1:], cfg.block_sizes[1:], systems, cfg.template_option)

    turns = sum(len(question.turns) for questions in benchmarks.values() for question in questions)
    runs_each = len(samplings) * (1 + max(1, len(cfg.draft)) * max(1, len(cfg.block_sizes)))
    job = Job(requests=turns * runs_each, tokens=common.max_new_tokens)
    subjects, finished = [], False
    with open_journal(out, identity + later if any(later) else identity) as journal:
        try:
            for model in models:
                generator = Generator.load(model, job=job, **{"engine": journal.engines.get(model)} | load)
                first = subject_for(model, generator, cfg, length)
                for sampling in samplings:
                    swept = (sampling["temperature"],) if len(samplings) > 1 else ()
                    subject = replace(first, about=first.about | sampling | {"spread": cfg.spread}, swept=swept)
                    subjects.append(subject)
                    for name, questions in benchmarks.items():
                        for index, question in enumerate(progress_bar(questions, desc=printable(name), unit="prompt")):
                            if subject.key(name, index) not in journal.done:
                                runs = answer(generator, subject, name, question, index, sampling, speculation)
                                journal.add(
                                    subject.key(name, index), runs, generator.engine, model=model, benchmark=name,
                                    index=index, temperature=sampling["temperature"], **asdict(question),
                                )  # fmt: skip
                del generator  # before the next model needs the memory
            finished = True
        finally:
            if journal.done and subjects:
                write_results(subjects, benchmarks, journal, settings, finished)


if __name__ == "__main__":
    cli.run(main)
