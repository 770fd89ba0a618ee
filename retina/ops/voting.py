"""Box voting (Gidaris and Komodakis, 2015), for NumPy arrays and tensors alike. Imports no torch."""

from retina.structures.boxes import Array, box_iou, get_array_module

# A vote's weight rises linearly between these IoUs. A step would let rounding errors move the boxes.
_MIN_VOTE_IOU = 0.5
_FULL_VOTE_IOU = 0.7
_SELF_WEIGHT = 1e-6  # a box with no votes stays unchanged
_MAX_PAIRS = 1 << 20  # of a detection and a candidate of one image; with more, distant pairs are skipped
_STRIP_DETECTIONS = 64
_CLASS_OFFSET = 1e4  # about the largest coordinate


def apply_box_voting(
    kept_boxes: Array,
    kept_labels: Array,
    boxes: Array,
    scores: Array,
    labels: Array,
    min_score: float,
    static_shapes: bool = False,
) -> Array:
    """Replaces each detection with the mean of the candidates of its class, weighted by overlap and score.

    Args:
        kept_boxes: (N, D, 4) xyxy detections after NMS.
        kept_labels: (N, D).
        boxes: (N, K, 4) xyxy candidates before NMS.
        scores: (N, K).
        labels: (N, K).
        min_score: The score at which a candidate's weight is 0.
        static_shapes: Whether no shape may depend on the values. Time and memory are then quadratic.

    Returns:
        (N, D, 4) boxes.
    """
    arrays = (kept_boxes, kept_labels, boxes, (scores - min_score).clip(min=0), labels)
    if static_shapes or kept_boxes.shape[1] * boxes.shape[1] <= _MAX_PAIRS:
        return _average_boxes(*arrays)
    return get_array_module(boxes).stack(
        [_average_in_strips(*image_arrays) for image_arrays in zip(*arrays, strict=True)]
    )


def _average_in_strips(
    kept_boxes: Array, kept_labels: Array, boxes: Array, score_weights: Array, labels: Array
) -> Array:
    """`_average_boxes` for one image, with only the candidates that can vote in each vertical strip.

    A candidate whose IoU with a detection exceeds 0.5 contains that detection's center.
    """
    centers_x = (kept_boxes[:, 0] + kept_boxes[:, 2]) / 2
    order = (kept_labels * _CLASS_OFFSET + centers_x).argsort()
    averaged_boxes = get_array_module(boxes).empty_like(kept_boxes)
    for start in range(0, len(order), _STRIP_DETECTIONS):
        strip = order[start : start + _STRIP_DETECTIONS]
        is_in_strip = (boxes[:, 0] <= centers_x[strip].max()) & (boxes[:, 2] >= centers_x[strip].min())
        has_strip_label = (labels >= kept_labels[strip].min()) & (labels <= kept_labels[strip].max())
        is_voter = is_in_strip & has_strip_label & (score_weights > 0)
        averaged_boxes[strip] = _average_boxes(
            kept_boxes[strip], kept_labels[strip], boxes[is_voter], score_weights[is_voter], labels[is_voter]
        )
    return averaged_boxes


def _average_boxes(kept_boxes: Array, kept_labels: Array, boxes: Array, score_weights: Array, labels: Array) -> Array:
    iou = box_iou(kept_boxes[..., None, :], boxes[..., None, :, :])
    overlap_weights = iou.clip(_MIN_VOTE_IOU, _FULL_VOTE_IOU) - _MIN_VOTE_IOU
    vote_weights = overlap_weights * (kept_labels[..., None] == labels[..., None, :]) * score_weights[..., None, :]
    # No matrix product: a caller's autocast or TF32 setting would round the coordinates.
    sums = [(vote_weights * boxes[..., None, :, coordinate]).sum(-1) for coordinate in range(4)]
    weighted_sums = get_array_module(boxes).stack(sums, -1) + _SELF_WEIGHT * kept_boxes
    return weighted_sums / (vote_weights.sum(-1)[..., None] + _SELF_WEIGHT)
