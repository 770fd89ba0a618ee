"""The report's galleries: the worst false negatives and false positives, and the probable label errors."""

import os
from dataclasses import dataclass
from pathlib import PureWindowsPath

import numpy as np

from retina.evaluation.grouping import rank_within_groups, select_best_by_group
from retina.evaluation.report.findings import Findings

# These limits bound the size of the page.
_MAX_LABEL_ERRORS = 120
_MAX_ITEMS = 480  # in each of the other galleries
_MAX_ITEMS_PER_CLASS = 48
_CONTEXT_FACTOR = 1.7  # a crop's side over its box's long side
_MIN_CROP_SIDE = 64
_FALSE_POSITIVE_NOTES = {
    "classification": "ground truth: {gt_name}",
    "localization": "poorly localized",
    "both": "poorly localized; ground truth: {gt_name}",
    "duplicate": "duplicate",
    "background": "background",
}


@dataclass
class GalleryItem:
    image_index: int
    file_name: str
    label: int
    title: str
    note: str
    score: float  # of the detection; for a false negative, of its true positive, or 0
    gt_box: np.ndarray | None  # x1, y1, x2, y2 in pixels
    detection_box: np.ndarray | None
    crop_window: tuple[float, float, float]  # left, top and side in pixels
    crop_jpeg: str = ""  # in Base64; empty if the image is unreadable

    def to_crop_percent(self, box: np.ndarray) -> list[float]:
        """Converts x1, y1, x2, y2 in the image to x, y, width, height in percent of the crop."""
        left, top, side = self.crop_window
        box_in_crop = np.array([box[0] - left, box[1] - top, box[2] - box[0], box[3] - box[1]])
        return (100 / side * box_in_crop).round(1).tolist()


def build_galleries(findings: Findings) -> dict[str, list[GalleryItem]]:
    """The items of each gallery by its element id, the worst first, and still without their crops."""
    builder = _GalleryBuilder(findings)
    return {
        "false-negatives": builder.list_false_negatives(),
        "false-positives": builder.list_false_positives(),
        "label-errors": builder.list_label_errors(),
    }


def make_names_relative(file_names: list[str]) -> list[str]:
    """Removes the common directory from the names that are absolute or lead out of the annotations' directory."""
    paths = {name: PureWindowsPath(name) for name in file_names}  # it accepts both separators
    external_paths = {name: path for name, path in paths.items() if path.anchor or ".." in path.parts or ":" in name}
    common_depth = len(os.path.commonprefix([path.parts[:-1] for path in external_paths.values()]))
    # Without a common directory, the remainder could still be an absolute path.
    relative_names = {name: "/".join(path.parts[max(common_depth, 1) :][-2:]) for name, path in external_paths.items()}
    return [relative_names.get(name) or name for name in file_names]


