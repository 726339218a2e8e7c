"""Prompts from the command line, from files and from standard input."""

import io
import os
import stat
import sys
from pathlib import Path

from config import PromptConfig, UserError, require
from dataio.bpe import Tokenizer
from dataio.files import encoding_of, open_text
from support.console import note

MAX_PROMPT = 2_000_000  # characters


def given_prompts(ask: PromptConfig) -> list[str]:
    prompts = [ask.prompt] if isinstance(ask.prompt, str) else list(ask.prompt or ())
    if not ask.prompt_file:
        return prompts
    text = read_prompt(ask.prompt_file)
    return [joined(prompt, text) for prompt in prompts] or [text]


def joined(*texts: str) -> str:
    """A message and the files that go with it."""
    return "\n\n".join(filter(None, texts))


def opens_chat(ask: PromptConfig) -> bool:
    """Only a person is waited for. A script that gives no prompt gets the example's answer."""
    one_answer = ask.num_samples == 1 and not ask.compare
    return ask.chat and one_answer and ask.prompt is ask.prompt_file is None and os.isatty(0) and os.isatty(1)


def note_hints(ask: PromptConfig, tokenizer: Tokenizer) -> None:
    if tokenizer.chat_template and not ask.chat:
        note("hint: this model has a chat template; add --chat to have it answer, and not continue, the prompt")
    # Reading the pipe, even to see whether it holds anything, could wait for ever.
    if ask.prompt_file != "-" and sys.stdin and stat.S_IFMT(os.fstat(0).st_mode) in (stat.S_IFIFO, stat.S_IFREG):
        note("hint: standard input is not read; to take the prompt from it, give --prompt-file -")


def read_standard_input() -> str:
    with open(0, "rb", closefd=False) as stream:
        try:
            return io.TextIOWrapper(stream, encoding_of(stream.peek(4), None)).read(MAX_PROMPT + 1)
        except UnicodeError:
            raise UserError("standard input is not UTF-8 text; convert it to UTF-8") from None


def read_prompt(path: str) -> str:
    if path == "-":
        path, text = "standard input", read_standard_input()
    else:
        with open_text(Path(path).expanduser(), remedy="save it as UTF-8") as stream:
            text = stream.read(MAX_PROMPT + 1)
    require(len(text) <= MAX_PROMPT, f"{path} has over {MAX_PROMPT:,} characters; give a shorter prompt")
    require("\0" not in text, f"{path} is not text; save it as UTF-8")
    return text.removesuffix("\n")  # the one that editors add
