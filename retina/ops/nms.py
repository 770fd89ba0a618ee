"""Class-wise non-maximum suppression (NMS) of a batch, image by image or as matrix products."""

import torch
from torch import Tensor
from torchvision.ops import nms

from retina.structures.boxes import box_iou

_CLASS_OFFSET = 2**20  # larger than any coordinate
# NMS takes quadratic time on a CPU and quadratic memory on a GPU, so more boxes go class by class on the CPU.
_MAX_JOINT_BOXES = {"cpu": 300, "cuda": 20_000}
_MATRIX_ITERATIONS = 12


def batched_nms(
    boxes: Tensor, scores: Tensor, labels: Tensor, num_classes: int, iou_threshold: float, max_detections: int
) -> Tensor:
    """Applies NMS within each image and class, as one operator that the ONNX exporter can translate.

    Args:
        boxes: (N, K, 4) xyxy.
        scores: (N, K), with 0 for padding.
        labels: (N, K) class indices below `num_classes`.
        num_classes: The model's class count.
        iou_threshold: A box is suppressed if a kept box with a higher score overlaps it by more than this.
        max_detections: Boxes beyond this many in one image may be suppressed too.

    Returns:
        `scores`, with 0 for the suppressed boxes.
    """
    # Eager mode bypasses the operator, whose first call imports the compiler and takes seconds.
    function = torch.ops.retina.batched_nms if torch.compiler.is_compiling() else _suppress_scores
    return function(boxes, scores, labels, num_classes, iou_threshold, max_detections)


def apply_matrix_nms(
    boxes: Tensor, labels: Tensor, is_candidate: Tensor, iou_threshold: float
) -> tuple[Tensor, Tensor]:
    """Greedy NMS as a fixed-point iteration (Cluster-NMS; Zheng et al., 2021), with static shapes and no read-back.

    Each iteration keeps the boxes that no box of the previous one suppresses. The only fixed point is greedy NMS's
    result, and each iteration settles at least one more link of every chain of overlapping boxes.

    Args:
        boxes: (N, K, 4) xyxy, in descending order of score.
        labels: (N, K) class indices.
        is_candidate: (N, K), false for padding.
        iou_threshold: As for `batched_nms`.

    Returns:
        The (N, K) mask of the kept boxes, and the (N,) mask of the images for which it is the fixed point.
    """
    is_overlapping = box_iou(boxes[:, :, None], boxes[:, None]) > iou_threshold
    is_overlapping &= labels[:, :, None] == labels[:, None]
    # Any precision will do: a sum of ones and zeros is either 0 or at least 1.
    dtype = torch.float16 if boxes.is_cuda else torch.float32
    suppression = is_overlapping.to(dtype).triu_(1)
    candidates = is_candidate[:, None].to(dtype)
    kept = candidates
    for _ in range(_MATRIX_ITERATIONS):
        previously_kept = kept
        kept = torch.baddbmm(candidates, kept, suppression, alpha=-1).relu_()
    return kept[:, 0] > 0, (kept == previously_kept)[:, 0].all(1)


def _suppress_scores(
    boxes: Tensor, scores: Tensor, labels: Tensor, num_classes: int, iou_threshold: float, max_detections: int
) -> Tensor:
    kept_scores = torch.zeros_like(scores)
    for image_index, image_scores in enumerate(scores):
        indices = image_scores.nonzero()[:, 0]
        kept = _apply_nms(
            boxes[image_index, indices], image_scores[indices], labels[image_index, indices], iou_threshold
        )
        kept_scores[image_index, indices[kept]] = image_scores[indices[kept]]
    return kept_scores


def _apply_nms(boxes: Tensor, scores: Tensor, labels: Tensor, iou_threshold: float) -> Tensor:
    """The indices of the kept boxes of one image, in no particular order."""
    device = boxes.device
    if device.type in _MAX_JOINT_BOXES and len(boxes) <= _MAX_JOINT_BOXES[device.type]:
        # An offset for each class keeps classes from overlapping. In float64, which MPS lacks, it is exact.
        return nms(boxes.double() + labels[:, None] * _CLASS_OFFSET, scores.double(), iou_threshold)
    boxes = boxes.cpu()
    scores = scores.cpu()
    labels = labels.cpu()
    indices_by_class = labels.argsort(stable=True).split(labels.bincount(minlength=1).tolist())
    kept = [indices[nms(boxes[indices], scores[indices], iou_threshold)] for indices in indices_by_class]
    return torch.cat(kept).to(device)


torch.library.custom_op("retina::batched_nms", _suppress_scores, mutates_args=()).register_fake(
    lambda boxes, scores, *settings: torch.empty_like(scores)
)