class _GalleryBuilder:
    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self.dataset = findings.matches.dataset
        self.predictions = findings.matches.predictions
        self.gt_boxes = self.dataset.get_boxes_xyxy()
        self.detection_boxes = self.predictions.get_boxes_xyxy()
        self.file_names = make_names_relative(self.dataset.file_names.tolist())

    def list_false_negatives(self) -> list[GalleryItem]:
        """Includes the boxes with low-scoring true positives, which become false negatives at a higher threshold."""
        matches = self.findings.matches
        overlaps = matches.overlaps
        gt_count = len(self.gt_boxes)
        priorities = self.predictions.scores[overlaps.detection_indices] * overlaps.ious**2
        detection_indices = select_best_by_group(overlaps.gt_indices, overlaps.detection_indices, priorities, gt_count)
        true_positive_indices = np.flatnonzero(matches.matched_gt_indices >= 0)
        matched_gt_indices = matches.matched_gt_indices[true_positive_indices]
        detection_indices[matched_gt_indices] = true_positive_indices
        matched_scores = np.zeros(gt_count)
        matched_scores[matched_gt_indices] = self.predictions.scores[true_positive_indices]

        order = np.lexsort((-self.dataset.areas, matched_scores))  # at equal scores, the larger object is worse
        items = []
        for gt_index in _sample_per_class(order[matches.is_counted_gt[0, order]], self.dataset.labels):
            detection_index = detection_indices[gt_index]
            score = float(matched_scores[gt_index])
            if score:
                note = f"detected only at {score:.2f}"
            elif detection_index >= 0:
                note = f"nearest: {self._describe_detection(detection_index)}"
            else:
                note = "not detected"
            image_index = self.dataset.image_indices[gt_index]
            item = GalleryItem(
                image_index=image_index,
                file_name=self.file_names[image_index],
                label=self.dataset.labels[gt_index],
                title=self._get_gt_name(gt_index),
                note=note,
                score=score,
                gt_box=self.gt_boxes[gt_index],
                detection_box=self.detection_boxes[detection_index] if detection_index >= 0 else None,
                crop_window=self._compute_crop_window(image_index, self.gt_boxes[gt_index]),
            )
            items.append(item)
        return items

    def list_false_positives(self) -> list[GalleryItem]:
        errors = self.findings.errors
        order = np.argsort(-self.predictions.scores, kind="stable")
        items = []
        for index in _sample_per_class(order[self.findings.matches.is_false_positive[order]], self.predictions.labels):
            gt_index = errors.gt_indices[index]
            note = _FALSE_POSITIVE_NOTES[errors.types[index]].format(gt_name=self._get_gt_name(gt_index))
            items.append(self._build_detection_item(index, gt_index, self._describe_detection(index), note))
        return items

    def list_label_errors(self) -> list[GalleryItem]:
        items = []
        for error in self.findings.label_errors[:_MAX_LABEL_ERRORS]:
            note = f"predicted: {self._describe_detection(error.detection_index)}"
            if error.gt_index >= 0:
                note = f"ground truth: {self._get_gt_name(error.gt_index)}; {note}"
            title = error.kind.capitalize()
            items.append(self._build_detection_item(error.detection_index, error.gt_index, title, note))
        return items

    def _build_detection_item(self, detection_index: int, gt_index: int, title: str, note: str) -> GalleryItem:
        image_index = self.predictions.image_indices[detection_index]
        return GalleryItem(
            image_index=image_index,
            file_name=self.file_names[image_index],
            label=self.predictions.labels[detection_index],
            title=title,
            note=note,
            score=self.predictions.scores[detection_index],
            gt_box=self.gt_boxes[gt_index] if gt_index >= 0 else None,
            detection_box=self.detection_boxes[detection_index],
            crop_window=self._compute_crop_window(image_index, self.detection_boxes[detection_index]),
        )

    def _get_gt_name(self, gt_index: int) -> str:
        return self.dataset.class_names[self.dataset.labels[gt_index]] if gt_index >= 0 else ""

    def _describe_detection(self, index: int) -> str:
        return f"{self.dataset.class_names[self.predictions.labels[index]]} {self.predictions.scores[index]:.2f}"

    def _compute_crop_window(self, image_index: int, box: np.ndarray) -> tuple[float, float, float]:
        """A square around `box`, shifted into the image if its size is known."""
        height, width = self.dataset.get_image_size(image_index)
        limits = np.array([width or np.inf, height or np.inf])
        side = min(max(_CONTEXT_FACTOR * (box[2:] - box[:2]).max(), _MIN_CROP_SIDE), limits.max())
        left, top = np.minimum((box[:2] + box[2:] - side) / 2, limits - side).clip(0)
        return left, top, side


def _sample_per_class(ranked_indices: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The first few of `ranked_indices` in every class, in their order."""
    ranks_in_class = rank_within_groups(labels[ranked_indices])
    selected = np.argsort(ranks_in_class, kind="stable")[:_MAX_ITEMS]
    return ranked_indices[np.sort(selected[ranks_in_class[selected] < _MAX_ITEMS_PER_CLASS])]
