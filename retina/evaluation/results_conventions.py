"""Detecting a results file in another convention than its ground truth: another box format, or other ids.

Such a file is well-formed and gets an AP near 0. So each common convention is tried on a sample of the ground truth,
and the file is refused if one of them fits significantly better than the convention that COCO specifies.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import PurePosixPath

import numpy as np

from retina.data.annotations.dataset import DetectionDataset
from retina.structures.boxes import box_iou, xywh_to_xyxy

_MAX_SAMPLED_BOXES = 300
_MIN_SAMPLED_BOXES = 20
_MAX_SAMPLED_PAIRS = 100_000
_MIN_BOXES_FOR_ID_CHECK = 3  # with fewer, a wrong class cannot be told from an offset
_MIN_FIT_RATIO = 1.2
_MIN_Z_SCORE = 3
_MAX_NORMALIZED_COORDINATE = 1.5  # unclipped boxes exceed 1

_BOX_FORMAT_FIX = "COCO needs [x, y, width, height] in pixels, from the top-left corner"
# Each converts to x1, y1, x2, y2. The empty description stands for the correct convention, here and for the ids.
_BOX_FORMATS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "": xywh_to_xyxy,
    "corners, [x1, y1, x2, y2]": lambda boxes: boxes,
    "corners, [y1, x1, y2, x2]": lambda boxes: boxes[:, [1, 0, 3, 2]],
    "centers, [cx, cy, width, height]": lambda boxes: xywh_to_xyxy(boxes) - np.tile(boxes[:, 2:] / 2, 2),
}


@dataclass(frozen=True)
class IdColumn:
    """The image or category id of each detection, as text: the number 7 and the string "7" are one id."""

    distinct_ids: Sequence[str]
    codes: np.ndarray  # (N,): indices into `distinct_ids`

    def look_up(self, known_ids: Sequence[object]) -> np.ndarray:
        """For each detection, the index of its id in `known_ids`, or -1."""
        indices_by_id = {str(known_id): index for index, known_id in enumerate(known_ids)}
        return np.array([indices_by_id.get(distinct_id, -1) for distinct_id in self.distinct_ids], int)[self.codes]


def list_image_id_conventions(dataset: DetectionDataset, image_ids: IdColumn) -> dict[str, np.ndarray]:
    """The image index of each detection, by the description of each convention that explains all `image_ids`."""
    stems = [PurePosixPath(name.replace("\\", "/")).stem for name in dataset.file_names.tolist()]
    numeric_stems = [(stem.lstrip("0") or "0") if stem.isdecimal() else stem for stem in stems]
    alternatives = {
        "is the stem of the image's file name, not the image's id": stems,
        "is the number in the image's file name, not the image's id": numeric_stems,
    }
    return _list_id_conventions("image_id", image_ids, dataset.image_ids.tolist(), alternatives)


def list_category_id_conventions(dataset: DetectionDataset, category_ids: IdColumn) -> dict[str, np.ndarray]:
    """Like `list_image_id_conventions`, for class indices."""
    return _list_id_conventions("category_id", category_ids, dataset.class_ids, {})


def _list_id_conventions(
    key: str, column: IdColumn, known_ids: Sequence[int | str], other_id_lists: dict[str, list[str]]
) -> dict[str, np.ndarray]:
    id_lists: dict[str, Sequence[object]] = {}
    integer_ids = [known_id for known_id in known_ids if isinstance(known_id, int)]
    if len(integer_ids) == len(known_ids):
        positions = np.argsort(np.argsort(integer_ids))
        for offset in (1, -1):
            id_lists[f"has an offset of {offset} from the annotations' ids"] = [value + offset for value in integer_ids]
        for start in (0, 1):
            id_lists[f"is a position, counted from {start}, not the annotations' id"] = (positions + start).tolist()

    conventions = {"": column.look_up(known_ids)}
    for description, id_list in (id_lists | other_id_lists).items():
        indices = column.look_up(id_list)
        is_new = not any(np.array_equal(indices, earlier_indices) for earlier_indices in conventions.values())
        if is_new and (indices >= 0).all():
            conventions[f"{key} {description}"] = indices
    return conventions


def find_convention_errors(
    dataset: DetectionDataset,
    boxes: np.ndarray,
    scores: np.ndarray,
    image_conventions: dict[str, np.ndarray],
    label_conventions: dict[str, np.ndarray],
) -> list[str]:
    """Describes how N detections deviate from the conventions of `dataset`. An empty list means that they do not.

    Args:
        dataset: The ground truth.
        boxes: (N, 4), as the file has them.
        scores: (N,).
        image_conventions: The (N,) image indices, or -1, under each convention. The key of the correct one is "".
        label_conventions: The same for class indices.
    """
    gt_indices = np.flatnonzero(~dataset.is_crowd)
    if not len(boxes) or not len(gt_indices):
        return []
    if 0 < np.abs(boxes).max() <= _MAX_NORMALIZED_COORDINATE < dataset.get_boxes_xyxy().max() / 2:
        return [f"bbox is normalized, from 0 to 1 ({_BOX_FORMAT_FIX})"]
    if len(gt_indices) < _MIN_BOXES_FOR_ID_CHECK:
        image_conventions = {"": image_conventions[""]}
        label_conventions = {"": label_conventions[""]}

    max_detection_count = np.bincount(image_conventions[""] + 1)[1:].max(initial=1)
    sample_size = np.clip(_MAX_SAMPLED_PAIRS // max_detection_count, _MIN_SAMPLED_BOXES, _MAX_SAMPLED_BOXES)
    gt_indices = np.random.default_rng(0).permutation(gt_indices)[:sample_size]
    # Near its score limit, a detector reports almost every class almost everywhere.
    weights = scores.clip(0) / scores.max() if scores.max() > 0 else np.ones(len(scores))

    fits = {}
    for image_convention, image_indices in image_conventions.items():
        sample_indices, detection_indices = _pair_by_image(dataset.image_indices[gt_indices], image_indices)
        gt_boxes = xywh_to_xyxy(dataset.boxes[gt_indices[sample_indices]])
        gt_labels = dataset.labels[gt_indices[sample_indices]]
        # The fraction of the IoU thresholds, 0.5 to 1, that a pair reaches.
        qualities = {
            box_format: (2 * box_iou(convert(boxes[detection_indices]), gt_boxes) - 1).clip(0, 1)
            for box_format, convert in _BOX_FORMATS.items()
        }
        for box_format, (label_convention, labels) in product(qualities, label_conventions.items()):
            pair_fits = qualities[box_format] * weights[detection_indices] * (labels[detection_indices] == gt_labels)
            fit = np.zeros(len(gt_indices))
            np.maximum.at(fit, sample_indices, pair_fits)
            fits[box_format, image_convention, label_convention] = fit

    best_convention = max(fits, key=lambda convention: fits[convention].sum())
    if not _is_significantly_better(fits[best_convention], fits["", "", ""]):
        return []
    box_format, *id_conventions = best_convention
    errors = list(filter(None, id_conventions))
    if box_format:
        errors.append(f"bbox has the format of {box_format} ({_BOX_FORMAT_FIX})")
    return errors


def _pair_by_image(gt_image_indices: np.ndarray, image_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All pairs of an index into `gt_image_indices` and one into `image_indices` with the same image."""
    order = np.argsort(image_indices, kind="stable")
    starts, stops = np.searchsorted(image_indices[order], [gt_image_indices, gt_image_indices + 1])
    detection_indices = np.concatenate([order[start:stop] for start, stop in zip(starts, stops, strict=True)])
    return np.repeat(np.arange(len(starts)), stops - starts), detection_indices


def _is_significantly_better(fit: np.ndarray, baseline_fit: np.ndarray) -> bool:
    """A paired test over the sampled boxes. A sample that is too small for it must show a clear-cut difference."""
    gains = fit - baseline_fit
    passes_test = gains.sum() > _MIN_Z_SCORE * np.linalg.norm(gains)
    is_clear_cut = fit.mean() > 0.5 and baseline_fit.mean() < 0.1
    return bool(fit.sum() > _MIN_FIT_RATIO * baseline_fit.sum() and (passes_test or is_clear_cut))
