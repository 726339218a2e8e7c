"""The command `python check.py`: from its flags to its table of verdicts."""

import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial

from support.cli import Flags

from config import CheckConfig, GrammarConfig, LoadConfig, SampleConfig, SpecConfig, UserError, require
from decoding.costs import step_size
from support.console import note
from support.settings import is_out_of_memory
from workshop.checking.invariants import Invariants
from workshop.checking.picture import draw, require_drawable
from workshop.checking.proofs import check_drafter, check_rule, some_rows
from workshop.checking.verdict import FAIL, INCONCLUSIVE, MORE_TIME, PASS, Budget, Verdict, described
from workshop.checking.whole import Whole
from workshop.engines.launcher import Job
from workshop.grammars.compiling import grammar_for
from workshop.grammars.schemas import with_schema_read
from workshop.models.loading import default_model
from workshop.runtime.generator import BaseGenerator
from workshop.runtime.user_code import require_rule
from workshop.terminal.command import note_model

LARGE = 50e6  # weights in a step
SECONDS = 40
SECONDS_IF_LARGE = 300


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


def run_command(generator_class: type[BaseGenerator], doc: str | None, argv: list[str] | None) -> None:
    flags = Flags(doc, CheckConfig, LoadConfig, SampleConfig, GrammarConfig, SpecConfig, argv=argv)
    cfg = flags.build(CheckConfig)
    load = flags.build(LoadConfig)
    spec = flags.build(SpecConfig)
    constraint = with_schema_read(flags.build(GrammarConfig))
    given = flags.given(SampleConfig)
    given["max_new_tokens"] = cfg.max_new_tokens
    sampling = SampleConfig(**given)
    require(not sampling.stop, "--stop only cuts the text, after all that is checked here; leave it out")
    require(sampling.temperature or not cfg.picture, "--picture shows samples, so it needs a --temperature above 0")
    require_rule(spec.verify, generator_class.lesson().rules)
    picture = require_drawable(cfg.picture) if cfg.picture else None

    name = load.ckpt or default_model()
    job = Job(requests=1, tokens=500)  # so that only a large model waits for the fused kernels to compile
    generator = generator_class.load(job=job, **asdict(replace(load, ckpt=name)))
    generator.rule(spec.verify)  # a file that holds no rule is a mistake in the command, and not a failed check
    sampling = generator.sampling(given)
    require(sampling.temperature or not cfg.picture, "this model is greedy by default; give --picture a --temperature")
    rows_before = some_rows(generator)
    whole = Whole(generator, cfg, sampling, spec, grammar_for(constraint, generator.tokenizer))
    is_large = step_size(generator.target_model.cfg)[1] > LARGE
    budget = Budget(cfg.seconds or (SECONDS_IF_LARGE if is_large else SECONDS))

    checks = Invariants(generator, budget).checks()
    checks["rule"] = partial(check_rule, generator, spec)
    checks["drafter"] = partial(check_drafter, generator, spec, rows_before)
    checks["whole"] = partial(whole.check_speculation, budget)
    if picture:
        checks["plain"] = partial(whole.check_plain, budget)
    for row in cfg.only:
        require(row in checks, f"--only {row} names no row; for this model there are {', '.join(checks)}")
    checks = {row: check for row, check in checks.items() if row in (cfg.only or checks)}
    require(not picture or checks.keys() & {"whole", "plain"}, "--picture draws the row whole; add that to --only")
    note_model(name, generator)
    note(f"checking for up to about {budget.seconds:g} seconds; --seconds changes that")

    passed = True
    for check, verdict in verdicts(checks, budget):
        passed &= verdict.status == PASS
        as_json = json.dumps({"check": check, **asdict(verdict)}, ensure_ascii=False)
        print(as_json if cfg.json else "\n".join(verdict.lines(check)), flush=True)
    if picture and whole.panels:
        draw(whole.panels, picture)
    if not passed:
        sys.exit(1)
