"""Prompts: reading one from a file, and making it fit the context."""

from pathlib import Path
from typing import Any

from config import require
from console import note
from dataio.bpe import Tokenizer
from dataio.corpus import open_text

MAX_PROMPT = 2_000_000  # characters


def read_prompt(path: str) -> str:
    with open_text(Path(path).expanduser(), remedy="save it as UTF-8") as stream:
        text = stream.read(MAX_PROMPT + 1)
    require(len(text) <= MAX_PROMPT, f"{path} has over {MAX_PROMPT:,} characters; give a shorter prompt")
    require("\0" not in text, f"{path} is not text; save it as UTF-8")
    return text.removesuffix("\n")  # the one that editors add


def tokenise_prompt(prompt: str | list[Any], tokenizer: Tokenizer) -> list[int]:
    """From text, chat messages or token ids."""
    if isinstance(prompt, str):
        ids = tokenizer.encode(prompt, bos=True)
    else:
        ids = tokenizer.encode_chat(prompt) if prompt and isinstance(prompt[0], dict) else list(prompt)
    require(ids, "the prompt is empty, and this model has no start token; give --prompt some text")
    require(min(ids) >= 0 and max(ids) < tokenizer.vocab_size, "the prompt has tokens outside the vocabulary")
    return ids


def encode_prompt(prompt: str | list[Any], tokenizer: Tokenizer, context: int, max_new_tokens: int) -> list[int]:
    """A prompt that leaves room for a token is never shortened. A longer one keeps its end."""
    ids = tokenise_prompt(prompt, tokenizer)
    if len(ids) < context:
        return ids
    keep = context - max(1, min(max_new_tokens, context // 2))
    note(f"warning: the prompt has {len(ids):,} tokens and the context holds {context:,}; keeping its last {keep:,}")
    if ids[0] == tokenizer.bos_id != tokenizer.eos_id:  # a model that always saw its start token is lost without it
        ids[-keep] = ids[0]
    return ids[-keep:]
