"""YOLO's label files, whose boxes are relative to the image size, and the class names that apply to them."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from retina.data.annotations.context import ReadContext
from retina.data.annotations.dataset import merge_class_ids, normalize_class_name
from retina.data.annotations.formats.builder import (
    MAX_TEXT_BYTES,
    AnnotationSet,
    Corners,
    DatasetBuilder,
    compute_enclosing_box,
    convert_center_box,
    parse_number,
)
from retina.data.media.images import ImageError, read_image_size
from retina.runtime.errors import InputError
from retina.runtime.files import read_lines, read_text

_NOMINAL_SIZE = 1000  # replaces the size of a missing image, so that its boxes can still be counted
_MAX_CLASSES = 100_000


class LabelSchema(NamedTuple):
    class_names: dict[int, str]  # by index; empty if the indices are the names
    keypoint_value_count: int = 0


class Sample(NamedTuple):
    name: str
    image_path: str  # "" if missing
    label_path: str  # "" for a background image without a label file


def parse_schema(config: dict[str, Any], path: Path) -> LabelSchema:
    """Returns the schema that the content of a `data.yaml` declares."""
    names = config.get("names") or []
    if isinstance(names, str):
        names = read_lines(path.parent / names)
    entries = list(names.items() if isinstance(names, dict) else enumerate(names))
    if not all(re.fullmatch(r"\d{1,9}", str(index)) and isinstance(name, str) for index, name in entries):
        raise InputError(f"{path}: `names` must be a list of names, or lines such as `0: cat`.")
    keypoint_shape = re.fullmatch(r"\['(\d{1,4})', '([23])'\]", str(config.get("kpt_shape")))
    if config.get("kpt_shape") and not keypoint_shape:
        raise InputError(f"{path}: `kpt_shape` must be [number of keypoints, 2 or 3].")
    value_count = int(keypoint_shape[1]) * int(keypoint_shape[2]) if keypoint_shape else 0
    return LabelSchema({int(index): name for index, name in entries}, value_count)


def build_yolo_set(
    samples: Sequence[Sample], split: str, source: Path, find_schema: Callable[[str], LabelSchema], context: ReadContext
) -> AnnotationSet:
    """Reads the label files and image headers of `samples`. `find_schema` takes a directory of label files."""
    builder = DatasetBuilder(source, f"YOLO {source}")
    directories = [os.path.dirname(sample.label_path) for sample in samples if sample.label_path]
    schemas = {directory: find_schema(directory) for directory in directories or [str(context.directory)]}
    unscaled = False
    for sample in samples:
        image_size = 0, 0
        with suppress(ImageError):  # the checks report it
            image_size = read_image_size(sample.image_path) if sample.image_path else image_size
        image_index = builder.add_image(sample.name, sample.label_path, split, *image_size)
        if not sample.label_path:
            continue
        context.mark_used(sample.label_path, "YOLO annotations")
        height, width = (side or _NOMINAL_SIZE for side in image_size)
        names, keypoint_value_count = schemas[os.path.dirname(sample.label_path)]
        for line_number, line in enumerate(read_text(Path(sample.label_path), MAX_TEXT_BYTES).splitlines(), 1):
            if cells := split_row(line):
                location = f"{sample.label_path}, line {line_number}"
                label, *values = [parse_number(cell, location, "each value") for cell in cells]
                if not label.is_integer() or not 0 <= label < _MAX_CLASSES or (names and label not in names):
                    raise InputError(f"{location}: the class {label:g} is not an index into the list of class names.")
                x1, y1, x2, y2 = _compute_corners(values, keypoint_value_count, location)
                corners = x1 * width, y1 * height, x2 * width, y2 * height
                builder.add_box(image_index, names.get(int(label), str(int(label))), corners)
                unscaled |= not sample.image_path

    id_mappings = []
    for names, _ in schemas.values():
        names = names or {int(name): name for name in builder.labels_by_name if name.isdecimal()}
        id_mappings += [{normalize_class_name(name): index} for index, name in sorted(names.items())]
    return builder.build([sample.image_path for sample in samples], merge_class_ids(id_mappings), unscaled)


def split_row(line: str) -> list[str]:
    """Splits at whitespace, or at the commas or semicolons that a spreadsheet puts in its place."""
    cells = line.partition("#")[0].split()
    if len(cells) == 1 or (cells and cells[0].endswith((",", ";"))):
        return list(filter(None, "".join(cells).split(";" if ";" in cells[0] else ",")))
    return cells


def _compute_corners(values: list[float], keypoint_value_count: int, location: str) -> Corners:
    # One more value than the box and its keypoints need is a confidence.
    if len(values) in (4, 5) or len(values) - keypoint_value_count in (4, 5):
        x, y, width, height = values = values[:4]
        corners = convert_center_box(x, y, width / 2, height / 2)
    elif len(values) >= 6 and len(values) % 2 == 0 and not keypoint_value_count and 2 not in values[6::3]:
        corners = compute_enclosing_box(values)
    else:
        raise InputError(
            f"{location}: expected a class and then x, y, width, height, or a polygon's points. "
            "Rows with keypoints need a matching `kpt_shape` in data.yaml."
        )
    if max(values) > 2:
        raise InputError(
            f"{location}: these look like pixels. YOLO needs them divided by the image's width and height."
        )
    return corners
