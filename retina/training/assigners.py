"""The assignment of ground truth to anchors, for a whole batch, with static shapes and no read-back.

N is the number of images, M the padded number of boxes in each, and A the number of anchors.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from retina.config.resolved import ResolvedMatching
from retina.model.box_coder import BoxCoder
from retina.model.head import HeadOutputs
from retina.ops.anchors import AnchorGrid
from retina.ops.boxes import split_center_size
from retina.structures.boxes import box_area, box_iou

BACKGROUND = -1
IGNORED = -2

# Box-anchor pairs that are held at once: few enough for a CPU's cache, or enough to keep a GPU busy.
_MAX_CPU_PAIRS = 1 << 20
_MAX_GPU_PAIRS = 1 << 27
# A background anchor is ignored if an ignore box covers this fraction of it, or overlaps it with this IoU.
_IGNORE_COVERAGE = 0.5
_IGNORE_IOU = 0.4
# Task-aligned assignment ranks anchors by score^0.5 * IoU^6.
_SCORE_EXPONENT = 0.5
_IOU_EXPONENT = 6
# The lower bounds keep that product a positive float32, so that a box has positives whatever the predictions are.
_MIN_RANKED_SCORE = 1e-8
_MIN_RANKED_IOU = 1e-4


class GroundTruth(NamedTuple):
    """The annotations of a batch, in pixels of the input. Padding is a box of zeros, which matches nothing."""

    boxes: Tensor  # (N, M, 4) xyxy, with M at least 1
    labels: Tensor  # (N, M) class indices
    ignore_boxes: Tensor  # (N, any, 4) xyxy: crowds and difficult objects

    def to(self, device: torch.device | str) -> "GroundTruth":
        return GroundTruth(*(tensor.to(device, non_blocking=tensor.is_cpu) for tensor in self))


class Assignment(NamedTuple):
    """The target of each anchor."""

    labels: Tensor  # (N, A): a class index, BACKGROUND or IGNORED
    matched_gt_indices: Tensor  # (N, A): an index into `gt_boxes` at the positives, and 0 elsewhere
    gt_boxes: Tensor  # (N, M, 4) xyxy
    anchor_boxes: Tensor  # (A, 4) xyxy
    # (N, A), from 0 to 1: each positive's soft target and the weight of its box loss, if the assigner sets them.
    target_scores: Tensor | None = None

    @property
    def num_positives(self) -> Tensor:
        return (self.labels >= 0).sum()

    def to(self, device: torch.device | str) -> "Assignment":
        return Assignment._make(None if tensor is None else tensor.to(device) for tensor in self)


class Assigner(ABC):
    """Assigns a ground-truth box, BACKGROUND or IGNORED to each anchor."""

    reads_predictions = False  # if true, `outputs.box_regression` must be dense

    @torch.no_grad()
    def __call__(self, outputs: HeadOutputs | None, anchors: AnchorGrid, ground_truth: GroundTruth) -> Assignment:
        """Assigns the anchors of a batch, on the device of `anchors` and `ground_truth`.

        Args:
            outputs: The model's predictions, for an assigner that reads them. Max-IoU and ATSS do not.
            anchors: The anchors of the padded input.
            ground_truth: The batch's annotations.
        """
        return _build_assignment(self.match(ground_truth.boxes, anchors), anchors, ground_truth)

    @abstractmethod
    def match(self, gt_boxes: Tensor, anchors: AnchorGrid) -> Tensor:
        """Returns (N, A) matches: an index into (N, M, 4) xyxy `gt_boxes`, BACKGROUND or IGNORED."""


class MaxIoUAssigner(Assigner):
    """RetinaNet's rule: thresholds on each anchor's highest IoU. Each box also makes its best anchors positive.

    Args:
        positive_iou: Anchors from this IoU up are positive.
        negative_iou: Anchors below this IoU are background. Those in between are ignored.
    """

    def __init__(self, positive_iou: float, negative_iou: float) -> None:
        self.positive_iou = positive_iou
        self.negative_iou = negative_iou

    def match(self, gt_boxes: Tensor, anchors: AnchorGrid) -> Tensor:
        max_iou = gt_boxes.new_zeros(len(gt_boxes), len(anchors.boxes))
        matches = torch.zeros_like(max_iou, dtype=torch.int64)
        low_quality_matches = torch.zeros_like(max_iou, dtype=torch.bool)
        anchor_areas = box_area(anchors.boxes)
        for start, boxes in _iterate_chunks(gt_boxes, len(anchors.boxes)):
            intersections = _compute_intersections(boxes, anchors)
            iou = intersections.div_((box_area(boxes)[..., None] + anchor_areas).sub_(intersections))
            # The lower bound keeps a box that overlaps no anchor from matching all of them.
            low_quality_matches |= (iou >= iou.amax(2, keepdim=True).clamp(min=1e-30)).any(1)
            chunk_max_iou, chunk_matches = iou.max(1)
            matches = torch.where(chunk_max_iou > max_iou, chunk_matches + start, matches)
            max_iou = torch.maximum(max_iou, chunk_max_iou)
        is_positive = low_quality_matches | (max_iou >= self.positive_iou)
        return torch.where(is_positive, matches, torch.where(max_iou < self.negative_iou, BACKGROUND, IGNORED))


class ATSSAssigner(Assigner):
    """ATSS (Zhang et al., 2020): of the anchors nearest to a box, those with an unusually high IoU for that box.

    A box that contains the center of no such anchor still gets its best candidate.

    Args:
        num_candidates: The number of locations nearest to a box that each level offers.
    """

    def __init__(self, num_candidates: int) -> None:
        self.num_candidates = num_candidates

    def match(self, gt_boxes: Tensor, anchors: AnchorGrid) -> Tensor:
        assignment_keys = gt_boxes.new_full((len(gt_boxes), len(anchors.boxes)), -1, dtype=torch.int64)
        candidates_per_box = self.num_candidates * anchors.num_anchors_per_location * len(anchors.grid_sizes)
        # A candidate needs about 8 times the memory of an entry of an IoU matrix.
        for start, boxes in _iterate_chunks(gt_boxes, 8 * candidates_per_box):
            candidate_indices = _find_nearest_anchors(split_center_size(boxes)[0], anchors, self.num_candidates)
            candidate_boxes = anchors.boxes[candidate_indices]
            iou = box_iou(candidate_boxes, boxes[:, :, None])
            is_positive = self._select_positives(iou, candidate_boxes, boxes[:, :, None])
            _scatter_assignment_keys(assignment_keys, candidate_indices, iou, is_positive, start)
        return _decode_assignment_keys(assignment_keys)

    @staticmethod
    def _select_positives(iou: Tensor, candidate_boxes: Tensor, gt_boxes: Tensor) -> Tensor:
        """A mask over the (N, M, candidates) `iou`."""
        iou_threshold = iou.mean(2, keepdim=True)
        if iou.shape[2] > 1:
            iou_threshold = iou_threshold + iou.std(2, keepdim=True)
        centers = split_center_size(candidate_boxes)[0]
        is_inside = ((centers > gt_boxes[..., :2]) & (centers < gt_boxes[..., 2:])).all(-1)
        is_positive = is_inside & (iou >= iou_threshold)
        # Anchors that contain the whole box tie. Candidates are sorted by distance, so argmax takes the nearest.
        best_candidates = (iou >= 0.9999 * iou.amax(2, keepdim=True)).byte().argmax(2, keepdim=True)
        is_fallback = torch.zeros_like(is_positive).scatter_(2, best_candidates, ~is_positive.any(2, keepdim=True))
        return (is_positive | is_fallback) & (iou > 0)


class TaskAlignedAssigner(Assigner):
    """TOOD's rule (Feng et al., 2021): of the anchors inside a box, those that predict its class and its sides best.

    A positive's target score is its alignment, scaled so that the best positive of a box gets their highest IoU.

    Args:
        num_positives: The number of anchors that each box selects. One that two boxes select goes to the higher IoU.
        box_coder: The regression head's box coder. `match` needs none.
    """

    reads_predictions = True

    def __init__(self, num_positives: int, box_coder: BoxCoder | None) -> None:
        self.num_positives = num_positives
        self.box_coder = box_coder

    @torch.no_grad()
    def __call__(self, outputs: HeadOutputs | None, anchors: AnchorGrid, ground_truth: GroundTruth) -> Assignment:
        if outputs is None or self.box_coder is None:
            raise ValueError("task-aligned assignment requires the model's outputs and its box_coder")
        device = anchors.boxes.device
        predicted_boxes = self.box_coder.decode(outputs.box_regression.to(device), anchors.boxes)
        logits_by_class = outputs.class_logits.to(device).transpose(1, 2)
        matches, target_scores = self._align(
            ground_truth.boxes, ground_truth.labels, anchors, predicted_boxes, logits_by_class
        )
        return _build_assignment(matches, anchors, ground_truth)._replace(target_scores=target_scores)

    def match(self, gt_boxes: Tensor, anchors: AnchorGrid) -> Tensor:
        """The matches of a model that predicts its anchors, all with the same score."""
        gt_labels = torch.zeros_like(gt_boxes[..., 0], dtype=torch.int64)
        logits_by_class = gt_boxes.new_zeros(len(gt_boxes), 1, len(anchors.boxes))
        return self._align(gt_boxes, gt_labels, anchors, anchors.boxes[None], logits_by_class)[0]

    def _align(
        self, gt_boxes: Tensor, gt_labels: Tensor, anchors: AnchorGrid, predicted_boxes: Tensor, logits_by_class: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The (N, A) matches and target scores, for (N, A, 4) `predicted_boxes` and (N, classes, A) logits."""
        anchor_count = len(anchors.boxes)
        selections = []
        for start, boxes in _iterate_chunks(gt_boxes, anchor_count):
            labels = gt_labels[:, start : start + boxes.shape[1], None].clamp(min=0)
            scores = logits_by_class.gather(1, labels.expand(-1, -1, anchor_count)).float().sigmoid()
            iou = box_iou(boxes[:, :, None], predicted_boxes[:, None]).clamp_(min=_MIN_RANKED_IOU)
            alignment = scores.clamp_(min=_MIN_RANKED_SCORE).pow_(_SCORE_EXPONENT) * iou.pow(_IOU_EXPONENT)
            alignment = torch.where(_find_anchors_inside(boxes, anchors), alignment, 0)
            alignment, anchor_indices = alignment.topk(min(self.num_positives, anchor_count))
            selections.append((anchor_indices, alignment, iou.gather(2, anchor_indices)))
        anchor_indices, alignment, iou = (torch.cat(tensors, 1) for tensors in zip(*selections, strict=True))

        is_selected = alignment != 0  # true for NaN, which must reach the loss
        assignment_keys = anchor_indices.new_full((len(gt_boxes), anchor_count), -1)
        _scatter_assignment_keys(assignment_keys, anchor_indices, iou, is_selected, 0)
        matches = _decode_assignment_keys(assignment_keys)

        gt_indices = torch.arange(gt_boxes.shape[1], device=gt_boxes.device)[:, None]
        is_positive = is_selected & (matches.gather(1, anchor_indices.flatten(1)).view_as(anchor_indices) == gt_indices)
        max_alignment = (alignment * is_positive).amax(2, keepdim=True)
        max_iou = (iou * is_positive).amax(2, keepdim=True)
        scores = torch.where(is_positive, alignment / max_alignment * max_iou, 0)
        # An anchor is the positive of at most one box, so each sum has at most one term that is not 0.
        target_scores = scores.new_zeros(matches.shape).scatter_add_(1, anchor_indices.flatten(1), scores.flatten(1))
        return matches, target_scores


