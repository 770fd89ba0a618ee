"""The user's controls on which detections are reported. They apply after any backend, in NumPy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from retina.runtime.errors import InputError
from retina.structures.box_pairs import iterate_overlapping_pairs
from retina.structures.detections import Detections, get_label
from retina.structures.model_spec import ModelSpec

Threshold = float | Mapping[str, float] | None


@dataclass(frozen=True)
class Controls:
    """The arguments of `Detector.predict` with these names."""

    threshold: Threshold = None
    classes: Sequence[str] | None = None
    nms_iou: float | None = None
    agnostic_nms: bool | None = None
    max_detections: int | None = None


class Selector:
    """Applies `controls` to the detections of a model with `spec`. Raises `InputError` if they are invalid."""

    def __init__(self, spec: ModelSpec, controls: Controls) -> None:
        thresholds = resolve_thresholds(spec, controls.threshold)
        self.thresholds = dict(zip(spec.class_names, thresholds.tolist(), strict=True))
        self.controls = controls
        self.nms_iou = spec.decoding.nms_iou
        if controls.nms_iou is not None:
            self.nms_iou = _check_fraction("nms_iou", controls.nms_iou)
        self.max_detections = controls.max_detections
        if self.max_detections is not None and not (
            isinstance(self.max_detections, Integral) and self.max_detections > 0
        ):
            raise InputError(f"max_detections must be an integer of at least 1, not {self.max_detections!r}.")
        self.selected_labels = _resolve_labels(spec, controls.classes)

        # (classes, classes) bool: whether a box of one class suppresses a box of the other. None if none does.
        self.suppression_matrix: np.ndarray | None = None
        self._cross_class_iou = self.nms_iou
        is_for_evaluation = thresholds.max() <= spec.decoding.min_score
        if controls.agnostic_nms:
            self.suppression_matrix = ~np.eye(len(spec.classes), dtype=bool)
        elif controls.agnostic_nms is None and not is_for_evaluation:
            self.suppression_matrix = _find_exclusive_classes(spec)
            # The training boxes vouch only for the model's own IoU.
            self._cross_class_iou = max(self.nms_iou, spec.decoding.nms_iou)

    def describe_controls(self) -> dict[str, Any]:
        """The controls, other than the threshold, under which the detections differ from those of evaluation."""
        values: dict[str, Any] = {
            "classes": self.selected_labels and [list(self.thresholds)[label] for label in self.selected_labels],
            "nms_iou": self.controls.nms_iou and self.nms_iou,
            "agnostic_nms": None if self.suppression_matrix is None else self.controls.agnostic_nms or "auto",
            "max_detections": self.max_detections and int(self.max_detections),
        }
        return {name: value for name, value in values.items() if value is not None}

    def select_detections(self, detections: Detections) -> Detections:
        """Selects among the `detections` of one image, which are above their thresholds and sorted by score."""
        # NMS comes first, so that an object of another class is not reported under a selected one.
        if self.suppression_matrix is not None:
            detections = apply_nms(detections, self._cross_class_iou, self.suppression_matrix)
        if self.selected_labels is not None:
            detections = detections[np.isin(detections.labels, self.selected_labels)]
        if self.max_detections is not None and len(detections) > self.max_detections:
            detections = replace(detections[: self.max_detections], truncated=True)
        return detections


def resolve_thresholds(spec: ModelSpec, threshold: Threshold) -> np.ndarray:
    """Returns the (classes,) lowest scores to report. A class that `threshold` doesn't cover has the model's."""
    thresholds = np.array([class_info.threshold for class_info in spec.classes], float)
    if isinstance(threshold, Mapping):
        class_names = spec.class_names
        for name, value in threshold.items():
            thresholds[get_label(name, class_names)] = _check_fraction(f"the threshold of {name}", value)
    elif threshold is not None:
        thresholds[:] = _check_fraction("the threshold", threshold)
    return thresholds


def apply_nms(detections: Detections, iou_threshold: float, suppression_matrix: np.ndarray | None = None) -> Detections:
    """Greedy NMS. The result is sorted by score.

    Args:
        detections: Those of one image.
        iou_threshold: A box is suppressed if a kept box with a higher score overlaps it by more than this.
        suppression_matrix: (classes, classes) bool: the pairs of labels between which boxes suppress each other. By
            default, each class suppresses only itself.
    """
    detections = detections.sort_by_score()
    labels = detections.labels
    chunks = [np.empty((2, 0), int)]
    for pairs in iterate_overlapping_pairs(
        detections.boxes, iou_threshold, labels if suppression_matrix is None else None
    ):
        chunks.append(pairs if suppression_matrix is None else pairs[:, suppression_matrix[*labels[pairs]]])
    stronger_indices, weaker_indices = np.sort(np.hstack(chunks), axis=0)
    order = np.argsort(stronger_indices)
    is_kept = [True] * len(detections)
    for stronger_index, weaker_index in zip(
        stronger_indices[order].tolist(), weaker_indices[order].tolist(), strict=True
    ):
        if is_kept[stronger_index]:
            is_kept[weaker_index] = False
    return detections[np.array(is_kept, bool)]


def _find_exclusive_classes(spec: ModelSpec) -> np.ndarray | None:
    if spec.overlapping_classes is None:
        return None
    labels_by_name = {name: label for label, name in enumerate(spec.class_names)}
    is_exclusive = ~np.eye(len(spec.classes), dtype=bool)
    for names in spec.overlapping_classes:
        label1, label2 = (labels_by_name[name] for name in names)
        is_exclusive[label1, label2] = False
        is_exclusive[label2, label1] = False
    return is_exclusive if is_exclusive.any() else None


def _resolve_labels(spec: ModelSpec, classes: Sequence[str] | None) -> list[int] | None:
    if classes is None:
        return None
    class_names = spec.class_names
    labels = sorted({get_label(name, class_names) for name in ([classes] if isinstance(classes, str) else classes)})
    if not labels:
        raise InputError("classes is empty, so nothing would be reported. Leave it out to report every class.")
    return labels


def _check_fraction(description: str, value: object) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise InputError(f"{description} must be from 0 to 1, not {value!r}.")
    return float(value)
