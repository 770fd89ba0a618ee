"""The default flip and color jitter, which need no albumentations: their settings, and their pixels on the host."""

from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np

HORIZONTAL_FLIP: dict[str, Any] = {"name": "HorizontalFlip", "p": 0.5}
BRIGHTNESS_CONTRAST: dict[str, Any] = {
    "name": "RandomBrightnessContrast",
    "brightness_limit": 0.2,
    "contrast_limit": 0.25,
    "p": 0.7,
}
# The hue shift is small, since color may distinguish classes.
HUE_SATURATION: dict[str, Any] = {
    "name": "HueSaturationValue",
    "hue_shift_limit": 4,
    "sat_shift_limit": 30,
    "val_shift_limit": 0,
    "p": 0.5,
}
DEFAULT_TRANSFORMS = (HORIZONTAL_FLIP, BRIGHTNESS_CONTRAST, HUE_SATURATION)
HUE_PERIOD = 180  # OpenCV's unit of hue is two degrees


def are_default_transforms(transforms: Sequence[Mapping[str, Any]]) -> bool:
    """Whether `transforms` are some or all of the defaults, in their order."""
    return list(transforms) == [transform for transform in DEFAULT_TRANSFORMS if transform in transforms]


def jitter_color(image: np.ndarray, contrast: float, brightness: float, hue: float, saturation: float) -> np.ndarray:
    """Returns a changed copy of the (H, W, 3) uint8 RGB `image`, or `image` itself if every shift is 0.

    Args:
        image: The pixels.
        contrast: The values are multiplied by 1 plus this.
        brightness: Then this is added, in levels of 0 to 255.
        hue: The rotation of the hue, in units of two degrees.
        saturation: This is added to the saturation of every pixel that is not gray, in levels of 0 to 255.
    """
    levels = np.arange(256)
    if contrast or brightness:
        image = cv2.LUT(image, _round_to_uint8(levels * (1 + contrast) + brightness))
    if hue or saturation:
        hues = (levels + round(hue)) % HUE_PERIOD
        saturations = np.where(levels > 0, levels + saturation, 0)
        table = _round_to_uint8(np.stack([hues, saturations, levels], 1)[None])
        image = cv2.cvtColor(cv2.LUT(cv2.cvtColor(image, cv2.COLOR_RGB2HSV), table), cv2.COLOR_HSV2RGB)
    return image


def _round_to_uint8(values: np.ndarray) -> np.ndarray:
    return values.round().clip(0, 255).astype(np.uint8)