def build_assigner(config: ResolvedMatching, box_coder: BoxCoder | None = None) -> Assigner:
    """Builds the assigner that the `matching` settings describe. `box_coder` decodes the model's predictions."""
    if config.kind == "task_aligned":
        return TaskAlignedAssigner(config.candidates, box_coder)
    if config.kind == "atss":
        return ATSSAssigner(config.candidates)
    return MaxIoUAssigner(config.positive_iou, config.negative_iou)


def apply_ignore_boxes(matches: Tensor, ignore_boxes: Tensor, anchors: AnchorGrid) -> Tensor:
    """Marks as IGNORED the background anchors in (N, A) `matches` that lie in or match (N, any, 4) `ignore_boxes`."""
    anchor_areas = box_area(anchors.boxes)
    for _, boxes in _iterate_chunks(ignore_boxes, len(anchors.boxes)):
        intersections = _compute_intersections(boxes, anchors)
        unions = box_area(boxes)[..., None] + anchor_areas - intersections
        is_covered = (intersections > _IGNORE_COVERAGE * anchor_areas) | (intersections > _IGNORE_IOU * unions)
        matches = matches.masked_fill(is_covered.any(1) & (matches == BACKGROUND), IGNORED)
    return matches


def _build_assignment(matches: Tensor, anchors: AnchorGrid, ground_truth: GroundTruth) -> Assignment:
    matches = apply_ignore_boxes(matches, ground_truth.ignore_boxes, anchors)
    matched_gt_indices = matches.clamp(min=0)
    labels = torch.where(matches >= 0, ground_truth.labels.gather(1, matched_gt_indices), matches)
    return Assignment(labels, matched_gt_indices, ground_truth.boxes, anchors.boxes)


