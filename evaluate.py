"""Measure drafters: accepted length, speed-up and accuracy, beside plain decoding on the same prompts.

    python evaluate.py --ckpt bundled --draft mtp ngram dflash
    python evaluate.py --draft mtp my_drafter.py --block-size 2 4 8 --temperature 0 1
    python evaluate.py --draft-length 1 2 4 auto --verify rejection block
    python evaluate.py --draft checkpoints/dflash/step-*.pt
    python evaluate.py --draft checkpoints/dflash --baselines
    python evaluate.py --ckpt HuggingFaceTB/SmolLM2-360M-Instruct --draft HuggingFaceTB/SmolLM2-135M-Instruct \\
        --benchmarks gsm8k humaneval mtbench --quick --spread --temperature 0

Each sample is saved as it finishes. After an interruption the same command carries on.
"""

from collections.abc import Iterator
from dataclasses import asdict, replace
from datetime import datetime
from itertools import product
from pathlib import Path
from typing import Any

from support.cli import Flags, run_script

from config import EvalConfig, LoadConfig, SampleConfig, SpecConfig, require
from dataio import checkpoint, synthetic
from dataio.drafter_file import BASELINES, split_name
from dataio.loading import default_model, is_block_drafter, is_hugging_face
from dataio.prompts import parse_template_options, tokenise_prompt
from dataio.saving import locked
from decoding.completion import Completion
from decoding.interfaces import as_drafter
from decoding.scripts import require_rule
from decoding.thinking import starts_in_thought
from engines import Job
from evaluation import conditions, report, scoring
from evaluation.prompt_sets import Question, load_questions, request_for, spread
from evaluation.results import PLAIN, Journal, Subject, Trial, block_size, open_journal, write_result
from evaluation.stopwatch import Stopwatch
from generate import DRAFTERS, RULES, Generator
from generation.batch import Order
from support.console import note, printable, progress_bar

Runs = dict[str, scoring.Sample]  # of one question, by their names
DRAFT_LENGTH = 4  # unless a flag or a block drafter says otherwise


def timed_turn(generator: Generator, ids: list[int], index: int, options: dict[str, Any]) -> dict[str, Any]:
    completion = generator.stream(ids, index, **options)
    stopwatch = Stopwatch()
    completion.readers.append(stopwatch)
    turn = turn_of(completion, options)
    return turn | asdict(stopwatch)


def turn_of(completion: Completion, options: dict[str, Any]) -> dict[str, Any]:
    meta = completion.finish()
    return {
        "drafter": options.get("draft"),
        "block_size": block_size(options.get("draft_length")),
        **{key: meta[key] for key in ("text", "ids", "finish_reason", "seconds", "warning") if key in meta},
        "starts_in_thought": starts_in_thought(completion.prompt_ids, completion.cfg, completion.tokenizer),
        "drafted": [drafted for _, drafted, _ in completion.rounds],
        "accepted": [accepted for _, _, accepted in completion.rounds],
        "rounds": completion.rounds,
    }


def answer(
    generator: Generator, subject: Subject, benchmark: str, questions: dict[int, Question], sampling: dict[str, Any]
) -> Iterator[tuple[int, Runs | None]]:
    """Each question's index and its runs, as it is finished. The runs are None if it does not fit the context.

    One at a time, plain decoding and each drafter take turns, so that a drifting clock treats all alike.
    """
    ways = {PLAIN: sampling} | {name: sampling | trial._asdict() for name, trial in subject.trials.items()}
    unfinished: dict[int, Runs] = {index: {name: [] for name in ways} for index in questions}
    while unfinished:
        requests = {}
        orders = []
        for index, runs in list(unfinished.items()):
            question = questions[index]
            answers = [turn["text"] for turn in runs[PLAIN]]  # everyone goes on from the same conversation
            request = request_for(benchmark, question.turns, answers, subject.chat, question.system)
            ids = tokenise_prompt(request, generator.tokenizer, subject.about["template_options"])
            if len(ids) >= generator.context:
                del unfinished[index]
                yield index, None
            else:
                requests[index] = request
                orders += [Order(ids, index, options) for options in ways.values()]
        turns = turns_of(generator, orders, subject.about["parallel"])
        for index, request in requests.items():
            for name in ways:
                unfinished[index][name].append({"prompt": request} | next(turns))
            if len(unfinished[index][PLAIN]) == len(questions[index].turns):
                yield index, unfinished.pop(index)


def turns_of(generator: Generator, orders: list[Order], parallel: int) -> Iterator[dict[str, Any]]:
    """Requests that share their passes have no times of their own."""
    if parallel == 1:
        return (timed_turn(generator, *order) for order in orders)
    pairs = zip(generator.stream_many(orders, parallel), orders, strict=True)
    return (turn_of(completion, order.options) | {"seconds": 0.0} for completion, order in pairs)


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
        return as_drafter(generator.drafter(name, capacity=2)).longest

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


def subject_for(model: str, generator: Generator, cfg: EvalConfig) -> Subject:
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


def note_unlike_stories(model: str, trained_on: str) -> None:
    """A model drafts and writes badly on prompts that are unlike its text, and the figures then mislead."""
    if not trained_on.endswith((checkpoint.BUNDLED_TRAINED_ON, synthetic.DESCRIPTION)):
        note(
            f"note: the prompts are the built-in story openings, but {printable(model)} was trained on "
            f"{printable(trained_on)}; to measure on such text, give --benchmarks a .txt file of prompts"
        )


