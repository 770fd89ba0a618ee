"""The encodings of boxes as regression targets relative to anchors."""

import math

import torch
from torch import Tensor

from retina.ops.boxes import split_center_size
from retina.structures.model_spec import AnchorSpec, Architecture

# The exponential of an untrained output could overflow, so a box is at most 62.5 times its anchor, as in torchvision.
_MAX_LOG_SCALE = math.log(1000 / 16)
_NUM_BINS = 16
# The distance of the first bin, in strides. It is negative so that an anchor can predict a box that is too small to
# contain its center.
_MIN_DISTANCE = -1
_INITIAL_DISTANCE = 2  # in strides


class BoxCoder:
    """Faster R-CNN's deltas: the center's offset in anchor sizes, and the logarithm of the size ratio."""

    code_size = 4

    def encode(self, boxes: Tensor, anchors: Tensor) -> Tensor:
        """Returns the (..., 4) deltas from (..., 4) xyxy `anchors` to (..., 4) xyxy `boxes`."""
        center, size = split_center_size(boxes)
        anchor_center, anchor_size = split_center_size(anchors)
        return torch.cat([(center - anchor_center) / anchor_size, torch.log(size / anchor_size)], -1)

    def decode(self, regression: Tensor, anchors: Tensor) -> Tensor:
        """Returns (..., 4) xyxy boxes, in float32 whatever the dtype of (..., `code_size`) `regression`."""
        deltas = regression.float()
        anchor_center, anchor_size = split_center_size(anchors)
        center = deltas[..., :2] * anchor_size + anchor_center
        half_size = 0.5 * torch.exp(deltas[..., 2:].clamp(max=_MAX_LOG_SCALE)) * anchor_size
        return torch.cat([center - half_size, center + half_size], -1)

    def build_initial_regression(self) -> Tensor:
        """Returns the (`code_size`,) output of an untrained head."""
        return torch.zeros(self.code_size)


class DistributionBoxCoder(BoxCoder):
    """GFL's encoding (Li et al., 2020): a distribution over bins for the distance to each side of the box.

    The sides are left, top, right and bottom, and the distances are from the anchor's center.

    Args:
        bins_per_anchor: An anchor's side in bins. With its size in strides, the bins are one stride apart.
    """

    num_bins = _NUM_BINS
    code_size = 4 * _NUM_BINS

    def __init__(self, bins_per_anchor: float) -> None:
        self.bins_per_anchor = bins_per_anchor

    def encode(self, boxes: Tensor, anchors: Tensor) -> Tensor:
        """Returns the (..., 4) fractional bin indices of the sides of xyxy `boxes`, clipped to the bins' range."""
        anchor_center, anchor_size = split_center_size(anchors)
        bin_size = anchor_size / self.bins_per_anchor
        near_distances = (anchor_center - boxes[..., :2]) / bin_size
        far_distances = (boxes[..., 2:] - anchor_center) / bin_size
        return (torch.cat([near_distances, far_distances], -1) - _MIN_DISTANCE).clamp(0, self.num_bins - 1)

    def decode(self, regression: Tensor, anchors: Tensor) -> Tensor:
        """Returns the (..., 4) float32 xyxy boxes at the expected distances of the (..., `code_size`) logits."""
        probabilities = regression.float().unflatten(-1, (4, self.num_bins)).softmax(-1)
        distances = (probabilities * self._get_bin_distances(regression.device)).sum(-1)
        anchor_center, anchor_size = split_center_size(anchors)
        bin_size = anchor_size / self.bins_per_anchor
        top_left = anchor_center - distances[..., :2] * bin_size
        bottom_right = anchor_center + distances[..., 2:] * bin_size
        return torch.cat([top_left, bottom_right.maximum(top_left)], -1)

    def build_initial_regression(self) -> Tensor:
        """Uniform distributions would start every box at 13 strides, where its IoU with most objects is near 0."""
        return -0.5 * (self._get_bin_distances("cpu") - _INITIAL_DISTANCE).abs().repeat(4)

    def _get_bin_distances(self, device: torch.device | str) -> Tensor:
        return torch.arange(_MIN_DISTANCE, _MIN_DISTANCE + self.num_bins, dtype=torch.float32, device=device)


def build_box_coder(architecture: Architecture, anchors: AnchorSpec) -> BoxCoder:
    """Builds the coder of `architecture.box_encoding`."""
    if architecture.box_encoding == "distribution":
        return DistributionBoxCoder(min(anchors.sizes))
    return BoxCoder()
