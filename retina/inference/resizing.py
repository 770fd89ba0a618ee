"""Image resizing without torch, for exported files.

It follows the arithmetic of `retina.ops.resizing`. Pillow's filter differs from torch's by one gray level in some
pixels, which would move the scores of an exported file away from its original's.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from retina.structures.image_sizes import ImageSize, ResizeConvention

_MAX_FIXED_POINT_BITS = 22
_CHUNK_VALUES = 1 << 17  # they fit in a CPU's cache


@dataclass(frozen=True)
class DeferredImage:
    """A resized image whose pixels a backend computes on its device. `np.asarray` computes them on the CPU."""

    original: np.ndarray  # (H, W, 3) uint8
    image_size: ImageSize
    convention: ResizeConvention
    hflip: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        return *self.image_size, 3

    def __getitem__(self, index: Any) -> "DeferredImage | np.ndarray":
        if isinstance(index, tuple) and index == np.s_[:, ::-1]:
            return replace(self, hflip=not self.hflip)
        return np.asarray(self)[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        image = resize_image(self.original, self.image_size, self.convention)
        return np.array(image[:, ::-1] if self.hflip else image, dtype, copy=copy)


def resize_image(image: np.ndarray, image_size: ImageSize, convention: ResizeConvention) -> np.ndarray:
    """Resizes an (H, W, 3) uint8 `image`: to float32 from 0 to 255 under torchvision's convention, else to uint8."""
    if image.shape[:2] == image_size:
        return image
    height, width = image_size
    if convention == "torchvision":
        return _interpolate_axis(_interpolate_axis(image, height, 0), width, 1)
    import cv2  # only some images need it

    # The horizontal pass comes first, and each pass rounds to uint8.
    image = cv2.transpose(_resize_rows(cv2.transpose(image), width))
    return _resize_rows(image, height)


def _interpolate_axis(image: np.ndarray, size: int, axis: int) -> np.ndarray:
    """Linear interpolation in float32. `cv2.resize` uses a thread pool, on which a forked process can deadlock."""
    input_size = image.shape[axis]
    positions = ((np.arange(size) + 0.5) * (input_size / size) - 0.5).clip(0, input_size - 1)
    indices = positions.astype(int)
    fractions = (positions - indices).astype(np.float32).reshape(-1, *[1] * (2 - axis))
    return image.take(indices, axis) * (1 - fractions) + image.take(indices + 1, axis, mode="clip") * fractions


def _resize_rows(image: np.ndarray, row_count: int) -> np.ndarray:
    source_indices, weights, fraction_bits = _build_filter(len(image), row_count)
    source_rows = image.reshape(len(image), -1)
    rows = np.empty((row_count, source_rows.shape[1]), np.uint8)
    chunk_size = max(_CHUNK_VALUES // (weights.shape[1] * rows.shape[1]), 1)
    for start in range(0, row_count, chunk_size):
        chunk = slice(start, start + chunk_size)
        sums = np.einsum("rt,rtv->rv", weights[chunk], source_rows[source_indices[chunk]].astype(np.int32))
        sums += 1 << (fraction_bits - 1)
        sums >>= fraction_bits
        rows[chunk] = np.minimum(sums, 255, out=sums)
    return rows.reshape(row_count, -1, 3)


@lru_cache(maxsize=16)
def _build_filter(input_size: int, output_size: int) -> tuple[np.ndarray, np.ndarray, int]:
    """An antialiased bilinear filter: its (output, taps) input indices and weights, and their fixed-point bits."""
    scale = input_size / output_size
    radius = max(scale, 1.0)
    centers = (np.arange(output_size)[:, None] + 0.5) * scale
    columns = np.floor(centers - radius + 0.5).astype(int) + np.arange(2 * int(np.ceil(radius)) + 1)
    weights = (1 - np.abs((columns - centers + 0.5) / radius)).clip(min=0) * ((columns >= 0) & (columns < input_size))
    weights /= weights.sum(1, keepdims=True)
    # torch uses the most bits with which every weight fits in int16.
    fraction_bits = max(
        bits for bits in range(1, _MAX_FIXED_POINT_BITS + 1) if int(0.5 + weights.max() * 2**bits) < 2**15
    )
    fixed_point_weights = (weights * 2**fraction_bits + 0.5).astype(np.int32)
    is_used_tap = fixed_point_weights.any(0)
    return columns.clip(0, input_size - 1)[:, is_used_tap], fixed_point_weights[:, is_used_tap], fraction_bits