def _scatter_assignment_keys(
    assignment_keys: Tensor, anchor_indices: Tensor, iou: Tensor, is_positive: Tensor, first_gt_index: int
) -> None:
    """Raises the (N, A) `assignment_keys` of the positives among the (N, boxes, candidates) `anchor_indices`.

    A key holds the IoU in its upper 32 bits and the box's index in the lower, so that the maximum key of an anchor
    identifies the box with the highest IoU. An anchor with no box has -1.
    """
    gt_indices = torch.arange(first_gt_index, first_gt_index + iou.shape[1], device=iou.device)[:, None]
    keys = torch.where(is_positive, ((iou * 2**24).long() << 32) + gt_indices, -1)
    assignment_keys.scatter_reduce_(1, anchor_indices.flatten(1), keys.flatten(1), "amax")


def _decode_assignment_keys(assignment_keys: Tensor) -> Tensor:
    return torch.where(assignment_keys >= 0, assignment_keys & 0xFFFFFFFF, BACKGROUND)


def _find_anchors_inside(boxes: Tensor, anchors: AnchorGrid) -> Tensor:
    """An (N, M, A) mask of the anchors whose centers are in (N, M, 4) `boxes`. Padding contains none.

    A thinner box is widened to two strides of the finest level, since it could lie between the centers.
    """
    centers, sizes = split_center_size(boxes)
    half_sizes = torch.where(box_area(boxes)[..., None] > 0, (sizes / 2).clamp(min=max(anchors.strides[0])), 0)
    anchor_x, anchor_y = split_center_size(anchors.boxes)[0].T.contiguous()
    is_inside_x = (anchor_x - centers[..., :1]).abs_() < half_sizes[..., :1]
    is_inside_y = (anchor_y - centers[..., 1:]).abs_() < half_sizes[..., 1:]
    return is_inside_x & is_inside_y


