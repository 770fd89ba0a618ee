"""Comparing the detections of two computations of one model, such as a fast path and the plain code."""

from typing import NamedTuple

import numpy as np

from retina.structures.boxes import box_iou
from retina.structures.detections import Detections

_MAX_COORDINATE_ERROR = 0.1  # in pixels; it also matches boxes that clipping leaves without area, and so without an IoU


class Tolerance(NamedTuple):
    """When two detections match, and the fraction of the detections that must."""

    min_iou: float
    max_score_difference: float
    min_agreement: float


def match_detections(expected: Detections, actual: Detections, tolerance: Tolerance) -> np.ndarray:
    """Returns whether each of `expected` is among `actual`, which are from the same image."""
    is_same_class = expected.labels[:, None] == actual.labels
    is_same_score = np.abs(expected.scores[:, None] - actual.scores) <= tolerance.max_score_difference
    is_same_box = box_iou(expected.boxes[:, None], actual.boxes) >= tolerance.min_iou
    is_same_box |= np.abs(expected.boxes[:, None] - actual.boxes).max(2) < _MAX_COORDINATE_ERROR
    return (is_same_class & is_same_score & is_same_box).any(1)
