"""Losses for imbalanced classes. They know nothing of detection, and are stable at any logit."""

from retina.losses.focal import gamma_schedule, quality_focal_loss, sigmoid_focal_loss, softmax_focal_loss
from retina.losses.mining import hard_example_loss, hard_negatives
from retina.losses.modules import HardExampleLoss, QualityFocalLoss, SigmoidFocalLoss, SoftmaxFocalLoss
from retina.losses.weights import class_balanced_weights, inverse_frequency_weights

__all__ = [
    "HardExampleLoss",
    "QualityFocalLoss",
    "SigmoidFocalLoss",
    "SoftmaxFocalLoss",
    "class_balanced_weights",
    "gamma_schedule",
    "hard_example_loss",
    "hard_negatives",
    "inverse_frequency_weights",
    "quality_focal_loss",
    "sigmoid_focal_loss",
    "softmax_focal_loss",
]
