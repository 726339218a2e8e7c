"""From finished samples to figures. Generated code is only ever handled as text."""

import re
from collections import Counter
from decimal import Decimal
from typing import Any

import numpy as np

# One question's turns, each with "text", "ids", "seconds" and "rounds" of (tokens before, drafted, accepted).
Sample = list[dict[str, Any]]


def last_number(text: str) -> Decimal | None:
    numbers = re.findall(r"(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:\.\d+)?", text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def is_correct(text: str, reference: str) -> bool:
    """GSM8K. A model that is not chatting goes on to invent a next question, which does not count."""
    answer = last_number(text.partition("\nQuestion:")[0])
    return answer is not None and answer == last_number(reference)


def accuracy(samples: list[Sample], references: list[str]) -> float | None:
    marks = [is_correct(sample[0]["text"], reference) for sample, reference in zip(samples, references, strict=True)]
    return sum(marks) / len(marks) if marks else None


def code_completion(text: str, chat: bool) -> str:
    """What HumanEval's harness appends to its prompt. A whole function simply replaces the prompt's."""
    if not chat:
        return re.split(r"\n(?=\S)", text)[0]
    block = re.search(r"```[\w+-]*\n(.*?)(?:```|\Z)", text, re.DOTALL)
    return "\n" + (block[1] if block else text)


def confidence_interval(tokens: np.ndarray, rounds: np.ndarray) -> list[float] | None:
    """95%, by resampling whole prompts, since the rounds of one prompt are not independent."""
    if len(tokens) < 2 or not rounds.all():
        return None
    picks = np.random.default_rng(0).integers(len(tokens), size=(2000, len(tokens)))
    return np.percentile(tokens[picks].sum(1) / rounds[picks].sum(1), [2.5, 97.5]).tolist()


def speed(samples: list[Sample]) -> dict[str, Any]:
    tokens = sum(len(turn["ids"]) for sample in samples for turn in sample)
    seconds = sum(turn["seconds"] for sample in samples for turn in sample)
    return {"total_tokens": tokens, "latency": seconds, "throughput": tokens / seconds if tokens else None}


def figures(samples: list[Sample], plain: list[Sample], greedy: bool) -> dict[str, Any]:
    turns = [turn for sample in samples for turn in sample]
    tokens = np.array([sum(len(turn["ids"]) for turn in sample) for sample in samples])
    rounds = np.array([sum(len(turn["rounds"]) for turn in sample) for sample in samples])
    lengths: Counter[int] = Counter()
    reached: Counter[int] = Counter()
    passed: Counter[int] = Counter()
    for turn in turns:
        lengths.update(np.diff([before for before, _, _ in turn["rounds"]] + [len(turn["ids"])]).tolist())
        for _, drafted, accepted in turn["rounds"]:
            reached.update(range(min(drafted, accepted + 1)))
            passed.update(range(accepted))

    ours, baseline = speed(samples), speed(plain)
    result = {
        "avg_accept_length": float(tokens.sum() / rounds.sum()) if rounds.sum() else None,
        "accept_length_ci95": confidence_interval(tokens, rounds),
        **ours,
        "num_samples": len(samples),
        "num_verify_rounds": int(rounds.sum()),
        "speedup": ours["throughput"] / baseline["throughput"] if ours["throughput"] else None,
        "acceptance_by_position": [passed[i] / reached[i] for i in range(len(reached))],
        "accept_length_histogram": {str(length): lengths[length] for length in sorted(lengths)},
        "plain": baseline,
    }
    if greedy and samples:
        pairs = zip(turns, (turn for sample in plain for turn in sample), strict=True)
        result["identical_to_plain"] = sum(a["ids"] == b["ids"] for a, b in pairs) / len(turns)
    return result
