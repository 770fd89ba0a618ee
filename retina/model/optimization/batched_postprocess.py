"""`Postprocessor` for a whole batch, with static shapes and no read-back, so that a CUDA graph can hold it."""

import math
from collections import deque
from collections.abc import Hashable
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from retina.model.box_coder import BoxCoder
from retina.model.head import HeadOutputs
from retina.model.optimization.cuda_graphs import RecurringGraphRunner, is_worth_capturing
from retina.model.optimization.fast_path import FastPath
from retina.model.postprocess import BatchedDetections, Postprocessor, convert_softmax_logits
from retina.ops.anchors import AnchorGrid
from retina.ops.boxes import gather_rows
from retina.ops.nms import apply_matrix_nms
from retina.ops.selection import select_top_logits_by_level
from retina.ops.voting import apply_box_voting
from retina.structures.model_spec import PostprocessConfig

_MIN_CAPACITY = 256
_INITIAL_CAPACITY = 1024
_MAX_CAPACITY_GROWTH = 4
_HISTORY_LENGTH = 32  # the capacity fits this many recent batches
_MAX_PAIRS = 1 << 26  # of boxes in a batch, for NMS or for voting; about 1 GB of temporary tensors
_MAX_RUNNERS = 4
_CHECKED_IMAGES = 2
_TIE_BREAKING_NOISE = 1e-3  # in logits
_MIN_AGREEMENT = 0.95  # rounding may decide an IoU at the threshold either way
_MAX_DIFFERENCE = 0.05  # in pixels, or in percentage points of score


def postprocess_batch(
    postprocessor: Postprocessor,
    score_threshold: float,
    capacity: int,
    image_sizes: Tensor,
    anchor_boxes: Tensor,
    box_regression: Tensor,
    *logits_by_level: Tensor,
) -> tuple[Tensor]:
    """Computes what `postprocessor` does, with NMS over only the best `capacity` candidates of each image.

    Args:
        postprocessor: The plain implementation, for its settings.
        score_threshold: The lowest score to return.
        capacity: At most the number of candidates of an image.
        image_sizes: (N, 2) heights and widths before padding.
        anchor_boxes: (A, 4) xyxy.
        box_regression: (N, A, code size).
        logits_by_level: (N, the level's anchors, classes) for each level.

    Returns:
        One (N, 6 * D + 3) float32 tensor, for one read-back. `unpack_detections` takes it apart.
    """
    config = postprocessor.config
    if config.softmax:
        logits_by_level = tuple(map(convert_softmax_logits, logits_by_level))
    level_indices, labels, logits = select_top_logits_by_level(logits_by_level, config.candidates_per_level)
    level_starts = accumulate((level_logits.shape[1] for level_logits in logits_by_level), initial=0)
    anchor_indices = torch.cat(
        [indices + start for indices, start in zip(level_indices, level_starts, strict=False)], 1
    )
    boxes = postprocessor.decode_boxes(box_regression, anchor_boxes, anchor_indices, image_sizes)
    labels = labels.flatten(1)
    logits = logits.float()
    cutoff_scores = logits.amin(2).amax(1).sigmoid()
    is_padding = logits <= postprocessor.compute_min_logit(score_threshold)
    scores = logits.sigmoid().masked_fill_(is_padding, 0).flatten(1)

    nms_scores = scores * (scores >= score_threshold)
    candidate_counts = nms_scores.count_nonzero(1)
    top_scores, top_indices = nms_scores.topk(capacity)
    is_kept, has_converged = apply_matrix_nms(
        gather_rows(boxes, top_indices), labels.gather(1, top_indices), top_scores > 0, config.nms_iou
    )
    kept_scores, kept_ranks = (top_scores * is_kept).topk(min(capacity, config.max_detections))
    kept_indices = top_indices.gather(1, kept_ranks)
    kept_boxes = gather_rows(boxes, kept_indices)
    kept_labels = labels.gather(1, kept_indices)
    if config.vote:
        kept_boxes = apply_box_voting(kept_boxes, kept_labels, boxes, scores, labels, config.min_score, True)

    is_complete = candidate_counts <= capacity
    if capacity >= config.max_detections:
        cutoff_scores = cutoff_scores.maximum(kept_scores[:, -1])
        is_complete |= kept_scores[:, -1] > 0  # a lower candidate could neither suppress nor outrank these
    is_complete &= has_converged & (boxes.sum((1, 2)) + scores.sum(1)).isfinite()
    rows = torch.cat([kept_boxes, kept_scores[..., None], kept_labels[..., None].float()], 2)
    summary = torch.stack([cutoff_scores, candidate_counts.float(), is_complete.float()], 1)
    return (torch.cat([rows.masked_fill_(kept_scores[..., None] == 0, 0).flatten(1), summary], 1),)


def unpack_detections(packed: Tensor) -> tuple[BatchedDetections, Tensor, Tensor]:
    """Returns the detections, the (N,) counts of candidates for NMS, and the (N,) mask of the valid results.

    A result is invalid if its candidates exceed the capacity, if NMS needs more iterations, or if it is not finite.
    """
    rows = packed[:, :-3].unflatten(1, (-1, 6))
    cutoff_scores, candidate_counts, is_complete = packed[:, -3:].unbind(1)
    detections = BatchedDetections(rows[..., :4], rows[..., 4], rows[..., 5].long(), cutoff_scores)
    return detections, candidate_counts.long(), is_complete > 0


