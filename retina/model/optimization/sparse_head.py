"""The regression head, evaluated only at the anchors that are read.

Box deltas are read only at the candidates or the positives. Without a norm over the whole level, each 3x3 layer is
needed only within one pixel of the locations that the next layer needs, so the result is exact.
"""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, linear, max_pool2d, pad

from retina.model.head import RegressionHead
from retina.model.optimization.batch_norm import FoldedBatchNorm2d
from retina.model.optimization.convolution import fuse_conv_bn

# A layer that is needed at a larger fraction of a level's locations is faster as a dense convolution.
_MAX_SPARSE_FRACTION = 0.3
# oneDNN generates a kernel for each new shape, which a smaller matrix product does not amortize.
_MIN_ONEDNN_MULTIPLICATIONS = 1 << 25


class SparseRegressionHead(RegressionHead):
    """Defers its work until the anchors are known. It is dense wherever shapes must be static."""

    def forward(self, features: list[Tensor]) -> Any:
        if torch.compiler.is_compiling() or not features[0].is_cpu or self.uses_batch_statistics:
            return super().forward(features)
        return LazyBoxRegression(self, features)

    def forward_anchors(self, feature: Tensor, indices: Tensor) -> Tensor:
        """Equals `forward_level(feature).flatten(0, 1)[indices]`."""
        # GroupNorm's statistics need the whole level.
        if not all(isinstance(norm, nn.Identity | FoldedBatchNorm2d) for norm in self.norms):
            return self.forward_level(feature).flatten(0, 1)[indices]
        convs: list[Any] = [*self.convs, self.output]
        outputs = convolve_at_locations(feature, convs, indices // self.num_anchors_per_location)
        outputs = outputs.unflatten(1, (self.num_anchors_per_location, self.num_outputs))
        return outputs[torch.arange(len(indices)), indices % self.num_anchors_per_location]


class LazyBoxRegression:
    """Stands in for the dense box regression, and computes `[image_indices, anchor_indices]` of it in float32."""

    def __init__(self, head: SparseRegressionHead, features: list[Tensor]) -> None:
        self._head = head
        self._features = features
        self._autocast_enabled = torch.is_autocast_enabled("cpu")
        self._autocast_dtype = torch.get_autocast_dtype("cpu")

    def __getitem__(self, index: tuple[Tensor, Tensor]) -> Tensor:
        image_indices, anchor_indices = torch.broadcast_tensors(*index)
        with torch.autocast("cpu", self._autocast_dtype, self._autocast_enabled):
            deltas = self._compute_deltas(image_indices.flatten(), anchor_indices.flatten())
        return deltas.view(*anchor_indices.shape, self._head.num_outputs)

    def _compute_deltas(self, image_indices: Tensor, anchor_indices: Tensor) -> Tensor:
        head = self._head
        if not len(anchor_indices):
            # DDP needs a gradient for every parameter, so one anchor is computed and dropped.
            return head.forward_anchors(self._features[-1], anchor_indices.new_zeros(1))[:0].float()
        deltas = torch.empty(len(anchor_indices), head.num_outputs)
        anchor_counts = [head.num_anchors_per_location * x.shape[2] * x.shape[3] for x in self._features]
        for feature, anchor_count, end in zip(self._features, anchor_counts, accumulate(anchor_counts), strict=True):
            start = end - anchor_count
            level_mask = (anchor_indices >= start) & (anchor_indices < end)
            if level_mask.any():
                level_indices = image_indices[level_mask] * anchor_count + anchor_indices[level_mask] - start
                deltas[level_mask] = head.forward_anchors(feature, level_indices).float()
        return deltas


def convolve_at_locations(feature: Tensor, convs: list[nn.Conv2d], locations: Tensor) -> Tensor:
    """Applies 3x3 convolutions, with ReLUs between them, where the outputs at `locations` depend on them.

    Args:
        feature: (N, C, H, W).
        convs: The layers, with stride 1 and padding 1.
        locations: (K,) indices into the flattened (N, H, W).

    Returns:
        (K, out_channels) outputs of the last layer.
    """
    batch_size, _, height, width = feature.shape
    required_masks = [torch.zeros(batch_size * height * width).index_fill_(0, locations, 1).view(-1, 1, height, width)]
    for _ in convs[1:]:
        required_masks.insert(0, max_pool2d(required_masks[0], 3, 1, 1))
    dense_count = sum(bool(mask.mean() > _MAX_SPARSE_FRACTION) for mask in required_masks)
    for conv in convs[:dense_count]:
        feature = conv(feature)
        if conv is not convs[-1]:
            feature = feature.relu_()

    # `rows` holds the computed locations, and `row_indices` each location's row, or -1.
    rows = feature.permute(0, 2, 3, 1).flatten(0, 2)
    row_indices = torch.arange(len(rows)).view(batch_size, height, width)
    for conv, mask in zip(convs[dense_count:], required_masks[dense_count:], strict=True):
        coordinates = mask[:, 0].nonzero(as_tuple=True)
        windows = pad(row_indices, (1, 1, 1, 1), value=-1).unfold(1, 3, 1).unfold(2, 3, 1)[coordinates]
        rows = _convolve_windows(rows, windows, conv)
        if conv is not convs[-1]:
            rows = rows.relu()
        row_indices = torch.full_like(row_indices, -1).index_put_(coordinates, torch.arange(len(rows)))
    return rows[row_indices.flatten()[locations]]


def _convolve_windows(rows: Tensor, windows: Tensor, conv: nn.Conv2d) -> Tensor:
    """Applies `conv` to (K, 3, 3) `windows` of indices into (locations, C) `rows`. An index of -1 is zero padding."""
    indices = windows.flatten()
    patches = rows.index_select(0, indices.clamp(min=0)).index_fill_(0, (indices < 0).nonzero()[:, 0], 0)
    weight, bias = fuse_conv_bn(conv, getattr(conv, "norm", None))
    weight = weight.permute(0, 2, 3, 1).flatten(1)
    if len(windows) * weight.numel() < _MIN_ONEDNN_MULTIPLICATIONS:
        return linear(patches.view(len(windows), -1), weight, bias)
    # A 1x1 convolution over a column of patches is oneDNN's fastest matrix product.
    patches = patches.view(1, len(windows), 1, -1).permute(0, 3, 1, 2)
    return conv2d(patches, weight[:, :, None, None], bias)[0, :, :, 0].T
