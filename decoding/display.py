"""What generate.py shows beside the text: the closing statistics, and the rounds under --trace."""

import json
import os
import sys
import unicodedata
from collections.abc import Sized
from typing import Any

from console import note
from dataio.tokenizer import Tokenizer
from decoding.interfaces import Round

COLOURS = {"accepted": "32", "rejected": "31", "dropped": "2", "corrected": "33", "extra": "36"}
LEGEND = """\
The drafter guesses tokens, each with probability q. One pass of the model gives its own, p.
  accepted   the draft stands{accepting}
  rejected   the first draft that does not; those after it are dropped
  corrected  drawn in its place{correcting}
  extra      no draft was rejected, so the same pass gives one more token from p
A round that is not shown was a plain step, taken while drafting did not pay."""


def summary(meta: dict[str, Any]) -> str:
    line = f"{meta['tokens']} tokens in {meta['seconds']:.2f} s, {meta['tok_per_s']:.1f} tokens/s, {meta['mode']}"
    if meta["mode"] == "speculative":
        line += (
            f", acceptance {meta['accept_rate']:.0%} ({meta['accepted']}/{meta['drafted']})"
            f", accepted length {meta['accept_length']:.2f}"
        )
    line = f"[{line}, finish: {meta['finish_reason']}]"
    if meta["rounds"] >= 10 and meta["drafted"] < meta["rounds"] / 2:
        line += "\nmost rounds had no draft, as none was found or worth its cost; --draft-length N ignores the cost"
    return line


class Trace:
    def __init__(self, tokenizer: Tokenizer, rule: str, rounds: Sized) -> None:
        self.tokenizer, self.rounds = tokenizer, rounds
        self.colour = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
        accepting, correcting = {
            "rejection": (": always if p >= q, else with chance p/q", ", from where p exceeds q"),
            "block": (": the drafts are judged as a whole", ", from where p exceeds q"),
            "match": (": the model drew the same token", ": the model's own draw"),
            "topp": (": it is among the model's best five", ", from p"),
        }[rule]
        note(LEGEND.format(accepting=accepting, correcting=correcting))

    def __call__(self, round: Round) -> None:
        kept, count = round.accepted, len(round.drafts)
        lines = [f"\nround {len(self.rounds)}: {kept} of {count} drafts accepted"]
        for i, draft in enumerate(round.drafts):
            lines.append(self.row("accepted" if i < kept else "rejected" if i == kept else "dropped", draft, round, i))
        lines.append(self.row("extra" if kept == count else "corrected", round.token, round, kept))
        note("\n".join(lines))

    def row(self, verdict: str, token: int, round: Round, i: int) -> str:
        spelt = self.tokenizer.spelling(token)
        try:
            text = json.dumps(spelt.decode(), ensure_ascii=False)
        except UnicodeDecodeError:  # part of a character
            text = f"<{spelt.hex(' ')}>"
        width = sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text)
        line = f"  {verdict:<10} {text}{' ' * (16 - width)} p {round.p[i][token]:.3f}"
        if i < len(round.q):
            line += f"  q {round.q[i][token]:.3f}"
        return f"\x1b[{COLOURS[verdict]}m{line}\x1b[0m" if self.colour else line
