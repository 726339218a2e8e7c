"""Measure drafters: accepted length, speed-up and accuracy, beside plain decoding on the same prompts.

    python evaluate.py --draft mtp ngram dflash
    python evaluate.py --draft checkpoints/dflash/step-*.pt
    python evaluate.py --draft checkpoints/dflash --baselines
    python evaluate.py --ckpt HuggingFaceTB/SmolLM2-360M-Instruct --draft HuggingFaceTB/SmolLM2-135M-Instruct \\
        --benchmarks gsm8k humaneval mtbench --quick --temperature 0

Each sample is saved as it finishes. After an interruption the same command carries on.
"""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import cli
from config import EvalConfig, LoadConfig, SampleConfig, SpecConfig, require
from console import note, progress_bar
from dataio import checkpoint
from dataio.drafter_file import BASELINES, split_name
from dataio.loading import default_model, is_block_drafter, is_hugging_face
from dataio.prompts import tokenise_prompt
from dataio.saving import append_line, recover_lines
from decoding.interfaces import UserDrafter
from engines import Job
from evaluation import report, scoring
from evaluation.prompt_sets import Question, load_questions, request_for
from generate import DRAFTERS, Generator

PLAIN = ""  # in place of a drafter's name


class Journal:
    """Finished samples, one on each line, in a file named after everything that they depend on."""

    def __init__(self, out: Path, identity: object) -> None:
        self.path = out / f"unfinished-{hashlib.sha256(repr(identity).encode()).hexdigest()[:12]}.jsonl"
        entries = list(recover_lines(self.path))
        self.done = {tuple(entry["key"]): entry["runs"] for entry in entries}
        # The default engine changes once its kernels are cached, and one result must not mix two.
        self.engines = {entry["key"][0]: entry.get("engine") for entry in entries}
        if self.done:
            note(f"carrying on from the {len(self.done)} samples in {self.path}")

    def add(self, key: tuple[str, str, int], runs: dict[str, scoring.Sample] | None, engine: str) -> None:
        append_line(self.path, {"key": key, "engine": engine, "runs": runs})
        self.done[key] = runs


@dataclass
class Subject:
    """One model, and how it is asked."""

    name: str
    drafters: list[str]
    chat: bool
    about: dict[str, Any]
    lengths: dict[str, int] = field(default_factory=dict)  # of the drafters that keep to their own

    def speculation(self, drafter: str, shared: dict[str, Any]) -> dict[str, Any]:
        return shared | {"draft_length": self.lengths.get(drafter, shared["draft_length"])}


def answer(
    generator: Generator, subject: Subject, benchmark: str, question: Question, index: int,
    sampling: dict[str, Any], speculation: dict[str, Any],
) -> dict[str, scoring.Sample] | None:  # fmt: skip
    """Plain decoding and each drafter in turn, so that a drifting clock treats all alike. None if it does not fit."""
    runs: dict[str, scoring.Sample] = {name: [] for name in (PLAIN, *subject.drafters)}
    for _ in question.turns:
        answers = [turn["text"] for turn in runs[PLAIN]]  # everyone goes on from the same conversation
        request = request_for(benchmark, question.turns, answers, subject.chat, question.system)
        ids = tokenise_prompt(request, generator.tokenizer)
        if len(ids) >= generator.context:
            return None
        for name, turns in runs.items():
            options = sampling if name == PLAIN else sampling | subject.speculation(name, speculation) | {"draft": name}
            completion = generator.stream(ids, index, **options)
            meta = completion.finish()
            turns.append(
                {key: meta[key] for key in ("text", "ids", "seconds", "finish_reason")} | {"rounds": completion.rounds}
            )
    return runs


def write_result(
    subject: Subject, drafter: str, benchmarks: dict[str, list[Question]], journal: Journal,
    settings: dict[str, Any], stem: str,
) -> list[report.Row]:  # fmt: skip
    """The JSON file of one model with one drafter."""
    settings = subject.speculation(drafter, settings)
    settings["block_size"] = None if settings["draft_length"] == "auto" else int(settings["draft_length"]) + 1
    result = {"model": subject.name, "drafter": drafter, "block_size": settings["block_size"], "complete": True}
    result["settings"] = settings | subject.about | {"chat": subject.chat}
    for name, questions in benchmarks.items():
        keys = {(subject.name, name, index): question for index, question in enumerate(questions)}
        tried = [(question, journal.done[key]) for key, question in keys.items() if key in journal.done]
        references = [question.reference or "" for question, runs in tried if runs]
        ours, plain = ([runs[who] for _, runs in tried if runs] for who in (drafter, PLAIN))
        result["complete"] &= len(tried) == len(questions)
        result[name] = figures = scoring.figures(ours, plain, greedy=not settings["temperature"])
        figures["num_too_long"] = len(tried) - len(ours)
        figures["num_cut_short"] = sum(turns[-1]["finish_reason"] in ("length", "context") for turns in ours)
        if name == "gsm8k":
            if figures["num_cut_short"]:
                note(f"{figures['num_cut_short']} GSM8K answer(s) were cut short; raise --max-new-tokens for accuracy")
            figures["accuracy"], figures["plain"]["accuracy"] = (scoring.accuracy(x, references) for x in (ours, plain))
        if name == "humaneval":
            with open(f"{stem}-humaneval.jsonl", "w", encoding="utf-8") as file:
                for task, (turn,) in zip(references, ours, strict=True):
                    code = scoring.code_completion(turn["text"], subject.chat)
                    print(json.dumps({"task_id": task, "completion": code}), file=file)
    Path(f"{stem}.json").write_text(json.dumps(result, indent=2), "utf-8")
    note(f"wrote {stem}.json")
    return [(subject.name, drafter, name, result[name]) for name in benchmarks]