def choose_questions(name: str, cfg: EvalConfig) -> list[Question]:
    everything = load_questions(name, Path(cfg.data_dir).expanduser())
    chosen = (spread(everything) if cfg.spread else everything)[: 20 if cfg.quick else cfg.num_samples]
    covered, categories = (len({question.category for question in questions}) for questions in (chosen, everything))
    if covered < categories:
        remedy = f"use {'' if cfg.spread else '--spread, and '}{categories} prompts or more"
        note(f"the {len(chosen)} prompt(s) of {name} cover {covered} of its {categories} categories; {remedy}")
    return chosen


def write_results(
    subjects: list[Subject], benchmarks: dict[str, list[Question]], journal: Journal, finished: bool
) -> None:
    rows = []
    runs = [(subject, run) for subject in subjects for run in subject.trials]
    with locked(journal.path.with_name(".results.lock")):  # so that no other evaluation takes the same names
        for scratch in journal.path.parent.glob("eval-*.partial"):  # a killed one's
            scratch.unlink()
        stem = fresh_stem(journal.path.parent)
        for number, (subject, run) in enumerate(runs, start=1):
            numbered = f"{stem}-{number}" if len(runs) > 1 else str(stem)
            rows += write_result(subject, run, benchmarks, journal, numbered)
        report.write_csv(rows, Path(f"{stem}.csv"))
        note(f"wrote {stem}.csv")
        report.chart(rows, Path(f"{stem}.png"))
        if finished:  # last, so that after a failure above the same command finds the samples
            journal.path.rename(f"{stem}-samples.jsonl")
    if too_long := len({key[:3] for key, runs in journal.done.items() if runs is None}):
        note(f"{too_long} prompt(s) did not fit the context and were left out")
    print(report.table(rows))


def identity_of(
    cfg: EvalConfig,
    models: list[str],
    load: dict[str, Any],
    samplings: list[dict[str, Any]],
    benchmarks: dict[str, list[Question]],
) -> tuple[object, ...]:
    """All that the samples depend on. A part is added only where it matters, so that older journals are found."""
    length = (cfg.draft_lengths or [DRAFT_LENGTH])[0]
    settings = samplings[0] | {"draft_length": length, "verify": cfg.rules[0], "block_size": block_size(length)}
    ages = [changed_at(name) for name in (*models, *cfg.draft)]
    identity: tuple[object, ...] = (models, cfg.draft, cfg.chat, load, settings, benchmarks, ages)

    files = [name for name in cfg.draft if name not in DRAFTERS]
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


def run_benchmark(
    generator: Generator,
    subject: Subject,
    name: str,
    questions: list[Question],
    sampling: dict[str, Any],
    journal: Journal,
) -> None:
    parallel = subject.about["parallel"]
    left = [index for index in range(len(questions)) if subject.key(name, index) not in journal.done]
    at_once = (
        1 if parallel == 1 else 8 * parallel
    )  # enough that the last few, in passes that are not full, count little
    with progress_bar(
        desc=printable(name), unit="prompt", total=len(questions), initial=len(questions) - len(left)
    ) as bar:
        for first in range(0, len(left), at_once):
            group = {index: questions[index] for index in left[first : first + at_once]}
            for index, runs in answer(generator, subject, name, group, sampling):
                about = {
                    "model": subject.name,
                    "benchmark": name,
                    "index": index,
                    "temperature": sampling["temperature"],
                }
                engine = generator.target_engine.name
                journal.add(subject.key(name, index), runs, engine, **about, **asdict(questions[index]))
                bar.update()


def main(argv: list[str] | None = None) -> None:
    flags = Flags(__doc__, EvalConfig, LoadConfig, SampleConfig, SpecConfig, argv=argv)
    cfg = flags.build(EvalConfig)
    for rule in cfg.rules:
        require_rule(rule, RULES)
    temperatures = list(dict.fromkeys(cfg.temperature or [SampleConfig.temperature]))
    common = SampleConfig(**{name: value for name, value in flags.given(SampleConfig).items() if name != "temperature"})
    samplings = [asdict(replace(common, temperature=temperature)) for temperature in temperatures]
    load = {name: value for name, value in flags.given(LoadConfig).items() if name != "ckpt"}
    benchmarks = {name: choose_questions(name, cfg) for name in cfg.benchmarks or ["stories"]}
    models = list(dict.fromkeys(cfg.ckpt or [default_model()]))
    counts = {"temperature": len(temperatures), "block_size": len(cfg.draft_lengths), "verify": len(cfg.rules)}
    swept = tuple(setting for setting, count in counts.items() if count > 1)

    turns = sum(len(question.turns) for questions in benchmarks.values() for question in questions)
    trials = max(1, len(cfg.draft)) * max(1, len(cfg.draft_lengths)) * len(cfg.rules)
    job = Job(requests=turns * len(samplings) * (1 + trials), tokens=common.max_new_tokens)
    subjects = []
    finished = False
    with open_journal(Path(cfg.out).expanduser(), identity_of(cfg, models, load, samplings, benchmarks)) as journal:
        try:
            for model in models:
                generator = Generator.load(model, job=job, **{"engine": journal.engines.get(model)} | load)
                base = subject_for(model, generator, cfg)
                if "stories" in benchmarks:
                    note_unlike_stories(model, generator.checkpoint.get("trained_on", "other text"))
                for sampling in samplings:
                    subject = replace(base, about=sampling | base.about, swept=swept)
                    subjects.append(subject)
                    for name, questions in benchmarks.items():
                        run_benchmark(generator, subject, name, questions, sampling, journal)
                del generator  # before the next model needs the memory
            finished = True
        finally:
            if journal.done and subjects:
                write_results(subjects, benchmarks, journal, finished)


if __name__ == "__main__":
    run_script(main)
