"""Class weights from class counts. They sum to the number of classes; a class with no samples counts as having one."""

from collections.abc import Callable

import torch
from torch import Tensor

from retina.losses.focal import PerClass


def class_balanced_weights(counts: PerClass, beta: float = 0.999) -> Tensor:
    """Weights each class by the inverse of its effective number of samples (Cui et al., 2019).

    Args:
        counts: (classes,) sample counts n.
        beta: From 0 to below 1. The weights are proportional to (1 - beta) / (1 - beta^n).
    """
    if not 0 <= beta < 1:
        raise ValueError(f"beta must be from 0 to below 1, not {beta}")
    return _compute_normalized_weights(counts, lambda samples: (1 - beta) / (1 - beta**samples))


def inverse_frequency_weights(counts: PerClass, power: float = 1.0) -> Tensor:
    """Weights each class by the inverse of its count.

    Args:
        counts: (classes,) sample counts.
        power: The exponent of the count; 0.5 gives the inverse square root.
    """
    return _compute_normalized_weights(counts, lambda samples: samples**-power)


def _compute_normalized_weights(counts: PerClass, weight_function: Callable[[Tensor], Tensor]) -> Tensor:
    samples = torch.as_tensor(counts, dtype=torch.float64)
    if samples.ndim != 1 or not ((samples >= 0) & samples.isfinite()).all():
        raise ValueError("counts must hold one number, at least 0, for each class")
    empty_class_count = samples.where(samples > 0, 1).min().clamp(max=1)  # below 1 if `counts` are fractions
    weights = weight_function(samples.where(samples > 0, empty_class_count))
    dtype = counts.dtype if isinstance(counts, Tensor) and counts.is_floating_point() else torch.get_default_dtype()
    return (weights * len(weights) / weights.sum()).to(dtype)
