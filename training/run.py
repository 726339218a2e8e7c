"""A training run's state, its clock, and the files that keep it safe."""

import math
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import nn

from config import DataConfig, RunConfig, TrainConfig
from dataio import checkpoint
from dataio.saving import RUN_FILES, append_line, recover_lines
from dataio.tokens import Corpus
from model import DeepSeekFlashMini, Router
from support.console import as_installed, note, progress_bar, quoted
from training.distributed import Distributed
from training.optim import make_optimisers
from training.plot import plot_log
from training.report import Report, loss_report

RECORD_RULE = 3  # the version of the rule by which records are read and cut into windows
RECENT_STEPS = 20  # `train_loss` is the mean of this many, as one batch's loss is noisy


def run_files(out: Path, suffix: str = "") -> list[Path]:
    return [file for pattern in RUN_FILES for file in out.glob(pattern + suffix)]


def put_in_place(out: Path) -> None:
    """Rename each NAME.new to NAME. Windows refuses while a program has NAME open, and then the new file waits."""
    for new in run_files(out, ".new"):
        try:
            new.replace(new.with_suffix(""))
        except PermissionError:
            note(f"{new.with_suffix('')} is in use, so the latest is {new} until the next save or --resume")


@dataclass
class Position:
    """How far a run has come."""

    step: int = 0
    windows: int = 0
    seconds: float = 0.0
    best: float = math.inf


@dataclass
class Run:
    model: nn.Module  # what is trained and saved
    data: Corpus
    cfg: TrainConfig
    source: DataConfig
    options: RunConfig
    dist: Distributed
    task: dict[str, Any]  # the script's name and its own settings, which --resume holds to

    def __post_init__(self) -> None:
        self.out = Path(self.options.out).expanduser()
        self.early_stopping = self.task.get("early_stopping", False)
        self.routers = [part for part in self.model.modules() if isinstance(part, Router) and part.weight.requires_grad]
        self.optimisers = make_optimisers(self.model.named_parameters(), self.cfg)
        self.at = Position()
        self.signalled = False  # whether this process has been asked to stop
        self.paused = False
        self.overfitting = False

    @property
    def tokens(self) -> int:
        return self.at.windows * self.data.window

    @property
    def epochs(self) -> float:
        return self.tokens / len(self.data.train)

    def progress(self, ahead: float = 0.0) -> float:
        """From 0 to 1, by steps (`ahead` steps from now) or by the clock."""
        if self.cfg.minutes:
            seconds = 60 * self.cfg.minutes - self.task.get("reserved_seconds", 0)  # for what is not training
            return (self.at.seconds + ahead * self.at.seconds / max(1, self.at.step)) / max(seconds, 1e-9)
        return (self.at.step + ahead) / (self.cfg.steps or 1)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Starts the clock and the progress bar. Ctrl-C and SIGTERM then pause the run once its step is done."""

        def defer(number: int, frame: object) -> None:
            self.signalled = True

        layout = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        self.began = time.perf_counter() - self.at.seconds
        handlers = {number: signal.signal(number, defer) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            with progress_bar(total=1, initial=self.progress(), bar_format=layout) as self.bar:
                yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        self.dist.close()

    def count_step(self, loss: float) -> None:
        # All processes must agree on the time and on stopping, or one would wait for ever.
        seconds = (time.perf_counter() - self.began) * self.dist.is_main
        stop = self.signalled or (self.overfitting and self.early_stopping)
        self.at.seconds, stops = self.dist.all_reduce(torch.tensor([seconds, stop])).tolist()
        self.at.step += 1
        self.paused = stops > 0 or self.at.step == self.options.stop_at
        rate = self.tokens / self.at.seconds
        self.bar.set_postfix_str(f"step {self.at.step}, loss {loss:.3f}, {rate:,.0f} tokens/s", refresh=False)
        self.bar.update(min(1.0, self.progress()) - self.bar.n)

    def log(self, losses: list[float], report: Report) -> Report:
        """Add the step's line to log.jsonl, and return it. An evaluation is also shown."""
        log = self.out / "log.jsonl"
        entry = {"step": self.at.step, "tokens": self.tokens, "seconds": round(self.at.seconds, 2)} | loss_report(
            losses
        )
        if report:
            recent = [*recover_lines(log), entry][-RECENT_STEPS:]
            report = {"train_loss": fmean(line["loss"] for line in recent), **report}
        append_line(log, entry | report)
        if report:
            figures = ", ".join(f"{name} {value:.3f}" for name, value in report.items() if isinstance(value, float))
            sample = f"\n  {report['sample']!r}" if "sample" in report else ""
            note(f"step {self.at.step}: {figures}{sample}")
        return entry | report

    def plot(self, score: str) -> None:
        plot_log(self.out / "log.jsonl", self.out / "loss.png.new", score)
        put_in_place(self.out)

    def pack(self) -> checkpoint.Checkpoint:
        assert isinstance(self.model, DeepSeekFlashMini)
        contents = checkpoint.pack(self.model, self.data.tokenizer, self.data.prompt, self.data.description)
        return contents | {"ancestors": self.task.get("ancestors", [])}

    def save(self, name: str, **extra: object) -> None:
        contents = self.pack()
        if not (self.out / "best.pt").exists() and name == "last.pt":  # a run that pauses early can be tried too
            checkpoint.write(contents, self.out / "best.pt.new")
        checkpoint.write(contents | extra, self.out / f"{name}.new")
        put_in_place(self.out)

    def what_next(self, score: str) -> str:
        stopped_early = self.overfitting and self.early_stopping and self.progress() < 1
        if self.overfitting:
            cause = f"validation is getting worse, as the text is too short for {self.epochs:.0f} passes over it"
            note(
                f"{'stopped early' if stopped_early else 'warning'}: {cause}; best.pt is the best model; add more text"
            )
        if self.progress() < 1 and not stopped_early:
            return f"paused after step {self.at.step}; continue with --resume --out {quoted(self.out.as_posix())}"
        return f"best {score} {self.at.best:.3f}; {self.advice()}"

    def advice(self) -> str:
        return f"try: {self.command('--ckpt', (self.out / 'best.pt').as_posix(), '--spec')}"

    def command(self, *flags: str) -> str:
        """For pasting into a shell."""
        chat = ["--chat"] if self.data.tokenizer.chat_template and not self.source.no_chat else []
        return " ".join([as_installed("python generate.py"), *map(quoted, flags), *chat])

    def state(self) -> dict[str, Any]:
        return {
            "task": self.task,
            "train": asdict(self.cfg),
            "data": asdict(self.source),
            "fingerprint": self.data.fingerprint,
            "record_rule": RECORD_RULE,
            "position": asdict(self.at),
            "optimisers": [optimiser.state_dict() for optimiser in self.optimisers],
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.at = Position(**{name: state["position"][name] for name in asdict(self.at)})
        for optimiser, saved in zip(self.optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(saved)
        if self.dist.is_main:  # a killed run logged steps that it never saved
            log = self.out / "log.jsonl"
            recover_lines(log, sum(entry["step"] <= self.at.step for entry in recover_lines(log)))

    def set_aside_earlier_run(self) -> None:
        earlier = run_files(self.out)
        if not earlier or not self.dist.is_main:
            return
        number = 1
        while (folder := self.out / f"earlier-{number}").exists():
            number += 1
        folder.mkdir()
        for file in earlier:
            file.rename(folder / file.name)
        note(f"moved the earlier run in {self.out} to {folder}")
