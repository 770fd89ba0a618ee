"""Knowledge distillation: a teacher's dense predictions as soft targets for the model that trains, the student.

Only predictions are compared, at equal positions in the image, so the two models may differ in architecture, anchors,
box encoding and input size.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from retina.config import ResolvedConfig
from retina.inference.loading import load_trainable_model
from retina.losses import quality_focal_loss
from retina.model.box_coder import build_box_coder
from retina.model.head import HeadOutputs
from retina.model.optimization.apply import optimize_for_inference
from retina.model.postprocess import convert_softmax_logits
from retina.model.retinanet import RetinaNet
from retina.ops.anchors import AnchorGrid
from retina.ops.boxes import compute_iou_and_giou, gather_rows, split_center_size
from retina.runtime.console import log_info
from retina.runtime.devices import autocast
from retina.runtime.errors import InputError, format_list
from retina.structures.image_sizes import ImageSize
from retina.structures.model_spec import ModelSpec

# A lower score counts as 0. Focal loss leaves the background at a few percent, where a teacher's boxes are untrained.
_MIN_TEACHER_SCORE = 0.05
_BOX_WEIGHT = 2.0


class Distiller:
    """Computes the distillation loss of a batch, with static shapes and no read-back.

    Args:
        teacher: On the device of the training. It must have all of the student's classes.
        student_spec: The student's description.
        scale: The factor by which the student's input is resized for the teacher.
        gamma: The focusing exponent of the classification term.
        weight: The factor of the whole loss.
        precision: That of the teacher's forward pass.
    """

    def __init__(
        self, teacher: RetinaNet, student_spec: ModelSpec, scale: float, gamma: float, weight: float, precision: str
    ) -> None:
        self.teacher = optimize_for_inference(teacher)
        self.student_spec = student_spec
        self.scale = scale
        self.gamma = gamma
        self.weight = weight
        self.precision = precision
        self._student_box_coder = build_box_coder(student_spec.architecture, student_spec.anchors)
        class_indices = [teacher.spec.class_names.index(name) for name in student_spec.class_names]
        self._class_indices = torch.tensor(class_indices, device=teacher.device)
        # A CUDA graph reads these tensors, so they must outlive the model's LRU cache.
        self._anchors_by_size: dict[ImageSize, AnchorGrid] = {}

    def __call__(self, images: Tensor, outputs: HeadOutputs, anchors: AnchorGrid) -> dict[str, Tensor]:
        """Returns the loss "distillation", as a float32 sum like those of `DetectionCriterion`.

        Args:
            images: The student's (N, H, W, 3) RGB input from 0 to 255, before normalization.
            outputs: The student's predictions, with a dense `box_regression`.
            anchors: The student's anchors, on the device of `images`.
        """
        target_scores, target_boxes = self.predict_targets(images, anchors)
        logits = _convert_to_sigmoid_logits(outputs.class_logits, self.student_spec)
        class_loss = quality_focal_loss(logits, target_scores, self.gamma)
        predicted_boxes = self._student_box_coder.decode(outputs.box_regression, anchors.boxes)
        box_weights = target_scores.amax(2)
        # An anchor with no target predicts and targets its own box, which keeps its loss and gradient finite.
        has_target = (box_weights > 0)[..., None]
        predicted_boxes = torch.where(has_target, predicted_boxes, anchors.boxes)
        target_boxes = torch.where(has_target, target_boxes, anchors.boxes)
        _, giou = compute_iou_and_giou(predicted_boxes, target_boxes)
        box_loss = (box_weights * (1 - giou)).sum()
        return {"distillation": self.weight * (class_loss + _BOX_WEIGHT * box_loss)}

    @torch.no_grad()
    def predict_targets(self, images: Tensor, anchors: AnchorGrid) -> tuple[Tensor, Tensor]:
        """Returns the teacher's (N, A, classes) scores and (N, A, 4) xyxy boxes for the student's `anchors`.

        Each anchor gets the teacher's most confident prediction at its position, in the corresponding levels.
        """
        if self.scale != 1:
            pixels = images.permute(0, 3, 1, 2).float()
            pixels = interpolate(pixels, scale_factor=self.scale, mode="bilinear", antialias=self.scale < 1)
            images = pixels.permute(0, 2, 3, 1)
        inputs = self.teacher.normalize_and_pad(images)
        with autocast(inputs.device, self.precision):
            outputs = self.teacher(inputs)
        input_size = (inputs.shape[2], inputs.shape[3])
        teacher_anchors = self._anchors_by_size.setdefault(input_size, self.teacher.get_anchors(input_size))

        logits = _convert_to_sigmoid_logits(outputs.class_logits, self.teacher.spec)
        scores = logits.index_select(2, self._class_indices).float().sigmoid()
        anchor_indices = _select_teacher_anchors(scores.amax(2), teacher_anchors, anchors, self.scale)
        image_indices = torch.arange(len(images), device=images.device)[:, None]
        regression = outputs.box_regression[image_indices, anchor_indices]
        boxes = self.teacher.box_coder.decode(regression, teacher_anchors.boxes[anchor_indices]) / self.scale
        boxes[..., 2:].clamp_(min=boxes[..., :2] + 1e-2)  # GIoU needs an area
        scores = gather_rows(scores, anchor_indices)
        return scores.masked_fill(scores < _MIN_TEACHER_SCORE, 0), boxes


def load_teacher(name: str, class_names: Sequence[str]) -> RetinaNet:
    """Loads the model of `model.teacher`, which must have each of the student's `class_names`, in any order."""
    teacher = load_trainable_model(name)
    missing_names = [class_name for class_name in class_names if class_name not in teacher.spec.class_names]
    if missing_names:
        raise InputError(
            f"model.teacher: {name} lacks these classes of the training data:{format_list(missing_names)}\n"
            "Train the teacher on the same classes."
        )
    return teacher


