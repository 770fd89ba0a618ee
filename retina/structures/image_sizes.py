"""The size at which the model receives an image."""

from dataclasses import dataclass, replace
from typing import Literal

ImageSize = tuple[int, int]  # height, width
ResizeConvention = Literal["antialiased", "torchvision"]

# The backbone's coarsest stride. Images are padded on the right and at the bottom to a multiple of it.
PAD_MULTIPLE = 32


@dataclass(frozen=True)
class ResizeSpec:
    """The rule from an image's original size to its input size."""

    size: int  # the long side; or its limit, if `short_side` is set
    short_side: int | None = None
    # "torchvision": sizes are floored, and pixels are interpolated in float32 with no antialiasing.
    convention: ResizeConvention = "antialiased"
    tile: int | None = None  # if set, this many pixels are resized to `size`, whatever the image's size

    def compute_scale(self, image_size: ImageSize) -> float:
        if self.tile:
            return self.size / self.tile
        scale = self.size / max(image_size)
        return min(scale, self.short_side / min(image_size)) if self.short_side else scale

    def compute_size(self, image_size: ImageSize) -> ImageSize:
        to_integer = int if self.convention == "torchvision" else round
        scale = self.compute_scale(image_size)
        return max(to_integer(image_size[0] * scale), 1), max(to_integer(image_size[1] * scale), 1)

    def compute_min_decode_size(self, image_size: ImageSize) -> ImageSize:
        """The smallest size at which a large JPEG is decoded. Without the factor of 2, DCT scaling lowers AP."""
        height, width = self.compute_size(image_size)
        return 2 * height, 2 * width

    def with_size(self, size: int) -> "ResizeSpec":
        """Returns the same rule with another long side. `short_side` keeps its ratio to it."""
        short_side = self.short_side and max(round(self.short_side * size / self.size), 1)
        return replace(self, size=size, short_side=short_side)


def ceil_divide(dividend: int, divisor: int) -> int:
    # Not -(-a // b): ONNX's integer division truncates toward zero.
    return (dividend + divisor - 1) // divisor


def compute_padded_size(image_size: ImageSize) -> ImageSize:
    height, width = image_size
    return ceil_divide(height, PAD_MULTIPLE) * PAD_MULTIPLE, ceil_divide(width, PAD_MULTIPLE) * PAD_MULTIPLE
