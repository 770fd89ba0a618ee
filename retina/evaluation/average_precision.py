"""COCO's 101-point interpolated average precision."""

import numpy as np

_RECALL_THRESHOLDS = np.linspace(0, 1, 101)


def interpolate_precision(precision: np.ndarray) -> np.ndarray:
    """Replaces each value along the first axis by the maximum from there to the end."""
    return np.maximum.accumulate(precision[::-1], axis=0)[::-1]


def integrate_precision(
    true_positive_counts: np.ndarray, detection_counts: np.ndarray, gt_counts: np.ndarray | int
) -> np.ndarray:
    """Computes AP from the cumulative counts at P detections, which include every true positive, by descending score.

    Args:
        true_positive_counts: (P, ...) true positives up to and including each.
        detection_counts: (P, ...) true and false positives up to and including each.
        gt_counts: (...) ground-truth boxes.

    Returns:
        (...) AP, or NaN where there is no ground truth.
    """
    precision = interpolate_precision(true_positive_counts / np.maximum(detection_counts, 1))
    recall = true_positive_counts / np.maximum(gt_counts, 1)
    # Recall is sorted along the first axis, and searchsorted is faster on sorted keys.
    reached_threshold_counts = np.searchsorted(_RECALL_THRESHOLDS, recall.T, "right").T
    total = (precision * np.diff(reached_threshold_counts, axis=0, prepend=0)).sum(0)
    return np.where(gt_counts, total / len(_RECALL_THRESHOLDS), np.nan)


def compute_average_precision(is_true_positive: np.ndarray, gt_count: int) -> float:
    """The AP of one class's true and false positives, given in the order of descending score."""
    detection_counts = np.flatnonzero(is_true_positive) + 1
    return float(integrate_precision(np.arange(1, len(detection_counts) + 1), detection_counts, gt_count))
