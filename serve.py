"""Serve a model through OpenAI's API, to many clients at once.

    python serve.py
    python serve.py --ckpt HuggingFaceTB/SmolLM2-1.7B-Instruct --quantize int8 --port 8000

Point any OpenAI client at http://127.0.0.1:8000/v1. The sampling flags are the defaults for what a request leaves out.
With no limit from either, /v1/completions writes 16 tokens, as OpenAI's does.
"""

from support.cli import run_script

from generate import Generator
from workshop.serving.command import run_command


def main(argv: list[str] | None = None) -> None:
    run_command(Generator, __doc__, argv)


if __name__ == "__main__":
    run_script(main)
