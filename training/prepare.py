"""From train.py's flags to its model and its run."""

from dataclasses import asdict, replace
from typing import Any

from support.cli import Flags

import torch
from torch import Tensor

from config import FINE_TUNING, PRESETS, ModelConfig, RunConfig, StartConfig, TrainConfig, flag, require
from dataio import checkpoint
from dataio.bpe import Tokenizer
from dataio.chat_template import CHAT_TEMPLATE
from dataio.hub_files import is_hugging_face
from dataio.tokenizer import load_tokenizer
from dataio.tokens import Corpus
from model import MTP, DeepSeekFlashMini
from support.console import note
from training.run import Run
from training.start import LENGTH, Start, training_bytes

FREE_WITH_INIT = {"max_seq_len", "n_mtp"}  # the sizes that a checkpoint's weights do not settle


def prepare(flags: Flags) -> tuple[DeepSeekFlashMini, Run]:
    """The model is new, or that of --init, or with --resume that of the run's own last.pt."""
    start = Start(flags, flags.build(RunConfig), "train.py")
    choice = flags.build(StartConfig)
    shape = flags.given(ModelConfig)
    fine_tuning = choice.init and "preset" not in flags.values
    cfg = start.schedule(FINE_TUNING if fine_tuning else PRESETS[choice.preset][1])
    for name in sorted(flags.values.keys() & {"tokenizer", *shape} - FREE_WITH_INIT):
        require(not choice.init, f"{flag(name)} cannot be used with --init, whose checkpoint settles it")

    if start.last:
        model, data = saved_model(start, start.last, {}, cfg)
    elif choice.init:
        model, data = saved_model(start, choice.init, shape, cfg)
    else:
        model, data = new_model(start, choice, shape, cfg)

    if data.has_conversations:
        data.tokenizer.chat_template = data.tokenizer.chat_template or CHAT_TEMPLATE
    start.settle(vocab_size=shape.get("vocab_size", model.cfg.vocab_size), **asdict(choice))
    # No early stopping with --steps or --minutes, or on conversations, whose answers improve after the loss turns.
    start.settle(early_stopping=not start.last and not data.starts)
    if flags.values.keys() & LENGTH:
        start.task["early_stopping"] = False
    return model, start.run(Run, model, data, cfg)


def require_trainable(start: Start, model_cfg: ModelConfig, cfg: TrainConfig) -> None:
    require(model_cfg.max_seq_len > model_cfg.n_mtp, "--max-seq-len must be above --n-mtp")
    start.require_memory(training_bytes(model_cfg, cfg.batch_size))


def new_model(
    start: Start, choice: StartConfig, shape: dict[str, Any], cfg: TrainConfig
) -> tuple[DeepSeekFlashMini, Corpus]:
    require(not (choice.tokenizer and "vocab_size" in shape), "give --tokenizer or --vocab-size, not both")
    model_cfg = replace(PRESETS[choice.preset][0], **shape)
    require_trainable(start, model_cfg, cfg)
    vocabulary: Tokenizer | int = model_cfg.vocab_size  # a size means that a tokenizer is trained on the text
    if choice.tokenizer:  # in the form that a checkpoint keeps
        vocabulary = Tokenizer.from_json(load_tokenizer(choice.tokenizer).to_json(), choice.tokenizer)
    data = start.load_text(model_cfg.max_seq_len, vocabulary, fit_vocab="vocab_size" not in shape)
    start.settle(ancestors=[])
    torch.manual_seed(cfg.seed)
    return DeepSeekFlashMini(replace(model_cfg, vocab_size=data.tokenizer.vocab_size)), data


def saved_model(start: Start, path: str, changes: dict[str, Any], cfg: TrainConfig) -> tuple[DeepSeekFlashMini, Corpus]:
    unsupported = f"{path} is no checkpoint here, and --init does not support Hugging Face models"
    require(not is_hugging_face(path), f"{unsupported}; give `bundled` or a .pt file")
    contents = checkpoint.read(path)
    saved_cfg = ModelConfig.from_dict(contents["config"])
    model_cfg = replace(saved_cfg, **changes)
    require_trainable(start, model_cfg, cfg)
    model, tokenizer = checkpoint.unpack(contents, path)
    start.settle(ancestors=[*contents.get("ancestors", []), checkpoint.fingerprint(model)])  # their drafters still fit
    if model_cfg != saved_cfg:
        torch.manual_seed(cfg.seed)
        model = checkpoint.build_model(model_cfg, with_mtp_modules(contents["model"], saved_cfg, model_cfg.n_mtp), path)
    data = start.load_text(model.cfg.max_seq_len, tokenizer)
    if data.description not in contents["trained_on"]:
        data.description = f"{contents['trained_on']}, then {data.description}"
    return model, data


def with_mtp_modules(weights: dict[str, Tensor], cfg: ModelConfig, count: int) -> dict[str, Tensor]:
    """An added module starts as a copy of the last one, which has been giving that module's draft until now."""
    changed = {name: weight for name, weight in weights.items() if not name.startswith("mtp.")}
    for depth in range(count):
        if cfg.n_mtp:
            source = f"mtp.{min(depth, cfg.n_mtp - 1)}."
            module = {name.removeprefix(source): weight for name, weight in weights.items() if name.startswith(source)}
        else:
            module = MTP(cfg).state_dict()
        changed |= {f"mtp.{depth}.{name}": weight for name, weight in module.items()}
    if count < cfg.n_mtp:
        note(f"keeping {count} of the checkpoint's {cfg.n_mtp} MTP modules")
    elif count > cfg.n_mtp:
        origin = "as a copy of the last one" if cfg.n_mtp else "with random weights"
        note(f"adding {count - cfg.n_mtp} MTP module(s) to the checkpoint's {cfg.n_mtp}, each starting {origin}")
    return changed
