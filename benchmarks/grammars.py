"""How many real schemas are served, whether random answers to them are valid, and what a mask adds to a step.

python -m benchmarks.grammars --schemas schemas.jsonl --ckpt ibm-granite/granite-4.0-350m --quantize int8

Each line of the file has a `schema`, and `tests` that hold `data` and whether that is `valid`, as in JSONSchemaBench.
"""

import json
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any

from support.cli import Flags, run_script

import jsonschema
import numpy as np

from benchmarks.speed import SAMPLING
from config import LoadConfig, UserError, require
from dataio.bpe import train_tokenizer
from decoding.history import History
from decoding.probabilities import probabilities
from generate import Generator
from support.settings import Settings, option
from workshop.checking.toys import TableModel
from workshop.grammars.compiling import json_grammar
from workshop.grammars.matching import Matcher
from workshop.models.loading import default_model

LONGEST = 1000  # bytes of a random answer
TIMED_TOKENS = 40  # of each instance


@dataclass(frozen=True)
class Workload(Settings):
    """What to measure on."""

    schemas: str | None = option(None, "a .jsonl file of schemas and their instances")
    answers: int = option(3, "random answers to each schema", min=0)
    timed: int = option(30, "time the mask on an instance of the first N schemas that have one", min=1)


def babbler() -> Generator:
    """Writes random bytes, with a liking for those that close a string, a list or an object."""
    tokenizer = train_tokenizer([], 257)
    logits = np.zeros(tokenizer.vocab_size)
    logits[tokenizer.encode('",]}')] = 3
    model: Any = TableModel(lambda _: logits, tokenizer.vocab_size, context=LONGEST + 1)
    return Generator(model, tokenizer, "cpu", engine="torch")


def verdicts(generator: Generator, schema: Any, answers: int) -> Iterator[str]:
    try:
        grammar = json_grammar(generator.tokenizer, schema)
    except UserError:
        yield "schemas refused"
        return
    yield "schemas served"
    validator = jsonschema.validators.validator_for(schema)(schema)
    for sample in range(answers):
        meta = generator.stream([0], sample, grammar=grammar, temperature=1, top_p=1, max_new_tokens=LONGEST).finish()
        if meta["finish_reason"] != "eos":
            yield "answers cut short"
        else:
            yield "answers valid" if validator.is_valid(json.loads(meta["text"])) else "answers NOT VALID"


def timed_steps(generator: Generator, schema: Any, instance: Any) -> list[tuple[float, float]]:
    """The seconds of each step along the instance, without the mask and with it."""
    engine = generator.target_engine
    tokenizer = generator.tokenizer
    prompt = tokenizer.encode("Answer in JSON.", bos=True)
    capacity = len(prompt) + TIMED_TOKENS
    matcher = Matcher(json_grammar(tokenizer, schema), prompt, SAMPLING)
    histories = [History(prompt, capacity, SAMPLING, tokenizer, grammar) for grammar in (None, matcher)]
    cache = engine.new_cache(capacity)
    engine.step(prompt, cache, 0)

    def step(history: History) -> float:
        cache.length = len(history) - 1
        began = perf_counter()
        probabilities(engine.step(history.tokens[-1:], cache, 1, top=history.top).logits[0], history)
        return perf_counter() - began

    laps = []
    for token in tokenizer.encode(json.dumps(instance, ensure_ascii=False))[:TIMED_TOKENS]:
        order = 1 if len(laps) % 2 else -1  # each goes first in turn
        plain, masked = [step(history) for history in histories[::order]][::order]
        laps.append((plain, masked))
        if matcher.forbidden()[token]:  # its keys are in another order than the schema's
            break
        for history in histories:
            history.append(token)
    return laps


def main(argv: list[str] | None = None) -> None:
    flags = Flags(__doc__, Workload, LoadConfig, argv=argv)
    work = flags.build(Workload)
    require(work.schemas, "give --schemas")
    records = [json.loads(line) for line in Path(str(work.schemas)).read_text("utf-8").splitlines()]

    writer = babbler()
    counts: Counter[str] = Counter()
    instances = []
    for record in records:
        found = list(verdicts(writer, record["schema"], work.answers))
        counts.update(found)
        valid = (test["data"] for test in record.get("tests") or () if test["valid"])
        instances += [(record["schema"], data) for data in islice(valid, "schemas served" in found)]
    for verdict, count in sorted(counts.items()):
        print(f"| {verdict} | {count} |")

    generator = Generator.load(**{"ckpt": default_model()} | flags.given(LoadConfig))
    laps = [lap for each in instances[: work.timed] for lap in timed_steps(generator, *each)]
    plain = statistics.fmean(plain for plain, _ in laps)
    added = [(masked - unmasked) / plain for unmasked, masked in laps]
    print(f"\nOver {len(laps):,} tokens, a step takes {1e3 * plain:.2f} ms ({generator.target_engine.name} engine).")
    print(f"A mask adds {statistics.fmean(added):.1%} on average, and {statistics.median(added):.1%} at the median.")


if __name__ == "__main__":
    run_script(main)
