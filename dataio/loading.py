"""What --ckpt and --draft may name: a checkpoint, a folder, a Hugging Face id, or `bundled`."""

import re
from pathlib import Path

from config import require
from dataio import checkpoint, drafter_file, hub
from dataio.bpe import Tokenizer
from zoo.blocks import BlockNetwork
from zoo.llama import LanguageModel

TRAINED = "checkpoints/best.pt"


def default_model() -> str:
    return TRAINED if Path(TRAINED).is_file() else "bundled"


def is_hugging_face(name: object) -> bool:
    path = Path(str(name)).expanduser()
    if path.exists():
        return (path / "config.json").is_file()
    looks_like_a_file = path.suffix in (".pt", ".pth", ".json", ".gguf", ".bin", ".safetensors") or path.parent.is_dir()
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(name), re.ASCII)) and not looks_like_a_file


def open_tokenizer(name: object) -> Tokenizer:
    if is_hugging_face(name):
        return hub.load_tokenizer(hub.Repository(str(name)))
    file = checkpoint.locate(name, names=("tokenizer.json", "best.pt", "last.pt"))
    if file.suffix == ".json":
        return Tokenizer.from_json(file.read_text("utf-8-sig", "replace"), file)
    return checkpoint.tokenizer_in(checkpoint.read(file), file)


def open_model(
    name: object, tokenizer_path: object = None, resident: bool = True
) -> tuple[LanguageModel, Tokenizer, checkpoint.Checkpoint]:
    """On the CPU. A tokenizer that is named must agree with the model's own.

    Weights that an engine is about to round need not be `resident` in memory.
    """
    tokenizer: Tokenizer
    if is_hugging_face(name):
        model, tokenizer, contents = hub.load(str(name), resident)
    else:
        contents = checkpoint.read(name)
        model, tokenizer = checkpoint.unpack(contents, name)
    require(tokenizer.vocab_size <= model.cfg.vocab_size, f"the tokenizer of {name} has more tokens than its model")
    if tokenizer_path is not None:
        named = open_tokenizer(tokenizer_path)
        require(
            named.same_vocabulary(tokenizer),
            f"--tokenizer {tokenizer_path} is not the one {name} was trained with; leave it out",
        )
        tokenizer.inner.model = named.inner.model
    return model, tokenizer, contents


def open_draft_model(
    name: str, target_tokenizer: Tokenizer, target: LanguageModel | None = None
) -> LanguageModel | BlockNetwork:
    """A smaller model, or a block drafter's network on top of `target`."""
    mismatch = f"--draft {name} has another vocabulary than the model; use one with the same tokenizer"
    path, baseline = drafter_file.split_name(name)
    if is_hugging_face(name):
        require(open_tokenizer(name).same_vocabulary(target_tokenizer), mismatch)  # before any weights are fetched
        model = open_model(name)[0]
    else:
        known = path == "bundled" or Path(path).expanduser().exists()
        require(known, f"--draft {name} is not mtp, ngram, dflash, an existing file or a Hugging Face id")
        contents = checkpoint.read_any(path)
        if "drafter" in contents:
            return drafter_file.unpack(contents, name, target, baseline).for_decoding()
        require(not baseline, f"--draft {name}: only a block drafter has that baseline")
        model, tokenizer = checkpoint.unpack(contents, name)
        require(tokenizer.same_vocabulary(target_tokenizer), mismatch)
    require(model.cfg.vocab_size >= target_tokenizer.vocab_size, mismatch)
    return model
