"""The losses as modules. Their class factors are buffers, and `gamma` may be reassigned at any step."""

import torch
from torch import Tensor, nn

from retina.losses import focal
from retina.losses.focal import IGNORE_INDEX, Gamma, PerClass, Reduction
from retina.losses.mining import hard_example_loss


class _FocalLoss(nn.Module):
    alpha: Tensor | None
    weight: Tensor | None

    def __init__(
        self,
        gamma: Gamma,
        reduction: Reduction,
        ignore_index: int,
        alpha: float | PerClass | None,
        weight: PerClass | None,
    ) -> None:
        super().__init__()
        focal.check_alpha(alpha.cpu() if isinstance(alpha, Tensor) else alpha)
        self.gamma = gamma
        self.reduction = reduction
        self.ignore_index = ignore_index
        self.register_buffer("alpha", None if alpha is None else torch.as_tensor(alpha), persistent=False)
        self.register_buffer("weight", None if weight is None else torch.as_tensor(weight), persistent=False)

    def extra_repr(self) -> str:
        return f"gamma={self.gamma}, reduction={self.reduction!r}"


class SigmoidFocalLoss(_FocalLoss):
    """`sigmoid_focal_loss` as a module."""

    def __init__(
        self,
        gamma: Gamma = 2.0,
        alpha: float | PerClass | None = 0.25,
        reduction: Reduction = "sum",
        weight: PerClass | None = None,
        ignore_index: int = IGNORE_INDEX,
    ) -> None:
        super().__init__(gamma, reduction, ignore_index, alpha=alpha, weight=weight)

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        return focal.sigmoid_focal_loss(
            logits, targets, self.gamma, self.alpha, self.reduction, self.weight, self.ignore_index
        )


class QualityFocalLoss(_FocalLoss):
    """`quality_focal_loss` as a module."""

    def __init__(
        self,
        gamma: Gamma = 2.0,
        reduction: Reduction = "sum",
        weight: PerClass | None = None,
        ignore_index: int = IGNORE_INDEX,
    ) -> None:
        super().__init__(gamma, reduction, ignore_index, alpha=None, weight=weight)

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        return focal.quality_focal_loss(logits, targets, self.gamma, self.reduction, self.weight, self.ignore_index)


class SoftmaxFocalLoss(_FocalLoss):
    """`softmax_focal_loss` as a module."""

    def __init__(
        self,
        gamma: Gamma = 2.0,
        weight: PerClass | None = None,
        reduction: Reduction = "mean",
        alpha: float | PerClass | None = None,
        ignore_index: int = IGNORE_INDEX,
    ) -> None:
        super().__init__(gamma, reduction, ignore_index, alpha=alpha, weight=weight)

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return focal.softmax_focal_loss(
            logits, labels, self.gamma, self.weight, self.reduction, self.alpha, self.ignore_index
        )


class HardExampleLoss(nn.Module):
    """`hard_example_loss` as a module."""

    def __init__(self, ratio: float = 3.0, reduction: Reduction = "mean", at_least: int = 1) -> None:
        super().__init__()
        self.ratio = ratio
        self.reduction = reduction
        self.at_least = at_least

    def forward(self, losses: Tensor, positive: Tensor) -> Tensor:
        return hard_example_loss(losses, positive, self.ratio, self.reduction, self.at_least)
