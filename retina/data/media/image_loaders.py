"""Access to the pixels of a result, which stay in memory only if they cannot be decoded again."""

import os
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from retina.data.media.errors import ImageError, translate_decoder_errors
from retina.data.media.images import EncodedBytes, ImageSource, read_image
from retina.structures.detections import ImageLoader
from retina.structures.model_spec import IntensityMapping


@dataclass(frozen=True, eq=False)
class _ArrayLoader:
    image: np.ndarray

    def __call__(self) -> np.ndarray:
        return self.image


class _DecodingLoader:
    """Decodes a file, or its bytes, unless something else still refers to the decoded image."""

    def __init__(self, source: str | bytes, intensity_mapping: IntensityMapping, image: np.ndarray) -> None:
        self._source = source
        self._intensity_mapping = intensity_mapping
        self._file_version = _read_file_version(source)
        self._image_reference: weakref.ref[np.ndarray] | None = weakref.ref(image)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_image_reference": None}

    def __call__(self) -> np.ndarray:
        image = self._image_reference() if self._image_reference else None
        if image is not None:
            return image
        if _read_file_version(self._source) != self._file_version:
            raise ImageError(str(self._source), "was modified after the detection. Detect its objects again.")
        return read_image(self._source, self._intensity_mapping).image


def create_image_loader(source: ImageSource, intensity_mapping: IntensityMapping, image: np.ndarray) -> ImageLoader:
    """Returns a function that gives `image`, the (H, W, 3) result of decoding `source` with `intensity_mapping`."""
    if isinstance(source, EncodedBytes):
        return _DecodingLoader(bytes(source), intensity_mapping, image)
    if isinstance(source, str | os.PathLike):
        return _DecodingLoader(os.path.abspath(source), intensity_mapping, image)
    return _ArrayLoader(image)


def _read_file_version(source: str | bytes) -> tuple[int, int] | None:
    if isinstance(source, bytes):
        return None
    with translate_decoder_errors(source):
        status = os.stat(source)
    return status.st_size, status.st_mtime_ns
