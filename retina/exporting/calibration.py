"""The inputs on which int8 quantization is calibrated, and the layers that it covers."""

import math
from typing import NamedTuple

import numpy as np

from retina.data.annotations.dataset import DetectionDataset
from retina.data.media.images import DecodedImage, ImageError
from retina.inference.backends.fixed_shape import pad_image
from retina.inference.detector import Detector
from retina.inference.tiling import compute_tile_grid
from retina.runtime.errors import InputError
from retina.structures.image_sizes import ImageSize

_MAX_INPUTS = 64
_MAX_PIXELS = 20_000_000


class QuantizationScope(NamedTuple):
    float_stem_depth: int  # this many first convolutions stay in fp32; with few channels, they are the most sensitive
    includes_heads: bool


FULL_SCOPE = QuantizationScope(float_stem_depth=2, includes_heads=True)
REDUCED_SCOPE = QuantizationScope(float_stem_depth=16, includes_heads=False)


def sample_calibration_inputs(
    detector: Detector, dataset: DetectionDataset, input_size: ImageSize | None
) -> list[np.ndarray]:
    """Preprocesses a seeded sample of the images or, for a tiled model, their tiles with the most boxes.

    Returns:
        RGB arrays of shape (1, height, width, 3), padded to `input_size` if the graph has a fixed one.
    """
    tiles_per_image = math.ceil(_MAX_INPUTS / len(dataset))
    inputs: list[np.ndarray] = []
    for image_index in np.random.default_rng(0).permutation(len(dataset)):
        try:
            _, decoded = detector.preprocess(dataset.paths[image_index], dataset.get_image_size(image_index))
        except ImageError:
            continue
        windows = compute_tile_grid(decoded.original_size, detector.resize.tile or max(decoded.original_size)).windows
        corners = dataset.boxes[dataset.get_annotation_slice(image_index), :2]
        box_counts = np.array([((corners >= window[:2]) & (corners < window[2:])).all(1).sum() for window in windows])
        for left, top, right, bottom in windows[np.argsort(-box_counts)[:tiles_per_image]]:
            tile = DecodedImage(decoded.image[top:bottom, left:right], (bottom - top, right - left))
            image = detector.resize_image(tile)
            if input_size is not None:
                image = pad_image(image, input_size, detector.spec.preprocessing.mean)
            inputs.append(image[None])
        if len(inputs) >= _MAX_INPUTS or sum(array.size // 3 for array in inputs) >= _MAX_PIXELS:
            break
    if not inputs:
        raise InputError(f"{dataset.source}: none of its images can be read. Run `retina check` on it.")
    return inputs
