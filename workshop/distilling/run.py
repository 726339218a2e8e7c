"""A run of distill.py. It may save a drafter's file in place of a model's, and it ends in a race."""

from collections.abc import Callable

from dataio.checkpoint import Checkpoint
from training.run import Run
from workshop.distilling.time_limit import seconds_to_judge
from workshop.distilling.verdict import judge
from workshop.models import drafter_file
from workshop.models.blocks import BlockNetwork
from workshop.models.graft import Graft
from workshop.runtime.generator import BaseGenerator


class DistillingRun(Run):
    start_generator: Callable[[], BaseGenerator]  # for the race, once best.pt is written

    def pack(self) -> Checkpoint:
        if isinstance(self.model, BlockNetwork | Graft):
            return drafter_file.pack(self.model, self.task["target"], self.data.description)
        return super().pack()

    def advice(self) -> str:
        best = (self.out / "best.pt").as_posix()
        if isinstance(self.model, BlockNetwork):
            target, draft, longest = self.task["target"], best, self.model.cfg.block_size - 1
        elif isinstance(self.model, Graft):
            target, draft, longest = self.task["target"], best, self.task["unroll"] + 1
        else:
            target, draft, longest = best, "mtp", self.task["unroll"]
        winner: str | None = draft
        if self.dist.is_main:
            temperature = self.task["own_temperature"]
            winner = judge(self.start_generator(), draft, longest, self.data, temperature, seconds_to_judge(self))
        flags = ["--ckpt", target]
        if winner:
            flags += ["--spec"] if winner == "mtp" else ["--draft", winner]
        advice = "try" if winner == draft else f"it is saved in {best}; until it has trained longer, prefer"
        return f"{advice}: {self.command(*flags)}"
