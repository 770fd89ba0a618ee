"""The type of each false positive, the AP that each type costs, and the confusion matrix. All at an IoU of 0.5."""

from dataclasses import dataclass

import numpy as np

from retina.evaluation.average_precision import compute_average_precision
from retina.evaluation.grouping import select_best_by_group
from retina.evaluation.matches import IOU_THRESHOLDS, Matches

FOREGROUND_IOU = IOU_THRESHOLDS[0]
# The types of TIDE (Bolya et al., 2020). "both" is a wrong class together with poor localization.
FALSE_POSITIVE_TYPES = ("classification", "localization", "both", "duplicate", "background")


@dataclass(frozen=True)
class DetectionErrors:
    """For the N detections of a `Matches`."""

    types: np.ndarray  # (N,): one of `FALSE_POSITIVE_TYPES`, or "" if the detection is no false positive
    gt_indices: np.ndarray  # (N,): the ground-truth box that determines the type, or -1


def classify_errors(matches: Matches) -> DetectionErrors:
    """Gives each false positive the first type that applies, in TIDE's order."""
    dataset = matches.dataset
    detection_count = len(matches.predictions)
    overlaps = matches.overlaps
    overlaps = overlaps[matches.is_false_positive[overlaps.detection_indices] & ~dataset.is_crowd[overlaps.gt_indices]]
    is_same_class = matches.predictions.labels[overlaps.detection_indices] == dataset.labels[overlaps.gt_indices]
    is_foreground = overlaps.ious >= FOREGROUND_IOU
    is_on_matched_box = np.isin(overlaps.detection_indices, overlaps.detection_indices[is_same_class & is_foreground])
    pair_masks = {
        "localization": is_same_class & ~is_on_matched_box,
        "classification": ~is_same_class & is_foreground,
        "duplicate": is_same_class & is_foreground,
        "both": ~is_same_class,
    }

    types = np.where(matches.is_false_positive, "background", "").astype(object)
    gt_indices = np.full(detection_count, -1)
    for error_type, pair_mask in pair_masks.items():
        pairs = overlaps[pair_mask]
        best_gt_indices = select_best_by_group(pairs.detection_indices, pairs.gt_indices, pairs.ious, detection_count)
        applies = (best_gt_indices >= 0) & (gt_indices < 0)
        types[applies] = error_type
        gt_indices[applies] = best_gt_indices[applies]
    return DetectionErrors(types, gt_indices)


def compute_error_costs(matches: Matches, errors: DetectionErrors) -> dict[str, float]:
    """The AP50 that correcting each type of error alone would gain: `FALSE_POSITIVE_TYPES`, and "missed"."""
    dataset = matches.dataset
    predictions = matches.predictions
    is_true_positive = matches.is_true_positive[0, 0]
    is_counted = ~matches.is_ignored[0, 0]
    is_counted_gt = matches.is_counted_gt[0]
    is_false_negative = is_counted_gt.copy()
    is_false_negative[matches.matched_gt_indices[is_true_positive]] = False

    # Of the classification and localization errors on one false negative, the best becomes its true positive.
    error_indices = np.flatnonzero((errors.types == "classification") | (errors.types == "localization"))
    best_error_indices = select_best_by_group(
        errors.gt_indices[error_indices], error_indices, predictions.scores[error_indices], len(dataset.labels)
    )
    is_correctable = np.zeros(len(predictions), bool)
    is_correctable[best_error_indices[is_false_negative & (best_error_indices >= 0)]] = True
    is_missed = is_false_negative & (best_error_indices < 0)

    def compute_ap50(is_removed: np.ndarray, is_corrected: np.ndarray, gt_mask: np.ndarray) -> float:
        labels = predictions.labels.copy()
        labels[is_corrected] = dataset.labels[errors.gt_indices[is_corrected]]
        indices = np.flatnonzero(is_corrected | (is_counted & ~is_removed))
        indices = indices[np.lexsort((-predictions.scores[indices], labels[indices]))]
        gt_counts = np.bincount(dataset.labels[gt_mask], minlength=len(dataset.class_names))
        class_boundaries = np.searchsorted(labels[indices], np.arange(1, len(gt_counts)))
        outcomes_by_class = np.split((is_true_positive | is_corrected)[indices], class_boundaries)
        evaluated_labels = np.unique(dataset.labels[is_counted_gt]).tolist()
        class_ap = [compute_average_precision(outcomes_by_class[label], gt_counts[label]) for label in evaluated_labels]
        return float(np.nan_to_num(class_ap).mean())  # a class whose boxes were all missed stays at 0

    no_detections = np.zeros(len(predictions), bool)
    corrected_ap = {}
    for error_type in FALSE_POSITIVE_TYPES:
        is_of_type = errors.types == error_type
        corrected_ap[error_type] = compute_ap50(is_of_type, is_of_type & is_correctable, is_counted_gt)
    corrected_ap["missed"] = compute_ap50(no_detections, no_detections, is_counted_gt & ~is_missed)
    baseline_ap = compute_ap50(no_detections, no_detections, is_counted_gt)
    return {error_type: max(ap - baseline_ap, 0.0) for error_type, ap in corrected_ap.items()}


def compute_confusion_matrix(matches: Matches, thresholds: np.ndarray) -> np.ndarray:
    """Counts the outcomes of the detections at or above their class's threshold.

    The diagonal holds the true positives of `matches`, so it gives each class's recall over the row's sum, and its
    precision over the column's. Only what remains is paired across classes.

    Args:
        matches: The output of `match_predictions`.
        thresholds: (classes,) the lowest reported score.

    Returns:
        (classes + 1, classes + 1) counts. Rows are ground truth and columns detections; the last of each is background.
    """
    dataset = matches.dataset
    predictions = matches.predictions
    is_reported = (predictions.scores >= thresholds[predictions.labels]) & ~matches.is_ignored[0, 0]
    gt_indices = np.where(is_reported, matches.matched_gt_indices, -1)
    is_unpaired_gt = matches.is_counted_gt[0].copy()
    is_unpaired_gt[gt_indices[gt_indices >= 0]] = False

    overlaps = matches.overlaps
    is_other_class = predictions.labels[overlaps.detection_indices] != dataset.labels[overlaps.gt_indices]
    is_open_detection = (is_reported & (gt_indices < 0))[overlaps.detection_indices]
    pairs = overlaps[is_other_class & is_open_detection & (overlaps.ious >= FOREGROUND_IOU)]
    pairs = pairs[np.lexsort((-pairs.ious, -predictions.scores[pairs.detection_indices]))]
    for detection_index, gt_index in zip(pairs.detection_indices.tolist(), pairs.gt_indices.tolist(), strict=True):
        if gt_indices[detection_index] < 0 and is_unpaired_gt[gt_index]:
            gt_indices[detection_index] = gt_index
            is_unpaired_gt[gt_index] = False

    background = len(dataset.class_names)
    gt_labels = np.concatenate((dataset.labels, [background]))  # so that the index -1 selects the background
    matrix = np.zeros((background + 1, background + 1), int)
    np.add.at(matrix, (gt_labels[gt_indices[is_reported]], predictions.labels[is_reported]), 1)
    np.add.at(matrix, (dataset.labels[is_unpaired_gt], background), 1)
    return matrix
