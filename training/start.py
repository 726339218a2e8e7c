"""From flags to a run that is ready to step.

A run resumes the way it starts. Its last.pt takes the place of the first weights, and the settings
saved there take the place of the defaults.
"""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

from support.cli import Flags

import torch

from config import DataConfig, ModelConfig, RunConfig, TrainConfig, flag, require
from dataio import checkpoint, tokens
from dataio.bpe import Tokenizer
from dataio.saving import locked
from support.console import note
from support.devices import keep_freed_memory, memory_bytes, require_compiler
from training.distributed import Distributed
from training.run import RECORD_RULE, Run, put_in_place, run_files

AnyRun = TypeVar("AnyRun", bound=Run)
LENGTH = {"steps", "minutes"}


@contextmanager
def sole_run(options: RunConfig) -> Iterator[None]:
    """Keep other runs out of --out, and tidy what a killed one left there. Rank 0 does so for all its processes."""
    dist, out = Distributed(options.device), Path(options.out).expanduser()
    with ExitStack() as stack:
        with dist.main_first():
            if dist.is_main:
                stack.enter_context(locked(out / ".training.lock", f"another run is working in {out}"))
                for scratch in run_files(out, "*.partial"):
                    scratch.unlink()
                put_in_place(out)
                require(not run_files(out, ".new"), f"another program is using a file in {out}; close it")
        yield


def training_bytes(cfg: ModelConfig, batch_size: int) -> int:
    """A lower bound: each weight with its gradient and momentum, and what the backward pass keeps of each token."""
    layers, dense = cfg.n_layers + cfg.n_mtp, cfg.n_dense_layers * cfg.dense_dim
    experts, used = (layers - cfg.n_dense_layers) * cfg.expert_dim, cfg.n_active + cfg.n_shared
    attention = cfg.active_weights_per_layer - 3 * cfg.dim * cfg.expert_dim * used
    weights = layers * attention + 3 * cfg.dim * (dense + experts * (cfg.n_experts + cfg.n_shared))
    kept = layers * (4 * cfg.dim + cfg.n_heads * (cfg.nope_dim + cfg.v_dim)) + 3 * (dense + experts * used)
    # The embeddings are left out, as a short text fills only part of the vocabulary.
    return max(12 * weights, 2 * kept * batch_size * cfg.max_seq_len)