def _iterate_chunks(boxes: Tensor, pairs_per_box: int) -> Iterator[tuple[int, Tensor]]:
    """Splits (N, M, 4) `boxes` along M to bound memory. Yields each chunk after its start index."""
    max_pairs = _MAX_CPU_PAIRS if boxes.is_cpu else _MAX_GPU_PAIRS
    chunk_size = max(max_pairs // (len(boxes) * pairs_per_box), 1)
    for start in range(0, boxes.shape[1], chunk_size):
        yield start, boxes[:, start : start + chunk_size]


def _compute_intersections(boxes: Tensor, anchors: AnchorGrid) -> Tensor:
    """(N, M, A) areas. On a grid, the overlap in x depends only on the column, and in y only on the row."""
    x1, y1, x2, y2 = boxes[..., None, None].unbind(2)
    intersections = []
    for level_anchors in anchors.split_levels():
        first_row = level_anchors[0]
        first_column = level_anchors[:, 0]
        widths = (torch.minimum(x2, first_row[..., 2]) - torch.maximum(x1, first_row[..., 0])).clamp_(min=0)
        heights = (torch.minimum(y2, first_column[..., 3]) - torch.maximum(y1, first_column[..., 1])).clamp_(min=0)
        intersections.append((heights.repeat(1, 1, 1, len(first_row)) * widths.flatten(2)[:, :, None]).flatten(2))
    return torch.cat(intersections, 2)


def _find_nearest_anchors(points: Tensor, anchors: AnchorGrid, location_count: int) -> Tensor:
    """The (N, M, candidates) anchors at each level's `location_count` locations nearest to (N, M, 2) xy `points`."""
    window_size = 2 * math.isqrt(location_count) + 1  # the nearest locations lie in this window around a point
    cell_anchor_indices = torch.arange(anchors.num_anchors_per_location, device=points.device)
    level_starts = anchors.level_starts
    anchor_indices = []
    for level_index, level_anchors in enumerate(anchors.split_levels()):
        row_count, column_count = anchors.grid_sizes[level_index]
        stride_y, stride_x = anchors.strides[level_index]
        offsets = points - split_center_size(level_anchors[0, 0, 0])[0]
        rows, distances_y = _find_nearby_cells(offsets[..., 1], stride_y, row_count, window_size)
        columns, distances_x = _find_nearby_cells(offsets[..., 0], stride_x, column_count, window_size)
        locations = (rows[..., None] * column_count + columns[..., None, :]).flatten(2)
        distances = (distances_y[..., None] + distances_x[..., None, :]).flatten(2)
        locations = locations.gather(2, distances.argsort(dim=2, stable=True)[..., :location_count])
        first_anchor_indices = level_starts[level_index] + locations * anchors.num_anchors_per_location
        anchor_indices.append(first_anchor_indices[..., None] + cell_anchor_indices)
    return torch.cat(anchor_indices, 2).flatten(2)


def _find_nearby_cells(offsets: Tensor, stride: int, cell_count: int, window_size: int) -> tuple[Tensor, Tensor]:
    """Along one axis: the indices and squared distances of the cells around `offsets` from the first cell's center."""
    positions = (offsets / stride)[..., None]
    window_size = min(window_size, cell_count)
    first_cells = (positions.round().long() - window_size // 2).clamp(0, cell_count - window_size)
    cells = first_cells + torch.arange(window_size, device=offsets.device)
    return cells, ((cells - positions) * stride).square()
