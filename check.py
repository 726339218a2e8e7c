"""Check that speculation is exact with your own model, drafter or rule.

    python check.py
    python check.py --ckpt runs/edited
    python check.py --draft my_drafter.py --verify my_rule.py
    python check.py --draft my_drafter.py --only drafter

First the model: it must give the same logits however a text is split into passes. Then the rule and the drafter, by
deciding how each of their random draws falls. Last the whole, by sampling from the real model.
The exit status is 0 only if every row is PASS.
"""

from support.cli import run_script

from generate import Generator
from workshop.checking.command import run_command


def main(argv: list[str] | None = None) -> None:
    run_command(Generator, __doc__, argv)


if __name__ == "__main__":
    run_script(main)
