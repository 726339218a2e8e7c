"""A training run's state, its clock, and the files that keep it safe."""

import json
import math
import shlex
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from config import DataConfig, RunConfig, TrainConfig
from console import note, progress_bar
from dataio import checkpoint
from dataio.checkpoint import RUN_FILES
from dataio.tokens import Corpus, train_batch
from devices import keep_freed_memory, require_compiler
from model import Router
from training.optim import make_optimisers
from training.plot import plot_log
from training.team import Team


@dataclass
class Position:
    """How far a run has come."""

    step: int = 0
    windows: int = 0
    seconds: float = 0.0
    evals: int = 0
    best: float = math.inf


class Run:
    def __init__(
        self, model: Any, data: Corpus, cfg: TrainConfig, source: DataConfig, options: RunConfig, team: Team,
        task: dict[str, Any],
    ) -> None:  # fmt: skip
        """`task` holds the script's name, its own settings, and the prefix of the weights that it `trains`."""
        self.model, self.data, self.cfg, self.source = model.to(team.device), data, cfg, source
        self.options, self.team, self.task = options, team, task
        if options.compile:
            require_compiler("--compile")
        keep_freed_memory()
        self.out = Path(options.out).expanduser()
        for name, weight in model.named_parameters():
            weight.requires_grad_(name.startswith(task.get("trains", "")))
        self.routers = [part for part in model.modules() if isinstance(part, Router) and part.weight.requires_grad]
        self.optimisers = make_optimisers(model.named_parameters(), cfg)
        self.at = Position()
        self.signalled = 0  # the number of the signal that asked this process to stop
        self.paused = False

    @property
    def tokens(self) -> int:
        return self.at.windows * self.model.cfg.max_seq_len

    def progress(self, ahead: float = 0.0) -> float:
        """From 0 to 1, by steps (`ahead` steps from now) or by the clock."""
        if self.cfg.minutes:
            return (self.at.seconds + ahead * self.at.seconds / max(1, self.at.step)) / (60 * self.cfg.minutes)
        return (self.at.step + ahead) / (self.cfg.steps or 1)

    def next_batch(self) -> Tensor:
        size = self.cfg.batch_size
        first = self.at.windows + self.team.rank * size
        self.at.windows += self.team.size * size
        return train_batch(self.data.train, self.model.cfg.max_seq_len, self.cfg.seed, first, size).to(self.team.device)

    def steps(self) -> Iterator[None]:
        """Yields once for each step still to take, and saves if the run pauses."""
        layout = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        self.began = time.perf_counter() - self.at.seconds
        with self.deferring_signals(), progress_bar(total=1, initial=self.progress(), bar_format=layout) as self.bar:
            while self.progress() < 1 and not self.paused:
                yield
        if self.progress() < 1:
            note(f"paused after step {self.at.step}; continue with --resume --out {self.out}")

    def finish_step(self, loss: float) -> bool:
        """Advance the clock, and say whether it is time to evaluate."""
        # All processes must agree on the time and on stopping, or one would wait for ever.
        seconds = (time.perf_counter() - self.began) * self.team.leads
        self.at.seconds, signals = self.team.sum(torch.tensor([seconds, self.signalled])).tolist()
        self.at.step += 1
        self.paused = signals > 0 or self.at.step == self.options.stop_at
        rate = self.tokens / self.at.seconds
        self.bar.set_postfix_str(f"step {self.at.step}, loss {loss:.3f}, {rate:,.0f} tokens/s", refresh=False)
        self.bar.update(min(1.0, self.progress()) - self.bar.n)
        evals = int(self.progress() * self.cfg.evals)
        due, self.at.evals = evals > self.at.evals or self.progress() >= 1, evals
        return due

    def record(self, loss: float, report: dict[str, Any] | None, score: str) -> None:
        """Log the step. Save after an evaluation, whose `score` is best when lowest, and at a pause."""
        if not self.team.leads:
            return
        entry = {"step": self.at.step, "tokens": self.tokens, "seconds": round(self.at.seconds, 2), "loss": loss}
        with open(self.out / "log.jsonl", "a", encoding="utf-8") as log:
            print(json.dumps(entry | (report or {})), file=log)
        if not report and not self.paused:
            return
        contents = self.pack()
        if report and report[score] < self.at.best:
            self.at.best = report[score]
            checkpoint.write(contents | {"metrics": entry | report}, self.out / "best.pt")
        elif not (self.out / "best.pt").exists():
            checkpoint.write(contents, self.out / "best.pt")
        checkpoint.write(contents | {"training": self.state()}, self.out / "last.pt")
        if report:
            figures = ", ".join(f"{name} {value:.3f}" for name, value in report.items() if isinstance(value, float))
            note(f"step {self.at.step}: {figures}" + (f"\n  {report['sample']!r}" if "sample" in report else ""))
        plot_log(self.out / "log.jsonl", self.out / "loss.png", score)

    def pack(self) -> checkpoint.Checkpoint:
        return checkpoint.pack(self.model, self.data.tokenizer, self.data.prompt, self.data.description)

    def flags_to_try(self) -> str:
        return f"--ckpt {shlex.quote(str(self.out / 'best.pt'))} --spec"

    def state(self) -> dict[str, Any]:
        return {
            "task": self.task,
            "train": asdict(self.cfg),
            "data": asdict(self.source),
            "fingerprint": self.data.fingerprint,
            "position": asdict(self.at),
            "optimisers": [optimiser.state_dict() for optimiser in self.optimisers],
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.at = Position(**state["position"])
        self.at.evals = int(self.progress() * self.cfg.evals)  # the run may have been lengthened
        for optimiser, saved in zip(self.optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(saved)
        log = self.out / "log.jsonl"
        if self.team.leads and log.exists():  # a killed run logged steps that it never saved
            lines = log.read_text("utf-8").splitlines(keepends=True)
            kept = [line for line in lines if line.endswith("}\n") and json.loads(line)["step"] <= self.at.step]
            with checkpoint.replacing(log) as partial:
                partial.write_text("".join(kept), "utf-8")

    def set_aside_earlier_run(self) -> None:
        earlier = [file for pattern in RUN_FILES for file in self.out.glob(pattern)]
        if not earlier or not self.team.leads:
            return
        number = 1
        while (folder := self.out / f"earlier-{number}").exists():
            number += 1
        folder.mkdir()
        for file in earlier:
            file.rename(folder / file.name)
        note(f"moved the earlier run in {self.out} to {folder}")

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Ctrl-C and SIGTERM let the step finish and be saved."""

        def defer(number: int, frame: object) -> None:
            self.signalled = number

        before = {number: signal.signal(number, defer) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
