"""Choosing and starting an engine. decoding/engine.py has the protocol that they share.

torch     the model itself (decoding/engine.py)
fused     Numba kernels, for a CPU (kernels.py, fused_deepseek.py, fused_llama.py)
compiled  the model itself in steps of fixed shape, under torch.compile (compiled.py)
"""

import os
import sys
from functools import cache
from threading import RLock
from typing import NamedTuple

import torch

from config import LoadConfig, UserError, require
from dataio.bpe import Tokenizer
from dataio.loading import read_draft_model
from decoding.costs import step_size
from decoding.engine import Engine, LanguageModel, TorchEngine, chosen_attn
from engines.errors import ModelEdited, NotCompiled
from model import DeepSeekFlashMini
from support.console import install_line, need, note
from support.devices import pick_device
from support.settings import is_out_of_memory
from zoo.blocks import BlockNetwork
from zoo.llama import Llama
from zoo.published_dflash import PublishedDFlash

COMPILE_SECONDS = 15  # about what the fused engine's kernels take, on the CPU that the costs are fitted to
BRIEF_SECONDS = 1.2  # a job this long on model.py ends about as soon as if the cached kernels were loaded for it
SMALL = 200e6  # weights; a Mac's CPU reads this many in less time than its GPU takes to launch a step's operators


class Job(NamedTuple):
    """How much a script is about to decode."""

    requests: int
    tokens: int  # at most, in each
    prefers_model_py: bool = False  # if it is brief, as what a reader has just read is then what runs


def decoding_device(cfg: LoadConfig, model: LanguageModel) -> torch.device:
    """As `pick_device`, except that `auto` leaves the GPU aside where the CPU was asked for or should be faster."""
    device = pick_device(cfg.device)
    if cfg.device == "auto" and (cfg.engine == "fused" or cfg.quantize):
        return torch.device("cpu")
    if cfg.device == "auto" and device.type == "mps" and cfg.engine != "compiled" and step_size(model.cfg)[1] < SMALL:
        note("using the CPU, as a model this small would only wait for the GPU's launches; --device mps uses the GPU")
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
            brief = job.prefers_model_py and seconds < BRIEF_SECONDS
            if brief and self.name == "fused" and isinstance(model, DeepSeekFlashMini):
                self.name = "torch"
        engine = self.start(model, int8=bool(self.quantize))
        self.name = engine.name
        self.target_engine = engine
        return engine

    def open_drafter(self, name: str, tokenizer: Tokenizer, target: LanguageModel) -> Engine | BlockNetwork:
        try:
            model, own = read_draft_model(name, target)
            if own and not own.same_vocabulary(tokenizer):
                self.other_tokenizers[name] = own
            return self.start_drafter(model)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            cause = f"--draft {name} does not fit in the memory that the model leaves on {self.device}"
            raise UserError(f"{cause}; use a smaller drafter, or --draft ngram") from None

    def start_drafter(self, drafter: LanguageModel | BlockNetwork) -> Engine | BlockNetwork:
        """A large draft model or a published block drafter is rounded unasked, which changes only its guesses."""
        if isinstance(drafter, BlockNetwork):
            if isinstance(drafter, PublishedDFlash) and self.name == "fused":
                self.give_kernels(drafter)
            return drafter
        int8 = isinstance(drafter, Llama) and not self.draft_as_stored
        return self.start(drafter.to(self.device), int8, who=" for the drafter")

    def give_kernels(self, network: PublishedDFlash) -> None:
        from engines.check import checked_blocks
        from engines.jit import compiling

        try:
            with compiling(allowed=self.may_compile):
                network.kernels = checked_blocks(network, not self.draft_as_stored, self.target_engine)
        except (NotCompiled, ModelEdited) as cause:
            note_torch_engine(" for the drafter", cause)

    def start(self, model: LanguageModel, int8: bool, who: str = "") -> Engine:
        has_mla = isinstance(model, DeepSeekFlashMini)
        require(has_mla or self.attn is None, "--attn chooses between the two MLA paths, and this model has no MLA")
        if self.name == "compiled":
            from engines.compiled import Compiled

            return Compiled(model, self.device, self.attn)
        if self.name == "fused" and has_numba():
            try:
                return start_fused(model, int8, self.may_compile)
            except (NotCompiled, ModelEdited) as cause:
                require(not self.insisting, f"{cause}, so {self.insisting} would run another model; leave it out")
                note_torch_engine(who, cause)
        return TorchEngine(model, self.attn)


def note_torch_engine(who: str, cause: NotCompiled | ModelEdited) -> None:
    if isinstance(cause, NotCompiled):
        note(f"using the torch engine{who}; add --engine fused once to compile the much faster default")
    else:
        note(f"using the torch engine{who}, as {cause}")


def start_fused(model: LanguageModel, int8: bool = False, may_compile: bool = True) -> Engine:
    from engines.check import checked_deepseek, checked_llama
    from engines.jit import compiling

    with compiling(allowed=may_compile):
        return checked_llama(model, int8) if isinstance(model, Llama) else checked_deepseek(model, int8)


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
