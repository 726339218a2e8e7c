"""The exercise of chapter 3: update a router's bias. Then run `python -m pytest docs/exercise/test_balance.py`."""

from torch import Tensor


def new_bias(bias: Tensor, load: Tensor, rate: float) -> Tensor:
    """The bias [e] for the next step. `load` [e] is the number of tokens that chose each expert in this one."""
    # This first attempt lowers every expert that was chosen at all, and so changes no choice.
    return bias - rate * load.sign()
