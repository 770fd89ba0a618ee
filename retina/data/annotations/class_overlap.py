"""Which classes may share one box, such as a person and a rider, and which exclude each other."""

from collections import Counter

import numpy as np

from retina.data.annotations.dataset import DetectionDataset
from retina.structures.box_pairs import iterate_overlapping_pairs

# The detections of two objects may overlap by this much more than their ground-truth boxes do.
_IOU_MARGIN = 0.1
# Of the rarer class's boxes. Fewer overlaps are annotation errors, or chance.
_MIN_OVERLAP_FRACTION = 0.01


def find_overlapping_classes(dataset: DetectionDataset, nms_iou: float) -> tuple[tuple[str, str], ...]:
    """Returns the pairs of class names between which NMS at `nms_iou` would remove true objects."""
    is_object = ~dataset.is_crowd
    labels = dataset.labels[is_object]
    boxes = dataset.get_boxes_xyxy()[is_object]
    overlap_counts: Counter[tuple[int, int]] = Counter()
    for pairs in iterate_overlapping_pairs(boxes, max(nms_iou - _IOU_MARGIN, 0), dataset.image_indices[is_object]):
        label_pairs = np.sort(labels[pairs], axis=0)
        overlap_counts.update(map(tuple, label_pairs[:, label_pairs[0] != label_pairs[1]].T.tolist()))
    box_counts = dataset.count_boxes_by_class()
    return tuple(
        (dataset.class_names[label1], dataset.class_names[label2])
        for (label1, label2), count in sorted(overlap_counts.items())
        if count >= _MIN_OVERLAP_FRACTION * min(box_counts[label1], box_counts[label2])
    )
