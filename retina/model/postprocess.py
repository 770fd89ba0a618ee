"""From head outputs to detections: candidate selection, decoding, NMS and box voting, all in float32."""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from retina.model.box_coder import BoxCoder
from retina.model.head import HeadOutputs
from retina.ops.anchors import AnchorGrid
from retina.ops.boxes import gather_rows
from retina.ops.nms import batched_nms
from retina.ops.selection import select_top_logits
from retina.ops.voting import apply_box_voting
from retina.structures.model_spec import PostprocessConfig

# A runtime may compute an exported graph in fp16, where the area of a 256 px box overflows. NMS and voting therefore
# measure in this many pixels: a power of 2, so that no result changes in fp32.
_STATIC_BOX_UNIT = 64


class Candidates(NamedTuple):
    """The class outputs that may become detections. A score of 0 marks padding."""

    anchor_indices: Tensor  # (N, K)
    labels: Tensor  # (N, K)
    scores: Tensor  # (N, K)
    cutoff_scores: Tensor  # (N,): `candidates_per_level` dropped no score above this


class BatchedDetections(NamedTuple):
    """The detections of N images, in descending order of score. A score of 0 marks padding."""

    boxes: Tensor  # (N, D, 4) xyxy, in pixels of the model's input
    scores: Tensor  # (N, D)
    labels: Tensor  # (N, D)
    cutoff_scores: Tensor  # (N,): the limits dropped no score above this


