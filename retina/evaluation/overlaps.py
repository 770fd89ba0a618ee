"""The sparse IoU matrix of detections and ground-truth boxes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from pycocotools.mask import iou as compute_coco_iou

from retina.data.annotations.dataset import DetectionDataset
from retina.evaluation.predictions import DatasetPredictions
from retina.runtime.errors import InputError

BACKGROUND_IOU = 0.1  # below this, a detection is on the background, as in TIDE (Bolya et al., 2020)
MAX_OVERLAPS_PER_IMAGE = 5_000_000
_BLOCK_SIZE = 256  # detections


@dataclass(frozen=True)
class Overlaps:
    """Pairs of a detection and a ground-truth box of any class in the same image."""

    detection_indices: np.ndarray
    gt_indices: np.ndarray
    ious: np.ndarray  # for a crowd region: the intersection over the detection's area

    def __getitem__(self, index: np.ndarray) -> "Overlaps":
        return Overlaps(self.detection_indices[index], self.gt_indices[index], self.ious[index])


def find_overlaps(dataset: DetectionDataset, predictions: DatasetPredictions) -> Overlaps:
    """Finds the pairs with an IoU of at least `BACKGROUND_IOU`, in time and memory that are near linear.

    Raises:
        InputError: An image has more than `MAX_OVERLAPS_PER_IMAGE` such pairs.
    """
    blocks = [(np.empty(0, int), np.empty(0, int), np.empty(0))]
    pair_counts = np.zeros(len(dataset), int)
    for image_index, detection_indices, gt_indices in _iterate_blocks(dataset, predictions):
        # pycocotools' own arithmetic, so that an IoU at a threshold is rounded to the same side.
        is_crowd = dataset.is_crowd[gt_indices].astype(np.uint8)
        ious = np.asarray(compute_coco_iou(predictions.boxes[detection_indices], dataset.boxes[gt_indices], is_crowd))
        rows, columns = np.nonzero(ious >= BACKGROUND_IOU)
        blocks.append((detection_indices[rows], gt_indices[columns], ious[rows, columns]))
        pair_counts[image_index] += len(rows)
        if pair_counts[image_index] > MAX_OVERLAPS_PER_IMAGE:
            raise InputError(
                f"{dataset.source}: {dataset.file_names[image_index]} has over {MAX_OVERLAPS_PER_IMAGE:,} overlapping "
                "pairs of a detection and a ground-truth box. Remove the duplicate boxes, or tile the image."
            )
    return Overlaps(*map(np.concatenate, zip(*blocks, strict=True)))


def _iterate_blocks(
    dataset: DetectionDataset, predictions: DatasetPredictions
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yields an image index, up to `_BLOCK_SIZE` of its detections, and the ground truth that they may overlap."""
    order = np.argsort(predictions.image_indices, kind="stable")
    boundaries = np.searchsorted(predictions.image_indices[order], np.arange(1, len(dataset)))
    for image_index, detection_indices in enumerate(np.split(order, boundaries)):
        annotation_slice = dataset.get_annotation_slice(image_index)
        gt_indices = np.arange(annotation_slice.start, annotation_slice.stop)
        if not len(detection_indices) or not len(gt_indices):
            continue
        if len(detection_indices) <= _BLOCK_SIZE:
            yield image_index, detection_indices, gt_indices
            continue

        from scipy.spatial import KDTree  # slow to import, and only dense images need it

        # In the order of a k-d tree's leaves, consecutive boxes are close in position and in size.
        boxes = predictions[detection_indices].get_boxes_xyxy()
        gt_boxes = dataset.get_boxes_xyxy(annotation_slice)
        for block in np.split(KDTree(boxes).indices, range(_BLOCK_SIZE, len(boxes), _BLOCK_SIZE)):
            is_reachable = (gt_boxes[:, 2:] > boxes[block, :2].min(0)) & (gt_boxes[:, :2] < boxes[block, 2:].max(0))
            reachable_indices = gt_indices[is_reachable.all(1)]
            if len(reachable_indices):
                yield image_index, detection_indices[block], reachable_indices
