"""Operations on boxes as (..., 4) float32 tensors of x1, y1, x2, y2 in pixels."""

import torch
from torch import Tensor

from retina.structures.boxes import compute_intersection_and_union


def split_center_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the (..., 2) centers and the (..., 2) widths and heights of `boxes`."""
    size = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + 0.5 * size, size


def compute_iou_and_giou(boxes1: Tensor, boxes2: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the IoU and generalized IoU of boxes that broadcast. One box of each pair must have an area."""
    intersection, union = compute_intersection_and_union(boxes1, boxes2)
    hull_size = torch.maximum(boxes1[..., 2:], boxes2[..., 2:]) - torch.minimum(boxes1[..., :2], boxes2[..., :2])
    hull_area = hull_size[..., 0] * hull_size[..., 1]
    iou = intersection / union
    return iou, iou - (hull_area - union) / hull_area


def gather_rows(table: Tensor, indices: Tensor) -> Tensor:
    """Selects the rows at (N, K) `indices` from each image's part of an (N, rows, C) `table`. Returns (N, K, C)."""
    return table.gather(1, indices[..., None].expand(-1, -1, table.shape[2]))
