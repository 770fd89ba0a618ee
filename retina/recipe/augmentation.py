"""The default augmentation and the crop size."""

from typing import Any

import numpy as np

from retina.config.resolved import ResolvedAugment, ResolvedBalance
from retina.config.schema import Augment
from retina.data.annotations.dataset import DetectionDataset
from retina.data.pipeline.default_transforms import DEFAULT_TRANSFORMS, HORIZONTAL_FLIP
from retina.recipe.balancing import derive_copy_paste
from retina.recipe.flip_sensitivity import find_flip_sensitive_classes
from retina.recipe.geometry import round_up_to_stride
from retina.runtime.console import log_info

_MIN_CROP_ON_CPU = 256
_MIN_CROP_ON_GPU = 512


def derive_augment_config(
    request: Augment,
    balance: ResolvedBalance,
    dataset: DetectionDataset,
    box_sizes: np.ndarray,
    input_size: int,
    has_gpu: bool,
) -> ResolvedAugment:
    """`box_sizes` are (N, 2) widths and heights at the model's input."""
    transforms = _derive_transforms(dataset) if request.transforms is None else request.transforms
    # Small crops give more varied steps in the same time, but large objects must fit in them.
    large_object_side = np.percentile(box_sizes.max(1), 95)
    min_crop = _MIN_CROP_ON_GPU if has_gpu else _MIN_CROP_ON_CPU
    crop = round_up_to_stride(min(max(1.3 * large_object_side, min_crop), input_size))
    copy_paste = derive_copy_paste(balance, dataset)
    return ResolvedAugment(**request.with_defaults(crop=crop, copy_paste=copy_paste, transforms=transforms))


def _derive_transforms(dataset: DetectionDataset) -> list[dict[str, Any]]:
    flip_sensitive_classes = find_flip_sensitive_classes(dataset)
    if not flip_sensitive_classes:
        return list(DEFAULT_TRANSFORMS)
    log_info(f"Images are not flipped, since direction seems to matter for: {', '.join(flip_sensitive_classes[:4])}.")
    return [transform for transform in DEFAULT_TRANSFORMS if transform != HORIZONTAL_FLIP]
