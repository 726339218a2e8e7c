"""The frozen target's final states. Computing them costs far more than a step of training on them, so they are kept."""

import hashlib
from collections import deque
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dataio.saving import replacing
from decoding.engine import Engine, States
from workshop.runtime.request import NoDrafter

MOST_BYTES = 8e9  # on disk; the states of any further text are computed each time


class Onlooker(NoDrafter):
    """Drafts nothing. It is there to be shown the states that the target computes anyway as it writes."""

    def __init__(self) -> None:
        self.seen: list[Tensor] = []

    def observe(self, hidden: States) -> None:
        self.seen.append(torch.as_tensor(hidden)[0])


class StateFiles:
    """A file in float16 for each passage, named after its tokens. Any of them may be deleted at any time."""

    def __init__(self, folder: Path, teacher: Engine) -> None:
        self.folder = folder
        self.teacher = teacher
        self.size = sum(file.stat().st_size for file in folder.glob("*.npy"))
        self.onlookers: deque[Onlooker] = deque()  # of the unfinished answers, oldest first

    def path(self, tokens: list[int]) -> Path:
        return self.folder / f"{hashlib.sha256(repr(tokens).encode()).hexdigest()[:32]}.npy"

    def of(self, tokens: list[int]) -> Tensor:
        """[s, d], on the CPU."""
        with suppress(FileNotFoundError, EOFError, ValueError):  # a damaged file is as good as none
            return torch.from_numpy(np.load(self.path(tokens))).float()
        hidden = self.teacher.step(tokens, self.teacher.new_cache(len(tokens)), 0).hidden
        return self.keep(tokens, torch.as_tensor(hidden)[0]).float()

    def keep(self, tokens: list[int], states: Tensor) -> Tensor:
        rounded = states.to("cpu", torch.float16)
        if self.size + rounded.nbytes <= MOST_BYTES:
            self.folder.mkdir(parents=True, exist_ok=True)
            with replacing(self.path(tokens)) as unfinished, open(unfinished, "wb") as file:
                np.save(file, rounded.numpy())
            self.size += rounded.nbytes
        return rounded

    def new_onlooker(self, target: Engine, capacity: int) -> Onlooker:
        """Takes the place of a drafter's class."""
        self.onlookers.append(Onlooker())
        return self.onlookers[-1]

    def keep_oldest_answer(self, tokens: list[int]) -> None:
        """The target never read the last token of an answer that was cut short, so no answer's is used."""
        read = tokens[:-1]
        self.keep(read, torch.cat(self.onlookers.popleft().seen)[: len(read)])
