"""The figures of an evaluation during training, under the names that log.jsonl gives them."""

from typing import Any

from torch import Tensor

Report = dict[str, Any]  # numbers, and perhaps the experts' loads and a sample of text


def acceptance_report(chances: list[float]) -> Report:
    """`mtp_accept` is the first draft's chance, `mtp_accept_2` the second's, and so on."""
    return {"mtp_accept" if k == 1 else f"mtp_accept_{k}": chance for k, chance in enumerate(chances, start=1)}


def load_report(loads: list[Tensor]) -> Report:
    """From the number of tokens that each router gave each expert. A load of 1 is an even share."""
    shares = [(load / load.mean()).tolist() for load in loads if load.any()]
    if not shares:
        return {}
    rounded = [[round(share, 3) for share in layer] for layer in shares]
    return {"min_load": min(map(min, shares)), "max_load": max(map(max, shares)), "expert_loads": rounded}
