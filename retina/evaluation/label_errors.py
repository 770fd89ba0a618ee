"""Probable errors in the ground truth: confident detections that contradict it."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from retina.evaluation.error_analysis import FOREGROUND_IOU
from retina.evaluation.grouping import select_best_by_group
from retina.evaluation.matches import Matches

_MIN_CONFIDENCE = 0.7
_MAX_UNANNOTATED_IOU = 0.35  # above this IoU with some box, a detection may just be poorly localized
_MIN_CLASS_MARGIN = 0.25  # by which the detected class must be more probable than the annotated one
_MIN_CLASS_PROBABILITY = 0.02


@dataclass(frozen=True)
class LabelError:
    kind: Literal["missing box", "wrong class"]
    detection_index: int  # into `Matches.predictions`
    gt_index: int  # the box with the wrong class, or -1
    confidence: float


def find_label_errors(matches: Matches) -> list[LabelError]:
    """Lists missing boxes and wrong classes, the most probable first."""
    probabilities = _calibrate_scores(matches)
    label_errors = [*_find_wrong_classes(matches, probabilities), *_find_missing_boxes(matches, probabilities)]
    scores = matches.predictions.scores
    return sorted(label_errors, key=lambda error: (-error.confidence, -scores[error.detection_index]))


def _calibrate_scores(matches: Matches) -> np.ndarray:
    """Estimates the probability that each detection is correct, since equal scores mean less for some classes."""
    from scipy.optimize import isotonic_regression  # slow to import

    is_correct = ~matches.is_false_positive
    probabilities = np.zeros(len(is_correct))
    for label in np.unique(matches.predictions.labels):
        class_slice = matches.get_class_slice(label)
        probabilities[class_slice] = isotonic_regression(is_correct[class_slice].astype(float), increasing=False).x
    # With few detections the regression has coarse steps, so the raw score keeps some weight.
    return 0.8 * probabilities + 0.2 * np.clip(1.3 * matches.predictions.scores, 0, 1)


def _find_missing_boxes(matches: Matches, probabilities: np.ndarray) -> list[LabelError]:
    overlaps = matches.overlaps
    is_missing_box = matches.is_false_positive & (probabilities >= _MIN_CONFIDENCE)
    is_missing_box[overlaps.detection_indices[overlaps.ious >= _MAX_UNANNOTATED_IOU]] = False
    indices = np.flatnonzero(is_missing_box).tolist()
    return [LabelError("missing box", index, -1, probabilities[index]) for index in indices]


def _find_wrong_classes(matches: Matches, probabilities: np.ndarray) -> list[LabelError]:
    dataset = matches.dataset
    gt_count = len(dataset.labels)
    overlaps = matches.overlaps[matches.overlaps.ious >= FOREGROUND_IOU]
    is_same_class = matches.predictions.labels[overlaps.detection_indices] == dataset.labels[overlaps.gt_indices]
    agreeing = overlaps[is_same_class]
    annotated_class_probabilities = np.full(gt_count, _MIN_CLASS_PROBABILITY)
    np.maximum.at(annotated_class_probabilities, agreeing.gt_indices, probabilities[agreeing.detection_indices])

    is_unexplained = matches.is_false_positive
    is_unexplained[agreeing.detection_indices] = False
    conflicting = overlaps[is_unexplained[overlaps.detection_indices] & ~dataset.is_crowd[overlaps.gt_indices]]
    best_detection_indices = select_best_by_group(
        conflicting.gt_indices, conflicting.detection_indices, probabilities[conflicting.detection_indices], gt_count
    )

    label_errors = []
    for gt_index in np.flatnonzero(best_detection_indices >= 0).tolist():
        detection_index = best_detection_indices[gt_index]
        detected_probability = probabilities[detection_index]
        annotated_probability = annotated_class_probabilities[gt_index]
        # The odds of two independent observations multiply: another class fits, and the annotated one does not.
        wrong_likelihood = detected_probability * (1 - annotated_probability)
        correct_likelihood = (1 - detected_probability) * annotated_probability
        confidence = wrong_likelihood / (wrong_likelihood + correct_likelihood + 1e-9)
        if confidence >= _MIN_CONFIDENCE and detected_probability > annotated_probability + _MIN_CLASS_MARGIN:
            label_errors.append(LabelError("wrong class", detection_index, gt_index, confidence))
    return label_errors
