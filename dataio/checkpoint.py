"""Checkpoints: one file with the weights, the shape, the tokenizer and an example prompt.

The format is set out in docs/reference.md. It holds only tensors and plain values, and is read
with `weights_only=True`, so loading one never runs code from it.
"""

import hashlib
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from config import ModelConfig, UserError, require
from dataio import behaviour
from dataio.bpe import Tokenizer
from dataio.saving import replacing
from model import DeepSeekFlashMini
from support.console import note
from support.settings import printable

FORMAT_VERSION = 1
BUNDLED = Path(__file__).resolve().parent.parent / "pretrained" / "mini.pt"
BUNDLED_TRAINED_ON = "TinyStories and Chinese prose of the 1920s to 40s"
REQUIRED = {"format_version": int, "config": dict, "model": dict, "tokenizer": str, "prompt": str, "trained_on": str}
REQUIRED_OF_DRAFTER = {
    "drafter": dict,
    "taps": list,
    "target": str,
    "fingerprint": str,
    "weights": dict,
    "merged": bool,
}

Checkpoint = dict[str, Any]


def pack(model: DeepSeekFlashMini, tokenizer: Tokenizer, prompt: str, trained_on: str, **extra: Any) -> Checkpoint:
    weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    if model.cfg.tie_embeddings:
        del weights["head.weight"]
    with suppress(UserError):  # weights that cannot be loaded are refused then, and need no record
        extra["behaviour"] = behaviour.record(build_model(model.cfg, weights, "the model"))  # as it will be loaded
    return {
        "format_version": FORMAT_VERSION,
        "config": asdict(model.cfg),
        "model": weights,
        "tokenizer": tokenizer.to_json(),
        "prompt": prompt,
        "trained_on": trained_on,
        **({"chat_template": tokenizer.chat_template} if tokenizer.chat_template else {}),
        **extra,
    }


def fingerprint(model: Any) -> str:
    """Of about a thousand numbers from each of the trunk's weights, which is quick at any size.

    It outlasts moving or exporting the model and fitting its MTP head, but not training its trunk.
    """
    weights = model.state_dict()
    digest = hashlib.sha256()
    for name in sorted(weights):
        if not name.startswith("mtp.") and not name.endswith("rotary_emb.inv_freq"):
            numbers = weights[name].flatten()
            digest.update(numbers[:: len(numbers) // 1024 | 1].float().numpy(force=True).astype("<f4").tobytes())
    return digest.hexdigest()


def write(contents: Checkpoint, path: Path) -> None:
    with replacing(path) as partial, open(partial, "wb") as file:
        torch.save(contents, file)


def locate(path: object, names: tuple[str, ...] = ("best.pt", "last.pt")) -> Path:
    """The file that a user means by a path, by a folder, or by the word `bundled`."""
    file = Path(str(path)).expanduser()
    if str(path) == "bundled" and not file.exists():
        return BUNDLED
    if file.is_dir():
        found = [file / name for name in names if (file / name).is_file()]
        require(found, f"the folder {path} holds no {' or '.join(names)}")
        return found[0]
    require(file.is_file(), f"{path} does not exist; check the path, or make a model with train.py")
    return file


def read_any(path: object) -> Checkpoint:
    """A model's file, or a block drafter's, which has the key "drafter"."""
    file = locate(path)
    with open(file, "rb") as stream, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch remarks on foreign pickles before it refuses them
        try:
            contents = torch.load(stream, map_location="cpu", weights_only=True)
        except Exception:  # a damaged archive can fail in many ways
            raise UserError(f"{file} is cut short, damaged or no checkpoint; copy or train it again") from None
    foreign = f"{file} is not a DeepSeek-Flash-Mini checkpoint; use one that train.py wrote"
    require(isinstance(contents, dict) and isinstance(contents.get("format_version"), int), foreign)
    version = contents["format_version"]
    require(version <= FORMAT_VERSION, f"{file} has format {version}, newer than this code; update the code")
    required = REQUIRED_OF_DRAFTER if "drafter" in contents else REQUIRED
    require(all(isinstance(contents.get(key), kind) for key, kind in required.items()), foreign)
    return contents


def read(path: object) -> Checkpoint:
    contents = read_any(path)
    require("drafter" not in contents, f"{path} is a drafter and not a model; give it to --draft")
    return contents


def build_model(cfg: ModelConfig, weights: dict[str, Tensor], source: object) -> DeepSeekFlashMini:
    """A float32 model with these weights, in evaluation mode. Widening 16-bit weights is exact."""
    with torch.random.fork_rng(devices=[]):  # loading must not move the caller's random numbers
        model = DeepSeekFlashMini(cfg)
    if cfg.tie_embeddings:
        weights = weights | {"head.weight": weights.get("embed.weight", torch.empty(0))}
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:160]
        raise UserError(f"the weights in {source} do not fit its configuration: {cause}") from None
    require_finite(model, source)
    return model.eval()


def require_finite(module: torch.nn.Module, source: object) -> None:
    finite = all(tensor.sum().isfinite() for tensor in module.state_dict().values())
    require(finite, f"{source} holds weights that are NaN or infinite; use an earlier checkpoint")


def tokenizer_in(contents: Checkpoint, source: object) -> Tokenizer:
    tokenizer = Tokenizer.from_json(contents["tokenizer"], source)
    tokenizer.chat_template = contents.get("chat_template")
    return tokenizer


def warn_of_change(cfg: ModelConfig, change: str) -> None:
    """Trying weights under an edited model.py, or training them on under it, is a fair experiment."""
    note(f"warning: {change}; use the model.py that trained them")


def unpack(
    contents: Checkpoint, source: object, on_change: Callable[[ModelConfig, str], None] = warn_of_change, **changes: Any
) -> tuple[DeepSeekFlashMini, Tokenizer]:
    """`on_change` is called if model.py no longer computes what it did when these weights were saved."""
    cfg = ModelConfig.from_dict(contents["config"] | changes)
    tokenizer = tokenizer_in(contents, source)
    require(tokenizer.vocab_size <= cfg.vocab_size, f"the tokenizer in {source} has more tokens than its model")
    model = build_model(cfg, contents["model"], source)
    if "behaviour" in contents and not changes and behaviour.has_changed(model, contents["behaviour"]):
        name = printable(str(source))
        on_change(cfg, f"model.py computes something else from the weights of {name} than it did when they were saved")
    return model, tokenizer
