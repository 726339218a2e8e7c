"""All that surrounds the loops of generate.py: loading a model, starting a request, and the command line."""

from generation.command import run_command
from generation.generator import BaseGenerator, load_model
from generation.request import Lesson

__all__ = ["BaseGenerator", "Lesson", "load_model", "run_command"]
