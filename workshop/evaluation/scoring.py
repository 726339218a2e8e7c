"""From finished samples to figures. Generated code is only ever handled as text."""

import re
import textwrap
from collections import Counter
from decimal import Decimal
from typing import Any

import numpy as np

from decoding.thinking import closing_tag

# One question's turns, each with "text", "ids", "seconds" and "rounds" of (tokens before, drafted, accepted).
Sample = list[dict[str, Any]]
THINKING = ("<think>", "</think>")
# The benchmarks with right answers. A model that is not chatting goes on to invent another task, which begins so.
NEXT_TASK = {"gsm8k": "\nQuestion:", "humaneval": r"\n(?=\S)"}
NUMBER = r"(?:(?<![\w)])-)?(?:\d+(?:,\d{3})*(?:\.\d+)?|(?<![\w.])\.\d+)(?:/[1-9]\d*)?"
# Ways to mark the final answer, the surest first. A number with an operator after it is part of a sum.
MARKS = (
    r"\\boxed\s*\{((?:[^{}]|\{[^{}]*\})*)\}",
    rf"(?m)^#### *({NUMBER}) *$",
    rf"(?i)(?:answer is|final answer)[\s:]*((?:{NUMBER})(?![\d/]|[.,]\d))(?![^\n]*=)",
    r"(?s).+",
)


def without_thinking(text: str, thinking: tuple[str, str]) -> str:
    """The prompt may have opened the block, and the token limit may have left it open."""
    return text.rpartition(closing_tag(*thinking))[2].partition(thinking[0])[0]


def whole_text(turn: dict[str, Any], thinking: tuple[str, str]) -> str:
    """With the tag that opened its thinking, if the prompt holds that."""
    return thinking[0] * turn.get("starts_in_thought", False) + turn["text"]


def last_number(text: str) -> Decimal | None:
    if not (numbers := re.findall(NUMBER, text)):
        return None
    numerator, _, denominator = numbers[-1].replace(",", "").partition("/")
    return Decimal(numerator) / Decimal(denominator or 1)


def final_answer(text: str) -> Decimal | None:
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text.replace("\N{MINUS SIGN}", "-"))
    text = re.sub(r"\{,\}|,\\!|\\,(?=\d)", ",", text)  # LaTeX's thousands separators
    text = re.sub(r"\\?\$|\*\*|\^\{?\d\}?", "", text)  # dollars, bold type, and the power of a unit
    marked = next((found[-1] for mark in MARKS if (found := re.findall(mark, text))), "")
    return last_number(marked)


def is_correct(text: str, reference: str, thinking: tuple[str, str] = THINKING) -> bool:
    """GSM8K."""
    answer = final_answer(without_thinking(text, thinking).partition(NEXT_TASK["gsm8k"])[0])
    return answer is not None and answer == last_number(reference)


def is_cut(turn: dict[str, Any], benchmark: str, chat: bool) -> bool:
    """Whether a limit ended it before its answer was finished."""
    went_on = not chat and benchmark in NEXT_TASK and re.search(NEXT_TASK[benchmark], turn["text"])
    return turn["finish_reason"] in ("length", "context") and not went_on


def accuracy(
    samples: list[Sample], references: list[str], thinking: tuple[str, str] = THINKING, chat: bool = True
) -> float | None:
    """The last number of a cut answer is only a step on the way, so such an answer is wrong."""
    marks = [
        not is_cut(turns[0], "gsm8k", chat) and is_correct(whole_text(turns[0], thinking), right, thinking)
        for turns, right in zip(samples, references, strict=True)
    ]
    return sum(marks) / len(marks) if marks else None


def share_interval(share: float | None, count: int) -> list[float] | None:
    """Wilson's 95% interval, which unlike a bootstrap is not empty when all the answers are right, or none."""
    if share is None:
        return None
    spread = 1.96**2 / count
    middle = (share + spread / 2) / (1 + spread)
    margin = (spread * share * (1 - share) + spread**2 / 4) ** 0.5 / (1 + spread)
    return [max(0.0, middle - margin), min(1.0, middle + margin)]


def code_completion(text: str, chat: bool, prompt: str = "", thinking: tuple[str, str] = THINKING) -> str:
    """What HumanEval's harness appends to its prompt. A whole function simply replaces the prompt's."""
    if not chat:
        return re.split(NEXT_TASK["humaneval"], text)[0]
    text = without_thinking(text, thinking)
    blocks = re.findall(r"```[\w+-]*[ \r]*\n(.*?)(?:```|\Z)", text, re.DOTALL) or [text]
    headers = re.findall(r"def \w+\(", prompt)[-1:]
    # Other blocks quote the task, show a first attempt, or call the function.
    defining = [textwrap.dedent(block) for block in blocks for header in headers if header in block]
    return "\n" + (defining[-1] if defining else blocks[0])


