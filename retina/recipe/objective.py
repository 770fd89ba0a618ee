"""The assigner, box encoding, loss and prior, which are derived together since each suits only some of the others."""

import math

from retina.config import Config
from retina.config.resolved import ResolvedLoss, ResolvedMatching
from retina.config.schema import Loss
from retina.data.annotations.dataset import DetectionDataset
from retina.runtime.errors import InputError
from retina.structures.image_sizes import ResizeSpec

_FOCUSING_GAMMA = 2.0
_PRIOR = 0.01
_MIN_POSITIVE_FRACTION = 1e-4  # most crops hold an object, however sparse the objects are
_LOCATIONS_PER_FINEST_LOCATION = 4 / 3  # each level has a quarter of the previous one's
_BOX_WEIGHT = 2.0
_TASK_ALIGNED_BOX_WEIGHT = 4.0  # its target scores, which weight the box loss, are well below 1


def derive_matching_config(request: Config) -> ResolvedMatching:
    """Task-aligned assignment with the loss and the box encoding for which it gains; else ATSS."""
    loss = request.loss
    has_default_loss = loss.kind == "quality" and loss.box == "giou" and not loss.gamma and loss.gamma_end is None
    is_task_aligned = has_default_loss and request.model.box_encoding != "deltas"
    return ResolvedMatching(**request.matching.with_defaults(kind="task_aligned" if is_task_aligned else "atss"))


def derive_box_encoding(request: Config, matching: ResolvedMatching) -> str:
    uses_giou = request.loss.box == "giou"
    if request.model.box_encoding == "distribution" and not uses_giou:
        raise InputError(f"loss.box={request.loss.box} needs model.box_encoding=deltas. Use loss.box=giou.")
    if request.model.box_encoding:
        return request.model.box_encoding
    return "distribution" if matching.kind == "task_aligned" and uses_giou else "deltas"


def derive_loss_config(request: Loss, matching: ResolvedMatching) -> ResolvedLoss:
    is_task_aligned = matching.kind == "task_aligned"
    # Focusing lowers the AP on task-aligned targets, most of which are small.
    has_aligned_targets = is_task_aligned and request.kind == "quality"
    values = request.with_defaults(
        gamma=0.0 if has_aligned_targets and request.gamma_end is None else _FOCUSING_GAMMA,
        box_weight=_TASK_ALIGNED_BOX_WEIGHT if is_task_aligned else _BOX_WEIGHT,
    )
    return ResolvedLoss(**values)


def derive_prior(
    loss: ResolvedLoss, matching: ResolvedMatching, dataset: DetectionDataset, resize: ResizeSpec, min_level: int
) -> float:
    """The paper's prior; at gamma 0, about the fraction of the class outputs that are positive, if that is less.

    Without focusing, a higher prior lets the negatives dominate the first steps. With many classes or sparse objects,
    the head then takes hundreds of steps to learn anything.
    """
    if loss.kind != "quality" or loss.gamma > 0:
        return _PRIOR
    image_sizes = [size for size in dataset.image_sizes.tolist() if min(size)]
    pixel_count = sum(math.prod(resize.compute_size(size)) for size in image_sizes)
    location_count = _LOCATIONS_PER_FINEST_LOCATION * pixel_count / 4**min_level
    positive_count = matching.candidates * int(dataset.count_boxes_by_class().sum())
    positive_fraction = max(positive_count / location_count, _MIN_POSITIVE_FRACTION) / len(dataset.class_names)
    return min(float(f"{positive_fraction:.1g}"), _PRIOR)
