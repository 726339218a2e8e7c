"""What may come before a grammar starts: a thinking block, and then up to two line breaks."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from config import SampleConfig, require
from dataio.bpe import Tokenizer
from dataio.prompts import ChatPrompt, current_turn
from decoding.thinking import begun, closing_tag

OPENING, THINKING, CLOSED = range(3)
BREAKS = b"\n\n"


class LeadIn(NamedTuple):
    """A place in it. The tags are followed byte by byte, however the model splits them into tokens."""

    start: bytes
    end: bytes
    phase: int
    matched: bytes = b""  # how much is written of the tag or the breaks that end this phase

    def after(self, text: bytes) -> "LeadIn | None":
        """None if the text is no part of a lead-in."""
        start, end, phase, matched = self
        for byte in text:
            matched += bytes([byte])
            if phase == THINKING:
                matched = begun(matched, end)
            awaited = (start, end, BREAKS)[phase]
            if not awaited.startswith(matched):
                return None
            if matched == awaited and phase != CLOSED:
                phase += 1
                matched = b""
        return LeadIn(start, end, phase, matched) if text else None


def lead_in_after(prompt: list[int], cfg: SampleConfig, tokenizer: Tokenizer) -> LeadIn | None:
    """The prompt may leave a block open. Otherwise a model that thinks may open one, unless this turn has had its."""
    tag = closing_tag(cfg.think_start, cfg.think_end)
    after_tag = cfg.think_end.partition(tag)[2].encode()
    require(BREAKS.startswith(after_tag), "with a grammar, only two line breaks may follow the tag in --think-end")
    require(not cfg.answer_start, "a grammar says how the answer starts; leave out --answer-start")
    start = (cfg.think_start.strip() or cfg.think_start).encode()
    end = tag.encode()
    _, closed, since = current_turn(prompt, tokenizer).rpartition(end)
    if start in since:
        return LeadIn(start, end, THINKING, begun(since[-len(end) :], end))
    in_template = isinstance(prompt, ChatPrompt) and start.decode() in (tokenizer.chat_template or "")
    return LeadIn(start, end, OPENING) if (cfg.watches_thinking or in_template) and not closed else None


@lru_cache(maxsize=64)
def tokens_that_stray(tokenizer: Tokenizer, lead_in: LeadIn) -> np.ndarray:
    """A pass over the vocabulary, but only once for each of the few places. No token may hold a tag and the answer."""
    spellings = tokenizer.spellings
    if lead_in.phase == THINKING:
        strays = np.array([lead_in.end[-1] in text and not lead_in.after(text) for text in spellings])
    else:
        firsts = {bytes([byte]) for byte in lead_in.start + BREAKS}
        strays = np.array([text[:1] not in firsts or not lead_in.after(text) for text in spellings])
    strays[list(tokenizer.eos_ids)] = True
    return strays