class BatchedPostprocessor:
    """Runs `postprocess_batch` at a capacity that follows the recent batches, and checks it in its first calls."""

    def __init__(self) -> None:
        self.fast_path = FastPath("batched postprocessing")
        self.graph_fast_path = FastPath("the CUDA graph of postprocessing")
        self._runners: dict[Hashable, RecurringGraphRunner] = {}
        self._required_capacities: deque[int] = deque(maxlen=_HISTORY_LENGTH)
        self._capacity = 0  # of the last launch

    def launch_batch(
        self,
        config: PostprocessConfig,
        box_coder: BoxCoder,
        outputs: HeadOutputs,
        anchors: AnchorGrid,
        image_sizes: Tensor,
        score_threshold: float,
    ) -> Tensor | None:
        """Queues the work on the device, for arguments as `Postprocessor` takes them.

        Returns:
            The tensor to read back for `collect_detections`; or None if the plain postprocessor must take this batch.
        """
        self._capacity = self._choose_capacity(config, len(image_sizes), len(anchors.grid_sizes))
        if not self.fast_path.enabled or not self._capacity:
            return None
        postprocessor = Postprocessor(config, box_coder)
        function = partial(postprocess_batch, postprocessor, score_threshold, self._capacity)
        with self.fast_path.disable_on_error():
            if not self.fast_path.is_verified:
                self.fast_path.is_verified = _verify_function(function, outputs, anchors, image_sizes)
            inputs = _list_inputs(outputs, anchors, image_sizes)
            if not is_worth_capturing(len(image_sizes) * math.prod(anchors.grid_sizes[0] + anchors.strides[0])):
                return function(*inputs)[0]
            key = (config, box_coder, score_threshold, self._capacity)
            runner = self._runners.pop(key, None) or RecurringGraphRunner(
                function, image_sizes.device, "postprocessing", self.graph_fast_path
            )
            self._runners[key] = runner  # the most recently used is last
            if len(self._runners) > _MAX_RUNNERS:
                del self._runners[next(iter(self._runners))]
            return runner(*inputs)[0]
        return None

    def collect_detections(self, packed: Tensor) -> BatchedDetections | None:
        """Unpacks the host's copy of the last `launch_batch`. None leaves the batch to the plain code."""
        detections, candidate_counts, is_complete = unpack_detections(packed)
        is_valid = bool(is_complete.all())
        max_capacity = self._capacity if is_valid else _MAX_CAPACITY_GROWTH * self._capacity
        self._required_capacities.append(min(int(candidate_counts.max()), max_capacity))
        self.fast_path.call_count += is_valid
        return detections if is_valid else None

    def _choose_capacity(self, config: PostprocessConfig, batch_size: int, level_count: int) -> int:
        """A power of 2, or the number of candidates; 0 if even the lowest capacity takes too much memory."""
        candidate_count = level_count * config.candidates_per_level
        required_capacity = max(self._required_capacities, default=_INITIAL_CAPACITY)
        capacity = 1 << (max(required_capacity, _MIN_CAPACITY) - 1).bit_length()
        while capacity >= _MIN_CAPACITY:
            voting_pair_count = min(capacity, config.max_detections) * candidate_count if config.vote else 0
            if batch_size * max(capacity**2, voting_pair_count) <= _MAX_PAIRS:
                return min(capacity, candidate_count)
            capacity //= 2
        return 0


def _list_inputs(outputs: HeadOutputs, anchors: AnchorGrid, image_sizes: Tensor) -> list[Tensor]:
    """The levels are separate inputs, so that their sizes are part of a graph's key."""
    logits_by_level = [outputs.class_logits[:, start:end] for start, end in pairwise(anchors.level_starts)]
    return [image_sizes, anchors.boxes, outputs.box_regression, *logits_by_level]


def _verify_function(function: partial, outputs: HeadOutputs, anchors: AnchorGrid, image_sizes: Tensor) -> bool:
    """Raises if `function` differs from the plain postprocessor. Returns False if there is nothing to compare."""
    postprocessor, score_threshold, _ = function.args
    # Scores in half precision often tie, and either of two tied boxes may survive NMS.
    logits = outputs.class_logits[:_CHECKED_IMAGES].float()
    generator = torch.Generator(logits.device).manual_seed(0)
    noise = torch.empty_like(logits).uniform_(0, _TIE_BREAKING_NOISE, generator=generator)
    outputs = HeadOutputs(logits + noise, outputs.box_regression[:_CHECKED_IMAGES])
    image_sizes = image_sizes[:_CHECKED_IMAGES]
    actual, _, is_complete = unpack_detections(*function(*_list_inputs(outputs, anchors, image_sizes)))
    if not is_complete.all():
        return False
    expected = postprocessor(outputs, anchors, image_sizes, score_threshold)
    expected_rows = _list_rows(expected)
    actual_rows = _list_rows(actual)
    match_count = int((torch.cdist(expected_rows, actual_rows, p=1) <= _MAX_DIFFERENCE).any(1).sum())
    row_count = max(len(expected_rows), len(actual_rows))
    if match_count < _MIN_AGREEMENT * row_count:
        raise RuntimeError(f"only {match_count} of {row_count} detections match those of the per-image code")
    return row_count > 0


def _list_rows(detections: BatchedDetections) -> Tensor:
    """A row on the host for each detection: its box, score in percent, label and image index."""
    boxes, scores, labels, _ = (tensor.cpu() for tensor in detections)
    image_indices = torch.arange(len(scores))[:, None].expand_as(scores)
    return torch.cat([boxes, torch.stack([100 * scores, labels.float(), image_indices.float()], 2)], 2)[scores > 0]
