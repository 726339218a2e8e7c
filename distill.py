"""Train a drafter against a frozen model: an MTP head, or a drafter of whole blocks.

    python distill.py --ckpt checkpoints/best.pt --data my_notes/
    python generate.py --ckpt checkpoints/distilled --spec

    python distill.py --ckpt HuggingFaceTB/SmolLM2-135M-Instruct --prompts questions.txt --minutes 20 --out runs/head
    python generate.py --ckpt HuggingFaceTB/SmolLM2-135M-Instruct --draft runs/head --chat

    python distill.py --ckpt checkpoints/best.pt --drafter dflash --minutes 10
    python generate.py --ckpt checkpoints/best.pt --draft checkpoints/dflash

train.py teaches the head the text's next token from the trunk's true state. A drafter needs two
other things: to agree with the trunk, right or wrong, and to work from its own states after the
first draft. This trains for both. The trunk does not change, so neither does the output.

The defaults below are for a model's own head. A new head, for a model of the Llama family, has
--steps 1000 --lr 0.02 --weight-decay 0.1 --unroll 2 --own-temperature 0.5, and a batch that suits its
width. A block drafter has --steps 1000 --batch-size 1 --lr 0.01 --adam-lr 0.01 --evals 4.
"""

from support.cli import run_script

from generate import Generator
from train import fit
from workshop.distilling.command import run_command


def main(argv: list[str] | None = None) -> None:
    run_command(Generator, fit, __doc__, argv)


if __name__ == "__main__":
    run_script(main)
