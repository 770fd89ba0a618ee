"""The classification and box losses of a batch, as sums that the training step normalizes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, smooth_l1_loss

from retina.config.resolved import ResolvedLoss
from retina.config.schema import DEFAULT_ALPHA, Loss
from retina.losses import gamma_schedule, hard_negatives, quality_focal_loss, sigmoid_focal_loss, softmax_focal_loss
from retina.losses.distribution import distribution_focal_loss
from retina.losses.focal import Gamma
from retina.losses.negatives import HARD_NEGATIVE_PROBABILITY, negative_focal_loss
from retina.model.box_coder import BoxCoder, DistributionBoxCoder
from retina.model.head import HeadOutputs
from retina.ops.boxes import compute_iou_and_giou
from retina.training.assigners import BACKGROUND, IGNORED, Assignment

LOSS_NAMES = ("positives", "hard_negatives", "easy_negatives", "box")  # the first three sum to the classification loss
# The lower bound of the normalizer, which keeps the loss of a step with no boxes at an ordinary size.
MIN_POSITIVES_PER_IMAGE = 4


class DetectionCriterion(nn.Module):
    """Computes the sum of each loss in `LOSS_NAMES` over a batch, in float32.

    Args:
        config: The `loss` settings.
        box_coder: The regression head's box coder.
        class_names: The model's classes, which a per-class `config.alpha` refers to.
        class_weights: (classes,) factors of the classification loss.
        static_shapes: Whether the positives are masked rather than indexed even in eager mode on a CPU. Elsewhere
            they always are, so that no shape depends on the data and nothing is read back from the device.
    """

    alphas: Tensor | None
    class_weights: Tensor | None
    scheduled_gamma: Tensor | None

    def __init__(
        self,
        config: ResolvedLoss,
        box_coder: BoxCoder,
        class_names: Sequence[str],
        class_weights: Tensor | None = None,
        static_shapes: bool = False,
    ) -> None:
        super().__init__()
        self.config = config
        self.box_coder = box_coder
        self.static_shapes = static_shapes
        # A constant gamma stays a float, for which `pow` is faster.
        scheduled_gamma = None if config.gamma_end is None else torch.tensor(float(config.gamma))
        self.register_buffer("scheduled_gamma", scheduled_gamma, persistent=False)
        self.register_buffer("alphas", _build_class_alphas(config, class_names), persistent=False)
        self.register_buffer("class_weights", class_weights, persistent=False)

    @property
    def gamma(self) -> Gamma:
        return self.config.gamma if self.scheduled_gamma is None else self.scheduled_gamma

    def update_gamma(self, progress: float) -> None:
        """Sets gamma, in place, for the fraction `progress` of the run, if `config.gamma_end` schedules it."""
        if self.scheduled_gamma is not None and self.config.gamma_end is not None:
            self.scheduled_gamma.fill_(gamma_schedule(progress, self.config.gamma, self.config.gamma_end))

    def forward(self, outputs: HeadOutputs, assignment: Assignment) -> dict[str, Tensor]:
        """Returns scalar loss sums, whose total is the objective before normalization.

        Args:
            outputs: The model's (N, A, classes) logits and (N, A, `code_size`) box regression.
            assignment: The (N, A) targets.
        """
        labels = assignment.labels
        # `index` selects from (N, A, ...) tensors: only the positives, or with static shapes all anchors.
        index: Any = ...
        if labels.is_cpu and not self.static_shapes and not torch.compiler.is_compiling():
            index = (labels >= 0).nonzero(as_tuple=True)
        is_positive = labels[index] >= 0
        target_classes = labels[index].clamp(min=0)
        box_losses, iou = self._compute_box_losses(outputs.box_regression[index], assignment, index, is_positive)
        target_scores = iou.detach()
        if assignment.target_scores is not None:
            target_scores = assignment.target_scores[index]
            box_losses = box_losses * target_scores

        if self.config.hard_negatives:
            labels = _ignore_easy_negatives(outputs.class_logits, labels, self.config.hard_negatives)
        if self.config.kind == "softmax":
            class_losses = self._compute_softmax_losses(outputs.class_logits, labels, index)
        else:
            class_losses = self._compute_sigmoid_losses(outputs.class_logits, labels, index, target_scores)
        positive_losses, negative_loss, hard_negative_loss = class_losses
        for class_factors in (self.alphas, self.class_weights):
            if class_factors is not None:
                positive_losses = positive_losses * class_factors[target_classes]
        return {
            "positives": (positive_losses * is_positive).sum(),
            "hard_negatives": hard_negative_loss,  # only a statistic: "easy_negatives" carries its gradient
            "easy_negatives": negative_loss - hard_negative_loss,
            "box": (box_losses * is_positive).sum(),
        }

    def _compute_box_losses(
        self, regression: Tensor, assignment: Assignment, index: Any, is_positive: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The weighted box loss and the predicted box's IoU at each indexed anchor."""
        batch_size, anchor_count = assignment.labels.shape
        image_indices = torch.arange(batch_size, device=regression.device)[:, None].expand(-1, anchor_count)[index]
        anchor_boxes = assignment.anchor_boxes.expand(batch_size, -1, -1)[index]
        matched_gt_boxes = assignment.gt_boxes[image_indices, assignment.matched_gt_indices[index]]
        # A masked anchor predicts and targets its own box, which keeps its loss and gradient finite.
        target_boxes = torch.where(is_positive[..., None], matched_gt_boxes, anchor_boxes)
        regression = torch.where(is_positive[..., None], regression.float(), 0)

        predicted_boxes = self.box_coder.decode(regression, anchor_boxes)
        iou, giou = compute_iou_and_giou(predicted_boxes, target_boxes)
        if self.config.box == "giou":
            losses = self.config.box_weight * (1 - giou)
        else:
            beta = self.config.smooth_l1_beta if self.config.box == "smooth_l1" else 0.0
            target_deltas = self.box_coder.encode(target_boxes, anchor_boxes)
            l1_losses = smooth_l1_loss(regression, target_deltas, reduction="none", beta=beta)
            losses = self.config.box_weight * l1_losses.sum(-1)
        if isinstance(self.box_coder, DistributionBoxCoder):
            bin_logits = regression.unflatten(-1, (4, self.box_coder.num_bins))
            side_losses = distribution_focal_loss(bin_logits, self.box_coder.encode(target_boxes, anchor_boxes))
            losses = losses + self.config.distribution_weight * side_losses.mean(-1)
        return losses, iou

    def _compute_sigmoid_losses(
        self, logits: Tensor, labels: Tensor, index: Any, target_scores: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The unweighted loss of each indexed anchor's target class, the negatives' sum, and its hard part."""
        negative_weights = self.class_weights
        if self.alphas is not None:
            negative_weights = (1 - self.alphas) * (1 if negative_weights is None else negative_weights)
        flat_labels = labels.flatten()
        negatives = negative_focal_loss(
            logits.flatten(0, 1), flat_labels, flat_labels != IGNORED, self.gamma, negative_weights
        )
        target_class_logits = negatives.target_class_logits.view_as(labels)[index]
        if self.config.kind == "quality":
            positive_losses = quality_focal_loss(target_class_logits, target_scores, self.gamma, "none")
        else:
            targets = torch.ones_like(target_class_logits)
            positive_losses = sigmoid_focal_loss(target_class_logits, targets, self.gamma, None, "none")
        return positive_losses, negatives.loss, negatives.hard_loss

    def _compute_softmax_losses(self, logits: Tensor, labels: Tensor, index: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Like `_compute_sigmoid_losses`, with the background as class 0, whose logit is 0."""
        logits = pad(logits.float(), (1, 0)).transpose(1, 2)
        losses = softmax_focal_loss(
            logits, labels - BACKGROUND, self.gamma, reduction="none", ignore_index=IGNORED - BACKGROUND
        )
        negative_losses = losses * (labels == BACKGROUND)
        if self.alphas is not None:
            negative_losses = negative_losses * (1 - self.alphas.mean())
        is_hard = logits.detach().softmax(1)[:, 0] < 1 - HARD_NEGATIVE_PROBABILITY
        return losses[index], negative_losses.sum(), (negative_losses.detach() * is_hard).sum()


def _build_class_alphas(config: Loss, class_names: Sequence[str]) -> Tensor | None:
    if config.alpha is None or config.kind == "quality":
        return None
    if isinstance(config.alpha, dict):
        return torch.tensor([config.alpha.get(name, DEFAULT_ALPHA) for name in class_names])
    return torch.full((len(class_names),), float(config.alpha))


def _ignore_easy_negatives(logits: Tensor, labels: Tensor, negatives_per_positive: float) -> Tensor:
    """OHEM within each image, so that the gradient does not depend on how a step is divided into micro-batches."""
    is_positive = labels >= 0
    min_negatives = round(negatives_per_positive * MIN_POSITIVES_PER_IMAGE)
    max_logits = logits.detach().amax(2).float()
    is_hard = hard_negatives(max_logits, is_positive, negatives_per_positive, min_negatives, labels == IGNORED)
    return torch.where(is_hard | is_positive, labels, IGNORED)
