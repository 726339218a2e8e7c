"""Several rounds in a row: walk every branch of the real loop over three tokens, plainly and speculatively."""

import io
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from config import SpecConfig
from decoding.engine import Engine, TorchEngine
from decoding.history import History
from decoding.interfaces import Distribution, Rule
from decoding.randomness import Randomness
from workshop.checking import real_drafts, wide_rows
from workshop.checking.toys import TableModel, blurred, random_table, toy_tokenizer
from workshop.checking.verdict import FAIL, INCONCLUSIVE, PASS, Verdict
from workshop.checking.walker import OWN_RANDOMNESS, Unwalkable, Walker, every_branch
from workshop.drafters.draft_model import ModelDrafter
from workshop.models.blocks import BlockNetwork
from workshop.models.drafter_file import new_graft, new_network
from workshop.models.graft import Graft, graft_shape
from workshop.models.stock import tiny_like
from workshop.runtime.generator import BaseGenerator

ON_TABLES = 1e-12  # float64's rounding
ON_NETWORKS = 1e-5  # whose float32 logits differ between a step and a verify pass
MOST_BRANCHES = 3000
TOKENS = toy_tokenizer("a", "b")
VOCABULARY = TOKENS.vocab_size
UNFILTERED: dict[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "ignore_eos": True}
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.6}
# For drafters that look in the text: one that repeats, and one in which every run of three tokens has come before.
REPEATING = [1, 2, 2, 1, 2, 1, 1, 2] * 3 + [1, 2]
EVERY_RUN = [int(token) for token in "00010020110120210221112122200"]

Text = tuple[int, ...]


class Outcome(NamedTuple):
    ids: Text
    text: str
    finish_reason: str


@dataclass
class Tally:
    """Of the drafts in a number of requests. One after a rejected draft is dropped, and not judged."""

    judged: int = 0
    rejected: int = 0

    def add(self, rounds: Iterable[tuple[int, int, int]]) -> None:
        for _, drafted, accepted in rounds:
            self.judged += min(drafted, accepted + 1)
            self.rejected += accepted < drafted


def distribution(
    generator: BaseGenerator, prompt: list[int], tally: Tally | None = None, most: float = np.inf, **options: Any
) -> defaultdict[Outcome, float]:
    """The exact chance of everything that `generator.stream` can write."""

    def run(walker: Walker) -> Outcome:
        completion = generator.stream(
            prompt, 1, rng=walker, **options
        )  # sample 0 would repeat the lossy rule's warning
        meta = completion.finish()
        if tally:
            tally.add(completion.rounds)
        return Outcome(tuple(meta["ids"]), meta["text"], meta["finish_reason"])

    return every_branch(run, most)


def largest_difference(first: dict[Any, float], second: dict[Any, float]) -> float:
    return max(abs(first.get(key, 0) - second.get(key, 0)) for key in first.keys() | second.keys())


def next_tokens(chances: dict[Outcome, float], start: Text) -> np.ndarray:
    """For each token, the chance that the output begins with `start` and then that token."""
    following = np.zeros(VOCABULARY)
    for outcome, chance in chances.items():
        if outcome.ids[: len(start)] == start and len(outcome.ids) > len(start):
            following[outcome.ids[len(start)]] += chance
    return following


def first_wrong_step(right: dict[Outcome, float], found: dict[Outcome, float], limit: float) -> tuple[Text, str, str]:
    """The shortest output after which the next token has the wrong chances, with the right and the found ones."""
    starts = {outcome.ids[:length] for outcome in right for length in range(len(outcome.ids))}
    for start in sorted(starts, key=lambda start: (len(start), start)):
        should = next_tokens(right, start)
        does = next_tokens(found, start)
        error = np.abs(should - does).max()
        if error > limit / 10:
            break
    digits = max(4, 1 - int(np.log10(max(error, 1e-14))))  # enough to show the difference
    shown = ["  ".join(f"{chance:.{digits}f}" for chance in each / (each.sum() or 1)) for each in (should, does)]
    return start, shown[0], shown[1]


@dataclass(frozen=True)
class Case:
    """One request to walk."""

    generator: BaseGenerator
    prompt: list[int]
    draft: Any
    draft_length: int | str
    new_tokens: int
    sampling: dict[str, Any]
    about: str = ""

    def walk(self, tally: Tally | None = None, **speculation: Any) -> defaultdict[Outcome, float]:
        options = UNFILTERED | self.sampling | speculation
        return distribution(
            self.generator, self.prompt, tally, MOST_BRANCHES, max_new_tokens=self.new_tokens, **options
        )


def walk_cases(cases: Iterable[Case], rule: Rule, limit: float, cause: str, chapter: str) -> Verdict:
    """The cases come smallest first, so the first that fails is the smallest counter-example."""
    tally = Tally()
    worst = 0.0
    count = 0
    for case in cases:
        speculation = {"draft": case.draft, "draft_length": case.draft_length, "verify": rule}
        right = case.walk()
        with redirect_stderr(io.StringIO()):  # the pace's advice about a toy would only confuse
            found = case.walk(tally, **speculation)
        error = largest_difference(right, found)
        if error > limit:
            if largest_difference(found, case.walk(**speculation)) > limit:
                raise Unwalkable(OWN_RANDOMNESS)
            figure = f"a text's probability is off by {error:.2g}, and {limit:g} is allowed"
            return Verdict(FAIL, figure, cause, chapter, counter_example(case, right, found, limit))
        worst = max(worst, error)
        count += len(right)
    if not tally.judged:
        return not_walked("it drafted nothing there")
    return Verdict(PASS, f"over three tokens, {count} texts of several rounds keep their probability to {worst:.0e}")


