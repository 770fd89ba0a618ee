"""The postprocessing of a file that was exported without NMS, in NumPy."""

from dataclasses import replace

import numpy as np

from retina.inference.tta import merge_views
from retina.structures.detections import Detections
from retina.structures.image_sizes import ImageSize, ceil_divide, compute_padded_size
from retina.structures.model_spec import ModelSpec, PostprocessConfig


def postprocess_dense_outputs(
    boxes: np.ndarray,
    scores: np.ndarray,
    spec: ModelSpec,
    input_size: ImageSize,
    config: PostprocessConfig,
    min_score: float,
    required_score: float | None,
) -> Detections:
    """Does for one image what `Postprocessor` does after decoding the boxes.

    Args:
        boxes: (A, 4) xyxy, one for each anchor.
        scores: (A, classes).
        spec: The model's.
        input_size: The image's height and width before padding.
        config: As for `Backend.detect`.
        min_score: As for `Backend.detect`.
        required_score: The result is marked as truncated if a limit may have dropped a score above this.
    """
    num_classes = scores.shape[1]
    flat_scores = scores.reshape(-1)
    limit = config.candidates_per_level
    indices = np.flatnonzero(flat_scores > (min(min_score, config.min_score) if config.vote else min_score))
    level_ends = num_classes * np.cumsum(_count_anchors(spec, input_size))
    cutoff_score = 0.0
    selections = []
    for level_indices in np.split(indices, indices.searchsorted(level_ends[:-1])):
        if len(level_indices) > limit:
            level_indices = level_indices[flat_scores[level_indices].argpartition(-limit)[-limit:]]
            cutoff_score = max(cutoff_score, flat_scores[level_indices].min())
        selections.append(level_indices)
    anchor_indices, labels = np.divmod(np.concatenate(selections), num_classes)
    candidates = Detections(boxes[anchor_indices], scores[anchor_indices, labels], labels)

    detections = merge_views([candidates], config, min_score)  # NMS and box voting
    if len(detections) >= config.max_detections:
        detections = detections[: config.max_detections]
        cutoff_score = max(cutoff_score, detections.scores[-1])
    return replace(detections, truncated=required_score is not None and bool(cutoff_score > required_score))


def _count_anchors(spec: ModelSpec, input_size: ImageSize) -> list[int]:
    """The number of anchors of each level."""
    height, width = compute_padded_size(input_size)
    return [
        ceil_divide(height, 2**level) * ceil_divide(width, 2**level) * spec.anchors.num_anchors_per_location
        for level in spec.architecture.levels
    ]
