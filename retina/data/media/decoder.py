"""What the image decoders have in common."""

from typing import NamedTuple, Protocol

import numpy as np

from retina.data.media.errors import ImageError
from retina.structures.image_sizes import ImageSize

MAX_PIXELS = 1_000_000_000
GDAL_NO_DATA_TAG = 42113  # a TIFF tag, whose value is a number as text


class ImageHeader(NamedTuple):
    """What is known of an image without decoding it."""

    stored_size: ImageSize  # before `orientation` is applied
    orientation: int = 1  # as in EXIF: 1 is upright, and 5 to 8 exchange height and width
    frame_count: int = 1  # frames of an animation, or pages
    is_high_bit_depth: bool = False
    dropped_band_count: int = 0
    has_pages_as_channels: bool = False

    @property
    def upright_size(self) -> ImageSize:
        height, width = self.stored_size
        return (width, height) if self.orientation >= 5 else (height, width)


class Raster(NamedTuple):
    """One frame as it is stored."""

    samples: np.ndarray  # (height, width, 1 or 3), of any numeric type
    no_data_value: float | None = None
    duration_seconds: float | None = None  # of an animation's frame


class ImageDecoder(Protocol):
    header: ImageHeader

    def decode(self, frame_index: int | None = None, min_size: ImageSize | None = None) -> Raster:
        """Decodes a frame, by default the current one. A JPEG may be reduced, but not below `min_size`."""


def check_pixel_count(name: str, pixel_count: int) -> None:
    if pixel_count > MAX_PIXELS:
        raise ImageError(name, f"has more than the limit of {MAX_PIXELS:,} pixels. Cut it into parts.")
