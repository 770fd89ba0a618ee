"""Decoding any image to upright 8-bit RGB, by one set of rules."""

import io
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from retina.data.media.decoder import ImageDecoder, ImageHeader, Raster
from retina.data.media.errors import ImageError, open_regular_file, translate_decoder_errors
from retina.data.media.intensity import map_to_uint8
from retina.data.media.pillow_decoder import PillowDecoder, open_pillow_decoder, read_encoded_bytes
from retina.data.media.tensors import convert_tensor, is_tensor
from retina.runtime.errors import InputError
from retina.runtime.forking import block_forks
from retina.structures.image_sizes import ImageSize
from retina.structures.model_spec import DEFAULT_INTENSITY_MAPPING, IntensityMapping

if TYPE_CHECKING:
    from torch import Tensor

EncodedBytes = bytes | bytearray | memoryview  # the content of an image file
DecodableSource = str | os.PathLike[str] | EncodedBytes | Image.Image
type ImageSource = DecodableSource | np.ndarray | Tensor

JPEG_SUFFIXES = frozenset({".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"})
TIFF_SUFFIXES = frozenset({".tif", ".tiff", ".btf", ".gtiff", ".geotiff"})
IMAGE_SUFFIXES = JPEG_SUFFIXES.union(
    TIFF_SUFFIXES,
    {".png", ".apng", ".gif", ".webp", ".avif", ".heic", ".heif", ".hif", ".jp2", ".j2k"},
    {".bmp", ".tga", ".pbm", ".pgm", ".ppm", ".pnm"},
)

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HUGE_IMAGE_PIXELS = 1 << 27
_huge_image_lock = threading.Lock()  # without it, every thread would hold gigabytes at once

# For each EXIF orientation: the steps along the stored rows and columns. From 5 on, a transposition follows.
_ORIENTATION_STEPS = {1: (1, 1), 2: (1, -1), 3: (-1, -1), 4: (-1, 1), 5: (1, 1), 6: (-1, 1), 7: (-1, -1), 8: (1, -1)}


class DecodedImage(NamedTuple):
    image: np.ndarray  # (height, width, 3) uint8; smaller than `original_size` after reduced decoding
    original_size: ImageSize


@block_forks()
def read_image(
    source: ImageSource,
    intensity_mapping: IntensityMapping = DEFAULT_INTENSITY_MAPPING,
    annotated_size: ImageSize | None = None,
    min_decode_size: Callable[[ImageSize], ImageSize] | None = None,
) -> DecodedImage:
    """Decodes one image.

    Args:
        source: A path, the bytes of a file, a PIL image, a (height, width, 3) uint8 RGB array, or a tensor that
            `convert_tensor` accepts.
        intensity_mapping: The rule for samples of more than 8 bits.
        annotated_size: The size that the annotations state. If it is that of the stored pixels and not of the
            upright image, the EXIF orientation is not applied.
        min_decode_size: Maps the image's size to the smallest acceptable one, so that a JPEG file can be decoded at
            a reduced size. Those pixels differ slightly from a resized full decoding.

    Raises:
        ImageError: The file is unreadable or corrupt, has several frames, or doesn't have `annotated_size`.
    """
    if is_tensor(source):
        source = convert_tensor(source)
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.ndim != 3 or source.shape[2] != 3 or not source.size:
            raise InputError(f"an image array must be (height, width, 3) uint8 RGB, not {source.shape} {source.dtype}.")
        return DecodedImage(source, (source.shape[0], source.shape[1]))
    if isinstance(source, Image.Image) and _has_lost_bits(source):
        source = _get_source_name(source)
    with open_decoder(source) as decoder:
        header = _validate_header(source, decoder.header, annotated_size)
        min_size = None
        if min_decode_size and not isinstance(source, Image.Image):  # reduction would modify the caller's image
            min_size = min_decode_size(header.upright_size)
            if header.orientation >= 5:
                min_size = min_size[::-1]
        is_huge = header.stored_size[0] * header.stored_size[1] > _HUGE_IMAGE_PIXELS
        with _huge_image_lock if is_huge else nullcontext():
            image = convert_raster(decoder.decode(min_size=min_size), header.orientation, intensity_mapping)
        return DecodedImage(image, header.upright_size)


def read_image_header(path: str | os.PathLike[str]) -> ImageHeader:
    """The size, EXIF orientation, frame count and bit depth of an image file, without decoding it."""
    with open_decoder(path) as decoder:
        return decoder.header


