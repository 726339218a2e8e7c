"""What speculation assumes of a model, checked on its real weights. Each check computes some logits in two ways."""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import count, pairwise
from typing import Any

import numpy as np
import torch

from dataio.behaviour import disagreement, nudged, tolerance
from decoding.engine import Engine, TorchEngine
from decoding.interfaces import Distribution, Round
from decoding.randomness import Randomness
from model import Cache, DeepSeekFlashMini
from workshop.checking.enumeration import UNFILTERED
from workshop.checking.verdict import FAIL, PASS, Budget, Verdict
from workshop.models.llama import LanguageModel
from workshop.runtime.completion import Completion
from workshop.runtime.generator import BaseGenerator
from workshop.runtime.record import Record

TRIALS = 3  # a fault shows in every trial, and a near-tie between experts in one at most
SHORT = 24  # tokens
FARTHEST = 4096
MOST_LOGITS = 2**26  # held at once
# model.py is held to a tenth of `tolerance`, to catch fainter leaks. Real Llamas' outliers round too coarsely.
STRICTNESS = 10

Pairs = Iterator[tuple[Any, Any]]  # logits that should be equal
Trial = Callable[[LanguageModel, int], Pairs]  # from a model and a seed


def with_model(generator: BaseGenerator, model: LanguageModel, engine: Engine) -> BaseGenerator:
    """The same tokenizer and drafters around another target."""
    other = copy.copy(generator)
    other.target_model = model
    other.target_engine = engine
    return other


def rounds_of(completion: Completion) -> list[tuple[list[int], Round]]:
    """Finish it, and give each of its rounds with the text before that round."""
    records: list[Record] = []
    completion.readers.append(records.append)
    text = [*completion.prompt_ids, *completion.finish()["ids"]]
    return [(text[: record.position], record.round) for record in records if record.round]