def fresh_stem(out: Path) -> Path:
    stamp = f"eval-{datetime.now():%Y%m%d-%H%M%S}"
    while any(out.glob(stamp + "*")):
        stamp += "x"
    return out / stamp


def changed_at(name: str) -> list[int]:
    """So that samples from a checkpoint's earlier self are not taken for its own. A typo fails here, early."""
    if is_hugging_face(path := split_name(name)[0]):
        return [file.stat().st_mtime_ns for file in sorted(Path(path).expanduser().glob("*.safetensors"))]
    return [] if name in DRAFTERS else [checkpoint.locate(split_name(name)[0]).stat().st_mtime_ns]


def line_up(generator: Generator, cfg: EvalConfig) -> dict[str, int | None]:
    """Each drafter to run, with the drafts in its block if it has one."""

    def longest(name: str) -> int | None:
        return UserDrafter(generator.drafter(name, capacity=2)).longest

    names = list(cfg.draft or [generator.default_drafter])
    if cfg.baselines:
        blocks = [name for name in names if longest(name) and not split_name(name)[1]]
        require(blocks, "--baselines is for block drafters, and --draft names none")
        names += [f"{name}:{baseline}" for name in blocks for baseline in BASELINES]
    return {name: longest(name) for name in names}


def main(argv: list[str] | None = None) -> None:
    flags = cli.Flags(__doc__, EvalConfig, LoadConfig, SampleConfig, SpecConfig, argv=argv)
    cfg, sampling = flags.build(EvalConfig), asdict(flags.build(SampleConfig))
    load = {name: value for name, value in flags.given(LoadConfig).items() if name != "ckpt"}
    require(not (cfg.block_size and "draft_length" in flags.values), "give --block-size or --draft-length, not both")
    length = flags.values.get("draft_length", (cfg.block_size or 5) - 1)
    speculation = {"draft_length": length, "verify": flags.values.get("verify", "rejection")}
    SpecConfig(**speculation)
    settings = sampling | speculation | {"block_size": None if length == "auto" else int(length) + 1}
    chosen = bool(cfg.block_size or "draft_length" in flags.values)

    limit, data_dir, out = (
        20 if cfg.quick else cfg.num_samples,
        Path(cfg.data_dir).expanduser(),
        Path(cfg.out).expanduser(),
    )
    benchmarks = {name: load_questions(name, data_dir)[:limit] for name in cfg.benchmarks or ["stories"]}
    models = list(dict.fromkeys(cfg.ckpt or [default_model()]))
    out.mkdir(parents=True, exist_ok=True)
    ages = [changed_at(name) for name in (*models, *cfg.draft)]
    identity: tuple[object, ...] = (models, cfg.draft, cfg.chat, load, settings, benchmarks, ages)
    blocks = any(is_block_drafter(name) for name in cfg.draft if name not in DRAFTERS)
    journal = Journal(out, (*identity, cfg.baselines, chosen) if blocks else identity)

    turns = sum(len(question.turns) for questions in benchmarks.values() for question in questions)
    job = Job(requests=turns * (1 + max(1, len(cfg.draft))), tokens=sampling["max_new_tokens"])
    subjects, stem = [], fresh_stem(out)
    try:
        for model in models:
            generator = Generator.load(model, job=job, **{"engine": journal.engines.get(model)} | load)
            chat = bool(generator.tokenizer.chat_template) if cfg.chat is None else cfg.chat
            drafters = line_up(generator, cfg)
            about = {"engine": generator.engine, "device": str(generator.device), "quantize": load.get("quantize")}
            lengths = {name: length for name, length in drafters.items() if length and not chosen}
            subject = Subject(model, list(drafters), chat, about, lengths)
            for drafter in drafters:  # warm up before any clock starts
                generator.stream("Hello", draft=drafter, max_new_tokens=4, draft_length=1).finish()
            subjects.append(subject)
            for name, questions in benchmarks.items():
                for index, question in enumerate(progress_bar(questions, desc=name, unit="prompt")):
                    if (model, name, index) not in journal.done:
                        runs = answer(generator, subject, name, question, index, sampling, speculation)
                        journal.add((model, name, index), runs, generator.engine)
            del generator  # before the next model needs the memory
        journal.path.rename(f"{stem}-samples.jsonl")
    finally:
        if journal.done and subjects:
            rows, pairs = [], [(subject, drafter) for subject in subjects for drafter in subject.drafters]
            for number, pair in enumerate(pairs, start=1):
                rows += write_result(*pair, benchmarks, journal, settings, str(stem) + f"-{number}" * (len(pairs) > 1))
            report.chart(rows, Path(f"{stem}.png"))
            if too_long := sum(runs is None for runs in journal.done.values()):
                note(f"{too_long} prompt(s) did not fit the context and were left out")
            print(report.table(rows))
        elif not journal.done:
            journal.path.unlink(missing_ok=True)


if __name__ == "__main__":
    cli.run(main)