class Start:
    def __init__(self, flags: Flags, options: RunConfig, script: str) -> None:
        self.flags, self.options, self.out = flags, options, Path(options.out).expanduser()
        self.began = time.perf_counter()
        self.dist = Distributed(options.device)
        if options.compile:
            require_compiler("--compile", self.dist.device)
        self.last = str(self.out / "last.pt") if options.resume else None
        self.saved = read_paused(self.last, flags, script) if self.last else {}
        self.state: dict[str, Any] = self.saved.get("training", {})
        self.task: dict[str, Any] = self.state.get("task", {"script": script})
        # A run that was saved before --raw existed read its files that way.
        saved_source = {"raw": bool(self.last), **self.state.get("data", {})}
        self.source = DataConfig(**saved_source | flags.given(DataConfig))
        self.settle(**{name: getattr(self.source, name) for name in tokens.FOR_ANSWERS})
        # A run keeps the rule that it began with, however often it is resumed.
        self.settle(first_record_rule=self.state.get("record_rule", 1) if self.last else RECORD_RULE)
        self.began_earlier = self.task["first_record_rule"] < RECORD_RULE

    def settle(self, **settings: object) -> None:
        """Add a script's own settings to those that the run saves. A paused run keeps the ones it has."""
        self.task = settings | self.task

    def schedule(self, default: TrainConfig) -> TrainConfig:
        given = self.flags.given(TrainConfig)
        length = dict.fromkeys(LENGTH) if given.keys() & LENGTH else {}  # either one replaces the other
        return TrainConfig(**self.state.get("train", asdict(default)) | length | given)

    def require_memory(self, size: int) -> None:
        """Before any of it is taken, as the system may grant more than it has, and then kill the run."""
        device, is_cuda = self.dist.device, self.dist.device.type == "cuda"
        memory = memory_bytes() + (torch.cuda.get_device_properties(device).total_memory if is_cuda else 0)
        cause = f"this run needs over {size // 10**9:,} GB of memory and there is {memory / 1e9:.0f} GB"
        require(size < memory, f"{cause}; lower --batch-size or the other sizes that you gave")

    def load_text(
        self,
        window: int,
        vocabulary: Tokenizer | int,
        fit_vocab: bool = False,
        template_options: dict[str, object] | None = None,
    ) -> tokens.Corpus:
        with self.dist.main_first():
            data = self.earlier_tokens(vocabulary) or tokens.prepare(
                self.source, self.out, vocabulary, fit_vocab, template_options, strict=not self.began_earlier
            )
        data.cuts_conversations = not self.began_earlier
        remedy = "or lower --max-seq-len" if self.task["script"] == "train.py" else "by --data or --own-tokens"
        data.set_window(window, f"add text {remedy}")
        return data

    def earlier_tokens(self, vocabulary: Tokenizer | int) -> tokens.Corpus | None:
        """Today's reader may refuse the records that an earlier version began a run on, or find others in them."""
        if not self.began_earlier or isinstance(vocabulary, int) or not tokens.has_records(self.source):
            return None
        note("an earlier version began this run, so it goes on with the records and windows that it began with")
        if self.flags.given(DataConfig):
            return None
        return tokens.as_tokenised(self.out, self.state["fingerprint"], vocabulary)

    def run(self, kind: type[AnyRun], model: torch.nn.Module, data: tokens.Corpus, cfg: TrainConfig) -> AnyRun:
        keep_freed_memory()
        # The paths are saved whole, so that --resume works from any folder.
        source = replace(self.source, data=absolute(self.source.data), valid=absolute(self.source.valid))
        run = kind(model.to(self.dist.device), data, cfg, source, self.options, self.dist, self.task)
        if not self.last:
            run.set_aside_earlier_run()
            size = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
            note(
                f"training {size / 1e6:.2f}M parameters on {self.dist.device}: {len(data.train):,} tokens of "
                f"{'text' if source.data else 'synthetic stories'}, vocabulary {data.tokenizer.vocab_size:,}"
            )
            note(f"the first example, with what is learned in ⟦brackets⟧:\n  {data.first_example()}")
            return run
        changed = f"the text has changed since {self.last} was saved; restore it, or start a new run from that file"
        if data.fingerprint != self.state["fingerprint"]:
            require(self.state.get("record_rule", 1) < RECORD_RULE and tokens.has_records(self.source), changed)
            note("warning: the records have changed, or the version that began this run misread some; going on")
        data.prompt, data.description = self.saved.get("prompt", ""), self.saved["trained_on"]
        run.restore(self.state)
        if self.options.stop_at and self.options.stop_at <= run.at.step:
            note(f"--stop-at {self.options.stop_at} has passed already, so the run goes on to its end")
        finished = "is finished; raise --steps or --minutes to go on" if run.progress() >= 1 else "resumes"
        note(f"the run in {run.out}, at step {run.at.step}, {finished}")
        return run


def absolute(paths: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(os.path.abspath(os.path.expanduser(path)) for path in paths)


def read_paused(last: str, flags: Flags, script: str) -> checkpoint.Checkpoint:
    """The length may change and the files may have moved. Other flags may only repeat the run's own."""
    require(os.path.exists(last), f"--resume found no {last}; check --out, or leave --resume out to start a run")
    contents = checkpoint.read_any(last)
    state = contents.get("training", {})
    require(state.get("task", {}).get("script") == script, f"{last} is not a run of {script}")
    settled = contents.get("config", {}) | contents.get("drafter", {}) | state["train"] | state["task"]
    require_same(flags, {name: value for name, value in settled.items() if name not in LENGTH}, "on --resume")
    return contents


def require_same(flags: Flags, settled: dict[str, object], when: str) -> None:
    for name in sorted(flags.values.keys() & settled.keys()):
        require(flags.values[name] == settled[name], f"{flag(name)} cannot change {when}; it was {settled[name]}")
