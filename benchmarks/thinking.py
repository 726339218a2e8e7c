"""GSM8K accuracy at several thinking budgets, with many questions decoding at once.

python -m benchmarks.thinking --ckpt HuggingFaceTB/SmolLM3-3B --quantize int8 --budgets 0 64 256
"""

import statistics
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from support.cli import Flags, run_script

from config import LoadConfig, Settings, option
from generate import Generator
from support.console import progress_bar
from workshop.evaluation import scoring
from workshop.evaluation.prompt_sets import load_questions, request_for
from workshop.runtime.batch import Order


@dataclass(frozen=True)
class ThinkingConfig(Settings):
    """The experiment."""

    budgets: tuple[int, ...] = option((), "tokens of thought (default: 0 64 256)", nargs="+")
    num_samples: int = option(48, "the first questions of the test set", min=1)
    answer_tokens: int = option(384, "allowed after the budget", min=1)
    parallel: int = option(16, "questions at once", min=1)
    data_dir: str = option("data", "as for evaluate.py")


def main(argv: list[str] | None = None) -> None:
    flags = Flags(__doc__, ThinkingConfig, LoadConfig, argv=argv)
    cfg = flags.build(ThinkingConfig)
    load = flags.build(LoadConfig)
    generator = Generator.load(**asdict(load) | {"ckpt": load.ckpt or "HuggingFaceTB/SmolLM3-3B"})
    questions = load_questions("gsm8k", Path(cfg.data_dir))[: cfg.num_samples]
    budgets = cfg.budgets or (0, 64, 256)
    orders = []
    for budget in budgets:
        thinking = {"think_budget": budget, "think_end": "\n\nTime is up.\n</think>\n" if budget else "\n\n</think>\n"}
        options = {"temperature": 0, "max_new_tokens": budget + cfg.answer_tokens, **thinking}
        orders += [Order(request_for("gsm8k", each.turns, [], True), 0, options) for each in questions]

    began = time.perf_counter()
    completions = iter(progress_bar(generator.stream_many(orders, cfg.parallel), total=len(orders)))
    total = 0
    print("| budget | right | 95% interval | mean tokens | cut short |")
    for budget in budgets:
        metas = [next(completions).finish() for _ in questions]
        right = scoring.accuracy([[meta] for meta in metas], [each.reference or "" for each in questions])
        low, high = scoring.share_interval(right, len(metas)) or (0, 0)
        tokens = [meta["tokens"] for meta in metas]
        total += sum(tokens)
        cut = sum(meta["finish_reason"] != "eos" for meta in metas)
        print(
            f"| {budget} | {right:.0%} | {low:.0%} to {high:.0%} | {statistics.mean(tokens):.0f} | {cut} |", flush=True
        )
    seconds = time.perf_counter() - began
    print(f"{total:,} tokens in {seconds / 60:.1f} minutes, with the prompts: {total / seconds:.1f} tokens a second")


if __name__ == "__main__":
    run_script(main)
