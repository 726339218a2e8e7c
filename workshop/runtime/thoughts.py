"""A finished or growing answer's thinking block: parting it from the rest, and whether a control had one to act on."""

from itertools import pairwise

from config import SampleConfig
from dataio.bpe import Tokenizer
from decoding.thinking import ANSWERING, INSIDE, OUTSIDE, Thinking, begun, closing_tag


def starts_in_thought(prompt: list[int], cfg: SampleConfig, tokenizer: Tokenizer) -> bool:
    """Whether the prompt leaves a block open, as the chat templates of some reasoning models do."""
    return Thinking(prompt, cfg, tokenizer).states[0].phase == INSIDE


class ThoughtSplitter:
    """Parts an answer, as it comes, into the thinking block that it opens with and the rest. The tags are dropped."""

    def __init__(self, cfg: SampleConfig, thinking: bool) -> None:
        self.start = cfg.think_start.strip()
        self.tag = closing_tag(cfg.think_start, cfg.think_end).strip()
        self.phase = INSIDE if thinking else OUTSIDE
        self.held = ""  # text that may yet turn out to be a tag, or the line breaks beside one
        self.after_tag = thinking

    def split(self, text: str, is_last: bool) -> tuple[str, str]:
        """The new reasoning and the new content."""
        text = self.held + text
        self.held = ""
        reasoning = ""
        if self.phase == OUTSIDE:
            if text.lstrip().startswith(self.start):
                text = text.lstrip().removeprefix(self.start)
                self.phase = INSIDE
                self.after_tag = True
            elif self.start.startswith(text.lstrip()) and not is_last:
                self.held = text
                return "", ""
            else:
                self.phase = ANSWERING
        if self.phase == INSIDE:
            reasoning, closed, text = self.without_leading_breaks(text).partition(self.tag)
            if closed:
                self.phase = ANSWERING
                self.after_tag = True
                reasoning = reasoning.rstrip("\n")
            elif not is_last:
                perhaps_tag = begun(reasoning.encode(), self.tag.encode()).decode(errors="ignore")
                safe = reasoning.removesuffix(perhaps_tag).rstrip("\n")
                self.held = reasoning[len(safe) :]
                reasoning = safe
        return reasoning, self.without_leading_breaks(text)

    def without_leading_breaks(self, text: str) -> str:
        if self.after_tag:
            text = text.lstrip("\n")
            self.after_tag = not text
        return text


def idle_controls(prompt: list[int], answer: list[int], cfg: SampleConfig, tokenizer: Tokenizer) -> str:
    """A warning, if a thinking control never had the block that it acts on."""
    thinking = Thinking(prompt, cfg, tokenizer)
    for token in answer:
        thinking.append(token)
    phases = [state.phase for state in thinking.states]
    if set(phases) == {OUTSIDE}:
        controls = ["--think-budget"] * (cfg.think_budget is not None) + ["--answer-start"] * bool(cfg.answer_start)
        return f"{' and '.join(controls)} did nothing, as no thinking block was opened with {cfg.think_start.strip()}"
    if cfg.answer_start and ANSWERING not in phases and (INSIDE, OUTSIDE) not in pairwise(phases):
        return "--answer-start did nothing, as the thinking block was never closed; set --think-budget to close it"
    return ""
