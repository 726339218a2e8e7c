"""Measure drafters: accepted length, speed-up and accuracy, beside plain decoding on the same prompts.

    python evaluate.py --ckpt bundled --draft mtp ngram dflash
    python evaluate.py --draft mtp my_drafter.py --block-size 2 4 8 --temperature 0 1
    python evaluate.py --draft-length 1 2 4 auto --verify rejection block
    python evaluate.py --draft checkpoints/dflash/step-*.pt
    python evaluate.py --draft checkpoints/dflash --baselines
    python evaluate.py --ckpt HuggingFaceTB/SmolLM2-360M-Instruct --draft HuggingFaceTB/SmolLM2-135M-Instruct \\
        --benchmarks gsm8k humaneval mtbench --quick --spread --temperature 0

Each sample is saved as it finishes. After an interruption the same command carries on.
"""

from support.cli import run_script

from generate import Generator
from workshop.evaluation.command import run_command


def main(argv: list[str] | None = None) -> None:
    run_command(Generator, __doc__, argv)


if __name__ == "__main__":
    run_script(main)
