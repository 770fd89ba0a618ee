"""Matching detections to ground truth by COCO's or LVIS's rules. Metrics, thresholds and the report share one pass."""

from dataclasses import dataclass

import numpy as np

from retina.data.annotations.dataset import DetectionDataset
from retina.evaluation.grouping import rank_within_groups
from retina.evaluation.overlaps import Overlaps, find_overlaps
from retina.evaluation.predictions import DatasetPredictions

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
AREA_RANGES = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}
COCO_MAX_DETECTIONS = 100  # of each class in an image
LVIS_MAX_DETECTIONS = 300  # of all classes in an image


@dataclass(frozen=True)
class Matches:
    """The outcome for N detections and G ground-truth boxes, in A `AREA_RANGES` and at T `IOU_THRESHOLDS`."""

    dataset: DetectionDataset
    predictions: DatasetPredictions  # within the detection limit; sorted by class, then by descending score
    submitted_count: int  # of detections, before the limit
    ranks: np.ndarray  # (N,): the rank by score among the detections of the same image and class
    is_true_positive: np.ndarray  # (A, T, N)
    is_ignored: np.ndarray  # (A, T, N): neither a true nor a false positive
    is_counted_gt: np.ndarray  # (A, G): in the area range, and not a crowd
    matched_gt_indices: np.ndarray  # (N,): for a true positive at IoU 0.5, else -1
    overlaps: Overlaps

    @property
    def is_false_positive(self) -> np.ndarray:
        """(N,): at IoU 0.5."""
        return ~self.is_true_positive[0, 0] & ~self.is_ignored[0, 0]

    def get_class_slice(self, label: int) -> slice:
        """The detections of one class."""
        return slice(*np.searchsorted(self.predictions.labels, [label, label + 1]))

    def rank_detections(self, label: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The descending scores that count at IoU 0.5, and which are true positives: of one class, or of all."""
        scores = self.predictions.scores
        indices = np.argsort(-scores, kind="stable") if label is None else self.get_class_slice(label)
        is_counted = ~self.is_ignored[0, 0, indices]
        return scores[indices][is_counted], self.is_true_positive[0, 0, indices][is_counted]


def is_federated(dataset: DetectionDataset) -> bool:
    """Whether the dataset has LVIS's lists of negative and not exhaustively annotated classes."""
    return bool(dataset.federated_classes.astype(bool).any())


def get_max_detections(dataset: DetectionDataset) -> int:
    """The benchmark's detection limit, or the largest box count of an image if that is higher."""
    benchmark_limit = LVIS_MAX_DETECTIONS if is_federated(dataset) else COCO_MAX_DETECTIONS
    return max(benchmark_limit, dataset.count_max_boxes())


def rank_image_ids(dataset: DetectionDataset) -> np.ndarray:
    """Each image's position in the order of the ids, by which pycocotools breaks ties between scores."""
    image_ids = dataset.image_ids
    if image_ids.dtype == object and not all(isinstance(image_id, int) for image_id in image_ids):
        image_ids = image_ids.astype(str)
    return np.argsort(np.argsort(image_ids, kind="stable"))


def match_predictions(dataset: DetectionDataset, predictions: DatasetPredictions) -> Matches:
    """Matches as pycocotools does, or as the LVIS API does if `dataset` is federated.

    Args:
        dataset: The ground truth, which is taken as it is: no box is clipped or dropped.
        predictions: Detections in any order, with the image and class indices of `dataset`.
    """
    submitted_count = len(predictions)
    predictions = _sort_and_limit(dataset, predictions)
    overlaps = find_overlaps(dataset, predictions)
    is_same_class = predictions.labels[overlaps.detection_indices] == dataset.labels[overlaps.gt_indices]
    candidates = overlaps[is_same_class & (overlaps.ious >= IOU_THRESHOLDS[0])]
    group_ids = _get_group_ids(dataset, predictions)
    is_counted_gt = _is_in_area_ranges(dataset.areas) & ~dataset.is_crowd
    is_true_positive, is_matched, matched_gt_indices = _match_greedily(
        candidates, group_ids, is_counted_gt, dataset.is_crowd
    )

    detection_areas = predictions.boxes[:, 2] * predictions.boxes[:, 3]
    can_be_false_positive = _is_in_area_ranges(detection_areas)
    if is_federated(dataset):
        can_be_false_positive &= _is_exhaustively_annotated(dataset, predictions)
    return Matches(
        dataset=dataset,
        predictions=predictions,
        submitted_count=submitted_count,
        ranks=rank_within_groups(group_ids),
        is_true_positive=is_true_positive,
        is_ignored=~is_true_positive & (is_matched | ~can_be_false_positive[:, None]),
        is_counted_gt=is_counted_gt,
        matched_gt_indices=matched_gt_indices,
        overlaps=overlaps,
    )


def _sort_and_limit(dataset: DetectionDataset, predictions: DatasetPredictions) -> DatasetPredictions:
    order = np.lexsort((rank_image_ids(dataset)[predictions.image_indices], -predictions.scores))
    max_detections = get_max_detections(dataset)
    if np.bincount(predictions.image_indices).max(initial=0) > max_detections:
        group_ids = predictions.image_indices if is_federated(dataset) else _get_group_ids(dataset, predictions)
        order = order[rank_within_groups(group_ids[order]) < max_detections]
    return predictions[order[np.argsort(predictions.labels[order], kind="stable")]]


def _get_group_ids(dataset: DetectionDataset, boxes: DetectionDataset | DatasetPredictions) -> np.ndarray:
    """One number for each combination of an image and a class."""
    return boxes.image_indices.astype(np.int64) * len(dataset.class_names) + boxes.labels


def _is_in_area_ranges(areas: np.ndarray) -> np.ndarray:
    return np.stack([(areas >= min_area) & (areas <= max_area) for min_area, max_area in AREA_RANGES.values()])


def _is_exhaustively_annotated(dataset: DetectionDataset, predictions: DatasetPredictions) -> np.ndarray:
    """LVIS verifies only some classes in each image. An unmatched detection of any other class is ignored."""
    is_federated_image = dataset.federated_classes.astype(bool)
    class_count = len(dataset.class_names)
    labels_by_name = {name: label for label, name in enumerate(dataset.class_names)}
    negative_groups: list[int] = []
    partial_groups: list[int] = []
    for image_index in np.flatnonzero(is_federated_image).tolist():
        classes = dataset.federated_classes[image_index]
        offset = image_index * class_count
        negative_groups += [offset + labels_by_name[name] for name in classes.negative if name in labels_by_name]
        partial_groups += [offset + labels_by_name[name] for name in classes.not_exhaustive if name in labels_by_name]
    group_ids = _get_group_ids(dataset, predictions)
    is_verified = np.isin(group_ids, _get_group_ids(dataset, dataset)) | np.isin(group_ids, negative_groups)
    return ~is_federated_image[predictions.image_indices] | (is_verified & ~np.isin(group_ids, partial_groups))


def _match_greedily(
    candidates: Overlaps, group_ids: np.ndarray, is_counted_gt: np.ndarray, is_crowd: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """In the order of the scores, each detection takes the unmatched box with the highest IoU, counted boxes first.

    Groups share no boxes, so step k matches the k-th detection of every group, for all area ranges and thresholds.

    Returns:
        The (A, T, N) masks of true positives and of all matched detections, and `Matches.matched_gt_indices`.
    """
    settings_shape = (len(AREA_RANGES), len(IOU_THRESHOLDS))
    detection_indices, pair_rows = np.unique(candidates.detection_indices, return_inverse=True)
    pair_steps = rank_within_groups(group_ids[detection_indices])[pair_rows]
    # A detection's later pairs win: they have the higher IoU or, as in pycocotools, the higher index at equal IoU.
    order = np.lexsort((candidates.gt_indices, candidates.ious, pair_rows, pair_steps))

    # The settings are the last axes here, so that indexing by box copies contiguous memory.
    has_match = np.zeros((len(detection_indices), *settings_shape), bool)
    has_counted_match = np.zeros_like(has_match)
    is_taken = np.zeros((len(is_crowd), *settings_shape), bool)
    matched_gt_indices = np.full(len(group_ids), -1)
    for pair_indices in np.split(order, np.flatnonzero(np.diff(pair_steps[order])) + 1) if len(order) else ():
        pairs = candidates[pair_indices]
        pair_count = len(pair_indices)
        is_available = (pairs.ious[:, None, None] >= IOU_THRESHOLDS) & ~is_taken[pairs.gt_indices]
        is_counted = is_counted_gt.T[pairs.gt_indices]
        preferences = np.arange(1, pair_count + 1)[:, None] + pair_count * is_counted
        priorities = is_available * preferences.astype(np.int32)[:, :, None]
        rows, first_pairs, pair_counts = np.unique(pair_rows[pair_indices], return_index=True, return_counts=True)
        best_priorities = _reduce_max(priorities, first_pairs, pair_counts)
        has_match[rows] = best_priorities > 0
        has_counted_match[rows] = best_priorities > pair_count

        is_chosen = is_available & (priorities == best_priorities.repeat(pair_counts, axis=0))
        # A box occurs once in a step. A crowd matches any number of detections.
        is_taken[pairs.gt_indices] |= is_chosen & ~is_crowd[pairs.gt_indices, None, None]
        true_positives = pairs[is_chosen[:, 0, 0] & is_counted[:, 0]]
        matched_gt_indices[true_positives.detection_indices] = true_positives.gt_indices

    is_true_positive, is_matched = np.zeros((2, *settings_shape, len(group_ids)), bool)
    is_true_positive[:, :, detection_indices] = has_counted_match.transpose(1, 2, 0)
    is_matched[:, :, detection_indices] = has_match.transpose(1, 2, 0)
    return is_true_positive, is_matched, matched_gt_indices


def _reduce_max(values: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Like `np.maximum.reduceat`, which is slow for the many segments of length 1."""
    maxima = values[starts]
    is_long = lengths > 1
    if is_long.any():
        long_lengths = lengths[is_long]
        maxima[is_long] = np.maximum.reduceat(values[is_long.repeat(lengths)], long_lengths.cumsum() - long_lengths)
    return maxima
