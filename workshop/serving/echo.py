"""The prompt as a completion repeats it."""

from typing import NamedTuple

from dataio.bpe import Tokenizer
from workshop.runtime.speller import Speller


class Echo(NamedTuple):
    text: str
    starts: list[int]  # where in the text each of the prompt's tokens begins


def echo_of(prompt: str | list[int], ids: list[int], tokenizer: Tokenizer) -> Echo:
    if not isinstance(prompt, str):
        speller = Speller(tokenizer, opens_the_text=True)
        return Echo("".join(map(speller.add, ids)) + speller.utf8.decode(b"", final=True), speller.starts)
    # A text comes back as it was sent, and only the tokenizer knows how it changed that before it split it.
    encoding = tokenizer.inner.encode(prompt, add_special_tokens=False)
    own = encoding.ids
    n_before = next((i for i in range(len(ids)) if ids[i : i + len(own)] == own), 0)  # such as a start token
    starts = [0] * n_before
    last_end = 0
    for start, end in encoding.offsets:
        starts.append(min(start, last_end))  # some tokenizers leave a token's leading space out of its span
        last_end = end
    return Echo(prompt, starts + [len(prompt)] * (len(ids) - len(starts)))
