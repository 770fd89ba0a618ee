"""Decoding with Pillow, with pi-heif as its plugin, and with a faster path for JPEG files."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image

from retina.data.media.decoder import GDAL_NO_DATA_TAG, MAX_PIXELS, ImageHeader, Raster, check_pixel_count
from retina.structures.image_sizes import ImageSize

_STRIP_PIXELS = 1 << 20
_HAS_IMAGECODECS = find_spec("imagecodecs") is not None  # without it, only TIFF files fail
_JPEG_START_OF_SCAN = b"\xff\xda"
_JPEG_END_OF_IMAGE = b"\xff\xd9"

warnings.filterwarnings("ignore", "Corrupt EXIF data", module="PIL")  # such an image counts as upright


class PillowDecoder:
    """An `ImageDecoder` for a PIL image."""

    def __init__(self, image: Image.Image) -> None:
        self._image = image
        # The further images of an MPO file are previews, depth maps or gain maps of the first.
        frame_count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
        self.header = ImageHeader(
            stored_size=(image.height, image.width),
            orientation=_read_orientation(image),
            frame_count=frame_count,
            is_high_bit_depth=image.mode[0] in "IF" or _has_16_bit_color(image),
        )

    def decode(self, frame_index: int | None = None, min_size: ImageSize | None = None) -> Raster:
        image = self._image
        if frame_index is not None and self.header.frame_count > 1:
            image.seek(frame_index)
        if image.mode[0] in "IF":
            no_data_text = getattr(image, "tag_v2", {}).get(GDAL_NO_DATA_TAG)
            return Raster(np.asarray(image)[..., None], float(no_data_text) if no_data_text else None)
        if _has_16_bit_color(image) and self.header.frame_count == 1:
            return Raster(_decode_16_bit_color(read_encoded_bytes(image)))
        if min_size:
            image.draft(None, min_size[::-1])
        samples = _convert_to_rgb(image)
        duration_ms = image.info.get("duration")
        return Raster(samples, duration_seconds=duration_ms / 1000 if duration_ms else None)


class JpegDecoder(PillowDecoder):
    """Decodes straight into an array. The pixels are Pillow's, whose copies take as long as the decoding itself."""

    def decode(self, frame_index: int | None = None, min_size: ImageSize | None = None) -> Raster:
        import imagecodecs

        image = self._image
        if min_size:
            image.draft(None, min_size[::-1])
        if image.size[::-1] == self.header.stored_size:
            encoded = read_encoded_bytes(image)
            # imagecodecs would pad a truncated file with gray, where Pillow raises an error.
            if encoded.rfind(_JPEG_START_OF_SCAN) < encoded.rfind(_JPEG_END_OF_IMAGE):
                return Raster(imagecodecs.jpeg8_decode(encoded, outcolorspace="RGB"))
        return super().decode()


@contextmanager
def open_pillow_decoder(file: BinaryIO, name: str) -> Iterator[PillowDecoder]:
    """Opens `file` under our pixel limit in place of Pillow's, which is too low for aerial images."""
    try:
        with _pixel_limit_override, _open_image(file) as image:
            check_pixel_count(name, image.width * image.height)
            is_jpeg = image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L")
            yield JpegDecoder(image) if is_jpeg and _HAS_IMAGECODECS else PillowDecoder(image)
    except Image.DecompressionBombError:
        check_pixel_count(name, MAX_PIXELS + 1)
    except Image.UnidentifiedImageError:
        raise ValueError("unknown image format") from None


def read_encoded_bytes(image: Image.Image) -> bytes:
    """The file or stream behind an `image` whose pixels are not loaded yet."""
    file: BinaryIO = image.fp  # type: ignore[attr-defined]
    file.seek(0)
    return file.read()


def _open_image(file: BinaryIO) -> Image.Image:
    try:
        return Image.open(file)
    except Image.UnidentifiedImageError:
        file.seek(4)
        if file.read(4) != b"ftyp":  # the first box of a HEIF file
            raise
    import pi_heif

    pi_heif.register_heif_opener()
    return Image.open(file)


def _read_orientation(image: Image.Image) -> int:
    # Pillow applies a TIFF's orientation itself. A PNG's getexif() decodes the pixels to find trailing metadata.
    if image.format == "TIFF" or (image.format == "PNG" and "exif" not in image.info):
        return 1
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def _has_16_bit_color(image: Image.Image) -> bool:
    """Pillow would keep only the high byte of such samples, which turns 12-bit data black."""
    tiles = getattr(image, "tile", [])
    if image.format == "PNG":
        return any(";16" in str(tile.args) for tile in tiles)
    return any(tile.codec_name == "ppm" and tile.args[-1] > 255 for tile in tiles)


def _decode_16_bit_color(encoded: bytes) -> np.ndarray:
    import cv2  # slow to import

    flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION
    bgr_samples = cv2.imdecode(np.frombuffer(encoded, np.uint8), flags)
    if bgr_samples is None:
        raise ValueError("corrupt 16-bit data")
    return bgr_samples[..., ::-1]


def _convert_to_rgb(image: Image.Image) -> np.ndarray:
    """Converts in strips, so that a huge image is not copied several times."""
    image.load()
    width, height = image.size
    # A TIFF's fourth band is often infrared, even where it is tagged as alpha.
    is_transparent = image.has_transparency_data and image.format != "TIFF"
    samples = np.empty((height, width, 3), np.uint8)
    strip_height = max(_STRIP_PIXELS // width, 1)
    for top in range(0, height, strip_height):
        strip = image.crop((0, top, width, min(top + strip_height, height))) if strip_height < height else image
        if is_transparent:
            strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA"))
        samples[top : top + strip_height] = np.asarray(strip if strip.mode == "RGB" else strip.convert("RGB"))
    return samples


class _PixelLimitOverride:
    """Replaces Pillow's global limit for as long as any of our threads reads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reader_count = 0
        self._saved_limit = Image.MAX_IMAGE_PIXELS

    def __enter__(self) -> None:
        with self._lock:
            if not self._reader_count:
                self._saved_limit = Image.MAX_IMAGE_PIXELS
                Image.MAX_IMAGE_PIXELS = MAX_PIXELS
            self._reader_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._reader_count -= 1
            if not self._reader_count:
                Image.MAX_IMAGE_PIXELS = self._saved_limit


_pixel_limit_override = _PixelLimitOverride()
