"""What every drafter is trained to lower."""

from torch import Tensor

TEMPERATURE = 0.8  # of both sides in training: the one that a drafter will most often meet


def draft_loss(p: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """For each row: the loss of a draft's logits against the target's probabilities, and its cross-entropy.

    Half of |p - q|₁ is the very chance of a rejection. Alone it is slow to raise a small q, so
    cross-entropy gets a share.
    """
    log_q = logits.log_softmax(-1)
    cross_entropy = -(p * log_q).sum(-1)
    return 0.3 * cross_entropy + 0.7 * (p - log_q.exp()).abs().sum(-1), cross_entropy


def masked_mean(values: Tensor, scored: Tensor, dims: tuple[int, ...]) -> Tensor:
    return (values * scored).sum(dims) / scored.sum(dims).clamp(min=1)