def split(tokens: list[int]) -> list[list[int]]:
    """Plain steps, verify passes and long chunks, at the start, in the middle and at the very end."""
    end = len(tokens)
    cuts = {3, 4, 9, end // 2, end // 2 + 1, end // 2 + 21, end - 9, end - 8, end - 3, end - 2}
    edges = [0, *sorted(cut for cut in cuts if 0 < cut < end), end]
    return [tokens[start:stop] for start, stop in pairwise(edges)]


def in_parts(engine: Engine, parts: list[list[int]], cache: Cache | None = None) -> np.ndarray:
    cache = cache or engine.new_cache(sum(map(len, parts)))
    return np.concatenate([engine.step(part, cache, len(part)).logits for part in parts])


class Invariants:
    def __init__(self, generator: BaseGenerator, budget: Budget) -> None:
        self.generator = generator
        self.budget = budget
        self.model = generator.target_model
        self.has_mla = isinstance(self.model, DeepSeekFlashMini)
        self.paths = ["absorb", "naive"] if self.has_mla else [None]
        self.short = min(SHORT, generator.context)
        dtype = TorchEngine(self.model).new_cache(1).rows.dtype
        self.limit = tolerance(dtype) / (STRICTNESS if self.has_mla else 1)

    def checks(self) -> dict[str, Callable[[], Verdict]]:
        checks = {
            "repeating": self.check_repeating,
            "causality": self.check_causality,
            "cache": self.check_cache,
            "rollback": self.check_rollback,
        }
        if self.has_mla:
            checks["absorption"] = self.check_absorption
        if self.model.cfg.n_mtp and self.generator.context >= 8:
            checks["MTP"] = self.check_mtp
        return checks | {"engine": self.check_engine}

    def verdict(self, trial: Trial, claim: str, cause: str, chapter: str) -> Verdict:
        error = np.inf
        for seed in range(TRIALS if self.has_mla else 1):
            pairs = trial(nudged(self.model, seed), seed)
            error = min(error, max(disagreement(*pair) for pair in pairs))
            if error <= self.limit:
                return Verdict(PASS, f"{claim}, to {error:.0e} of the largest logit" if error else f"{claim}, exactly")
        figure = f"logits that should be equal differ by {error:.1e} of the largest, and {self.limit:g} is allowed"
        return Verdict(FAIL, figure, cause, f"docs/{chapter}")

    def tokens(self, length: int, seed: int) -> list[int]:
        tokens = np.random.default_rng(seed).integers(self.generator.tokenizer.vocab_size, size=length).tolist()
        tokens[length // 3] = 0  # the end-of-text token, which an edit may treat apart
        return tokens

    def one_pass(self, model: LanguageModel, tokens: list[int], attn: str | None = None) -> np.ndarray:
        """With no cache, as in training."""
        with TorchEngine(model, attn).decoding():
            logits = model.forward_trunk(torch.tensor([tokens], device=self.generator.device))[1]
        return logits[0].float().numpy(force=True)

    @cached_property
    def reach(self) -> int:
        """As much of the context as the budget allows. The checks may spend half of it on passes of this length."""
        began = time.perf_counter()
        self.one_pass(self.model, self.tokens(self.short, seed=0))
        per_token = (time.perf_counter() - began) / self.short
        passes = 14 if self.has_mla else 5
        affordable = int(self.budget.seconds / 2 / passes / per_token)
        most = min(FARTHEST, MOST_LOGITS // self.model.cfg.vocab_size, affordable)
        return min(self.generator.context, max(2 * SHORT, most))

    def check_repeating(self) -> Verdict:
        def trial(model: LanguageModel, seed: int) -> Pairs:
            tokens = self.tokens(self.short, seed)
            yield self.one_pass(model, tokens), self.one_pass(model, tokens)

        cause = "dropout or noise that stays on outside training, or a layer that remembers its last call"
        return self.verdict(trial, "the same tokens give the same logits twice", cause, "9-change-the-model.md")

    def check_causality(self) -> Verdict:
        def trial(model: LanguageModel, seed: int) -> Pairs:
            # The experts are mixed in one way for a few tokens and in another for many, and each path has its mask.
            lengths = [min(8, self.short), self.reach] if self.has_mla else [self.short]
            for length in lengths:
                tokens = self.tokens(length, seed)
                others = [(token + 1) % self.generator.tokenizer.vocab_size for token in tokens]
                for attn in self.paths:
                    whole = self.one_pass(model, tokens, attn)
                    for cut in {length // 2, length - 1}:
                        yield self.one_pass(model, tokens[:cut] + others[cut:], attn)[:cut], whole[:cut]

        cause = "a position sees later ones: by a wrong mask, or by a sum, mean or softmax along the sequence"
        return self.verdict(trial, "changing later tokens leaves a position alone", cause, "9-change-the-model.md")

    def check_cache(self) -> Verdict:
        def trial(model: LanguageModel, seed: int) -> Pairs:
            tokens = self.tokens(self.reach, seed)
            for attn in self.paths:
                yield in_parts(TorchEngine(model, attn), split(tokens)), self.one_pass(model, tokens, attn)

        claim = f"{self.reach:,} tokens in parts over the cache equal one pass"
        cause = "a mask, a position or a layer that forgets the cached tokens, or that depends on the size of a pass"
        return self.verdict(trial, claim, cause, "2-cache.md")

    def check_rollback(self) -> Verdict:
        def trial(model: LanguageModel, seed: int) -> Pairs:
            engine = TorchEngine(model, self.generator.attn_impl)
            tokens = self.tokens(self.short, seed)
            kept = len(tokens) // 2
            parts = [part for part in (tokens[kept : kept + 1], tokens[kept + 1 :]) if part]

            def after(rejected: list[int]) -> np.ndarray:
                cache = engine.new_cache(len(tokens))
                engine.step(tokens[:kept], cache, 0)
                if rejected:
                    engine.step(rejected, cache, 0)
                cache.length = kept
                return in_parts(engine, parts, cache)

            yield after(self.tokens(len(tokens) - kept, seed + 1)), after([])

        cause = "something outside the cache remembers tokens, or attention reads rows beyond `cache.length`"
        return self.verdict(trial, "rejected drafts leave nothing behind", cause, "2-cache.md")

    def check_absorption(self) -> Verdict:
        def trial(model: LanguageModel, seed: int) -> Pairs:
            tokens = self.tokens(self.reach, seed)
            yield self.one_pass(model, tokens, "absorb"), self.one_pass(model, tokens, "naive")

        cause = "an edit to only one of MLA.naive and MLA.absorbed, or a nonlinear step after the latent is expanded"
        return self.verdict(trial, "the absorbed path equals the naive one", cause, "1-mla.md")

    def check_mtp(self) -> Verdict:
        def trial(model: LanguageModel, seed: int) -> Pairs:
            engine = TorchEngine(model, self.generator.attn_impl)
            for before, round in self.forced_rounds(with_model(self.generator, model, engine), seed):
                with engine.decoding():
                    expected = self.training_path(model, before, round.drafts)
                for q, logits in zip(round.q, expected, strict=True):
                    yield np.log(q), logits[: len(q)].double().log_softmax(-1)

        cause = "MTPDrafter pairs the wrong states and tokens or keeps stale rows, or the module sees later tokens"
        return self.verdict(trial, "drafts after any rollback equal the training path", cause, "4-mtp.md")

    def forced_rounds(self, generator: BaseGenerator, seed: int) -> list[tuple[list[int], Round]]:
        """Rounds of the real loop that keep 0, 1, 2 and so on of their drafts, each with the text before it."""
        number = count()

        def keep_in_turn(
            drafts: list[int], q: list[Distribution], p: Sequence[Distribution], rng: Randomness, position: int
        ) -> tuple[int, int]:
            return next(number) % (len(drafts) + 1), rng.choose(p[0], position)

        prompt = self.tokens(3, seed)
        length = min(self.model.cfg.n_mtp + 2, 8)
        speculation: dict[str, Any] = {"draft": "mtp", "draft_length": length, "verify": keep_in_turn}
        return rounds_of(generator.stream(prompt, max_new_tokens=SHORT, **UNFILTERED, **speculation))

    def training_path(self, model: Any, before: list[int], drafts: list[int]) -> list[torch.Tensor]:
        """Each draft's logits with no cache. Each module reads the whole text, and the last then its own states."""
        tokens = torch.tensor([before + drafts], device=self.generator.device)
        last = model.cfg.n_mtp - 1
        inputs, _ = model.forward_trunk(tokens[:, : len(before) - 1], n_logits=0)
        rows = []
        for k in range(len(drafts)):
            depth = min(k, last)
            outputs, logits = model.mtp_forward(inputs, tokens[:, depth + 1 : len(before) + k], depth=depth, n_logits=1)
            rows.append(logits[0, -1].cpu())
            inputs = outputs if k < last else torch.cat([inputs, outputs[:, -1:]], dim=1)
        return rows

    def check_engine(self) -> Verdict:
        chosen = self.generator.target_engine
        file = "model.py" if self.has_mla else "workshop/models/llama.py"
        if chosen.name == "torch":
            return Verdict(PASS, f"the torch engine runs {file} itself")

        def trial(model: LanguageModel, seed: int) -> Pairs:
            """Rounding to int8 is meant to change the logits, so the same kernels are compared without it."""
            tokens = self.tokens(self.reach, seed)
            rounds = chosen.precision == torch.int8
            engine = self.generator.launcher.start(model, int8=False) if self.has_mla or rounds else chosen
            engine.prepare(len(tokens), speculative=True)
            yield in_parts(engine, split(tokens)), self.one_pass(model, tokens)
            if rounds:  # what speculation needs of the rounded model is that a verify pass equals its plain steps
                tokens = tokens[:9]
                yield in_parts(chosen, [tokens]), in_parts(chosen, [[token] for token in tokens])

        cause = f"{file} was edited and the {chosen.name} engine was not, or the other way round; use --engine torch"
        return self.verdict(trial, f"the {chosen.name} engine equals {file}", cause, "9-change-the-model.md")
