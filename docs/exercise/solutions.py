"""The solutions to the exercises of chapters 1 to 4. Each names the real code that does the same."""

from torch import Tensor, einsum

from model import Cache


def scores(q_n: Tensor, u_k: Tensor, c: Tensor) -> Tensor:
    """As in `MLA.absorbed`, U_K meets only the one new token."""
    q_c = einsum("hn,hnc->hc", q_n, u_k)
    return einsum("hc,tc->ht", q_c, c)


def roll_back(cache: Cache, drafts: int, accepted: int) -> None:
    """As in `Speculation.verify`, nothing is erased. The next pass writes over the rows."""
    cache.length -= drafts - accepted


def new_bias(bias: Tensor, load: Tensor, rate: float) -> Tensor:
    """As in `Router.rebalance`, only the sign counts, so one rate suits every size of batch."""
    return bias + rate * (load.mean() - load).sign()


def line_up(hidden: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As in `JointLoss`, the module reads state i with token i + 1, and predicts token i + 2."""
    return hidden[:, :-2], tokens[:, 1:-1], tokens[:, 2:]
