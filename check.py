"""Check that speculation is exact with your own model, drafter or rule.

    python check.py
    python check.py --ckpt runs/edited
    python check.py --draft my_drafter.py --verify my_rule.py

First the model: it must give the same logits however a text is split into passes. Then the rule and the drafter, by
walking every random branch over a tiny vocabulary. Last the whole, by sampling from the real model.
The exit status is 0 only if every row is PASS.
"""

import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from support.cli import Flags, run_script

from checking.enumeration import check_drafter, check_rule
from checking.invariants import Invariants
from checking.picture import draw, require_drawable
from checking.sampling import Samples, check_greedy, draw_samples, telling_prompt, untied
from checking.verdict import FAIL, INCONCLUSIVE, MORE_TIME, PASS, Budget, Verdict, described
from config import CheckConfig, LoadConfig, SampleConfig, SpecConfig, UserError, require
from dataio.loading import default_model
from dataio.prompts import tokenise_prompt
from decoding.costs import step_size
from decoding.scripts import require_rule
from engines import Job
from generate import RULES, Generator
from generation.command import note_model
from support.console import note
from support.settings import is_out_of_memory

LARGE = 50e6  # weights in a step
SECONDS = 40
SECONDS_IF_LARGE = 300


class Whole:
    """The checks that sample from the real model. It keeps their samples, for the picture."""

    def __init__(self, generator: Generator, cfg: CheckConfig, sampling: SampleConfig, spec: SpecConfig) -> None:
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
        if self.cfg.prompt is None:
            self.prompt = telling_prompt(self.generator, self.prompt, self.sampling, self.speculation)
        if not self.sampling.temperature:
            return check_greedy(self.generator, self.prompt, self.sampling, self.speculation)
        share = Budget(budget.left / (2 if self.cfg.picture else 1))
        return self.sampled(self.speculation["verify"] or "rejection", self.speculation, share)

    def check_plain(self, budget: Budget) -> Verdict:
        return self.sampled("plain", {}, Budget(budget.left))

    def sampled(self, name: str, speculation: dict[str, Any], budget: Budget) -> Verdict:
        generator = untied(self.generator, self.prompt)
        if generator is not self.generator:
            note("two experts nearly tie on this prompt, so the routers' biases are nudged apart for the samples")
        samples = draw_samples(generator, self.prompt, self.sampling, speculation, self.cfg.samples, budget)
        self.panels = {name: samples} | self.panels
        return samples.verdict()


def verdicts(checks: dict[str, Callable[[], Verdict]], budget: Budget) -> Iterator[tuple[str, Verdict]]:
    """Code that raises an error fails its check. One fault often fails several, and the first of them names it best."""
    first_failure = None
    for name, check in checks.items():
        try:
            verdict = check() if budget.left > 0 else Verdict(INCONCLUSIVE, "not run", f"time ran out; {MORE_TIME}")
        except UserError as error:
            verdict = Verdict(FAIL, "it was refused", str(error), "docs/checking.md")
        except Exception as error:
            if is_out_of_memory(error):
                raise
            verdict = Verdict(FAIL, "it raised an error", described(error), "docs/checking.md")
        if verdict.status == FAIL and first_failure:
            verdict = replace(verdict, cause=f"the failure of {first_failure} above, or else: {verdict.cause}")
        elif verdict.status == FAIL:
            first_failure = name
        yield name, verdict


def main(argv: list[str] | None = None) -> None:
    flags = Flags(__doc__, CheckConfig, LoadConfig, SampleConfig, SpecConfig, argv=argv)
    cfg = flags.build(CheckConfig)
    load = flags.build(LoadConfig)
    spec = flags.build(SpecConfig)
    sampling = replace(flags.build(SampleConfig), max_new_tokens=cfg.max_new_tokens)
    require(not sampling.stop, "--stop only cuts the text, after all that is checked here; leave it out")
    require(sampling.temperature or not cfg.picture, "--picture shows samples, so it needs a --temperature above 0")
    require_rule(spec.verify, RULES)
    picture = require_drawable(cfg.picture) if cfg.picture else None

    name = load.ckpt or default_model()
    job = Job(requests=1, tokens=500)  # so that only a large model waits for the fused kernels to compile
    generator = Generator.load(job=job, **asdict(replace(load, ckpt=name)))
    generator.rule(spec.verify)  # a file that holds no rule is a mistake in the command, and not a failed check
    whole = Whole(generator, cfg, sampling, spec)
    is_large = step_size(generator.target_model.cfg)[1] > LARGE
    budget = Budget(cfg.seconds or (SECONDS_IF_LARGE if is_large else SECONDS))
    note_model(name, generator)
    note(f"checking for up to about {budget.seconds:g} seconds; --seconds changes that")

    checks = Invariants(generator, budget).checks()
    checks["rule"] = partial(check_rule, generator, spec)
    checks["drafter"] = partial(check_drafter, generator, spec)
    checks["whole"] = partial(whole.check_speculation, budget)
    if picture:
        checks["plain"] = partial(whole.check_plain, budget)

    passed = True
    for check, verdict in verdicts(checks, budget):
        passed &= verdict.status == PASS
        as_json = json.dumps({"check": check, **asdict(verdict)}, ensure_ascii=False)
        print(as_json if cfg.json else "\n".join(verdict.lines(check)), flush=True)
    if picture and whole.panels:
        draw(whole.panels, picture)
    if not passed:
        sys.exit(1)


if __name__ == "__main__":
    run_script(main)
