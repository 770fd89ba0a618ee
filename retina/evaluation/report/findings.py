"""The numbers of the report."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from retina.evaluation.average_precision import interpolate_precision
from retina.evaluation.bootstrap import Interval, bootstrap_average_precision, sample_bootstrap_counts
from retina.evaluation.error_analysis import (
    DetectionErrors,
    classify_errors,
    compute_confusion_matrix,
    compute_error_costs,
)
from retina.evaluation.evaluator import Evaluation
from retina.evaluation.label_errors import LabelError, find_label_errors
from retina.evaluation.matches import AREA_RANGES, Matches
from retina.evaluation.metrics import Metrics
from retina.evaluation.thresholds import ThresholdTarget, compute_precision_recall, fit_thresholds

_MAX_CURVE_POINTS = 100


@dataclass(frozen=True)
class ClassFindings:
    label: int
    name: str
    gt_count: int
    training_box_count: int | None
    frequency: str | None
    ap: float | None
    ap50: float | None
    interval: Interval
    threshold: float
    precision: float | None  # at the threshold
    recall: float | None
    curve: list[tuple[float, float]]  # recall and precision at IoU 0.5


@dataclass(frozen=True)
class Findings:
    metrics: Metrics
    matches: Matches
    errors: DetectionErrors
    label_errors: list[LabelError]
    interval: Interval
    classes: list[ClassFindings]
    error_costs: dict[str, float]  # see `compute_error_costs`
    confusion_matrix: np.ndarray  # see `compute_confusion_matrix`
    gt_counts_by_area: dict[str, int]  # for each of `AREA_RANGES`

    @property
    def class_confusions(self) -> np.ndarray:
        """The confusion matrix without its diagonal and the background."""
        counts = self.confusion_matrix[:-1, :-1].copy()
        np.fill_diagonal(counts, 0)
        return counts


def compute_findings(evaluation: Evaluation, thresholds: Mapping[str, float]) -> Findings:
    """Analyzes an evaluation that has ground truth.

    Args:
        evaluation: The predictions and their ground truth.
        thresholds: By the dataset's class names. A class without one gets the threshold with the best F1.
    """
    matches = evaluation.matches
    bootstrap = bootstrap_average_precision(matches, sample_bootstrap_counts(matches.dataset))
    best_f1_thresholds = fit_thresholds(matches, ThresholdTarget())
    training_boxes = evaluation.class_mapping.training_boxes
    classes = []
    for label, (name, class_metrics) in enumerate(evaluation.metrics["per_class"].items()):
        scores, is_true_positive = matches.rank_detections(label)
        gt_count = class_metrics["boxes"]
        threshold = thresholds.get(name, best_f1_thresholds[name].threshold)
        precision, recall = compute_precision_recall(scores, is_true_positive, gt_count, threshold)
        class_findings = ClassFindings(
            label=label,
            name=name,
            gt_count=gt_count,
            training_box_count=training_boxes.get(name, 0) if training_boxes else None,
            frequency=class_metrics.get("frequency"),
            ap=class_metrics["AP"],
            ap50=class_metrics["AP50"],
            interval=bootstrap.per_class[name].compute_interval() if name in bootstrap.per_class else None,
            threshold=threshold,
            precision=precision,
            recall=recall,
            curve=_sample_precision_recall_curve(is_true_positive, gt_count),
        )
        classes.append(class_findings)

    errors = classify_errors(matches)
    return Findings(
        metrics=evaluation.metrics,
        matches=matches,
        errors=errors,
        label_errors=find_label_errors(matches),
        interval=bootstrap.overall.compute_interval(),
        classes=classes,
        error_costs=compute_error_costs(matches, errors),
        confusion_matrix=compute_confusion_matrix(matches, np.array([entry.threshold for entry in classes])),
        gt_counts_by_area=dict(zip(AREA_RANGES, matches.is_counted_gt.sum(1).tolist(), strict=True)),
    )


def _sample_precision_recall_curve(is_true_positive: np.ndarray, gt_count: int) -> list[tuple[float, float]]:
    detection_counts = np.flatnonzero(is_true_positive) + 1
    if not len(detection_counts):
        return []
    true_positive_counts = np.arange(1, len(detection_counts) + 1)
    precision = interpolate_precision(true_positive_counts / detection_counts)
    recall = true_positive_counts / gt_count
    indices = np.unique(np.linspace(0, len(recall) - 1, _MAX_CURVE_POINTS).astype(int))
    return list(zip(recall[indices].tolist(), precision[indices].tolist(), strict=True))
