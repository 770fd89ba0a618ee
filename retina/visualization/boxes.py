"""Drawing boxes and their captions on an image."""

import colorsys
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw

from retina.visualization.fonts import get_legible_text, load_font

if TYPE_CHECKING:
    from retina.structures.image_sizes import ImageSize

# Small images are enlarged so that captions fit beside their objects; large ones are reduced to a screen's size.
_MIN_SCREEN_SIDE = 800
_MAX_SCREEN_SIDE = 1600
MAX_VISUALIZATION_SIDE = 6000  # of a tiled image, whose objects would vanish at a screen's size
_IGNORED_REGION_COLOR = (160, 160, 160)
_HUES = (125, 355, 215, 55, 305, 180, 28, 265)  # in degrees, chosen to be distinguishable
_SATURATIONS = (0.75, 0.4, 0.55)
_MAX_CLASS_NAME_LENGTH = 32
_MIN_FONT_SIZE = 11
# A box is small if its area is below that of this many of its captions. No caption may cover such a box.
_SMALL_BOX_CAPTION_COUNT = 8
# Captions that are larger than their boxes cover at most this fraction of the image, where undetected objects may be.
_MAX_OVERSIZED_CAPTION_COVERAGE = 0.03
JPEG_QUALITY = 88


def get_class_color(label: int) -> tuple[int, int, int]:
    """An RGB color that is bright enough for black text. Each cycle through the hues shifts hue and saturation."""
    cycle, hue_index = divmod(label, len(_HUES))
    hue = (_HUES[hue_index] + 13 * cycle) % 360
    red, green, blue = colorsys.hsv_to_rgb(hue / 360, _SATURATIONS[cycle % len(_SATURATIONS)], 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def draw_boxes(
    image: np.ndarray,
    boxes: np.ndarray,
    labels: np.ndarray,
    class_names: Sequence[str],
    scores: np.ndarray | None = None,
    original_size: "ImageSize | None" = None,
    side: int | None = None,
    captions: bool = True,
) -> Image.Image:
    """Returns a resized copy of `image` with boxes and captions.

    Args:
        image: (height, width, 3) uint8 RGB.
        boxes: (N, 4) x1, y1, x2, y2, in descending order of priority.
        labels: (N,) indices into `class_names`. A negative label marks an ignored region.
        class_names: The name of each class.
        scores: (N,) scores to show in the captions.
        original_size: The height and width that `boxes` refer to; by default those of `image`.
        side: The long side of the result; by default one that suits a screen.
        captions: Whether to write captions. One that would hide a small box or another caption is left out.
    """
    height, width = original_size or image.shape[:2]
    side = side or choose_screen_side((image.shape[0], image.shape[1]))
    scale = side / max(height, width)
    canvas = Image.fromarray(_resize_image(image, max(round(height * scale), 1), max(round(width * scale), 1)))
    scaled_boxes = (np.asarray(boxes).reshape(-1, 4) * scale).round().astype(int)
    box_sizes = scaled_boxes[:, 2:] - scaled_boxes[:, :2]

    # Lines and text grow with the image, except at small boxes, which are viewed zoomed in.
    line_widths = (box_sizes.min(1) // 10).clip(1, max(round(side / 500), 1))
    draw = ImageDraw.Draw(canvas)
    for box, label, line_width in reversed(
        list(zip(scaled_boxes.tolist(), labels.tolist(), line_widths.tolist(), strict=True))
    ):
        draw.rectangle(box, outline=get_class_color(label) if label >= 0 else _IGNORED_REGION_COLOR, width=line_width)

    if captions:
        full_font_size = max(round(side / 70), _MIN_FONT_SIZE)
        caption_images = []
        for index in np.flatnonzero(labels >= 0):
            label = int(labels[index])
            font_size = full_font_size
            while font_size > max(box_sizes[index].max() / 2, _MIN_FONT_SIZE):
                font_size = max(font_size // 2, _MIN_FONT_SIZE)
            class_name = get_legible_text(class_names[label], label)[:_MAX_CLASS_NAME_LENGTH]
            score_text = "" if scores is None else f" {scores[index]:.2f}"
            caption_images.append(_render_caption(class_name, score_text, label, font_size))
        _paste_captions(canvas, caption_images, scaled_boxes[labels >= 0])
    return canvas


def choose_screen_side(image_size: "ImageSize") -> int:
    """The long side in pixels at which an image is shown on a screen."""
    return min(max(*image_size, _MIN_SCREEN_SIDE), _MAX_SCREEN_SIDE)


def downscale_to_limit(image: np.ndarray, side: int) -> np.ndarray:
    """Halves `image` while its long side stays at least `side`, so that a bilinear resize to `side` doesn't alias."""
    while max(image.shape[:2]) >= 2 * side and min(image.shape[:2]) > 1:
        import cv2  # slow to import

        image = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return image


def create_contact_sheet(images: Sequence[Image.Image], columns: int, gap: int = 4) -> Image.Image:
    """Arranges `images` in a grid of at most `columns` columns, `gap` pixels apart."""
    cell_width = max(image.width for image in images) + gap
    cell_height = max(image.height for image in images) + gap
    column_count = min(columns, len(images))
    row_count = math.ceil(len(images) / column_count)
    sheet = Image.new("RGB", (column_count * cell_width - gap, row_count * cell_height - gap), "white")
    for index, image in enumerate(images):
        row, column = divmod(index, column_count)
        sheet.paste(image, (column * cell_width, row * cell_height))
    return sheet


def _resize_image(image: np.ndarray, height: int, width: int) -> np.ndarray:
    if image.shape[:2] == (height, width):
        return image
    import cv2  # slow to import

    return cv2.resize(np.ascontiguousarray(downscale_to_limit(image, max(height, width))), (width, height))


@lru_cache(maxsize=2048)
def _render_caption(class_name: str, score_text: str, label: int, font_size: int) -> Image.Image:
    font = load_font(class_name, font_size)
    text = class_name + score_text
    caption = Image.new("RGB", (round(font.getlength(text)) + 4, round(1.25 * font_size)), get_class_color(label))
    ImageDraw.Draw(caption).text((2, caption.height / 2), text, "black", font, anchor="lm")
    return caption


def _paste_captions(canvas: Image.Image, captions: Sequence[Image.Image], boxes: np.ndarray) -> None:
    """Pastes each caption at the first free corner of its box. If there is none, only the color shows the class."""
    box_areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    caption_areas = np.array([caption.width * caption.height for caption in captions])
    occupied_mask = np.zeros((canvas.height, canvas.width), bool)
    for left, top, right, bottom in boxes[box_areas < _SMALL_BOX_CAPTION_COUNT * caption_areas].clip(0).tolist():
        occupied_mask[top : bottom + 1, left : right + 1] = True
    remaining_area = _MAX_OVERSIZED_CAPTION_COVERAGE * occupied_mask.size
    for caption, box, box_area, caption_area in zip(captions, boxes.tolist(), box_areas, caption_areas, strict=True):
        is_oversized = caption_area > box_area
        if is_oversized and remaining_area <= 0:
            continue
        for left, top in _list_caption_positions(caption, box, canvas.width):
            region = occupied_mask[max(top, 0) : top + caption.height, left : left + caption.width]
            if top >= 0 and len(region) == caption.height and not region.any():
                region[:] = True
                canvas.paste(caption, (left, top))
                if is_oversized:
                    remaining_area -= caption_area
                break


def _list_caption_positions(caption: Image.Image, box: list[int], canvas_width: int) -> list[tuple[int, int]]:
    """The left and top of `caption` at each corner of `box`, outside and inside it, in order of preference."""
    left, top, right, bottom = box
    return [
        (max(min(caption_left, canvas_width - caption.width), 0), caption_top)
        for caption_left in (left, right + 1 - caption.width)
        for caption_top in (top - caption.height, top, bottom + 1, bottom + 1 - caption.height)
    ]