def not_walked(why: str) -> Verdict:
    return Verdict(INCONCLUSIVE, f"several rounds over three tokens were not walked, as {why}")


def counter_example(
    case: Case, right: dict[Outcome, float], found: dict[Outcome, float], limit: float
) -> tuple[str, ...]:
    start, should, does = first_wrong_step(right, found, limit)
    settings = "".join(f", {name} {value}" for name, value in case.sampling.items())
    return (
        f"with the tokens 0, 1 and 2, draft length {case.draft_length}{settings}{case.about}:",
        f"after the prompt {case.prompt}" + (f" and the output {list(start)}" if start else ""),
        f"the next token's chances should be  {should}",
        f"                           and are  {does}",
    )


def toy_generator(real: BaseGenerator, model: Any) -> BaseGenerator:
    return type(real)(model, TOKENS, "cpu", engine="torch")


# ---- The rule ----------------------------------------------------------------------------------


class FirstRoundOnly(ModelDrafter):
    """Long rounds one after another would have too many branches."""

    def __init__(self, model: Engine, target: Engine, capacity: int) -> None:
        super().__init__(model, capacity)

    def propose(self, history: History, rng: Randomness) -> Iterator[tuple[int, Distribution]]:
        if not history.generated:
            yield from super().propose(history, rng)


def rule_cases(real: BaseGenerator) -> Iterator[Case]:
    """Honest drafters of every kind: unlike the target, like it, the same as it, and sure of one token."""
    target = random_table(VOCABULARY, seed=1)
    generator = toy_generator(real, target)
    drafters = {
        "an unrelated drafter": random_table(VOCABULARY, seed=2, spread=2.0),
        "a similar drafter": blurred(target, seed=3, spread=0.3),
        "the target as its own drafter": target,
    }
    generator.draft_models = {name: TorchEngine(model) for name, model in drafters.items()}
    for length in (1, 2):
        for sampling in ({}, {"top_k": 2}, {"temperature": 0}, {"temperature": 0.3, "top_p": 0.9, **PENALTIES}):
            for name in drafters:
                yield Case(generator, [1], name, length, length + 1, sampling, f", {name}")
        yield Case(generator, EVERY_RUN, "ngram", length, length + 1, {}, ", a drafter with a one-hot q")
    for length in (3, 4):
        draft = partial(FirstRoundOnly, TorchEngine(drafters["a similar drafter"]))
        yield Case(generator, [2], draft, length, length + 1, {"top_k": 2}, ", a similar drafter")


def walk_rule(generator: BaseGenerator, rule: Rule) -> Verdict:
    return walk_cases(rule_cases(generator), rule, ON_TABLES, wide_rows.CAUSE, wide_rows.CHAPTER)


# ---- The drafter -------------------------------------------------------------------------------


def toy_drafter(real: BaseGenerator, name: Any, toy: BaseGenerator) -> Any:
    """What the toy should take as `draft`: the same class, or the same kind of drafter over its own vocabulary."""
    if kind := real.drafter_class(name):
        return kind
    name = str(name)
    loaded = real.draft_models[name]
    if isinstance(loaded, BlockNetwork):
        network = new_network(replace(loaded.cfg, draft_layers=1, lora_rank=2), toy.target_model)
        toy.draft_models[name] = network.for_decoding()
    elif isinstance(loaded.model, Graft):
        vocabulary = torch.arange(1, VOCABULARY)  # trimmed, as the real one's is
        graft = new_graft(graft_shape(toy.target_model, len(vocabulary)), toy.target_model, vocabulary)
        toy.draft_models[name] = TorchEngine(graft)
    elif name in real.launcher.other_tokenizers:
        other = toy.launcher.other_tokenizers[name] = toy_tokenizer("b", "ab", "a")
        toy.draft_models[name] = TorchEngine(random_table(other.vocab_size, seed=2))
    else:
        toy.draft_models[name] = TorchEngine(random_table(VOCABULARY, seed=2))
    return name


def drafter_cases(toy: BaseGenerator, draft: Any, longest: int) -> Iterator[Case]:
    """Each has several rounds, so that what the drafter keeps between them counts."""
    yield Case(toy, [1, 2], draft, 1, 3, {"top_k": 2})
    yield Case(toy, EVERY_RUN, draft, min(2, longest), 3, {"top_k": 2, "temperature": 0.7, **PENALTIES})
    if isinstance(toy.target_model, TableModel):  # a network would take ten times as long over these
        yield Case(toy, REPEATING, draft, min(2, longest), 4, {"top_k": 2})
        yield Case(toy, REPEATING, draft, "auto", 4, {"top_k": 2})


def walk_drafter(generator: BaseGenerator, spec: SpecConfig) -> Verdict:
    """On a table if the drafter can work with one, and else on a tiny network of the target's own architecture."""
    real = generator.drafter(spec.draft, capacity=2)
    cause = "the drafter changes the history, or carries a draw from one round into the next"
    layers = max(2, *real.taps, 0) if generator.drafter_class(spec.draft) else 3
    for limit in (ON_TABLES, ON_NETWORKS):
        is_table = limit == ON_TABLES
        target = random_table(VOCABULARY, seed=4) if is_table else tiny_like(generator.target_model, VOCABULARY, layers)
        toy = toy_generator(generator, target)
        try:
            cases = drafter_cases(toy, toy_drafter(generator, spec.draft, toy), real.longest or 2)
            return walk_cases(cases, generator.rule(spec.verify), limit, cause, real_drafts.CHAPTER)
        except Unwalkable as reason:
            return not_walked(str(reason))
        except Exception:  # its weights, or the layers that it names, are those of the real model
            continue
    return not_walked("it does not fit a tiny model")
