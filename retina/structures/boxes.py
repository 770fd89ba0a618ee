"""Box geometry for NumPy arrays and tensors alike, without importing torch. Boxes are (..., 4) x1, y1, x2, y2."""

import sys
from typing import Any

import numpy as np

Array = Any  # a NumPy array or a tensor


def get_array_module(array: Array) -> Any:
    """Returns `numpy` or `torch`, whichever `array` belongs to."""
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def box_area(boxes: Array) -> Array:
    """Returns the (...) areas of (..., 4) `boxes`."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def compute_intersection_and_union(boxes1: Array, boxes2: Array) -> tuple[Array, Array]:
    """Returns the areas of the intersection and the union of boxes that broadcast against each other."""
    xp = get_array_module(boxes1)
    width = xp.minimum(boxes1[..., 2], boxes2[..., 2]) - xp.maximum(boxes1[..., 0], boxes2[..., 0])
    height = xp.minimum(boxes1[..., 3], boxes2[..., 3]) - xp.maximum(boxes1[..., 1], boxes2[..., 1])
    intersection = width.clip(min=0) * height.clip(min=0)
    return intersection, box_area(boxes1) + box_area(boxes2) - intersection


def box_iou(boxes1: Array, boxes2: Array) -> Array:
    """Returns the IoU of boxes that broadcast against each other; 0 where one has no area.

    Unlike torchvision's, it is elementwise: `box_iou(boxes1[:, None], boxes2)` gives the pairwise matrix.
    """
    intersection, union = compute_intersection_and_union(boxes1, boxes2)
    return intersection / union.clip(min=1e-12)


def xywh_to_xyxy(boxes: np.ndarray) -> np.ndarray:
    """Converts (N, 4) `boxes` from x, y, width, height to x1, y1, x2, y2."""
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
