"""Online hard example mining (Shrivastava et al., 2016), with a fixed ratio of negatives to positives as in SSD."""

import torch
from torch import Tensor

from retina.losses.focal import Reduction, reduce_loss, upcast_to_float32


def hard_negatives(
    losses: Tensor, positive: Tensor, ratio: float = 3.0, at_least: int = 1, ignored: Tensor | None = None
) -> Tensor:
    """Selects the negatives with the highest losses along the last axis. No shape depends on the values.

    Args:
        losses: (..., samples) unreduced losses.
        positive: A mask of the positives, in the shape of `losses`.
        ratio: The number of negatives to select for each positive of the same row.
        at_least: The number to select even in a row with no positives.
        ignored: A mask of samples that are neither positive nor negative.

    Returns:
        A mask in the shape of `losses`.
    """
    if ratio < 0 or losses.shape != positive.shape:
        raise ValueError("ratio must be at least 0, and positive must have the shape of the losses")
    positive = positive.bool()
    negative = ~positive if ignored is None else ~(positive | ignored)
    order = losses.detach().masked_fill(~negative, -torch.inf).argsort(dim=-1, descending=True, stable=True)
    selected_counts = (ratio * positive.sum(-1, keepdim=True)).round().clamp(min=at_least)
    is_selected_rank = torch.arange(losses.shape[-1], device=losses.device) < selected_counts
    return torch.zeros_like(negative).scatter(-1, order, is_selected_rank) & negative


def hard_example_loss(
    losses: Tensor, positive: Tensor, ratio: float = 3.0, reduction: Reduction = "mean", at_least: int = 1
) -> Tensor:
    """Reduces `losses` over the positives and their `hard_negatives`, which describes the arguments."""
    selected_mask = positive.bool() | hard_negatives(losses, positive, ratio, at_least)
    return reduce_loss(upcast_to_float32(losses), selected_mask, reduction)
