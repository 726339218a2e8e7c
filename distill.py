"""Train a drafter against a frozen model: its own MTP head, or a drafter of whole blocks.

    python distill.py --ckpt checkpoints/best.pt --data my_notes/
    python generate.py --ckpt checkpoints/distilled --spec

    python distill.py --ckpt checkpoints/best.pt --drafter dflash --minutes 10
    python generate.py --ckpt checkpoints/best.pt --draft checkpoints/dflash

train.py teaches the head the text's next token from the trunk's true state. A drafter needs two
other things: to agree with the trunk, right or wrong, and to work from its own states after the
first draft. This trains for both. The trunk does not change, so neither does the output.

The defaults below are for mtp. A block drafter's are --steps 1000 --batch-size 1 --lr 0.01
--adam-lr 0.01 --evals 4.
"""

from support.cli import run_script

from generate import Generator
from train import fit
from workshop.distilling.command import run_command


def main(argv: list[str] | None = None) -> None:
    run_command(Generator, fit, __doc__, argv)


if __name__ == "__main__":
    run_script(main)
