"""The last checks, which sample from the real model."""

import sys
from dataclasses import asdict
from typing import Any

from config import CheckConfig, SampleConfig, SpecConfig, require
from dataio.prompts import tokenise_prompt
from support.console import note
from workshop.checking.sampling import Samples, check_greedy, draw_samples, telling_prompt, untied
from workshop.checking.verdict import Budget, Verdict
from workshop.grammars.compiling import Grammar
from workshop.runtime.generator import BaseGenerator


class Whole:
    """The checks that sample from the real model. It keeps their samples, for the picture."""

    def __init__(
        self,
        generator: BaseGenerator,
        cfg: CheckConfig,
        sampling: SampleConfig,
        spec: SpecConfig,
        grammar: Grammar | None = None,
    ) -> None:
        self.grammar = grammar
        self.generator = generator
        self.cfg = cfg
        self.sampling = sampling
        self.speculation: dict[str, Any] = asdict(spec)
        longest = getattr(generator.drafter(spec.draft, capacity=2), "longest", None) or sys.maxsize
        self.speculation["draft_length"] = spec.draft_length or min(sampling.max_new_tokens - 1, longest)
        self.panels: dict[str, Samples] = {}
        text = generator.checkpoint.get("prompt", "") if cfg.prompt is None else cfg.prompt
        self.prompt = tokenise_prompt(text, generator.tokenizer)
        room = generator.context - sampling.max_new_tokens
        require(room > 0, f"--max-new-tokens must be below the model's context of {generator.context}")
        fits = cfg.prompt is None or len(self.prompt) <= room
        require(fits, f"--prompt has {len(self.prompt):,} tokens, and there is room for {room:,}; shorten it")

    def check_speculation(self, budget: Budget) -> Verdict:
        if self.cfg.prompt is None and not self.grammar:  # which would start again after a longer prompt
            self.prompt = telling_prompt(self.generator, self.prompt, self.sampling, self.speculation)
        if not self.sampling.temperature:
            return check_greedy(self.generator, self.prompt, self.sampling, self.speculation, self.grammar)
        share = Budget(budget.left / (2 if self.cfg.picture else 1))
        return self.sampled(self.speculation["verify"] or "rejection", self.speculation, share)

    def check_plain(self, budget: Budget) -> Verdict:
        return self.sampled("plain", {}, Budget(budget.left))

    def sampled(self, name: str, speculation: dict[str, Any], budget: Budget) -> Verdict:
        generator = untied(self.generator, self.prompt)
        if generator is not self.generator:
            note("two experts nearly tie on this prompt, so the routers' biases are nudged apart for the samples")
        samples = draw_samples(
            generator, self.prompt, self.sampling, speculation, self.cfg.samples, budget, self.grammar
        )
        self.panels = {name: samples} | self.panels
        return samples.verdict()
