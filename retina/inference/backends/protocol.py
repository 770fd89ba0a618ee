"""The interface between a `Detector` and the runtime that executes its model."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from retina.structures.detections import Detections
from retina.structures.image_sizes import ImageSize, ResizeConvention
from retina.structures.model_spec import PostprocessConfig

ResizedImage = Any  # an (H, W, 3) array or a `DeferredImage`


class Backend(Protocol):
    """Its methods may be called from several threads."""

    device: str
    precision: str
    has_fixed_nms: bool  # whether an exported graph holds NMS, so that `detect` cannot apply `config`

    def resize_image(self, image: np.ndarray, image_size: ImageSize, convention: ResizeConvention) -> ResizedImage:
        """Resizes an (H, W, 3) uint8 `image`, to uint8 or to float32 from 0 to 255."""

    def get_batch_key(self, image_size: ImageSize) -> ImageSize:
        """Images may share a batch if this is equal for them. Then no image's detections depend on the others."""

    def detect(
        self, images: Sequence[ResizedImage], config: PostprocessConfig, min_score: float, required_score: float | None
    ) -> list[Detections]:
        """Runs the model and the postprocessor.

        Args:
            images: Resized (H, W, 3) RGB images with one batch key.
            config: The postprocessing settings. An exported file has its own built in.
            min_score: The lowest score to return.
            required_score: Every detection above this score is required, whatever the limits in `config`. A result
                that may lack some is marked as truncated. With None, the limits apply and nothing is marked.

        Returns:
            The detections of each image, in its pixels.
        """
