"""What --ckpt and --draft may name: a checkpoint, a folder, a Hugging Face id, or `bundled`."""

from collections.abc import Sequence
from pathlib import Path

from config import ModelConfig, UserError, require
from dataio import checkpoint
from dataio.bpe import Tokenizer
from dataio.hub_files import is_hugging_face
from dataio.tokenizer import load_tokenizer
from workshop.models import drafter_file, hub
from workshop.models.blocks import BlockNetwork
from workshop.models.llama import LanguageModel
from workshop.models.stock import changed_arithmetic

TRAINED = "checkpoints/best.pt"


def default_model() -> str:
    return TRAINED if Path(TRAINED).is_file() else "bundled"


def refuse_unless_edited(cfg: ModelConfig, change: str) -> None:
    """An edit to model.py may be an experiment on these weights. Without one, they need an edit that is now gone."""
    is_edited = changed_arithmetic(cfg, with_mtp=cfg.n_mtp > 0)
    require(is_edited, f"{change}; restore the edited model.py that trained them, or give another --ckpt")
    checkpoint.warn_of_change(cfg, change)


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
        model, tokenizer = checkpoint.unpack(contents, name, on_change=refuse_unless_edited)
    require(tokenizer.vocab_size <= model.cfg.vocab_size, f"the tokenizer of {name} has more tokens than its model")
    if tokenizer_path is not None:
        named = load_tokenizer(tokenizer_path)
        require(
            named.same_vocabulary(tokenizer),
            f"--tokenizer {tokenizer_path} is not the one {name} was trained with; leave it out",
        )
        tokenizer.inner.model = named.inner.model
    return model, tokenizer, contents


def is_block_drafter(name: str) -> bool:
    path = drafter_file.split_name(name)[0]
    return hub.is_drafter(path) if is_hugging_face(path) else "drafter" in checkpoint.read_any(path)


def read_drafter(path: str, target: LanguageModel | None) -> checkpoint.Checkpoint:
    """The contents of one of our files, or the same from a published drafter's folder."""
    return hub.load_drafter(path, target) if target and is_hugging_face(path) else checkpoint.read_any(path)


def read_draft_model(
    name: str, target: LanguageModel | None, ancestors: Sequence[str] = ()
) -> tuple[LanguageModel | BlockNetwork, Tokenizer | None]:
    """A smaller model and its tokenizer, or a drafter's network on top of `target`, which has none of its own."""
    no_baseline = f"--draft {name}: only a block drafter has that baseline"
    path, baseline = drafter_file.split_name(name)
    if is_hugging_face(path) and not hub.is_drafter(path):
        require(not baseline, no_baseline)
        return open_model(name)[:2]
    known = path == "bundled" or Path(path).expanduser().exists() or is_hugging_face(path)
    require(known, f"--draft {name} is not mtp, ngram, dflash, an existing file or a Hugging Face id")
    contents = read_drafter(path, target)
    if "drafter" in contents:
        if target is None:
            raise UserError(f"the drafter {name} needs the model that it drafts for; pass that as the target")
        if drafter_file.is_graft(contents) and not baseline:
            return drafter_file.unpack_graft(contents, name, target), None
        return drafter_file.unpack(contents, name, target, baseline, ancestors).for_decoding(), None
    require(not baseline, no_baseline)
    return checkpoint.unpack(contents, name)
