"""What the format readers share: their result type, collecting boxes one at a time, and parsing numbers and XML."""

import math
import os
import re
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from retina.data.annotations.dataset import TEXT, ClassId, DetectionDataset, Problem, normalize_class_name
from retina.runtime.errors import InputError
from retina.runtime.files import MIB, read_bytes

MAX_COORDINATE = 1e9
MAX_TEXT_BYTES = 512 * MIB

Corners = Sequence[float]  # x1, y1, x2, y2


@dataclass(frozen=True, eq=False)
class AnnotationSet:
    """The annotations that a reader returns, before they are combined with others."""

    dataset: DetectionDataset
    format_name: str
    origins: np.ndarray  # (images,) the file that annotates each image; "" if the image is only implied to be empty
    splits: np.ndarray  # (images,) split names
    has_scores: bool = False

    @property
    def is_empty(self) -> bool:
        return not len(self.dataset.boxes)


class DatasetBuilder:
    """Collects images and boxes in any order."""

    def __init__(self, source: Path, format_name: str) -> None:
        self.source = source
        self.format_name = format_name
        self.file_names: list[str] = []
        self.origins: list[str] = []
        self.splits: list[str] = []
        self.labels_by_name: dict[str, int] = {}
        self.has_scores = False
        self._image_sizes: list[tuple[int, int]] = []
        self._box_rows = array("d")
        self._problems: list[Problem] = []

    def add_image(self, file_name: str, origin: str | Path, split: str, height: float = 0, width: float = 0) -> int:
        """Returns the index of the new image."""
        self.file_names.append(file_name)
        self.origins.append(str(origin))
        self.splits.append(split)
        self._image_sizes.append((round(height), round(width)) if min(height, width) >= 1 else (0, 0))
        return len(self.file_names) - 1

    def add_box(self, image_index: int, class_name: str, corners: Corners, is_crowd: bool = False) -> None:
        label = self.labels_by_name.setdefault(normalize_class_name(class_name), len(self.labels_by_name))
        self._box_rows.extend((image_index, label, is_crowd, *corners))

    def report_shape_without_area(self, image_index: int, shape_type: str) -> None:
        message = f"has {shape_type} shapes, which have no area and are dropped. Draw boxes if they are objects."
        self._problems.append(Problem(self.file_names[image_index], "unsupported_shape", message))

    def build(
        self, paths: Sequence[str], declared_ids: Mapping[str, ClassId] | None = None, unscaled: bool = False
    ) -> AnnotationSet:
        """Classes that are not in `declared_ids` follow in name order. Image ids count from 1 in each split."""
        rows = np.array(self._box_rows).reshape(-1, 7)
        rows = rows[np.argsort(rows[:, 0], kind="stable")]
        boxes = np.hstack([rows[:, 3:5], rows[:, 5:] - rows[:, 3:5]])
        class_ids = dict(declared_ids or {})
        undeclared_names = sorted(self.labels_by_name.keys() - class_ids.keys())
        first_id = max(map(int, class_ids.values()), default=0) + 1
        class_ids |= {name: class_id for class_id, name in enumerate(undeclared_names, first_id)}
        splits = np.array(self.splits, object)
        image_ids = np.zeros(len(splits), np.int64)
        for split in set(self.splits):
            image_ids[splits == split] = np.arange(1, self.splits.count(split) + 1)
        dataset = DetectionDataset(
            source=self.source,
            class_names=tuple(self.labels_by_name),
            class_ids=tuple(self.labels_by_name.values()),
            image_ids=image_ids,
            file_names=build_text_array(self.file_names),
            paths=build_text_array(paths),
            image_sizes=np.array(self._image_sizes, np.int32).reshape(-1, 2),
            image_indices=rows[:, 0].astype(np.int32),
            boxes=boxes,
            labels=rows[:, 1].astype(np.int32),
            is_crowd=rows[:, 2].astype(bool),
            areas=boxes[:, 2] * boxes[:, 3],
            unscaled=unscaled,
            problems=tuple(dict.fromkeys(self._problems)),
        )
        origins = np.array(self.origins, object)
        return AnnotationSet(dataset.remap_classes(class_ids), self.format_name, origins, splits, self.has_scores)


def build_text_array(names: Sequence[str]) -> np.ndarray:
    try:
        return np.array(names, TEXT)
    except UnicodeEncodeError as error:
        raise InputError(f"{os.fsencode(error.object)!r}: the file name is not valid UTF-8. Rename it.") from None


def parse_number(text: str | None, location: str, field_name: str) -> float:
    """Parses a finite number with a decimal point or a decimal comma. `location` and `field_name` are for errors."""
    text = (text or "").strip()
    if "," in text and re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
        raise InputError(f"{location}: the comma in {field_name} {text!r} may mark decimals or thousands. Remove it.")
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not abs(value) <= MAX_COORDINATE:
        raise InputError(f"{location}: {field_name} must be a number up to {MAX_COORDINATE:.0e}, not {text[:40]!r}.")
    return value


def parse_flag(value: object) -> bool:
    return str(value).strip().lower() in ("1", "1.0", "true", "yes")


def compute_enclosing_box(coordinates: Sequence[float]) -> Corners:
    """Returns the box around points that are given as x, y, x, y, ..."""
    return min(coordinates[::2]), min(coordinates[1::2]), max(coordinates[::2]), max(coordinates[1::2])


def rotate_box(corners: Corners, degrees: float) -> Corners:
    """Returns the box around a rectangle after a rotation about its center."""
    if not degrees:
        return corners
    x1, y1, x2, y2 = corners
    cos = abs(math.cos(math.radians(degrees)))
    sin = abs(math.sin(math.radians(degrees)))
    width = (x2 - x1) * cos + (y2 - y1) * sin
    height = (x2 - x1) * sin + (y2 - y1) * cos
    return convert_center_box((x1 + x2) / 2, (y1 + y2) / 2, width / 2, height / 2)


def convert_center_box(center_x: float, center_y: float, half_width: float, half_height: float) -> Corners:
    return center_x - half_width, center_y - half_height, center_x + half_width, center_y + half_height


class _DoctypeRejectingBuilder(ElementTree.TreeBuilder):
    def doctype(self, *_: object) -> None:
        raise ValueError("a DOCTYPE can define entities that expand without limit; remove it")


def read_xml(path: Path) -> ElementTree.Element:
    """Returns the root element. All tags are in lower case, without namespaces."""
    data = read_bytes(path, MAX_TEXT_BYTES).lstrip()
    try:
        root = ElementTree.fromstring(data, ElementTree.XMLParser(target=_DoctypeRejectingBuilder()))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path}: not valid XML ({error}). Export it again, as UTF-8.") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
        # An element that has lost its "<" is well-formed text, and its box would vanish.
        stray_text = (element.tail or "") + (element.text or "" if len(element) else "")
        if "/>" in stray_text:
            raise InputError(f"{path}: has an element with no opening '<': {stray_text.strip()[:80]!r}. Correct it.")
    return root
