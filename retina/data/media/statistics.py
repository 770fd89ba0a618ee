"""Properties of a dataset's image files: their intensity range, and how their bands are read."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from retina.config.schema import DEFAULT_STRETCH
from retina.data.media.decoder import ImageHeader
from retina.data.media.errors import ImageError
from retina.data.media.images import JPEG_SUFFIXES, TIFF_SUFFIXES, apply_orientation, open_decoder, read_image_header
from retina.data.media.intensity import compute_percentile_range

_MIN_SAMPLED_IMAGES = 8
_MAX_SAMPLED_IMAGES = 200
_MAX_SAMPLED_PIXELS = 1_000_000_000
_MAX_SAMPLED_BOXES = 100  # of each image
_BOX_PERCENTILES = (5, 95)
# The fraction of images that is left out at each end, so that a saturated frame doesn't cost the others their contrast.
_OUTLIER_FRACTION = 0.03


def compute_intensity_range(
    paths: Sequence[str],
    clip_percentiles: tuple[float, float] = DEFAULT_STRETCH,
    get_boxes: Callable[[int], np.ndarray] | None = None,
) -> tuple[float, float] | None:
    """The values to map to 0 and 255 in all images of more than 8 bits, from an evenly spaced sample of them.

    Args:
        paths: The training images. JPEG files are not opened, and unreadable files are ignored.
        clip_percentiles: The percentiles of each image that the range covers.
        get_boxes: Maps an index into `paths` to that image's (N, 4) x1, y1, x2, y2 boxes. The range also covers
            their contents, since small objects can lie wholly beyond `clip_percentiles`.

    Returns:
        The low and the high value, or None if all images have 8 bits.
    """
    indices = []
    pixel_count = 0
    for index, header in _read_headers(paths, lambda suffix: suffix not in JPEG_SUFFIXES):
        if header.is_high_bit_depth:
            indices.append(index)
            pixel_count += header.stored_size[0] * header.stored_size[1]
    if not indices:
        return None
    affordable_count = _MAX_SAMPLED_PIXELS * len(indices) // max(pixel_count, 1)
    sample_count = min(max(affordable_count, _MIN_SAMPLED_IMAGES), _MAX_SAMPLED_IMAGES, len(indices))
    image_ranges = []
    for position in np.linspace(0, len(indices) - 1, sample_count).round().astype(int):
        index = indices[position]
        boxes = get_boxes(index) if get_boxes else np.zeros((0, 4))
        with suppress(ImageError):
            image_ranges.append(_compute_image_range(paths[index], clip_percentiles, boxes))
    valid_ranges = [image_range for image_range in image_ranges if image_range]
    if not valid_ranges:
        return None
    lows, highs = np.array(valid_ranges).T
    low = float(np.quantile(lows, _OUTLIER_FRACTION, method="lower"))
    high = float(np.quantile(highs, 1 - _OUTLIER_FRACTION, method="higher"))
    return low, high if high > low else low + 1


def describe_band_usage(paths: Sequence[str]) -> list[str]:
    """A message for each way in which the TIFF files among `paths` are not read band for band. Opens no other file."""
    headers = _read_headers(paths, lambda suffix: suffix in TIFF_SUFFIXES)
    paths_by_note: dict[str, list[str]] = {}
    for index, header in headers:
        for note in list_band_notes(header):
            paths_by_note.setdefault(note, []).append(paths[index])
    return [
        f"{len(noted_paths)} of {len(paths)} images, such as {noted_paths[0]}: {note}"
        for note, noted_paths in paths_by_note.items()
    ]


def list_band_notes(header: ImageHeader) -> Iterable[str]:
    if header.dropped_band_count:
        bands = "band is" if header.dropped_band_count == 1 else f"{header.dropped_band_count} bands are"
        yield f"the last {bands} dropped, since the model's input is RGB or grayscale."
    if header.has_pages_as_channels:
        yield "the 3 pages are read as the red, green and blue channels of one image."


def _read_headers(paths: Sequence[str], is_candidate: Callable[[str], bool]) -> Iterator[tuple[int, ImageHeader]]:
    """The index and header of each readable file whose lowercase suffix satisfies `is_candidate`."""
    for index, path in enumerate(paths):
        if is_candidate(os.path.splitext(path)[1].lower()):
            with suppress(ImageError):  # the dataset checks report it
                yield index, read_image_header(path)


def _compute_image_range(
    path: str, clip_percentiles: tuple[float, float], boxes: np.ndarray
) -> tuple[float, float] | None:
    with open_decoder(path) as decoder:
        raster = decoder.decode()
        samples = apply_orientation(raster.samples, decoder.header.orientation)
    ranges = [compute_percentile_range(samples, clip_percentiles, raster.no_data_value)]
    for left, top, right, bottom in boxes[:_MAX_SAMPLED_BOXES].round().clip(min=0).astype(int).tolist():
        ranges.append(compute_percentile_range(samples[top:bottom, left:right], _BOX_PERCENTILES, raster.no_data_value))
    bounds = [bound for value_range in ranges if value_range for bound in value_range]
    return (min(bounds), max(bounds)) if bounds else None
