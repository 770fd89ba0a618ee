"""The class weights that `balance.weights` asks for."""

import torch
from torch import Tensor

from retina.config.schema import Balance
from retina.losses import class_balanced_weights, inverse_frequency_weights
from retina.structures.model_spec import ModelSpec


def compute_class_weights(balance: Balance, spec: ModelSpec) -> Tensor | None:
    """(classes,), scaled so that the mean weight of a box is 1, which keeps the ratio of the two losses."""
    if balance.weights == "none":
        return None
    box_counts = torch.tensor([info.box_count or 0 for info in spec.classes], dtype=torch.float32)
    if balance.weights == "inverse":
        weights = inverse_frequency_weights(box_counts)
    else:
        weights = class_balanced_weights(box_counts, balance.beta)
    return weights * box_counts.sum() / (weights * box_counts).sum()
