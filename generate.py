"""Generate text, one token at a time or speculatively.

    python generate.py --prompt "Once upon a time"
    python generate.py --prompt "Once upon a time" --spec
    python generate.py --prompt "Once upon a time" --compare
    python generate.py --prompt "Once upon a time" --trace --draft-length 3 --max-new-tokens 20
    python generate.py --ckpt HuggingFaceTB/SmolLM2-135M-Instruct --chat

A model can score five tokens in little more time than one. So a cheap drafter guesses ahead, the
model checks all the guesses in one pass, and a rule keeps just so many of them that the text has
exactly the distribution it would have had anyway. The model is then called the target. Its
distribution is p, and the drafter's is q.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from support.cli import run_script

import numpy as np

from config import require
from decoding.engine import Engine, Rows, States
from decoding.history import History
from decoding.interfaces import Distribution, Drafter, Pace, Round, Rule, Watcher
from decoding.probabilities import TargetDistributions, probabilities
from decoding.randomness import Randomness
from decoding.rules import block_rule, match_rule, topp_rule
from workshop.drafters.ngram import NgramDrafter
from workshop.runtime.generator import BaseGenerator
from workshop.runtime.generator import load_model as load_model
from workshop.runtime.request import Lesson
from workshop.terminal.command import run_command

# Read docs/11-the-obvious-version.md first. It is this file without caches, and with one MTP module.
# Both loops here are made of four things:
#
#   engine          runs the model: `step` is model.py's `forward_trunk`, and `mtp_step` its `mtp_forward`.
#                   They take lists, and return `States` [1, s, d] and `Rows` of logits [rows, vocabulary].
#                   `step` gives rows for the last `n_logits` tokens, and `mtp_step` for the last token alone.
#   history         the prompt and the tokens so far, with the sampling settings         decoding/history.py
#   probabilities   penalties, temperature, top-k and top-p: logits to a distribution    decoding/probabilities.py
#   rng             `choose(weights, position)` draws a token, and `flip(chance)` tosses a coin
#
# decoding/interfaces.py says what a drafter, a rule and a pace are. Two arguments below change no distribution:
#
#   position        how many tokens precede the one being drawn. Plain decoding seeds each draw by it, so that
#                   `--verify match` can repeat the draw and write the very same text. Other rules ignore it.
#   top             the top-k setting. It lets the engine return the k best logits in place of a whole row.

# ---- Plain decoding ----------------------------------------------------------------------------


def plain_tokens(engine: Engine, history: History, rng: Randomness) -> Iterator[int]:
    """One pass for each token; the first also reads the prompt. The caller decides when to stop."""
    cache = engine.new_cache(history.capacity)
    while True:
        unread = history.tokens[cache.length :]
        _, logits = engine.step(unread, cache, n_logits=1, top=history.top)
        p = probabilities(logits[0], history)
        token = rng.choose(p, position=len(history))
        history.append(token)
        yield token


# ---- The rule (Leviathan et al., arXiv:2211.17192; Chen et al., arXiv:2302.01318) --------------


def residual(p: Distribution, q: Distribution) -> Distribution:
    """How far accepted drafts fall short of p, for each token. It is not normalised, as `choose` does that."""
    return np.maximum(p - q, 0.0)


def rejection_rule(
    drafts: list[int], q: list[Distribution], p: Sequence[Distribution], rng: Randomness, position: int
) -> tuple[int, int]:
    """How many drafts to keep, and the token that follows them. The first draft stands at `position`.

    A token x is drafted with chance q(x) and then kept with chance min(1, p(x) / q(x)), which makes
    min(p(x), q(x)). That falls short of p(x) by max(p(x) - q(x), 0), and drawing from this residual after
    a rejection supplies exactly the shortfall. So x comes out with chance p(x), whatever q is.
    """
    for i, draft in enumerate(drafts):
        if rng.flip(p[i][draft] / q[i][draft]):
            continue
        weights = residual(p[i], q[i])
        if weights.max() == 0:  # p and q differ by rounding alone
            weights = p[i]
        return i, rng.choose(weights, position + i)
    # All were kept. The same pass also scored the token after the last draft, so that one is free.
    return len(drafts), rng.choose(p[-1], position + len(drafts))


# ---- The drafter (DeepSeek-V3, arXiv:2412.19437) -----------------------------------------------


class ModuleMemory:
    """What one MTP module remembers. It has a cache row for each pair (state, token) that it has read."""

    def __init__(self, engine: Engine, capacity: int) -> None:
        self.cache = engine.new_cache(capacity, mtp=True)
        self.verified_rows = 0  # how many rows used no draft of this round; `observe` keeps just these
        self.outputs: list[States] = []  # its own state at each row, for the next module to read


class MTPDrafter(Drafter):
    """The model drafts for itself. An MTP module reads a state and the token after it, and predicts one more.

    Capitals are tokens, h is a state of the trunk, and g a state of the module. Say the text is A B C.
    The trunk has read A and B. It has not read C, the newest token, so there is no hC yet.

        the module reads    (hA, B) (hB, C)     (gB, D)     (gC, E)
        and gives the state   gA      gB          gC          gD
        and drafts                    D           E           F

    For E it should have had hC, and makes do with its own gB. Now the target reads C D E F, accepts D, and
    puts X in the place of E. That gives the true hC and hD. So the rows (gB, D) and (gC, E) are both dropped,
    although D was right, and the next round starts by reading (hC, D) (hD, X).

    Most models have one module. With more, each gives one draft, and only the last goes on as above.
    The second reads the first's states, with tokens one further on: (gA, C) (gB, D), to draft E.
    Its row (gB, D) read a draft, so it is dropped too, and read again in the next round.
    """

    def __init__(self, engine: Engine, capacity: int) -> None:
        require(engine.cfg.n_mtp, "this model has no MTP head; use --draft ngram, or train a drafter with distill.py")
        self.engine = engine
        self.cost = engine.cost(1, mtp=True)  # the time that a draft takes, for the pace
        self.trunk_states: list[States] = []  # one for each token but the newest
        self.modules = [ModuleMemory(engine, capacity) for _ in range(engine.cfg.n_mtp)]

    def observe(self, hidden: States) -> None:
        """After each pass of the target, take its states [1, s, d] for the tokens that it read and kept."""
        self.trunk_states.extend(hidden[0])
        for module in self.modules:
            module.cache.length = module.verified_rows

    def propose(self, history: History, rng: Randomness) -> Iterator[tuple[int, Distribution]]:
        """Yield drafts for as long as the caller asks, each with the distribution q that it was drawn from.

        At each `yield` the caller appends the draft to `history`. That is how the next prediction gets
        it as its newest token, and how penalties come to count it. After verifying, the caller removes
        the drafts that were not kept.
        """
        if not self.trunk_states:  # a prompt of one token has left no state to draft from
            return

        # One draft from each module, which first catches up on the states that it has not read.
        inputs = self.trunk_states
        for depth, module in enumerate(self.modules):
            start = module.cache.length
            outputs, q = self.predict(depth, inputs[start:], history)
            module.outputs[start:] = outputs
            # This round has made `depth` drafts so far, and the module's last `depth` rows have just read them.
            module.verified_rows = max(0, module.cache.length - depth)
            yield rng.choose(q, position=len(history)), q
            inputs = module.outputs

        # Further drafts come from the last module, which reads its own newest state.
        last = len(self.modules) - 1
        while True:
            outputs, q = self.predict(last, outputs[-1:], history)
            yield rng.choose(q, position=len(history)), q

    def predict(self, depth: int, states: list[States], history: History) -> tuple[list[States], Distribution]:
        """Run a module on these states. The last state pairs with the newest token, and so on backwards."""
        tokens = history.tokens[-len(states) :]
        cache = self.modules[depth].cache
        outputs, logits = self.engine.mtp_step(states, tokens, cache, depth, top=history.top)
        return list(outputs[0]), probabilities(logits[0], history)


# ---- The round ---------------------------------------------------------------------------------


@dataclass
class Speculation:
    """One request. Each of its rounds has two halves, `draft` and `verify`, with a pass of the target between them.

    They are apart so that many requests can share that pass, as they do under --parallel.
    Between rounds, the target has read every token but the newest, and the drafter has observed those states.
    """

    engine: Engine
    history: History
    rng: Randomness
    drafter: Drafter
    rule: Rule
    pace: Pace  # how many drafts to ask for: --draft-length, or a number chosen from how recent rounds went
    watchers: Sequence[Watcher] = ()  # are shown each round, to count or print it

    def __post_init__(self) -> None:
        self.cache = self.engine.new_cache(self.history.capacity)

    def draft(self) -> list[int]:
        """Append drafts to the history. Returns what the target must read: the newest token, and then the drafts."""
        history = self.history
        # `room` is how many more tokens the request may have, and `verify` adds one of its own.
        length = min(self.pace.next_length(), history.room - 1)
        self.start = len(history)
        self.q: list[Distribution] = []
        for draft, q in islice(self.drafter.propose(history, self.rng), length):
            history.append(draft)
            self.q.append(q)
        return history.tokens[self.start - 1 :]

    def verify(self, hidden: States, logits: Rows) -> list[int]:
        """Given a state and a row of logits for each of those tokens, settle the round. Returns the new tokens."""
        history = self.history
        drafts = history.tokens[self.start :]

        # p reads like a list, in which p[j] is `probabilities` after the first j drafts. So p[j] judges drafts[j],
        # and the last row is for the token after them all. A row is computed only when the rule reads it.
        p = TargetDistributions(logits, history, self.start, drafts)
        accepted, token = self.rule(drafts, self.q, p, self.rng, self.start)

        outcome = Round(drafts, self.q, p, accepted, token)
        self.pace.update(outcome)
        for watch in self.watchers:
            watch(outcome)

        # Take back the drafts that were not kept.
        history.truncate(self.start + accepted)
        self.cache.length = self.start + accepted
        self.drafter.observe(hidden[:, : accepted + 1])  # the states of the newest token and of the kept drafts
        history.append(token)  # now the newest, which the next round's pass reads first
        return history.tokens[self.start :]


def speculative_tokens(
    engine: Engine,
    history: History,
    rng: Randomness,
    drafter: Drafter,
    rule: Rule,
    pace: Pace,
    watchers: Sequence[Watcher] = (),
) -> Iterator[int]:
    """One pass for each round, which gives the accepted drafts and one more token."""
    speculation = Speculation(engine, history, rng, drafter, rule, pace, watchers)
    cache = speculation.cache
    taps = drafter.taps  # the layers whose states it wants; MTP names none, and gets the final states

    # Read the prompt, except for its last token, so that the first round starts like any other.
    unread = history.tokens[cache.length : -1]
    if unread:
        hidden, _ = engine.step(unread, cache, n_logits=0, taps=taps)
        drafter.observe(hidden)

    while True:
        unread = speculation.draft()
        hidden, logits = engine.step(unread, cache, n_logits=len(unread), taps=taps, top=history.top)
        yield from speculation.verify(hidden, logits)


# ---- The lesson ends here. workshop/ loads a model, reads the flags and prints the text. --------

RULES: dict[str, Rule] = {"rejection": rejection_rule, "block": block_rule, "match": match_rule, "topp": topp_rule}
DRAFTERS: dict[str, Callable[[Engine, int], Drafter]] = {"mtp": MTPDrafter, "ngram": NgramDrafter}


class Generator(BaseGenerator):
    """Turns prompts into text by the loops above.

    for text in Generator.load("bundled").stream("Once upon a time", spec=True):
        print(text, end="")
    """

    @staticmethod
    def lesson() -> Lesson:
        """The workshop has no loop of its own, so it runs the ones that this hands to it."""
        return Lesson(plain_tokens, speculative_tokens, Speculation, MTPDrafter, RULES, DRAFTERS)


def main(argv: list[str] | None = None) -> None:
    run_command(Generator, __doc__, argv)


if __name__ == "__main__":
    run_script(main)
