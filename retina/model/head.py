"""The classification and regression heads, whose weights are shared across the pyramid levels."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from retina.model.box_coder import BoxCoder
from retina.structures.model_spec import Architecture

_CHANNELS_PER_GROUP = 8  # the usual 32 groups at the paper's 256 channels


class HeadOutputs(NamedTuple):
    """The predictions for N images, with the A anchors of all levels in the order of `AnchorGrid.boxes`."""

    class_logits: Tensor  # (N, A, classes)
    # (N, A, `code_size`), in the encoding of the head's box coder. A sparse head returns a lazy stand-in, which
    # supports only `box_regression[image_indices, anchor_indices]`.
    box_regression: Tensor


def build_group_norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(channels // _CHANNELS_PER_GROUP, channels)


class RetinaNetHead(nn.Module):
    """Maps the pyramid levels to (N, A, `num_outputs`) predictions, through a stack of 3x3 convolutions."""

    def __init__(self, architecture: Architecture, num_anchors_per_location: int, num_outputs: int) -> None:
        super().__init__()
        width = architecture.width
        has_norm = architecture.head_norm != "none"
        self.num_anchors_per_location = num_anchors_per_location
        self.num_outputs = num_outputs
        self.has_batch_norm = architecture.head_norm == "batch"
        self.convs = nn.ModuleList(
            nn.Conv2d(width, width, 3, padding=1, bias=not has_norm) for _ in range(architecture.depth)
        )
        self.norms = nn.ModuleList(_build_norm(architecture) for _ in self.convs)
        self.output = nn.Conv2d(width, num_anchors_per_location * num_outputs, 3, padding=1)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.normal_(module.weight, std=0.01)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    @property
    def uses_batch_statistics(self) -> bool:
        return self.has_batch_norm and any(norm.training for norm in self.norms)

    def forward(self, features: list[Tensor]) -> Tensor:
        if not self.uses_batch_statistics:
            return torch.cat([self.forward_level(feature) for feature in features], 1)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            features = _apply_joint_norm(norm, [conv(feature) for feature in features])
        return torch.cat([self.predict_outputs(feature) for feature in features], 1)

    def forward_level(self, x: Tensor) -> Tensor:
        """Maps one (N, width, H, W) level to (N, H * W * `num_anchors_per_location`, `num_outputs`)."""
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = norm(conv(x)).relu_()
        return self.predict_outputs(x)

    def predict_outputs(self, x: Tensor) -> Tensor:
        """The last step of `forward_level`, after the hidden layers."""
        return self.output(x).permute(0, 2, 3, 1).reshape(x.shape[0], -1, self.num_outputs)


class ClassificationHead(RetinaNetHead):
    """Predicts a logit for each anchor and class, which starts at the probability `prior`."""

    def __init__(
        self, architecture: Architecture, num_anchors_per_location: int, num_classes: int, prior: float
    ) -> None:
        super().__init__(architecture, num_anchors_per_location, num_classes)
        # At a probability of 0.5, the loss of about 100,000 background anchors would dominate the first steps.
        nn.init.constant_(self.output.get_parameter("bias"), math.log(prior / (1 - prior)))


class RegressionHead(RetinaNetHead):
    """Predicts a box for each anchor, in the encoding of `box_coder`."""

    def __init__(self, architecture: Architecture, num_anchors_per_location: int, box_coder: BoxCoder) -> None:
        super().__init__(architecture, num_anchors_per_location, box_coder.code_size)
        self.box_coder = box_coder
        with torch.no_grad():
            self.output.get_parameter("bias").copy_(
                box_coder.build_initial_regression().repeat(num_anchors_per_location)
            )


def _build_norm(architecture: Architecture) -> nn.Module:
    if architecture.head_norm == "group":
        return build_group_norm(architecture.width)
    if architecture.head_norm == "batch":
        return nn.BatchNorm2d(architecture.width)
    return nn.Identity()


def _apply_joint_norm(norm: nn.Module, levels: list[Tensor]) -> list[Tensor]:
    """Applies BatchNorm and ReLU with one set of batch statistics for all (N, C, H, W) `levels` (Wang et al., 2020).

    With statistics of its own, each level would disagree with the running statistics, which the levels share.
    """
    channels_last_levels = [level.permute(0, 2, 3, 1) for level in levels]
    rows_by_level = [level.flatten(0, 2) for level in channels_last_levels]
    rows = norm(torch.cat(rows_by_level)[:, :, None, None]).relu_()
    parts = rows.split([len(level_rows) for level_rows in rows_by_level])
    return [part.view_as(level).permute(0, 3, 1, 2) for part, level in zip(parts, channels_last_levels, strict=True)]
