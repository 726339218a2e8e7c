"""The rows `rule` and `drafter`. Each joins a check at full size with the walk of several rounds over three tokens."""

from typing import Any

import numpy as np

from config import SpecConfig
from dataio.behaviour import disagreement, tolerance
from workshop.checking import real_drafts, wide_rows
from workshop.checking.enumeration import walk_drafter, walk_rule
from workshop.checking.verdict import FAIL, INCONCLUSIVE, PASS, Verdict
from workshop.checking.walker import Unwalkable
from workshop.runtime.generator import BaseGenerator


def check_rule(generator: BaseGenerator, spec: SpecConfig) -> Verdict:
    """The walk comes first, as its counter-examples are the easier to read."""
    rule = generator.rule(spec.verify)
    try:
        walked = walk_rule(generator, rule)
        if walked.status != PASS:
            return walked
        wide = wide_rows.check_wide_rows(rule, generator.tokenizer.vocab_size)
    except Unwalkable as reason:
        return Verdict(INCONCLUSIVE, "it cannot be walked", str(reason), wide_rows.CHAPTER)
    return Verdict(PASS, f"{wide.figure}; {walked.figure}") if wide.status == PASS else wide


def some_rows(generator: BaseGenerator) -> Any:
    """Logits of the target, to be taken before any drafter is made, and again afterwards."""
    engine = generator.target_engine
    return np.asarray(engine.step([0, 1], engine.new_cache(2), 2).logits)


def check_drafter(generator: BaseGenerator, spec: SpecConfig, rows_before: Any = None) -> Verdict:
    """A drafter with weights of its own does not fit the walk's tiny model, and passes without that part."""
    real = real_drafts.Audit(generator, spec.draft).verdict()
    if rows_before is not None and disagreement(some_rows(generator), rows_before) > tolerance():
        cause = "the drafter changes target.model, which is the very model that verifies; change a copy"
        return Verdict(FAIL, "the model gives other logits than before", cause, real_drafts.CHAPTER)
    if real.status == FAIL:
        return real
    walked = walk_drafter(generator, spec)
    if walked.status == FAIL:
        return walked
    return Verdict(PASS, f"{real.figure}; {walked.figure}") if real.status == PASS else real
