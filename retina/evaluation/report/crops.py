"""The image crops of the galleries, which the page embeds as JPEG."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
from PIL import Image

from retina.data.annotations.dataset import DetectionDataset
from retina.data.media.images import ImageError, read_image
from retina.evaluation.report.gallery import GalleryItem
from retina.runtime.threads import prefetch_map
from retina.structures.image_sizes import ImageSize
from retina.structures.model_spec import IntensityMapping

_CROP_SIDE = 176
_MAX_CROP_BYTES = 10_000
_JPEG_QUALITIES = (75, 40, 10)
_PADDING_COLOR = "#333"


def attach_crops(items: Iterable[GalleryItem], dataset: DetectionDataset, intensity_mapping: IntensityMapping) -> None:
    """Sets `crop_jpeg` of each item whose image is readable. Each image is decoded once."""
    items_by_image = defaultdict(list)
    for item in items:
        items_by_image[item.image_index].append(item)

    def crop_image(image_index: int) -> None:
        image_items = items_by_image[image_index]
        min_scale = min(_CROP_SIDE / min(item.crop_window[2] for item in image_items), 1)

        def compute_min_decode_size(size: ImageSize) -> ImageSize:
            return int(size[0] * min_scale) + 1, int(size[1] * min_scale) + 1

        with suppress(ImageError):  # the item still shows its boxes and its file name
            path = dataset.paths[image_index]
            decoded = read_image(path, intensity_mapping, dataset.get_image_size(image_index), compute_min_decode_size)
            scale = decoded.image.shape[1] / decoded.original_size[1]
            for item in image_items:
                left, top, side = (round(value * scale) for value in item.crop_window)
                item.crop_jpeg = _encode_crop(decoded.image, left, top, max(side, 1))

    list(prefetch_map(crop_image, items_by_image))


def _encode_crop(image: np.ndarray, left: int, top: int, side: int) -> str:
    crop = Image.fromarray(image[top : top + side, left : left + side])
    width, height = (max(round(length * _CROP_SIDE / side), 1) for length in crop.size)
    square = Image.new("RGB", (_CROP_SIDE, _CROP_SIDE), _PADDING_COLOR)
    square.paste(crop.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=2))
    for quality in _JPEG_QUALITIES:
        buffer = io.BytesIO()
        square.save(buffer, "JPEG", quality=quality)
        if buffer.tell() <= _MAX_CROP_BYTES:
            break
    return base64.b64encode(buffer.getvalue()).decode()
