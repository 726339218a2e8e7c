"""What generate.py shows: the text, the closing statistics, and the rounds under --trace."""

import json
import os
import sys
import unicodedata
from collections.abc import Iterable, Sequence, Sized
from typing import Any

from config import PromptConfig, SpecConfig
from console import note
from dataio.tokenizer import Tokenizer
from decoding.completion import Completion
from decoding.engine import LanguageModel
from decoding.interfaces import Distribution, Round, Rule
from decoding.randomness import Randomness
from zoo.llama import Llama

COLOURS = {"accepted": "32", "rejected": "31", "dropped": "2", "corrected": "33", "extra": "36"}
LEGEND = """\
The drafter guesses tokens, each with probability q. One pass of the model gives its own, p.
  accepted   the draft is kept{accepting}
  rejected   the first draft that is not kept; those after it are dropped
  corrected  drawn in its place{correcting}
  extra      no draft was rejected, so the same pass gives one more token from p"""


def show(prompt: str, chunks: Iterable[str]) -> None:
    print(prompt, end="", flush=True)
    for chunk in chunks:
        print(chunk, end="", flush=True)
    print(flush=True)


def output(ask: PromptConfig, prompt: str, completion: Completion) -> None:
    if ask.json:
        print(json.dumps(completion.finish(), ensure_ascii=False), flush=True)
    else:  # a trace would break up the text, so it goes first
        show(prompt, list(completion) if ask.trace else completion)


def note_draft_hint(spec: SpecConfig, model: LanguageModel) -> None:
    if spec.spec and not spec.draft and isinstance(model, Llama):
        note(
            "hint: without --draft, only text that repeats is drafted; a draft model a tenth of this size, with any "
            "tokenizer, can double the speed on new text too, such as --draft HuggingFaceTB/SmolLM2-135M-Instruct"
        )


def summary(meta: dict[str, Any]) -> str:
    line = f"{meta['tokens']} tokens in {meta['seconds']:.2f} s, {meta['tok_per_s']:.1f} tokens/s, {meta['mode']}"
    if meta["mode"] == "speculative":
        line += (
            f", acceptance {meta['accept_rate']:.0%} ({meta['accepted']}/{meta['drafted']})"
            f", accepted length {meta['accept_length']:.2f}"
        )
    if "cached_tokens" in meta:
        line += f", {meta['cached_tokens']} of {len(meta['prompt_ids'])} prompt tokens cached"
    line = f"[{line}, finish: {meta['finish_reason']}]"
    if meta["rounds"] >= 10 and meta["drafted"] < meta["rounds"] / 2:
        line += "\nmost rounds had no draft, as none was found or worth its cost; --draft-length N ignores the cost"
    return line + (f"\nwarning: {meta['warning']}" if "warning" in meta else "")


class RecordedFlips(Randomness):
    """Makes the draws of `rng`, and notes the uniform number u and the chance of each coin flip."""

    def __init__(self, rng: Randomness) -> None:
        self.rng, self.flips = rng, list[tuple[float, float]]()

    def uniform(self) -> float:
        return self.rng.uniform()

    def flip(self, chance: float) -> bool:
        self.flips.append((u := self.uniform(), chance))
        return bool(u < chance)

    def choose(self, weights: Distribution, position: int) -> int:
        return self.rng.choose(weights, position)


class Trace:
    """Prints each round. `recording` wraps the rule, so that the draws that decided the round are known."""

    def __init__(self, tokenizer: Tokenizer, rule: str, rounds: Sized) -> None:
        self.tokenizer, self.rule, self.rounds = tokenizer, rule, rounds
        self.flips: list[tuple[float, float]] = []
        self.colour = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
        accepting, correcting = {
            "rejection": (", as a uniform random number u fell below p/q", ", from where p exceeds q"),
            "block": (
                ", as it is in the longest run that a random number u passed",
                ", from where p exceeds q",
            ),
            "match": (", as the model drew the same token", ": the model's own draw"),
            "topp": (", as it is among the model's best five", ", from p"),
        }[rule]
        note(LEGEND.format(accepting=accepting, correcting=correcting))

    def recording(self, rule: Rule) -> Rule:
        def recorded(
            drafts: list[int], q: list[Distribution], p: Sequence[Distribution], rng: Randomness, position: int
        ) -> tuple[int, int]:
            self.flips = (recorder := RecordedFlips(rng)).flips
            return rule(drafts, q, p, recorder, position)

        return recorded

    def __call__(self, round: Round) -> None:
        kept, count = round.accepted, len(round.drafts)
        lines = [f"\nround {len(self.rounds)}: {kept} of {count} drafts accepted"]
        for i, draft in enumerate(round.drafts):
            p, q = round.p[i][draft], round.q[i][draft]
            verdict = "accepted" if i < kept else "rejected" if i == kept else "dropped"
            lines.append(self.row(verdict, draft, f"p {p:.3f}  q {q:.3f}  p/q {p / q:5.2f}  {self.draw(round, i)}"))
        verdict = "extra" if kept == count else "corrected"
        lines.append(self.row(verdict, round.token, f"p {round.p[kept][round.token]:.3f}"))
        note("\n".join(lines))

    def draw(self, round: Round, i: int) -> str:
        """The random draw that judged draft i, if one did."""
        if self.rule == "rejection" and i < len(self.flips):
            return f"u {self.flips[i][0]:.2f}"
        if self.rule == "block" and (tried := len(round.drafts) - 1 - i) < len(self.flips):  # the longest run first
            return "u {:.2f}, and the run up to here passes below {:.2f}".format(*self.flips[tried])
        if self.rule == "match" and i <= round.accepted:
            return f"the model drew {self.quoted(round.token if i == round.accepted else round.drafts[i])}"
        return ""

    def quoted(self, token: int) -> str:
        spelt = self.tokenizer.spelling(token)
        try:
            return json.dumps(spelt.decode(), ensure_ascii=False)
        except UnicodeDecodeError:  # part of a character
            return f"<{spelt.hex(' ')}>"

    def row(self, verdict: str, token: int, figures: str) -> str:
        text = self.quoted(token)
        width = sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text)
        line = f"  {verdict:<10} {text}{' ' * (14 - width)} {figures}".rstrip()
        return f"\x1b[{COLOURS[verdict]}m{line}\x1b[0m" if self.colour else line