def read_image_size(path: str, annotated_size: ImageSize | None = None) -> ImageSize:
    """The `original_size` that `read_image` returns, from the header alone."""
    return _validate_header(path, read_image_header(path), annotated_size).upright_size


def is_image_name(name: str | os.PathLike[str]) -> bool:
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES


@contextmanager
def open_decoder(source: DecodableSource) -> Iterator[ImageDecoder]:
    """Selects the decoder by the content of `source`. Any failure inside the context becomes an `ImageError`."""
    if not isinstance(source, Image.Image | str | os.PathLike | EncodedBytes):
        raise InputError(
            "an image must be a path, the bytes of a file, a PIL image, an RGB uint8 array or a tensor, "
            f"not {type(source).__name__}."
        )
    name = _get_source_name(source)
    with translate_decoder_errors(name):
        if not isinstance(source, Image.Image):
            with io.BytesIO(source) if isinstance(source, EncodedBytes) else open_regular_file(name) as file:
                if file.read(4) in _TIFF_SIGNATURES:
                    yield _open_tiff_decoder(file, name)
                else:
                    with open_pillow_decoder(file, name) as decoder:
                        yield decoder
        elif source.format == "TIFF" and getattr(source, "tile", None):  # not loaded, so all its bits are available
            yield _open_tiff_decoder(io.BytesIO(read_encoded_bytes(source)), name, source.tell())
        else:
            yield PillowDecoder(source)


def convert_raster(raster: Raster, orientation: int, intensity_mapping: IntensityMapping) -> np.ndarray:
    """Converts stored samples to an upright (height, width, 3) uint8 image."""
    image = raster.samples
    if image.dtype != np.uint8:
        image = map_to_uint8(image, intensity_mapping, raster.no_data_value)
    elif image.shape[2] == 1:
        image = image.repeat(3, axis=2)
    # Pixels are moved as single 3-byte elements, which is faster than moving each channel.
    pixels = np.ascontiguousarray(image).view("V3")[..., 0]
    return np.ascontiguousarray(apply_orientation(pixels, orientation))[..., None].view(np.uint8)


def apply_orientation(samples: np.ndarray, orientation: int) -> np.ndarray:
    """An upright view of the stored `samples` (height, width, ...)."""
    row_step, column_step = _ORIENTATION_STEPS[orientation]
    flipped = samples[::row_step, ::column_step]
    return flipped.swapaxes(0, 1) if orientation >= 5 else flipped


def _open_tiff_decoder(file: BinaryIO, name: str, page_index: int | None = None) -> ImageDecoder:
    from retina.data.media.tiff_decoder import TiffDecoder  # tifffile is slow to import

    return TiffDecoder(file, name, page_index)


def _get_source_name(source: DecodableSource) -> str:
    if isinstance(source, Image.Image):
        return os.fsdecode(getattr(source, "filename", "")) or "the PIL image"
    return "the encoded image" if isinstance(source, EncodedBytes) else os.fspath(source)


def _has_lost_bits(image: Image.Image) -> bool:
    """Whether `image` holds the unmodified high bytes of a 16-bit color file, which is all that Pillow loads."""
    is_loaded = not getattr(image, "tile", None)
    if not is_loaded or image.format not in ("PNG", "TIFF", "PPM") or image.mode not in ("RGB", "RGBA"):
        return False
    path = _get_source_name(image)
    with suppress(ImageError):  # it came from a stream, or its file is gone
        if read_image_header(path).is_high_bit_depth:
            with Image.open(path) as reopened:
                return reopened.tobytes() == image.tobytes()
    return False


def _validate_header(source: DecodableSource, header: ImageHeader, annotated_size: ImageSize | None) -> ImageHeader:
    """`header`, with the orientation under which the image has `annotated_size`."""
    # A PIL image stands for its current frame.
    if header.frame_count > 1 and not isinstance(source, Image.Image):
        raise ImageError(
            _get_source_name(source),
            f"has {header.frame_count} pages or frames, where one image is expected. Save each as a file; "
            "only `stream` and the `predict` command read them all.",
            "multiple_frames",
        )
    if not annotated_size or not all(annotated_size) or annotated_size == header.upright_size:
        return header
    if annotated_size == header.stored_size:
        return header._replace(orientation=1)
    height, width = header.upright_size
    raise ImageError(
        _get_source_name(source),
        f"is {width}x{height} pixels, but its annotations are for {annotated_size[1]}x{annotated_size[0]}. "
        "Use the image that was annotated, or correct the annotations.",
        "size_mismatch",
    )
