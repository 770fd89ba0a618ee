"""Test-time augmentation (TTA): undoing a horizontal flip, and merging the detections of several views."""

from collections.abc import Sequence
from dataclasses import replace

from retina.inference.selection import apply_nms
from retina.ops.voting import apply_box_voting
from retina.structures.detections import Detections
from retina.structures.model_spec import PostprocessConfig


def flip_detections(detections: Detections, image_width: int) -> Detections:
    """Flips the boxes of an image horizontally."""
    boxes = detections.boxes.copy()
    boxes[:, [2, 0]] = image_width - detections.boxes[:, [0, 2]]
    return replace(detections, boxes=boxes)


def merge_views(detections_by_view: Sequence[Detections], config: PostprocessConfig, min_score: float) -> Detections:
    """Applies NMS and box voting to the views' detections of one image, which are in its original pixels.

    Detections below `min_score` only vote. The result is not limited to `config.max_detections`.
    """
    candidates = Detections.concatenate(detections_by_view)
    detections = apply_nms(candidates[candidates.scores >= min_score], config.nms_iou)
    if not config.vote:
        return detections
    arrays = (detections.boxes, detections.labels, candidates.boxes, candidates.scores, candidates.labels)
    kept_boxes, kept_labels, boxes, scores, labels = (array[None] for array in arrays)
    voted_boxes = apply_box_voting(kept_boxes, kept_labels, boxes, scores, labels, config.min_score)
    return replace(detections, boxes=voted_boxes[0])
