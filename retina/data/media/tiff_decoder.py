"""Decoding TIFF with tifffile: any number of bands, sample type, layout and compression."""

import io
from typing import Any, BinaryIO

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from retina.data.media.decoder import GDAL_NO_DATA_TAG, ImageHeader, Raster, check_pixel_count
from retina.data.media.pillow_decoder import open_pillow_decoder
from retina.structures.image_sizes import ImageSize

_ORIENTATION_TAG = 274
_COLOR_BAND_COUNTS = {PHOTOMETRIC.PALETTE: 1, PHOTOMETRIC.SEPARATED: 4}


class TiffDecoder:
    """An `ImageDecoder` whose frames are the pages, without overviews and masks.

    Args:
        file: The open file, which the caller closes.
        name: The file's name in errors.
        page_index: The only page to read, counted over all pages.
    """

    def __init__(self, file: BinaryIO, name: str, page_index: int | None = None) -> None:
        self._file = file
        self._name = name
        file.seek(0)
        self._tiff = tifffile.TiffFile(file, name="image.tif")
        all_pages: list[Any] = [page.aspage() for page in self._tiff.pages]
        self._pages = [page for page in all_pages if not page.is_reduced and not page.is_mask] or all_pages[:1]
        self._check_complete()
        has_pages_as_channels = self._has_pages_as_channels()
        if page_index is not None and not has_pages_as_channels:
            self._pages = [all_pages[page_index]]
        page = self._pages[0]
        orientation = page.tags.valueof(_ORIENTATION_TAG)
        self.header = ImageHeader(
            stored_size=(page.imagelength, page.imagewidth),
            orientation=int(orientation) if orientation in range(1, 9) else 1,
            frame_count=1 if has_pages_as_channels else len(self._pages),
            is_high_bit_depth=_is_direct_color(page) and page.dtype != np.uint8,
            dropped_band_count=page.samplesperpixel - _count_used_bands(page),
            has_pages_as_channels=has_pages_as_channels,
        )
        if not _is_direct_color(page):  # Pillow applies the orientation itself
            self.header = self.header._replace(stored_size=self.header.upright_size, orientation=1)

    def decode(self, frame_index: int | None = None, min_size: ImageSize | None = None) -> Raster:
        page = self._pages[frame_index or 0]
        if not _is_direct_color(page):
            return self._decode_with_pillow(page)
        if self.header.has_pages_as_channels:
            samples = np.concatenate([self._decode_page(channel_page) for channel_page in self._pages], axis=2)
        else:
            samples = self._decode_page(page)
        # `page.nodata` is 0 without the tag, and also for the lowest float32, which GIS programs often use.
        no_data_text = page.tags.valueof(GDAL_NO_DATA_TAG)
        return Raster(samples, float(no_data_text) if no_data_text else None)

    def _decode_page(self, page: Any) -> np.ndarray:
        byte_ranges = zip(page.dataoffsets, page.databytecounts, strict=True)
        if any(offset + byte_count > self._tiff.filehandle.size for offset, byte_count in byte_ranges):
            raise ValueError("the file is truncated")
        planes = page.asarray(squeeze=False)[:, 0]  # (planar bands, height, width, interleaved bands)
        samples = planes[0] if len(planes) == 1 else planes[..., 0].transpose(1, 2, 0)
        samples = samples[..., : _count_used_bands(page)]
        if page.photometric == PHOTOMETRIC.MINISWHITE:
            return -samples if samples.dtype.kind == "f" else ~samples
        return samples

    def _decode_with_pillow(self, page: Any) -> Raster:
        self._file.seek(0)
        with open_pillow_decoder(io.BytesIO(self._file.read()), self._name) as decoder:
            return decoder.decode(page.index)

    def _check_complete(self) -> None:
        """tifffile only logs a broken chain of pages, and shows one page of a volume."""
        if not self._pages:
            raise ValueError("the file is truncated or has no pages")
        self._file.seek(self._tiff.pages.next_page_offset or 0)
        if any(self._file.read(self._tiff.tiff.offsetsize)):
            raise ValueError(f"the file is truncated after {len(self._pages)} pages")
        for page in self._pages:
            pixel_count = page.imagelength * page.imagewidth
            check_pixel_count(self._name, max(pixel_count, pixel_count * page.samplesperpixel // 4))
        may_be_stack = len(self._pages) == 1 and (self._tiff.is_imagej or self._tiff.is_shaped)
        if self._pages[0].imagedepth > 1 or (may_be_stack and self._tiff.series[0].is_truncated):
            raise ValueError(f"a volume of shape {self._tiff.series[0].shape} in one page is not supported")

    def _has_pages_as_channels(self) -> bool:
        """Three single-band pages of one size, unless the metadata declares them time points or slices."""
        if len(self._pages) != 3 or len({(page.shape, page.dtype) for page in self._pages}) > 1:
            return False
        is_single_band = self._pages[0].samplesperpixel == 1 and _is_direct_color(self._pages[0])
        return is_single_band and self._tiff.series[0].axes[0] not in "TZ"


def _is_direct_color(page: Any) -> bool:
    """Whether tifffile returns intensities. Palettes, CMYK, Lab, raw YCbCr and packed bits need Pillow's conversion."""
    if page.photometric == PHOTOMETRIC.YCBCR:
        return bool(page.compression == COMPRESSION.JPEG)
    is_intensity = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
    return is_intensity and bool(np.min(page.bitspersample) >= 8)


def _count_used_bands(page: Any) -> int:
    return _COLOR_BAND_COUNTS.get(page.photometric, 3 if page.samplesperpixel >= 3 else 1)
