"""The input size of a detector, and the mapping of boxes from its input back to the original image."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from retina.config.schema import MAX_INPUT_SIZE, MAX_TILE, MIN_INPUT_SIZE
from retina.data.media.images import DecodedImage
from retina.runtime.errors import InputError
from retina.structures.detections import Detections
from retina.structures.image_sizes import ImageSize, ResizeSpec
from retina.structures.model_spec import PreprocessConfig


class PreprocessedImage(NamedTuple):
    resized: np.ndarray | None  # (H, W, 3); None if it is resized just before the model runs, as each tile is
    decoded: DecodedImage


def resolve_resize_spec(config: PreprocessConfig, size: int | None, tile: int | None) -> ResizeSpec:
    """Applies the user's `size` and `tile` to a model's preprocessing.

    Without `size`, a tile is resized by the same factor as the training images, so that objects have the same scale.
    """
    if size is not None and not MIN_INPUT_SIZE <= size <= MAX_INPUT_SIZE:
        raise InputError(f"size must be from {MIN_INPUT_SIZE} to {MAX_INPUT_SIZE}, not {size}.")
    if tile is None:
        return config.resize.with_size(size or config.resize.size)
    if not MIN_INPUT_SIZE <= tile <= MAX_TILE:
        raise InputError(f"tile must be from {MIN_INPUT_SIZE} to {MAX_TILE} pixels, not {tile}.")
    size = size or round(tile * (config.scale or config.resize.compute_scale((tile, tile))))
    if not MIN_INPUT_SIZE / 2 <= size <= MAX_INPUT_SIZE:
        raise InputError(f"tile={tile} would be resized to {size} px. Choose another tile, or set size.")
    return ResizeSpec(size, None, config.resize.convention, tile)


def resolve_context_resize_spec(config: PreprocessConfig, tile: int) -> ResizeSpec | None:
    """Returns the rule for a pass with the field of view of a training image, or None if `tile` is as wide."""
    if config.resize.tile:
        return config.resize if tile < config.resize.tile else None
    if config.scale is None:  # the size of the training images is unknown, so the pass takes the whole image
        return config.resize
    field_of_view = round(config.resize.size / config.scale)
    return (
        ResizeSpec(config.resize.size, None, config.resize.convention, field_of_view) if tile < field_of_view else None
    )


def rescale_detections(detections: Detections, input_size: ImageSize, original_size: ImageSize) -> Detections:
    """Maps boxes from an image of `input_size` to one of `original_size`, and clips them to it."""
    input_extent = np.array(input_size[::-1] * 2, np.float32)
    original_extent = np.array(original_size[::-1] * 2, np.float32)
    return replace(detections, boxes=np.clip(detections.boxes * (original_extent / input_extent), 0, original_extent))
