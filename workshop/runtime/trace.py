"""--trace: each round's drafts, their probabilities, the random draws and the verdicts."""

import json
import os
import sys
import unicodedata
from collections.abc import Container

from dataio.bpe import Tokenizer
from decoding.interfaces import Round
from support.console import note
from workshop.runtime.record import Flip, Record

COLOURS = {"accepted": "32", "rejected": "31", "dropped": "2", "corrected": "33", "extra": "36"}
LEGEND = """\
The drafter guesses tokens, each with probability q. One pass of the model gives its own, p.
  accepted   the draft is kept{}
  rejected   the first draft that is not kept; those after it are dropped
  corrected  drawn in its place{}
  extra      no draft was rejected, so the same pass gives one more token from p"""
# For each rule: why it accepts a draft, and where it draws a correction from.
REASONS = {
    "rejection": (", as a uniform random number u fell below p/q", ", from where p exceeds q"),
    "block": (", as it is in the longest run that a random number u passed", ", from where p exceeds q"),
    "match": (", as the model drew the same token", ": the model's own draw"),
    "topp": (", as it is among the model's best five", ", from p"),
}


class Trace:
    """Prints the legend at once, and then each record that holds a round."""

    def __init__(self, tokenizer: Tokenizer, rule: object, end_ids: Container[int]) -> None:
        self.tokenizer = tokenizer
        self.rule = rule
        self.end_ids = end_ids
        self.rounds = 0
        self.colour = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
        note(LEGEND.format(*REASONS.get(str(rule), (" by your rule", ""))))

    def __call__(self, record: Record) -> None:
        round = record.round
        if round is None:
            return
        self.rounds += 1
        kept = round.accepted
        lines = [f"\nround {self.rounds}: {kept} of {len(round.drafts)} drafts accepted"]
        for i, draft in enumerate(round.drafts):
            p = round.p[i][draft]
            q = round.q[i][draft]
            verdict = "accepted" if i < kept else "rejected" if i == kept else "dropped"
            draw = self.draw(round, record.flips, i)
            lines.append(self.row(verdict, draft, f"p {p:.3f}  q {q:.3f}  p/q {p / q:5.2f}  {draw}"))
            if i < kept and draft in self.end_ids:
                lines.append("  that token ends the text")
                break
        else:
            verdict = "extra" if kept == len(round.drafts) else "corrected"
            lines.append(self.row(verdict, round.token, f"p {round.p[kept][round.token]:.3f}"))
        note("\n".join(lines))

    def draw(self, round: Round, flips: list[Flip], i: int) -> str:
        """The random draw that judged draft i, if one did."""
        if self.rule == "rejection" and i < len(flips):
            return f"u {flips[i][0]:.2f}"
        longer_runs = len(round.drafts) - 1 - i  # which the block rule tries first
        if self.rule == "block" and longer_runs < len(flips):
            return "u {:.2f}, and the run up to here passes below {:.2f}".format(*flips[longer_runs])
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
