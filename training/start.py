"""From flags to a run that is ready to step: a new model, a fine-tune, or a resumed run."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from cli import Flags
from config import FINE_TUNING, PRESETS, DataConfig, ModelConfig, RunConfig, StartConfig, TrainConfig, flag, require
from console import note
from dataio import checkpoint, drafter_file, tokens
from dataio.loading import open_model
from dataio.tokenizer import Tokenizer, load_tokenizer
from model import DeepSeekFlashMini
from training.block_run import BlockRun
from training.run import Run
from training.team import Team


def schedule(base: TrainConfig, flags: Flags) -> TrainConfig:
    given = flags.given(TrainConfig)
    length: dict[str, Any] = {"steps": None, "minutes": None} if given.keys() & {"steps", "minutes"} else {}
    return replace(base, **length | given)


def load_text(source: DataConfig, options: RunConfig, team: Team, window: int, *vocabulary: Any) -> tokens.Corpus:
    with team.leader_first():
        data = tokens.prepare(source, Path(options.out).expanduser(), *vocabulary)
    tokens.check_size(data, window)
    return data


def new_run(flags: Flags, options: RunConfig, team: Team) -> Run:
    start, source = flags.build(StartConfig), flags.build(DataConfig)
    shape, (preset_shape, preset_schedule) = flags.given(ModelConfig), PRESETS[start.preset]
    cfg = schedule(FINE_TUNING if start.init and "preset" not in flags.values else preset_schedule, flags)
    if start.init:
        for name in sorted(flags.values.keys() & {"tokenizer", *shape} - {"max_seq_len"}):
            require(False, f"{flag(name)} cannot be used with --init, whose checkpoint settles it")
        contents = checkpoint.read(start.init)
        model, tokenizer = checkpoint.unpack(contents, start.init, **shape)
        data = load_text(source, options, team, model.cfg.max_seq_len, tokenizer)
        if data.description not in contents["trained_on"]:
            data.description = f"{contents['trained_on']}, then {data.description}"
    else:
        require(not (start.tokenizer and "vocab_size" in shape), "give --tokenizer or --vocab-size, not both")
        model_cfg = replace(preset_shape, **shape)
        vocabulary: Tokenizer | int = model_cfg.vocab_size
        if start.tokenizer:  # in the form that a checkpoint keeps
            vocabulary = Tokenizer.from_json(load_tokenizer(start.tokenizer).to_json(), start.tokenizer)
        data = load_text(source, options, team, model_cfg.max_seq_len, vocabulary, "vocab_size" not in shape)
        require(model_cfg.max_seq_len > model_cfg.n_mtp, "--max-seq-len must be above --n-mtp")
        torch.manual_seed(cfg.seed)
        model = DeepSeekFlashMini(replace(model_cfg, vocab_size=data.tokenizer.vocab_size))
    task = {"script": "train.py", "vocab_size": shape.get("vocab_size", model.cfg.vocab_size), **asdict(start)}
    return begin(Run(model, data, cfg, anchored(source), options, team, task))


def anchored(source: DataConfig) -> DataConfig:
    """With absolute paths, so that --resume works from any folder."""
    data, valid = (
        tuple(os.path.abspath(os.path.expanduser(path)) for path in paths) for paths in (source.data, source.valid)
    )
    return replace(source, data=data, valid=valid)


def anchored_name(model: str) -> str:
    """Likewise for what --ckpt names, unless that is no path."""
    return os.path.abspath(path) if os.path.exists(path := os.path.expanduser(model)) else model


def begin(run: Run) -> Run:
    run.set_aside_earlier_run()
    size = sum(weight.numel() for weight in run.model.parameters() if weight.requires_grad)
    note(
        f"training {size / 1e6:.2f}M parameters on {run.team.device}: {len(run.data.train):,} tokens of "
        f"{'text' if run.source.data else 'synthetic stories'}, vocabulary {run.data.tokenizer.vocab_size:,}"
    )
    return run


def resumed_run(flags: Flags, options: RunConfig, team: Team, script: str = "train.py") -> Run:
    last = Path(options.out).expanduser() / "last.pt"
    require(last.exists(), f"--resume found no {last}; check --out, or leave --resume out to start a run")
    contents = checkpoint.read_any(last)
    state: dict[str, Any] = contents.get("training", {})
    require(state.get("task", {}).get("script") == script, f"{last} is not a run of {script}")

    # The length may change and the files may have moved. Other flags may only repeat the run's own.
    settled = (
        {"drafter": "mtp", "prompts": None, "init": None}
        | contents.get("config", {})
        | contents.get("drafter", {})
        | state["train"]
        | state["task"]
    )
    for name in sorted(flags.values.keys() & settled.keys() - {"steps", "minutes"}):
        require(flags.values[name] == settled[name], f"{flag(name)} cannot change on --resume; it was {settled[name]}")
    cfg = schedule(TrainConfig(**state["train"]), flags)
    source = anchored(DataConfig(**state["data"] | flags.given(DataConfig)))

    model: Any
    kind: type[Run]
    if "drafter" in contents:  # its target may have moved too, and is known by its fingerprint
        name = str(flags.values.get("ckpt", contents["target"]))
        target, tokenizer, _ = open_model(name)
        model = drafter_file.unpack(contents, last, target.to(team.device))
        kind, state["task"]["target"] = BlockRun, anchored_name(name)
    else:
        kind, (model, tokenizer) = Run, checkpoint.unpack(contents, last)
    data = load_text(source, options, team, model.cfg.max_seq_len, tokenizer)
    require(data.fingerprint == state["fingerprint"], f"the text has changed since {last} was saved; use --init {last}")
    data.prompt, data.description = contents.get("prompt", ""), contents["trained_on"]
    run = kind(model, data, cfg, source, options, team, state["task"])
    run.restore(state)
    if options.stop_at and options.stop_at <= run.at.step:
        note(f"--stop-at {options.stop_at} has passed already, so the run goes on to its end")
    finished = "is finished; raise --steps or --minutes to go on" if run.progress() >= 1 else "resumes"
    note(f"the run in {run.out}, at step {run.at.step}, {finished}")
    return run
