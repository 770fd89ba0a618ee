"""Fitting images of any size into a graph with a fixed input shape."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from retina.inference.backends.protocol import Backend, ResizedImage
from retina.runtime.errors import InputError
from retina.structures.detections import Detections
from retina.structures.image_sizes import ImageSize, ResizeConvention, ResizeSpec
from retina.structures.model_spec import Color, PostprocessConfig


class FixedShapeBackend:
    """A `Backend` that passes one image at a time to `backend`, at the top left of an input of `input_size`.

    Args:
        backend: Runs the model.
        input_size: The height and width of the input.
        mean: The model's mean color from 0 to 1, which fills the rest of the input.
        resize: The detector's rule for resizing, which must not ask for more than `input_size` holds.
    """

    def __init__(self, backend: Backend, input_size: ImageSize, mean: Color, resize: ResizeSpec) -> None:
        max_size = min(input_size) if resize.tile else max(input_size)
        if resize.size > max_size:
            raise InputError(
                f"the file was exported with --shape {input_size[1]}x{input_size[0]}, so it cannot run at a size of "
                f"{resize.size} px. Set size to at most {max_size}, or export it with another shape."
            )
        self.device = backend.device
        self.precision = backend.precision
        self.has_fixed_nms = backend.has_fixed_nms
        self._backend = backend
        self._input_size = input_size
        self._mean = mean

    def resize_image(self, image: np.ndarray, image_size: ImageSize, convention: ResizeConvention) -> ResizedImage:
        height, width = image_size
        scale = min(self._input_size[0] / height, self._input_size[1] / width, 1)
        fitted_size = (max(round(scale * height), 1), max(round(scale * width), 1))
        return self._backend.resize_image(image, fitted_size, convention)

    def get_batch_key(self, image_size: ImageSize) -> ImageSize:
        return self._input_size

    def detect(
        self, images: Sequence[ResizedImage], config: PostprocessConfig, min_score: float, required_score: float | None
    ) -> list[Detections]:
        detections_by_image = []
        for image in images:
            padded_image = pad_image(image, self._input_size, self._mean)
            [detections] = self._backend.detect([padded_image], config, min_score, required_score)
            extent = np.array([image.shape[1], image.shape[0]], np.float32)
            is_in_image = (detections.boxes[:, :2] < extent).all(1)
            clipped_boxes = np.minimum(detections.boxes, np.tile(extent, 2))
            detections_by_image.append(replace(detections, boxes=clipped_boxes)[is_in_image])
        return detections_by_image


def pad_image(image: np.ndarray, input_size: ImageSize, mean: Color) -> np.ndarray:
    """Pads an (h, w, 3) `image` to `input_size` in float32, with the color that normalization maps to 0."""
    height, width = input_size
    padded_image = np.tile(255 * np.array(mean * width, np.float32), (height, 1)).reshape(height, width, 3)
    padded_image[: image.shape[0], : image.shape[1]] = image
    return padded_image
