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
MOST_CUT = 0.1  # with a larger share of answers cut short, an accuracy would measure the limit and not the model


def subject_key(key: Key) -> Key:
    """Without the benchmark and the index."""
    return (key[0], *key[3:])


class Journal:
    """Finished samples, one on each line."""

    def __init__(self, path: Path, is_old: bool) -> None:
        """An old one was begun when every model had the defaults of `SampleConfig`, and so it ends with those."""
        self.path = path
        self.is_old = is_old
        entries = recover_lines(path)
        self.done = {tuple(entry["key"]): entry["runs"] for entry in entries}
        # One result must not mix two engines or two settings. The default engine changes once its kernels are cached,
        # and the default settings with a model's generation_config.json.
        self.engines = {entry["key"][0]: entry.get("engine") for entry in entries}
        self.samplings = {subject_key(entry["key"]): entry["sampling"] for entry in entries if "sampling" in entry}
        if self.done:
            note(f"carrying on from the {len(self.done)} samples in {self.path}, with the settings that they had")

    def settle(self, subject: "Subject", sampling: dict[str, Any]) -> dict[str, Any]:
        """The subject's settings: those of its earlier samples, or else these."""
        return self.samplings.setdefault(subject_key(subject.key("", 0)), sampling)

    def add(self, key: Key, runs: dict[str, scoring.Sample] | None, engine: str | None = None, **about: object) -> None:
        sampling = self.samplings[subject_key(key)]
        append_line(self.path, {**about, "engine": engine, "sampling": sampling, "key": key, "runs": runs})
        self.done[key] = runs


def journal_name(identity: object) -> str:
    return f"unfinished-{hashlib.sha256(repr(identity).encode()).hexdigest()[:12]}"


@contextmanager
def open_journal(out: Path, identity: object, given: list[str]) -> Iterator[Journal]:
    """Its file is named after everything that the samples depend on, and is one process's at a time.

    It matters which sampling flags were `given`, even at their usual values. To the name of an old journal it did not.
    """
    is_old = (out / f"{journal_name(identity)}.jsonl").exists()
    name = journal_name(identity if is_old else (identity, sorted(given)))
    with locked(out / f".{name}.lock", f"the same evaluation is already running in {out}"):
        journal = Journal(out / f"{name}.jsonl", is_old)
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


def note_cut_answers(benchmark: str, figures: dict[str, Any], limit: int) -> None:
    if cut := max(figures["num_cut_short"], figures["plain"]["num_cut_short"]):
        count = figures["num_samples"]
        if benchmark == "humaneval":
            effect = "and may fail their tests for that"
        else:
            effect = "so there is no accuracy" if cut > MOST_CUT * count else "and count as wrong"
        remedy = f"raise --max-new-tokens above {limit:,}, if the context holds more"
        note(f"{cut} of {count} answers to {benchmark} were cut short, {effect}; {remedy}")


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
        for part, samples in (found, ours), (found["plain"], plain):
            part["num_cut_short"] = sum(scoring.is_cut(turns[-1], name, subject.chat) for turns in samples)
            if name == "gsm8k":
                right = [question.reference or "" for question, runs in tried if runs]
                can_tell = part["num_cut_short"] <= MOST_CUT * len(samples)
                part["accuracy"] = scoring.accuracy(samples, right, thinking, subject.chat) if can_tell else None
        if name == "gsm8k":
            found["accuracy_ci95"] = scoring.share_interval(found["accuracy"], len(ours))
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
        if name in scoring.NEXT_TASK:
            note_cut_answers(name, result[name], settings["max_new_tokens"])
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