def build_distiller(
    config: ResolvedConfig, student_spec: ModelSpec, image_sizes: np.ndarray, device: torch.device
) -> Distiller | None:
    """Builds the distiller of `model.teacher`, if that is set. The teacher sees objects at its own scale.

    Args:
        config: The run's recipe.
        student_spec: The description of the model that trains.
        image_sizes: The (images, 2) heights and widths of the training images.
        device: The device of the training.
    """
    if not config.model.teacher:
        return None
    teacher = load_teacher(config.model.teacher, student_spec.class_names).to(device)
    teacher_resize = teacher.spec.preprocessing.resize
    student_resize = student_spec.preprocessing.resize
    scales = [teacher_resize.compute_scale(size) / student_resize.compute_scale(size) for size in image_sizes.tolist()]
    scale = round(float(np.median(scales)), 3)
    log_info(f"Distilling from {config.model.teacher}, which sees each sample at {scale:g} times its size.")
    loss = config.loss
    return Distiller(teacher, student_spec, scale, loss.gamma, loss.distillation_weight, config.train.precision)


def _convert_to_sigmoid_logits(class_logits: Tensor, spec: ModelSpec) -> Tensor:
    return convert_softmax_logits(class_logits) if spec.decoding.softmax else class_logits


def _select_teacher_anchors(
    confidences: Tensor, teacher_anchors: AnchorGrid, student_anchors: AnchorGrid, scale: float
) -> Tensor:
    """For each student anchor, the (N, A) index of the teacher's anchor with the highest of (N, any) `confidences`."""
    teacher_strides = [stride / scale for stride, _ in teacher_anchors.strides]
    level_groups = _pair_levels([stride for stride, _ in student_anchors.strides], teacher_strides)
    selected_indices = []
    for level_anchors, teacher_levels in zip(student_anchors.split_levels(), level_groups, strict=True):
        centers = split_center_size(level_anchors.flatten(0, 2))[0] * scale
        candidates = torch.cat([_find_nearest_location(centers, teacher_anchors, level) for level in teacher_levels], 1)
        best_candidates = confidences[:, candidates].argmax(2, keepdim=True)
        selected_indices.append(candidates.expand(len(confidences), -1, -1).gather(2, best_candidates)[..., 0])
    return torch.cat(selected_indices, 1)


def _pair_levels(student_strides: Sequence[float], teacher_strides: Sequence[float]) -> list[list[int]]:
    """The teacher's levels for each of the student's: the nearest in stride, and all that have it as their nearest."""
    distances = np.abs(np.log(np.divide.outer(student_strides, teacher_strides)))
    is_paired = (distances == distances.min(0)) | (distances == distances.min(1, keepdims=True))
    return [np.flatnonzero(row).tolist() for row in is_paired]


def _find_nearest_location(points: Tensor, anchors: AnchorGrid, level_index: int) -> Tensor:
    """The (K, `num_anchors_per_location`) indices of the anchors of one level nearest to (K, 2) xy `points`."""
    row_count, column_count = anchors.grid_sizes[level_index]
    stride_y, stride_x = anchors.strides[level_index]
    level_start = anchors.level_starts[level_index]
    offsets = points - split_center_size(anchors.boxes[level_start])[0]
    rows = (offsets[:, 1] / stride_y).round().long().clamp(0, row_count - 1)
    columns = (offsets[:, 0] / stride_x).round().long().clamp(0, column_count - 1)
    first_indices = level_start + (rows * column_count + columns) * anchors.num_anchors_per_location
    return first_indices[:, None] + torch.arange(anchors.num_anchors_per_location, device=points.device)
