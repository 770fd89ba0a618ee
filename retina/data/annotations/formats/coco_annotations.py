"""COCO annotations and detections as arrays. They are decoded in blocks, so that few Python objects exist at once."""

import re
from array import array
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from retina.data.annotations.formats.builder import MAX_COORDINATE, compute_enclosing_box, parse_flag, rotate_box
from retina.runtime.errors import InputError

Id = int | float | str
_BLOCK_SIZE = 4096


class Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[float, ...] | None = None
    area: float | None = None
    iscrowd: float | bool | None = None
    ignore: float | bool | None = None
    score: float | None = None
    segmentation: msgspec.Raw = msgspec.Raw(b"null")
    attributes: Any = None  # written by CVAT


class AnnotationColumns(NamedTuple):
    image_indices: np.ndarray  # indices into the image ids; -1 for an unknown id
    labels: np.ndarray  # likewise for the category ids
    boxes: np.ndarray  # x, y, width, height; NaN where not finite
    areas: np.ndarray  # NaN where absent
    is_crowd: np.ndarray
    scores: np.ndarray  # NaN where absent


def read_annotations(
    entries: Sequence[msgspec.Raw], image_ids: Sequence[Id], category_ids: Sequence[Id], path: Path
) -> AnnotationColumns:
    """Decodes the `entries` of the file at `path`, and looks their ids up in `image_ids` and `category_ids`."""
    image_id_index = _IdIndex(image_ids, f"{path}: the image id")
    category_id_index = _IdIndex(category_ids, f"{path}: the category id")
    dtypes = (np.int32, np.int32, (np.float64, 4), np.float64, bool, np.float64)
    columns = AnnotationColumns(*(np.empty(len(entries), dtype) for dtype in dtypes))
    for start in range(0, len(entries), _BLOCK_SIZE):
        rows = slice(start, start + _BLOCK_SIZE)
        block = _decode_block(entries[rows], start, path)
        for index, annotation in enumerate(block, start):
            if not annotation.bbox or len(annotation.bbox) != 4:
                annotation.bbox = _compute_polygon_box(annotation, f"{path}: annotations[{index}]")
            if annotation.attributes is not None:
                _apply_cvat_attributes(annotation)
        columns.image_indices[rows] = image_id_index.find_indices([annotation.image_id for annotation in block])
        columns.labels[rows] = category_id_index.find_indices([annotation.category_id for annotation in block])
        coordinates = chain.from_iterable([annotation.bbox or () for annotation in block])
        columns.boxes[rows] = np.fromiter(coordinates, np.float64).reshape(-1, 4)
        columns.areas[rows] = [annotation.area for annotation in block]
        columns.is_crowd[rows] = [bool(annotation.iscrowd or annotation.ignore) for annotation in block]
        columns.scores[rows] = [np.nan if annotation.score is None else annotation.score for annotation in block]
    columns.boxes[np.isinf(columns.boxes)] = np.nan
    if len(indices := np.flatnonzero(np.abs(columns.boxes) > MAX_COORDINATE) // 4):
        raise InputError(f"{path}: the bbox of annotations[{indices[0]}] exceeds {MAX_COORDINATE:.0e}. Correct it.")
    return columns


def decode_one(entry: msgspec.Raw) -> Annotation:
    """Decodes an entry that `read_annotations` has accepted, for an error message."""
    return msgspec.json.decode(entry, type=Annotation, strict=False)


def normalize_id(value: Id) -> int | str:
    if isinstance(value, float):
        return int(value) if value.is_integer() else str(value)
    return value


class _IdIndex:
    """Finds the index of each id. The number 7 and the string "7" are the same id."""

    def __init__(self, ids: Sequence[Id], description: str) -> None:
        self._index_by_key = {str(normalize_id(value)): index for index, value in enumerate(ids)}
        if len(self._index_by_key) < len(ids):
            repeated_id = Counter(str(normalize_id(value)) for value in ids).most_common(1)[0][0]
            raise InputError(f"{description} {repeated_id} is repeated. Give each entry a unique id.")
        # With a million ids, a dict's cache misses make it eight times slower than a binary search.
        id_array = build_id_array(ids)
        integer_ids = id_array if id_array.dtype == np.int64 else np.empty(0, np.int64)
        self._order = np.argsort(integer_ids)
        self._sorted_ids = integer_ids[self._order]

    def find_indices(self, ids: Sequence[Id]) -> np.ndarray:
        """Returns -1 for an unknown id."""
        values = build_id_array(ids)
        if values.dtype != np.int64 or not len(self._order):
            return np.array([self._index_by_key.get(str(normalize_id(value)), -1) for value in ids], np.int32)
        positions = np.searchsorted(self._sorted_ids, values).clip(max=len(self._order) - 1)
        return np.where(self._sorted_ids[positions] == values, self._order[positions], -1)


def build_id_array(ids: Sequence[Any]) -> np.ndarray:
    """Returns an int64 array if all ids fit, and otherwise an object array."""
    try:
        return np.array(array("q", ids), np.int64)
    except (TypeError, OverflowError):
        return np.array(ids, object)


def _decode_block(entries: Sequence[msgspec.Raw], start: int, path: Path) -> list[Annotation]:
    try:
        return msgspec.json.decode(b"[" + b",".join(entries) + b"]", type=list[Annotation], strict=False)
    except (msgspec.DecodeError, UnicodeError) as error:
        reason = re.sub(r"\$\[(\d+)]", lambda match: f"annotations[{start + int(match[1])}]", str(error))
        raise InputError(f"{path}: not in the COCO format ({reason}). Correct it, or export it again.") from None


def _compute_polygon_box(annotation: Annotation, location: str) -> tuple[float, ...]:
    try:
        polygons = [] if annotation.bbox else msgspec.json.decode(annotation.segmentation, type=list[list[float]])
        x1, y1, x2, y2 = compute_enclosing_box(list(chain.from_iterable(polygons)))
    except ValueError:
        raise InputError(f"{location} needs a bbox of four numbers, [x, y, width, height], or a polygon.") from None
    return x1, y1, x2 - x1, y2 - y1


def _apply_cvat_attributes(annotation: Annotation) -> None:
    """CVAT stores a box's rotation as an attribute, and sets iscrowd on every RLE mask to mark the encoding."""
    attributes = annotation.attributes
    if not isinstance(attributes, dict) or not annotation.bbox:
        return
    if "occluded" in attributes and bytes(annotation.segmentation).startswith(b"{"):
        annotation.iscrowd = parse_flag(attributes.get("is_crowd", attributes.get("iscrowd")))
    degrees = attributes.get("rotation")
    if degrees and isinstance(degrees, int | float) and abs(degrees) <= 360:
        x, y, width, height = annotation.bbox
        x1, y1, x2, y2 = rotate_box((x, y, x + width, y + height), degrees)
        annotation.bbox = x1, y1, x2 - x1, y2 - y1
