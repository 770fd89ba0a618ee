"""Per-class score thresholds, fitted to ground truth at an IoU of 0.5."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from retina.config.schema import UNFITTED_THRESHOLD
from retina.evaluation.matches import Matches

MIN_BOXES = 15  # a class with fewer takes the threshold that is fitted to all classes together


class ThresholdTarget(NamedTuple):
    """What a threshold must achieve. With neither field set, it maximizes F1."""

    min_precision: float | None = None
    min_recall: float | None = None


@dataclass(frozen=True)
class ClassThreshold:
    threshold: float
    boxes: int  # the count of ground-truth boxes
    precision: float | None  # at the threshold, on the images that it was fitted to
    recall: float | None
    is_common: bool  # whether it was fitted to all classes together
    meets_goal: bool  # whether it achieves the `ThresholdTarget`


def fit_thresholds(matches: Matches, target: ThresholdTarget, min_score: float = 0.0) -> dict[str, ClassThreshold]:
    """Fits a threshold for each class of `matches.dataset`.

    Args:
        matches: The output of `match_predictions`.
        target: What each threshold must achieve. An unreachable value is replaced by the nearest reachable one.
        min_score: The lowest score that the detector reports.
    """
    gt_counts = matches.dataset.count_boxes_by_class().tolist()
    common_threshold = _fit_threshold(*matches.rank_detections(), sum(gt_counts), target, min_score)
    if common_threshold is None:
        common_threshold = UNFITTED_THRESHOLD
    class_thresholds = {}
    for label, (name, gt_count) in enumerate(zip(matches.dataset.class_names, gt_counts, strict=True)):
        scores, is_true_positive = matches.rank_detections(label)
        fitted = None
        if gt_count >= MIN_BOXES:
            fitted = _fit_threshold(scores, is_true_positive, gt_count, target, min_score)
        threshold = common_threshold if fitted is None else fitted
        precision, recall = compute_precision_recall(scores, is_true_positive, gt_count, threshold)
        meets_precision = (precision or 0) >= (target.min_precision or 0)
        meets_recall = (recall or 0) >= (target.min_recall or 0)
        meets_target = not gt_count or (meets_precision and meets_recall)
        class_thresholds[name] = ClassThreshold(threshold, gt_count, precision, recall, fitted is None, meets_target)
    return class_thresholds


def compute_precision_recall(
    scores: np.ndarray, is_true_positive: np.ndarray, gt_count: int, threshold: float
) -> tuple[float | None, float | None]:
    """Precision and recall of the detections at or above `threshold`; None where the denominator is 0."""
    reported = is_true_positive[scores >= threshold]
    precision = float(reported.mean()) if len(reported) else None
    recall = int(reported.sum()) / gt_count if gt_count else None
    return precision, recall


def format_unmet_targets(class_thresholds: Mapping[str, ClassThreshold]) -> str | None:
    """A warning that lists the classes that miss their target, or None if there are none."""
    descriptions = [
        f"{name} (precision {fitted.precision or 0:.2f}, recall {fitted.recall or 0:.2f})"
        for name, fitted in class_thresholds.items()
        if not fitted.meets_goal
    ]
    if not descriptions:
        return None
    return f"these classes miss the target at their thresholds: {', '.join(descriptions)}."


def _fit_threshold(
    scores: np.ndarray, is_true_positive: np.ndarray, gt_count: int, target: ThresholdTarget, min_score: float
) -> float | None:
    if not is_true_positive.any():
        return None
    # A threshold cannot separate equal scores, so only the last of each is a candidate.
    cut_indices = np.flatnonzero(np.concatenate((scores[:-1] > scores[1:], [True])))
    detection_counts = cut_indices + 1
    true_positive_counts = is_true_positive.cumsum()[cut_indices]
    precision = true_positive_counts / detection_counts
    recall = true_positive_counts / gt_count
    if target.min_precision:
        is_feasible = precision >= min(target.min_precision, precision.max())
        objective_values = np.where(is_feasible, recall, -1)
    elif target.min_recall:
        is_feasible = recall >= min(target.min_recall, recall.max())
        objective_values = np.where(is_feasible, precision + 1e-9 * recall, -1)  # recall breaks ties
    else:
        objective_values = 2 * true_positive_counts / (detection_counts + gt_count)
    best_index = cut_indices[objective_values.argmax()]
    # The midpoint between two scores leaves a margin on both sides.
    next_scores = np.concatenate((scores[1:], [min(min_score, scores[-1])]))
    return float(scores[best_index] + next_scores[best_index]) / 2