class Postprocessor(nn.Module):
    """The postprocessing of eager mode and of exported graphs.

    Args:
        config: The limits, and the settings of NMS and box voting.
        box_coder: The regression head's box coder.
    """

    def __init__(self, config: PostprocessConfig, box_coder: BoxCoder) -> None:
        super().__init__()
        self.config = config
        self.box_coder = box_coder

    def forward(
        self, outputs: HeadOutputs, anchors: AnchorGrid, image_sizes: Tensor, score_threshold: float | None = None
    ) -> BatchedDetections:
        """Converts a batch of head outputs to detections.

        Args:
            outputs: The model's outputs for N images.
            anchors: The anchors of the padded input.
            image_sizes: (N, 2) or (1, 2): the height and width of the images before padding, which clip the boxes.
            score_threshold: The lowest score to return. With None, no shape depends on the values, as an
                exported graph requires.

        Raises:
            FloatingPointError: With a `score_threshold`, a candidate's score or box is not finite.
        """
        candidates = self.select_candidates(outputs.class_logits, anchors, score_threshold)
        return self.merge_candidates(candidates, outputs, anchors, image_sizes, score_threshold)

    def merge_candidates(
        self,
        candidates: Candidates,
        outputs: HeadOutputs,
        anchors: AnchorGrid,
        image_sizes: Tensor,
        score_threshold: float | None,
    ) -> BatchedDetections:
        """The steps of `forward` after `select_candidates`."""
        config = self.config
        anchor_indices, labels, scores, cutoff_scores = candidates
        boxes = self.decode_boxes(outputs.box_regression, anchors.boxes, anchor_indices, image_sizes)

        is_static = score_threshold is None
        if is_static:
            boxes = boxes * (1 / _STATIC_BOX_UNIT)
        elif not (boxes.sum() + scores.sum()).isfinite():
            raise FloatingPointError("a candidate's score or box is not finite")
        nms_scores = scores if score_threshold is None else scores * (scores >= score_threshold)
        num_classes = outputs.class_logits.shape[2]
        nms_scores = batched_nms(boxes, nms_scores, labels, num_classes, config.nms_iou, config.max_detections)
        survivor_count = nms_scores.shape[1] if is_static else int(nms_scores.count_nonzero(1).max())
        kept_scores, kept_indices = nms_scores.topk(min(survivor_count, config.max_detections))
        if survivor_count >= config.max_detections:
            cutoff_scores = cutoff_scores.maximum(kept_scores[:, -1])
        kept_boxes = gather_rows(boxes, kept_indices)
        kept_labels = labels.gather(1, kept_indices)
        if config.vote:
            voted_boxes = apply_box_voting(kept_boxes, kept_labels, boxes, scores, labels, config.min_score, is_static)
            # In fp16, a box with no area or no votes gives 0 / 0.
            kept_boxes = voted_boxes.where(voted_boxes >= 0, kept_boxes) if is_static else voted_boxes
        if is_static:
            kept_boxes = kept_boxes * _STATIC_BOX_UNIT
        return BatchedDetections(kept_boxes, kept_scores, kept_labels, cutoff_scores)

    def select_candidates(self, class_logits: Tensor, anchors: AnchorGrid, score_threshold: float | None) -> Candidates:
        """Selects the top `candidates_per_level` outputs of each image and level, above `compute_min_logit`."""
        limit = self.config.candidates_per_level
        min_logit = None if score_threshold is None else self.compute_min_logit(score_threshold)
        cutoff_scores = torch.zeros(class_logits.shape[0], device=class_logits.device)
        selections = []
        for start, end in pairwise(anchors.level_starts):
            level_logits = class_logits[:, start:end]
            if self.config.softmax:
                level_logits = convert_softmax_logits(level_logits)
            anchor_indices, labels, logits = select_top_logits(level_logits, limit, min_logit)
            selections.append((anchor_indices + start, labels, logits.float()))
            if logits.shape[1] == limit:
                cutoff_scores = cutoff_scores.maximum(logits.amin(1).float().sigmoid())
        anchor_indices, labels, logits = (torch.cat(tensors, 1) for tensors in zip(*selections, strict=True))
        if min_logit is None:
            return Candidates(anchor_indices, labels, logits.sigmoid(), cutoff_scores)
        is_padding = logits <= min_logit  # False for NaN, which must reach the check for finite scores
        scores = logits.sigmoid().masked_fill(is_padding, 0)
        columns = (~is_padding).any(0).nonzero()[:, 0]
        return Candidates(anchor_indices[:, columns], labels[:, columns], scores[:, columns], cutoff_scores)

    def compute_min_logit(self, score_threshold: float) -> float:
        """The logit that a candidate must exceed. Those below the threshold vote too, so that no box depends on it."""
        return _compute_logit(min(score_threshold, self.config.min_score) if self.config.vote else score_threshold)

    def decode_boxes(
        self, box_regression: Tensor, anchor_boxes: Tensor, anchor_indices: Tensor, image_sizes: Tensor
    ) -> Tensor:
        """The (N, K, 4) boxes of the anchors at (N, K) `anchor_indices`, clipped to their images."""
        image_indices = torch.arange(anchor_indices.shape[0], device=anchor_indices.device)[:, None]
        boxes = self.box_coder.decode(box_regression[image_indices, anchor_indices], anchor_boxes[anchor_indices])
        return clip_boxes(boxes, image_sizes)


def clip_boxes(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """Clips (N, K, 4) xyxy `boxes` to (N, 2) or (1, 2) `image_sizes`, which are heights and widths."""
    max_coordinates = torch.cat([image_sizes[:, 1:], image_sizes[:, :1]] * 2, 1)[:, None]
    return boxes.clamp(min=0).minimum(max_coordinates)


def convert_softmax_logits(logits: Tensor) -> Tensor:
    """Returns logits whose sigmoid is the softmax of (..., classes) `logits` beside a background logit of 0."""
    log_probabilities = pad(logits.float(), (1, 0)).log_softmax(-1)[..., 1:]
    return log_probabilities - (1 - log_probabilities.exp()).clamp(min=1e-7).log()


def _compute_logit(probability: float) -> float:
    if probability <= 0:
        return -math.inf
    if probability >= 1:
        return math.inf
    return math.log(probability / (1 - probability))