def confidence_interval(tokens: np.ndarray, rounds: np.ndarray, *baseline: np.ndarray) -> list[float] | None:
    """95% for a ratio of sums, or for that over a `baseline` ratio.

    Whole prompts are resampled, since the rounds of one prompt are not independent.
    """
    if np.count_nonzero(rounds) < 2:
        return None
    picks = np.random.default_rng(0).integers(len(tokens), size=(2000, len(tokens)))
    sums = [values[picks].sum(1) for values in (tokens, rounds, *baseline)]
    with np.errstate(invalid="ignore"):  # a resample may hold no round that reached a late position
        ratios = sums[0] / sums[1] / (sums[2] / sums[3] if baseline else 1)
    return np.nanpercentile(ratios, [2.5, 97.5]).tolist()


def totals(samples: list[Sample]) -> np.ndarray:
    """Three rows, with each sample's tokens, seconds and rounds."""
    counts = [[(len(turn["ids"]), turn["seconds"], len(turn["rounds"])) for turn in sample] for sample in samples]
    return np.array([np.sum(turns, axis=0) for turns in counts]).reshape(-1, 3).T


def speed(samples: list[Sample]) -> dict[str, Any]:
    tokens, seconds, _ = totals(samples).sum(1).tolist()
    # Samples that an older version saved have no split times.
    turns = [turn for sample in samples for turn in sample if turn.get("first_token_seconds")]
    later = [turn for turn in turns if len(turn["rounds"] or turn["ids"]) > 1]  # with a pass after the first
    decoded = sum(len(turn["ids"]) - (turn["rounds"][1][0] if turn["rounds"] else 1) for turn in later)
    rounds = sum(len(turn["rounds"] or turn["ids"]) - 1 for turn in later)
    decoding = sum(turn["seconds"] - turn["first_token_seconds"] for turn in later)
    parts = {part: sum(turn[f"{part}_seconds"] for turn in later) for part in ("draft", "verify")}
    parts["rest"] = decoding - sum(parts.values())
    return {
        "total_tokens": int(tokens),
        "latency": seconds if seconds or not tokens else None,
        "throughput": tokens / seconds if tokens and seconds else None,
        "first_token_ms": 1000 * sum(turn["first_token_seconds"] for turn in turns) / len(turns) if turns else None,
        "decode_throughput": decoded / decoding if later else None,
        "round_ms": {part: 1000 * spent / rounds for part, spent in parts.items()} if later else None,
    }


def by_position(samples: list[Sample]) -> dict[str, Any]:
    rounds = [np.array([r for turn in sample for r in turn["rounds"]], int).reshape(-1, 3) for sample in samples]
    judged = [np.minimum(part[:, 1], part[:, 2] + 1) for part in rounds]
    positions = range(max((part.max(initial=0) for part in judged), default=0))
    reached = [np.array([(part > i).sum() for part in judged]) for i in positions]
    passed = [np.array([(part[:, 2] > i).sum() for part in rounds]) for i in positions]
    return {
        "acceptance_by_position": [float(passed[i].sum() / reached[i].sum()) for i in positions],
        "acceptance_by_position_ci95": [confidence_interval(passed[i], reached[i]) for i in positions],
        "rounds_by_position": [int(counts.sum()) for counts in reached],
    }


def figures(samples: list[Sample], plain: list[Sample], greedy: bool) -> dict[str, Any]:
    turns = [turn for sample in samples for turn in sample]
    tokens, seconds, rounds = totals(samples)
    lengths: Counter[int] = Counter()
    for turn in turns:
        lengths.update(np.diff([before for before, _, _ in turn["rounds"]] + [len(turn["ids"])]).tolist())

    ours, baseline = speed(samples), speed(plain)

    def gain(key: str) -> float | None:
        return ours[key] / baseline[key] if ours[key] and baseline[key] else None

    result = {
        "avg_accept_length": float(tokens.sum() / rounds.sum()) if rounds.sum() else None,
        "accept_length_ci95": confidence_interval(tokens, rounds),
        **ours,
        "num_samples": len(samples),
        "num_verify_rounds": int(rounds.sum()),
        "speedup": gain("throughput"),
        "speedup_ci95": confidence_interval(tokens, seconds, *totals(plain)[:2])
        if tokens.any() and seconds.any()
        else None,
        "decode_speedup": gain("decode_throughput"),
        **by_position(samples),
        "accept_length_histogram": {str(length): lengths[length] for length in sorted(lengths)},
        "plain": baseline,
    }
    if greedy and samples:
        pairs = zip(turns, (turn for sample in plain for turn in sample), strict=True)
        result["identical_to_plain"] = sum(a["ids"] == b["ids"] for a, b in pairs) / len(turns)
    return result
