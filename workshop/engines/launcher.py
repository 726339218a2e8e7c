"""Choosing and starting an engine. decoding/engine.py has the protocol that they share.

torch     the model itself (decoding/engine.py)
fused     Numba kernels, for a CPU (fused/)
compiled  the model itself in steps of fixed shape, under torch.compile (compiled.py)

All compute in float32, except that a Llama-family model on a GPU uses its weights' type.

The default is fused on a CPU that has Numba, and otherwise torch. Torch also takes the place of fused with --attn,
once the model's file is edited, and for a `Job` that is too small to repay loading or compiling the kernels.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from threading import RLock
from types import ModuleType
from typing import NamedTuple

import torch

from config import LoadConfig, UserError, require
from dataio.bpe import Tokenizer
from decoding.costs import step_size
from decoding.engine import Engine, TorchEngine, chosen_attn
from model import DeepSeekFlashMini
from support.console import install_line, need, note
from support.devices import pick_device
from support.settings import is_out_of_memory
from workshop.engines.errors import ModelEdited, NotCompiled
from workshop.models.blocks import BlockNetwork
from workshop.models.graft import Graft
from workshop.models.llama import LanguageModel, Llama
from workshop.models.loading import read_draft_model
from workshop.models.published_dflash import PublishedDFlash

COMPILE_SECONDS = 15  # about what the fused engine's kernels take, on the CPU that the costs are fitted to
BRIEF_SECONDS = 1.2  # a job this long on model.py ends about as soon as if the cached kernels were loaded for it
SMALL = 200e6  # weights; a CPU reads this many in about the time that it takes to launch a step's operators on a GPU


class Job(NamedTuple):
    """How much a script is about to decode. With none, as in the server and in Python, kernels are always compiled."""

    requests: int
    tokens: int  # at most, in each
    prefers_model_py: bool = False  # if it is brief, as what a reader has just read is then what runs


def decoding_device(cfg: LoadConfig, model: LanguageModel) -> torch.device:
    """As `pick_device`, except that `auto` leaves the GPU aside where the CPU was asked for or should be faster."""
    device = pick_device(cfg.device)
    if cfg.device != "auto" or device.type == "cpu" or cfg.engine == "compiled":
        return device
    if cfg.engine == "fused" or cfg.quantize:
        return torch.device("cpu")
    if step_size(model.cfg)[1] < SMALL:
        note(f"using the CPU, as a model this small would only wait for a GPU's launches; --device {device} overrides")
        return torch.device("cpu")
    return device


class Launcher:
    """Starts the engines of a target and its draft models: the one that was named, or else the best that can run."""

    def __init__(self, name: str | None, device: torch.device, attn: str | None, quantize: str | None) -> None:
        LoadConfig(engine=name, attn=attn, quantize=quantize)
        survive_forks()
        can_round = name in (None, "fused")
        require(can_round or not quantize, f"--quantize needs the fused engine; leave out --engine {name}")
        self.device = device
        self.attn = attn
        self.quantize = quantize
        self.insisting = "--quantize" if quantize else "--engine fused" if name == "fused" else ""  # on the fused one
        if self.insisting:
            asked = self.insisting
            require(attn is None, f"--attn picks a path in model.py, which {asked} does not run; give only one")
            require(device.type == "cpu", f"{asked} runs on a CPU; add --device cpu")
            need("numba", "fast", asked)
        if quantize:
            note(f"warning: --quantize {quantize} rounds the weights, so the output follows a slightly different model")
        self.name = name or ("fused" if device.type == "cpu" and attn is None else "torch")
        self.may_compile = True
        self.draft_as_stored = False
        self.target_engine: Engine | None = None
        self.other_tokenizers: dict[str, Tokenizer] = {}  # of the draft models that do not share the target's

    def start_target(self, model: LanguageModel, job: Job | None = None) -> Engine:
        if self.name == "fused" and not self.insisting and chosen_attn(model) == "naive":
            self.name = "torch"  # the kernels have only the absorbed path
        if job and not self.insisting:
            tokens = min(job.requests, 10**6) * min(job.tokens, model.cfg.max_seq_len)
            seconds = tokens * TorchEngine(model).cost(1) / 1e6
            self.may_compile = seconds > COMPILE_SECONDS
            # A brief job gives the same text whether or not kernels are cached.
            brief = job.prefers_model_py and seconds < BRIEF_SECONDS
            if brief and self.name == "fused" and isinstance(model, DeepSeekFlashMini):
                self.name = "torch"
        engine = self.start(model, int8=bool(self.quantize))
        self.name = engine.name
        self.target_engine = engine
        return engine

    def open_drafter(
        self, name: str, tokenizer: Tokenizer, target: LanguageModel, ancestors: Sequence[str]
    ) -> Engine | BlockNetwork:
        try:
            model, own = read_draft_model(name, target, ancestors)
            if own and not own.same_vocabulary(tokenizer):
                self.other_tokenizers[name] = own
            return self.start_drafter(model)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            cause = f"--draft {name} does not fit in the memory that the model leaves on {self.device}"
            raise UserError(f"{cause}; use a smaller drafter, or --draft ngram") from None

    def start_drafter(self, drafter: LanguageModel | BlockNetwork) -> Engine | BlockNetwork:
        """A large draft model, a graft or a published block drafter is rounded unasked, which changes only guesses."""
        if isinstance(drafter, Graft):
            if self.name == "fused":
                with self.kernels_or_torch() as agreement:
                    return agreement.checked_graft(drafter, int8=not self.draft_as_stored)
            return TorchEngine(drafter)
        if not isinstance(drafter, BlockNetwork):
            return self.start(drafter.to(self.device), int8=isinstance(drafter, Llama) and not self.draft_as_stored)
        if isinstance(drafter, PublishedDFlash) and self.name == "fused":
            with self.kernels_or_torch() as agreement:
                drafter.kernels = agreement.checked_blocks(drafter, not self.draft_as_stored, self.target_engine)
        return drafter

    def start(self, model: LanguageModel, int8: bool) -> Engine:
        has_mla = isinstance(model, DeepSeekFlashMini)
        require(has_mla or self.attn is None, "--attn chooses between the two MLA paths, and this model has no MLA")
        if self.name == "compiled":
            from workshop.engines.compiled import Compiled

            return Compiled(model, self.device, self.attn)
        if self.name == "fused" and has_numba():
            with self.kernels_or_torch() as agreement:
                return (agreement.checked_deepseek if has_mla else agreement.checked_llama)(model, int8)
        return TorchEngine(model, self.attn)

    @contextmanager
    def kernels_or_torch(self) -> Iterator[ModuleType]:
        """Around a start on the kernels. If they cannot be used, this says why, and the caller goes on to torch."""
        from workshop.engines.fused import agreement, jit

        try:
            with jit.compiling(allowed=self.may_compile):
                yield agreement
        except (NotCompiled, ModelEdited) as cause:
            is_drafter = self.target_engine is not None
            refusal = f"{cause}, so {self.insisting} would run another model; leave it out"
            require(is_drafter or not self.insisting, refusal)
            note(f"using the torch engine{' for the drafter' if is_drafter else ''}, as {cause}")


@cache
def survive_forks() -> None:
    """A forked child has none of its parent's other threads, and would wait for ever for torch's, or for their lock."""

    def go_on_alone() -> None:
        torch.set_num_threads(1)
        TorchEngine.lock = RLock()

    if sys.platform != "win32":
        os.register_at_fork(after_in_child=go_on_alone)


@cache
def has_numba() -> bool:
    try:
        need("numba", "fast", "the fused engine")
    except UserError:
        note(f"using the torch engine; for the much faster fused one, run: {install_line('fast')}")
        return False
    return True
