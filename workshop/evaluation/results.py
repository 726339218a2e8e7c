"""What an evaluation writes: each sample as it finishes, and then the figures of each run."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from dataio.saving import append_line, locked, recover_lines, replacing
from support.console import note
from workshop.evaluation import report, scoring
from workshop.evaluation.prompt_sets import Question

PLAIN = ""  # in place of a drafter's name
Key = tuple[str | float, ...]  # model, benchmark, index, and in a sweep the temperature


class Journal:
    """Finished samples, one on each line."""

    def __init__(self, path: Path) -> None:
        self.path, entries = path, recover_lines(path)
        self.done = {tuple(entry["key"]): entry["runs"] for entry in entries}
        # The default engine changes once its kernels are cached, and one result must not mix two.
        self.engines = {entry["key"][0]: entry.get("engine") for entry in entries}
        if self.done:
            note(f"carrying on from the {len(self.done)} samples in {self.path}")

    def add(self, key: Key, runs: dict[str, scoring.Sample] | None, engine: str | None = None, **about: object) -> None:
        append_line(self.path, {**about, "engine": engine, "key": key, "runs": runs})
        self.done[key] = runs


@contextmanager
def open_journal(out: Path, identity: object) -> Iterator[Journal]:
    """Its file is named after everything that the samples depend on, and is one process's at a time."""
    name = f"unfinished-{hashlib.sha256(repr(identity).encode()).hexdigest()[:12]}"
    with locked(out / f".{name}.lock", f"the same evaluation is already running in {out}"):
        journal = Journal(out / f"{name}.jsonl")
        try:
            yield journal
        finally:
            if not journal.done:
                journal.path.unlink()


class Trial(NamedTuple):
    """One way to speculate, as `Generator.stream` takes it."""

    draft: str
    draft_length: str | int
    verify: str


@dataclass
class Subject:
    """One model at one temperature, and how it is asked."""

    name: str
    chat: bool
    about: dict[str, Any]
    trials: dict[str, Trial] = field(default_factory=dict)  # by the name of their run: DRAFTER[@SIZE][/RULE]
    precisions: dict[str, str | None] = field(default_factory=dict)  # of each drafter
    swept: tuple[str, ...] = ()  # which of temperature, block_size and verify take several values

    def key(self, benchmark: str, index: int) -> Key:
        temperature = [self.about["temperature"]] if "temperature" in self.swept else []
        return (self.name, benchmark, index, *temperature)


def block_size(draft_length: str | int | None) -> int | None:
    return None if draft_length is None or draft_length == "auto" else int(draft_length) + 1


def write_result(
    subject: Subject, run: str, benchmarks: dict[str, list[Question]], journal: Journal, stem: str
) -> list[report.Row]:
    """The JSON file of one run."""
    trial = subject.trials[run]
    draft = trial.draft
    size = block_size(trial.draft_length)
    settings = subject.about | trial._asdict()
    settings |= {"chat": subject.chat, "block_size": size, "draft_precision": subject.precisions[draft]}
    result: dict[str, Any] = {"model": subject.name, "drafter": draft, "block_size": size}
    result |= {"complete": True, "settings": settings}
    greedy = not settings["temperature"]
    thinking = (settings["think_start"], settings["think_end"])

    def figures(name: str, tried: list[tuple[Question, Any]]) -> dict[str, Any]:
        ours, plain = ([runs[who] for _, runs in tried if runs] for who in (run, PLAIN))
        found = scoring.figures(ours, plain, greedy)
        found["num_too_long"] = len(tried) - len(ours)
        found["num_cut_short"] = sum(turns[-1]["finish_reason"] in ("length", "context") for turns in ours)
        if name == "gsm8k":
            right = [question.reference or "" for question, runs in tried if runs]
            found["accuracy"], found["plain"]["accuracy"] = (
                scoring.accuracy(x, right, thinking) for x in (ours, plain)
            )
            found["accuracy_ci95"] = scoring.share_interval(found["accuracy"], len(right))
        return found

    for name, questions in benchmarks.items():
        keys = {subject.key(name, index): question for index, question in enumerate(questions)}
        tried = [(question, journal.done[key]) for key, question in keys.items() if key in journal.done]
        result["complete"] &= len(tried) == len(questions)
        result[name] = figures(name, tried)
        result[name]["categories"] = {
            category: figures(name, [pair for pair in tried if pair[0].category == category])
            for category in sorted({question.category for question, _ in tried} - {""})
        }
        if name == "gsm8k" and (cut := result[name]["num_cut_short"]):
            note(f"{cut} GSM8K answer(s) were cut short; raise --max-new-tokens for accuracy")
        idle = Counter(turn["warning"] for _, runs in tried if runs for turn in runs[run] if "warning" in turn)
        for warning, count in idle.items():
            note(f"warning: in {count} answer(s) of {name}, {warning}")
        if name == "humaneval":
            with replacing(Path(f"{stem}-humaneval.jsonl")) as partial, open(partial, "w", encoding="utf-8") as file:
                for question, (turn,) in ((question, runs[run]) for question, runs in tried if runs):
                    text = scoring.whole_text(turn, thinking)
                    code = scoring.code_completion(text, subject.chat, question.turns[0], thinking)
                    print(json.dumps({"task_id": question.reference, "completion": code}), file=file)
    with replacing(Path(f"{stem}.json")) as partial:
        partial.write_text(json.dumps(result, indent=2), "utf-8")
    note(f"wrote {stem}.json")
    point = {key: settings[key] for key in ("temperature", "draft_length", "verify")} | {"block_size": size or "auto"}
    swept = {key: point[key] for key in subject.swept}
    return [(subject.name, draft, name, result[name] | swept | {"point": point}) for name in benchmarks]


def fresh_stem(out: Path) -> Path:
    stamp = f"eval-{datetime.now():%Y%m%d-%H%M%S}"
    while any(out.glob(stamp + "*")):
        stamp += "x"
    return out / stamp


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
