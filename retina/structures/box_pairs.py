"""Finding the boxes that overlap each other, without the quadratic memory of an IoU matrix."""

from collections.abc import Iterator

import numpy as np

from retina.structures.boxes import box_iou


def iterate_overlapping_pairs(
    boxes: np.ndarray, iou_threshold: float, group_indices: np.ndarray | None = None
) -> Iterator[np.ndarray]:
    """Yields (2, P) index pairs, in chunks and each once, of the boxes whose IoU is above `iou_threshold`.

    Args:
        boxes: (N, 4) xyxy.
        iou_threshold: From 0 to 1.
        group_indices: (N,) integers. If they are given, only the boxes of one group form pairs.
    """
    if len(boxes) < 2:
        return
    boxes = boxes.astype(np.float64)
    left_edges = boxes[:, 0]
    if group_indices is not None:  # the groups are laid out side by side
        left_edges = left_edges + group_indices * (np.ptp(boxes[:, ::2]) + 1)
    order = np.argsort(left_edges, kind="stable")
    left_edges = left_edges[order]
    boxes = boxes[order]
    # A box that starts further to the right covers at most the fraction `iou_threshold` of this one's width.
    max_left_edges = left_edges + (1 - iou_threshold) * (boxes[:, 2] - boxes[:, 0])
    indices = np.arange(len(boxes))
    candidate_counts = np.searchsorted(left_edges, max_left_edges, "right") - indices - 1
    for offset in range(1, candidate_counts.max() + 1):
        indices = indices[candidate_counts[indices] >= offset]
        first_indices = indices[box_iou(boxes[indices], boxes[indices + offset]) > iou_threshold]
        yield order[np.stack([first_indices, first_indices + offset])]
