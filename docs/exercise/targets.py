"""The exercise of chapter 4: line up the MTP targets. Then run `python -m pytest docs/exercise/test_targets.py`."""

from torch import Tensor


def line_up(hidden: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For training the MTP module: the states that it reads, the token that it reads with each, and its targets.

    `tokens` [b, s] is a text, and `hidden` [b, s, d] holds the trunk's state for each of its tokens.
    Use every position that has a target.
    """
    # This first attempt lines them up as for the trunk, so the module would only repeat the trunk's prediction.
    return hidden[:, :-1], tokens[:, :-1], tokens[:, 1:]
