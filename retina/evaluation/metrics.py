"""COCO's twelve summary metrics, and AP by class and by class frequency."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from retina.data.annotations.dataset import DetectionDataset
from retina.data.annotations.frequency import FREQUENCY_GROUPS, assign_frequency_groups
from retina.evaluation.average_precision import integrate_precision
from retina.evaluation.matches import (
    AREA_RANGES,
    COCO_MAX_DETECTIONS,
    IOU_THRESHOLDS,
    Matches,
    get_max_detections,
    is_federated,
    match_predictions,
)
from retina.evaluation.predictions import DatasetPredictions
from retina.evaluation.reference import run_pycocotools
from retina.runtime.errors import InputError

Metrics = dict[str, Any]
SUMMARY_METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
FREQUENCY_METRICS = dict(zip(FREQUENCY_GROUPS, ("APr", "APc", "APf"), strict=True))
MAX_BOXES_PER_IMAGE = 30_000
_MIN_PLAUSIBLE_AP50 = 0.005
_IOU_50 = 0  # indices into IOU_THRESHOLDS
_IOU_75 = 5


def check_evaluation_limits(dataset: DetectionDataset) -> None:
    """Raises `InputError` if an image has more than `MAX_BOXES_PER_IMAGE` ground-truth boxes."""
    if dataset.count_max_boxes() > MAX_BOXES_PER_IMAGE:
        file_name = dataset.file_names[dataset.count_boxes_by_image().argmax()]
        raise InputError(
            f"{dataset.source}: {file_name} has over {MAX_BOXES_PER_IMAGE:,} boxes, the limit for evaluation. "
            "Split it into tiles."
        )


def evaluate_coco(dataset: DetectionDataset, predictions: DatasetPredictions) -> Metrics:
    """Runs `match_predictions` and `compute_metrics`."""
    return compute_metrics(match_predictions(dataset, predictions))


def compute_metrics(
    matches: Matches, training_boxes: Mapping[str, int] | None = None, reference: bool = False
) -> Metrics:
    """Computes the numbers of `metrics.json`. A metric without ground truth is None.

    Args:
        matches: The output of `match_predictions`.
        training_boxes: Box counts by class name, which divide the classes into rare, common and frequent ones.
        reference: Whether pycocotools computes AP and AR, from the detections of `matches`.
    """
    dataset = matches.dataset
    ap, recall = run_pycocotools(dataset, matches.predictions) if reference else _accumulate(matches)
    all_areas_ap, small_ap, medium_ap, large_ap = ap
    summary_values = [all_areas_ap, all_areas_ap[_IOU_50], all_areas_ap[_IOU_75], small_ap, medium_ap, large_ap]
    summary_values += [*recall[:, 0], *recall[-1, 1:]]
    metrics: Metrics = dict(zip(SUMMARY_METRICS, map(_average_defined, summary_values), strict=True))

    training_boxes = training_boxes or {}
    groups = assign_frequency_groups(np.array(list(training_boxes.values()), int))
    groups_by_name = dict(zip(training_boxes, groups, strict=True))
    metrics["per_class"] = {}
    for label, (name, gt_count) in enumerate(zip(dataset.class_names, dataset.count_boxes_by_class(), strict=True)):
        class_metrics: Metrics = {
            "AP": _average_defined(all_areas_ap[:, label]),
            "AP50": _average_defined(all_areas_ap[[_IOU_50], label]),
            "boxes": int(gt_count),
        }
        if not gt_count:
            class_metrics["false_alarms"] = len(matches.rank_detections(label)[0])
        if groups_by_name:
            class_metrics["frequency"] = groups_by_name.get(name)
        metrics["per_class"][name] = class_metrics
    for group, key in FREQUENCY_METRICS.items():
        is_in_group = np.array([groups_by_name.get(name) == group for name in dataset.class_names], bool)
        metrics[key] = _average_defined(all_areas_ap[:, is_in_group])

    metrics["images"] = len(dataset)
    metrics["detections"] = matches.submitted_count
    metrics["max_detections"] = get_max_detections(dataset)
    metrics["protocol"] = "LVIS" if is_federated(dataset) else "COCO"
    return metrics


def list_metric_notes(metrics: Metrics) -> list[str]:
    """The sentences that a reader needs to interpret `metrics`."""
    notes = []
    max_detections = metrics["max_detections"]
    if metrics.get("protocol") == "LVIS":
        notes.append(
            f"LVIS's rules apply: {max_detections} detections count in each image, and a false positive counts only "
            "where its class is exhaustively annotated."
        )
    elif max_detections > COCO_MAX_DETECTIONS:
        notes.append(f"An image has {max_detections} boxes, so that many detections count, not COCO's 100.")
    if not metrics["detections"]:
        notes.append("There are no detections at all: the model may need longer training, or another input size.")
    elif metrics["AP50"] is not None and metrics["AP50"] < _MIN_PLAUSIBLE_AP50:
        notes.append("Almost no detection is correct: the model may be untrained, or they may be for other images.")
    return notes


def _accumulate(matches: Matches) -> tuple[np.ndarray, np.ndarray]:
    """AP of shape (A, T, classes), and recall of shape (3, A, T, classes) for 1, 10 and all detections."""
    dataset = matches.dataset
    class_count = len(dataset.class_names)
    ap = np.full((len(AREA_RANGES), len(IOU_THRESHOLDS), class_count), np.nan)
    recall = np.full((3, *ap.shape), np.nan)
    for area_index, is_counted_gt in enumerate(matches.is_counted_gt):
        gt_counts = np.bincount(dataset.labels[is_counted_gt], minlength=class_count)
        for label in np.flatnonzero(gt_counts).tolist():
            class_slice = matches.get_class_slice(label)
            gt_count = gt_counts[label]
            is_true_positive = matches.is_true_positive[area_index, :, class_slice]
            is_counted = ~matches.is_ignored[area_index, :, class_slice]
            # Precision peaks at true positives, so only the detections that are one at some threshold matter.
            columns = np.flatnonzero(is_true_positive.any(0))
            detection_counts = is_counted.cumsum(1, dtype=np.int32)[:, columns]
            is_true_positive = is_true_positive[:, columns]
            ap[area_index, :, label] = integrate_precision(is_true_positive.cumsum(1).T, detection_counts.T, gt_count)
            ranks = matches.ranks[class_slice][columns]
            for limit_index, limit in enumerate((1, 10, np.inf)):
                recall[limit_index, area_index, :, label] = is_true_positive[:, ranks < limit].sum(1) / gt_count
    return ap, recall


def _average_defined(values: np.ndarray) -> float | None:
    defined_values = values[~np.isnan(values)]
    return float(defined_values.mean()) if defined_values.size else None
