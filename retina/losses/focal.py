"""Focal losses. All work in log space and in at least float32, so values and gradients are finite for any gamma."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

Reduction = Literal["none", "sum", "mean"]
Gamma = float | Tensor  # as a tensor, it can change without a recompilation by `torch.compile`
PerClass = Tensor | Sequence[float]
IGNORE_INDEX = -100  # as in torch


def sigmoid_focal_loss(
    logits: Tensor,
    targets: Tensor,
    gamma: Gamma = 2.0,
    alpha: float | PerClass | None = 0.25,
    reduction: Reduction = "sum",
    weight: PerClass | None = None,
    ignore_index: int = IGNORE_INDEX,
) -> Tensor:
    """Focal loss (Lin et al., 2017) for independent labels.

    Args:
        logits: (..., classes).
        targets: 0 or 1, in the shape of `logits`.
        gamma: The focusing exponent; 0 gives binary cross-entropy. Unlike in torchvision, it precedes `alpha`.
        alpha: From 0 to 1: the weight of positives, while negatives get `1 - alpha`. One number, one for each
            class, or None for no weighting.
        reduction: "none", "sum" or "mean".
        weight: A factor for each class.
        ignore_index: Targets with this value count neither in the sum nor in the divisor of the mean.
    """
    check_alpha(alpha)
    logits, targets, valid_mask = _prepare_binary_inputs(logits, targets, ignore_index)
    log_p = logsigmoid(logits)
    log_not_p = logsigmoid(-logits)
    positive_loss = -torch.exp(gamma * log_not_p) * log_p * targets
    negative_loss = -torch.exp(gamma * log_p) * log_not_p * (1 - targets)
    if alpha is None:
        loss = positive_loss + negative_loss
    else:
        loss = torch.lerp(negative_loss, positive_loss, _convert_class_factors(alpha, logits, "alpha"))
    if weight is not None:
        loss = loss * _convert_class_factors(weight, logits, "weight")
    return reduce_loss(loss, valid_mask, reduction)


def quality_focal_loss(
    logits: Tensor,
    targets: Tensor,
    gamma: Gamma = 2.0,
    reduction: Reduction = "sum",
    weight: PerClass | None = None,
    ignore_index: int = IGNORE_INDEX,
) -> Tensor:
    """Quality focal loss (Li et al., 2020): binary cross-entropy with soft targets, times |target - p|^gamma.

    Args:
        logits: (..., classes).
        targets: From 0 to 1, in the shape of `logits`.
        gamma: The focusing exponent.
        reduction: "none", "sum" or "mean".
        weight: A factor for each class.
        ignore_index: Targets with this value count neither in the sum nor in the divisor of the mean.
    """
    logits, targets, valid_mask = _prepare_binary_inputs(logits, targets, ignore_index)
    cross_entropy = -targets * logsigmoid(logits) - (1 - targets) * logsigmoid(-logits)
    # The lower bound keeps the gradient finite for gamma < 1 where the prediction is exact.
    loss = (targets - logits.sigmoid()).abs().clamp(min=1e-20).pow(gamma) * cross_entropy
    if weight is not None:
        loss = loss * _convert_class_factors(weight, logits, "weight")
    return reduce_loss(loss, valid_mask, reduction)


def softmax_focal_loss(
    logits: Tensor,
    labels: Tensor,
    gamma: Gamma = 2.0,
    weight: PerClass | None = None,
    reduction: Reduction = "mean",
    alpha: float | PerClass | None = None,
    ignore_index: int = IGNORE_INDEX,
) -> Tensor:
    """Focal loss for exclusive classes, with the shapes of `torch.nn.functional.cross_entropy`.

    Args:
        logits: (N, classes, ...).
        labels: (N, ...) class indices.
        gamma: The focusing exponent; 0 gives cross-entropy.
        weight: A factor for each class. As in `cross_entropy`, it also enters the divisor of the mean.
        reduction: "none", "sum" or "mean".
        alpha: From 0 to 1: a factor for each class that does not enter the divisor. With one number, class 0 is
            the background and gets `1 - alpha`.
        ignore_index: Labels with this value count neither in the sum nor in the divisor of the mean.
    """
    check_alpha(alpha)
    if logits.ndim < 2 or labels.shape != logits.shape[:1] + logits.shape[2:] or labels.is_floating_point():
        raise ValueError(f"labels {tuple(labels.shape)} must be class indices for logits {tuple(logits.shape)}")
    num_classes = logits.shape[1]
    valid_mask = labels != ignore_index
    labels = torch.where(valid_mask, labels, 0).long()
    log_probabilities = upcast_to_float32(logits).log_softmax(1)
    log_p = log_probabilities.gather(1, labels.unsqueeze(1)).squeeze(1)
    log_not_p = log_probabilities.scatter(1, labels.unsqueeze(1), -1e30).logsumexp(1)  # with no cancellation
    loss = -torch.exp(gamma * log_not_p) * log_p

    classes_last = log_probabilities.movedim(1, -1)
    if alpha is not None:
        alphas = _convert_class_factors(alpha, classes_last, "alpha")
        loss = loss * (alphas.expand(num_classes)[labels] if alphas.ndim else alphas.where(labels > 0, 1 - alphas))
    if weight is None:
        return reduce_loss(loss, valid_mask, reduction)
    weights = _convert_class_factors(weight, classes_last, "weight").expand(num_classes)[labels]
    return reduce_loss(loss * weights, valid_mask, reduction, weights)


def gamma_schedule(done: float, start: float, end: float) -> float:
    """Interpolates gamma linearly from `start` to `end`, at the fraction `done` of the training."""
    return start + (end - start) * min(max(done, 0.0), 1.0)


def check_alpha(alpha: float | PerClass | None) -> None:
    """Raises `ValueError` if `alpha` is outside 0 to 1. A tensor is checked only where that needs no read-back."""
    if alpha is None:
        return
    if isinstance(alpha, int | float):
        is_valid = 0 <= alpha <= 1
    elif torch.compiler.is_compiling() or (isinstance(alpha, Tensor) and not alpha.is_cpu):
        return
    else:
        values = torch.as_tensor(alpha)
        is_valid = bool(((values >= 0) & (values <= 1)).all())
    if not is_valid:
        raise ValueError(
            f"alpha must be from 0 to 1, or None for no weighting, not {alpha}. "
            "Unlike in torchvision, gamma precedes alpha."
        )


def reduce_loss(loss: Tensor, valid_mask: Tensor, reduction: Reduction, weights: Tensor | None = None) -> Tensor:
    """Reduces `loss` where `valid_mask` is true. The mean divides by the sum of `weights`, and is 0 if that is."""
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction must be 'none', 'sum' or 'mean', not {reduction!r}")
    loss = torch.where(valid_mask, loss, 0)
    if reduction == "none":
        return loss
    if reduction == "sum":
        return loss.sum()
    divisor = (valid_mask if weights is None else valid_mask * weights).sum()
    return loss.sum() / torch.where(divisor > 0, divisor, 1)


def upcast_to_float32(tensor: Tensor) -> Tensor:
    """Leaves float64 unchanged."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _prepare_binary_inputs(logits: Tensor, targets: Tensor, ignore_index: int) -> tuple[Tensor, Tensor, Tensor]:
    """The upcast logits, the targets with 0 where they are ignored, and the mask of the others."""
    if logits.shape != targets.shape:
        raise ValueError(f"targets {tuple(targets.shape)} must have the shape of the logits {tuple(logits.shape)}")
    logits = upcast_to_float32(logits)
    targets = targets.to(logits.dtype)
    valid_mask = targets != ignore_index
    return logits, torch.where(valid_mask, targets, 0), valid_mask


def _convert_class_factors(values: float | PerClass, logits: Tensor, argument_name: str) -> Tensor:
    """`values` as a tensor that broadcasts to the shape of `logits`."""
    factors = torch.as_tensor(values, dtype=logits.dtype, device=logits.device)
    trailing_sizes = zip(factors.shape[::-1], logits.shape[::-1], strict=False)
    if factors.ndim > logits.ndim or any(size not in (1, logits_size) for size, logits_size in trailing_sizes):
        raise ValueError(
            f"{argument_name} {tuple(factors.shape)} needs one number for each class of {tuple(logits.shape)}"
        )
    return factors
