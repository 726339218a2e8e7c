"""When plain and speculative decoding write different texts from the same draws: was it rounding, or a fault?"""

from collections.abc import Callable

import numpy as np

from dataio.behaviour import disagreement, nudged, tolerance
from decoding.engine import TorchEngine
from decoding.history import History
from decoding.probabilities import probabilities
from decoding.randomness import SharedNoise
from workshop.grammars.matching import Matcher
from workshop.runtime.completion import Completion
from workshop.runtime.generator import BaseGenerator

TIE = 2e-6  # between two experts' scores; rounding can bridge a smaller gap
NUDGES = 12  # each tips a tie one way or the other, so all tip it the same way once in 2,048 times

Decode = Callable[..., Completion]


def logits_behind(decode: Decode, index: int) -> tuple[Completion, np.ndarray]:
    """Decode again, as far as token number `index` of the output, and keep the logits that it was drawn from."""
    completion = decode(logprobs=True)
    while len(completion.ids) <= index:
        completion.add(next(completion.tokens))
    assert completion.scored
    return completion, completion.scored.row(len(completion.prompt_ids) + index)


def is_near_tie(generator: BaseGenerator, plain: Decode, speculative: Decode, sample: int, index: int) -> bool:
    """The two must have drawn rightly from their own logits, and rounding must account for those logits' difference."""
    runs = [logits_behind(decode, index) for decode in (plain, speculative)]
    first = runs[0][0]
    if first.ids[index] == runs[1][0].ids[index]:  # the difference does not even repeat
        return False
    matcher = Matcher(first.grammar, first.prompt_ids, first.cfg) if first.grammar else None
    history = History(first.prompt_ids, len(first.prompt_ids) + index + 1, first.cfg, generator.tokenizer, matcher)
    for token in first.ids[:index]:
        history.append(token)
    rng = SharedNoise(first.cfg.seed, sample)
    if any(rng.choose(probabilities(logits, history), len(history)) != run.ids[index] for run, logits in runs):
        return False

    limit = tolerance(generator.target_engine.new_cache(1).rows.dtype)
    if disagreement(runs[0][1], runs[1][1]) <= limit:  # between two tokens, or at the edge of a filter
        return True

    # Between two experts, if tipping the routers by a hair can give each of the two rows in one pass over the text.
    tipped = []
    for seed in range(NUDGES if hasattr(generator.target_model, "routers") else 0):
        engine = TorchEngine(nudged(generator.target_model, seed, TIE), generator.attn_impl)
        tipped.append(engine.step(history.tokens, engine.new_cache(len(history)), 1).logits[0])
    return all(any(disagreement(row, logits) <= limit for row in tipped) for _, logits in runs)
