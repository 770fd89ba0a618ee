"""Distribution focal loss, which regresses a number as a distribution over bins."""

import torch
from torch import Tensor

from retina.losses.focal import upcast_to_float32


def distribution_focal_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy with the distribution on two adjacent bins whose mean is the target (Li et al., 2020).

    Args:
        logits: (..., bins).
        targets: (...) fractional bin indices, from 0 to `bins - 1`.

    Returns:
        The (...) losses.
    """
    bin_indices = torch.arange(logits.shape[-1], device=logits.device)
    target_probabilities = (1 - (targets[..., None] - bin_indices).abs()).clamp(min=0)
    return -(target_probabilities * upcast_to_float32(logits).log_softmax(-1)).sum(-1)
