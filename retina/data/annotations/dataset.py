"""The table that every annotation format is read into: flat arrays, which loader workers share without copying."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from retina.structures.boxes import xywh_to_xyxy

TEXT = np.dtypes.StringDType()
IMAGE_COLUMNS = ("image_ids", "file_names", "paths", "image_sizes")
ANNOTATION_COLUMNS = ("image_indices", "boxes", "labels", "is_crowd", "areas")

ClassId = int | str


class Problem(NamedTuple):
    file: str
    kind: str
    message: str  # states the fault and the fix

    def __str__(self) -> str:
        return f"{self.file}: {self.message}"


class FileRecord(NamedTuple):
    """What the reader did with one input file."""

    path: str
    status: Literal["used", "duplicate", "skipped"]
    reason: str


class FederatedClasses(NamedTuple):
    """LVIS's lists for one image, as class names. Other classes with no box in the image were not checked."""

    negative: frozenset[str]  # verified to be absent
    not_exhaustive: frozenset[str]  # present, but not every instance has a box


@dataclass(frozen=True, eq=False)
class DetectionDataset:
    """Images and their annotations, which are sorted by image.

    Attributes:
        image_ids: (images,) int64, or objects if the annotation file has other ids.
        file_names: (images,) names as the annotations give them.
        paths: (images,) resolved paths; empty for a missing image.
        image_sizes: (images, 2) height and width; zeros if unknown.
        federated_classes: (images,) objects: a `FederatedClasses`, or None if the image is annotated exhaustively.
        image_indices: (boxes,) the index of each box's image.
        boxes: (boxes, 4) float64 x, y, width, height in pixels, unclipped.
        labels: (boxes,) indices into `class_names`.
        is_crowd: (boxes,) whether the box is a region to ignore, such as a crowd or a difficult object.
        declared_class_names: A COCO file's category names, including parent categories that are not classes.
        split: "train", "val" or "test" if the export assigns one.
        unscaled: Whether some boxes are relative to a missing image, so that their pixel values are nominal.
        problems: The annotations that the reader dropped.
        file_records: The status of every file of the export, including those of its other splits.
    """

    source: Path
    class_names: tuple[str, ...]
    class_ids: tuple[ClassId, ...]
    image_ids: np.ndarray
    file_names: np.ndarray
    paths: np.ndarray
    image_sizes: np.ndarray
    image_indices: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    is_crowd: np.ndarray
    areas: np.ndarray
    federated_classes: np.ndarray = field(default_factory=lambda: np.empty(0, object))
    declared_class_names: tuple[str, ...] = ()
    split: str = ""
    unscaled: bool = False
    problems: tuple[Problem, ...] = ()
    file_records: tuple[FileRecord, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        if len(self.federated_classes) != len(self):
            object.__setattr__(self, "federated_classes", np.full(len(self), None, object))

    def __len__(self) -> int:
        return len(self.file_names)

    @property
    def ids_by_name(self) -> dict[str, ClassId]:
        return dict(zip(self.class_names, self.class_ids, strict=True))

    @cached_property
    def _annotation_offsets(self) -> np.ndarray:
        return np.searchsorted(self.image_indices, np.arange(len(self) + 1))

    def get_annotation_slice(self, image_index: int) -> slice:
        """Returns the range of one image's annotations."""
        return slice(self._annotation_offsets[image_index], self._annotation_offsets[image_index + 1])

    def get_boxes_xyxy(self, annotation_slice: slice = slice(None)) -> np.ndarray:
        """Returns (boxes, 4) x1, y1, x2, y2."""
        return xywh_to_xyxy(self.boxes[annotation_slice])

    def get_image_size(self, image_index: int) -> tuple[int, int]:
        """Returns the height and the width."""
        return int(self.image_sizes[image_index, 0]), int(self.image_sizes[image_index, 1])

    def count_boxes_by_class(self) -> np.ndarray:
        return np.bincount(self.labels[~self.is_crowd], minlength=len(self.class_names))

    def count_boxes_by_image(self) -> np.ndarray:
        return np.bincount(self.image_indices[~self.is_crowd], minlength=len(self))

    def count_max_boxes(self, tile_size: int | None = None) -> int:
        """Returns the largest box count of an image, or an estimate of that of a tile."""
        if not tile_size:
            return int(self.count_boxes_by_image().max(initial=0))
        centers = self.boxes[:, :2] + self.boxes[:, 2:] / 2
        grid_cells = np.column_stack([self.image_indices, centers // tile_size])
        cell_counts = np.unique(grid_cells, axis=0, return_counts=True)[1]
        return 2 * int(cell_counts.max(initial=0))  # a tile overlaps several grid cells

    def find_first_occurrences(self) -> np.ndarray:
        """Returns, for each image, the first index with the same path. A missing image matches only itself."""
        first_indices: dict[str | int, int] = {}
        paths = self.paths.tolist()
        return np.array([first_indices.setdefault(path or index, index) for index, path in enumerate(paths)], np.int32)

    def find_distinct_boxes(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the first index of each distinct box, sorted by image, and the number of its occurrences."""
        keys = np.column_stack([self.image_indices, self.labels, self.boxes.round(1)])
        return np.unique(keys, axis=0, return_index=True, return_counts=True)[1:]

    def select_annotations(self, selection: np.ndarray) -> "DetectionDataset":
        """Keeps the annotations of `selection`, a boolean mask or an array of indices."""
        indices = np.arange(len(self.boxes))[selection]
        # For (boxes, 4) arrays, `take` is several times faster than indexing.
        return replace(self, **{column: getattr(self, column).take(indices, axis=0) for column in ANNOTATION_COLUMNS})

    def select_images(self, mask: np.ndarray) -> "DetectionDataset":
        """Keeps the images of the boolean `mask`, with their annotations."""
        selected = self.select_annotations(mask[self.image_indices])
        new_indices = (np.cumsum(mask) - 1).astype(np.int32)
        columns = {column: getattr(self, column)[mask] for column in (*IMAGE_COLUMNS, "federated_classes")}
        return replace(selected, image_indices=new_indices[selected.image_indices], **columns)

    def remap_classes(
        self, class_ids: Mapping[str, ClassId], renames: Mapping[str, str] | None = None
    ) -> "DetectionDataset":
        """Replaces the classes, and drops the boxes of those that are not kept.

        Args:
            class_ids: The id of each new class by name, in label order.
            renames: New names by current name. Classes with the same new name are merged.
        """
        new_names = {name: (renames or {}).get(name, name) for name in self.class_names}
        label_by_name = {name: label for label, name in enumerate(class_ids)}
        new_labels = np.array([label_by_name.get(new_names[name], -1) for name in self.class_names], np.int32)
        dataset = replace(
            self,
            class_names=tuple(class_ids),
            class_ids=tuple(class_ids.values()),
            labels=new_labels[self.labels],
            federated_classes=self._rename_federated_classes(new_names, class_ids),
        )
        return dataset if (new_labels >= 0).all() else dataset.select_annotations(dataset.labels >= 0)

    def _rename_federated_classes(self, new_names: Mapping[str, str], class_ids: Mapping[str, ClassId]) -> np.ndarray:
        """A merged class is negative only if all its members are, and exhaustive only if all were checked."""
        members: dict[str, set[str]] = {}
        for name, new_name in new_names.items():
            if new_name in class_ids:
                members.setdefault(new_name, set()).add(name)
        renamed = self.federated_classes.copy()
        for index in np.flatnonzero(renamed.astype(bool)).tolist():
            negative, not_exhaustive = renamed[index]
            present = {self.class_names[label] for label in self.labels[self.get_annotation_slice(index)]}
            complete = negative | (present - not_exhaustive)
            negative_names = {new_names[name] for name in negative} & members.keys()
            present_names = {new_names[name] for name in present | not_exhaustive} & members.keys()
            renamed[index] = FederatedClasses(
                frozenset(name for name in negative_names if members[name] <= negative),
                frozenset(name for name in present_names if not members[name] <= complete),
            )
        return renamed


def format_dataset_summary(dataset: DetectionDataset) -> str:
    """Returns the counts that `train` and `eval` print, as one line with no final period."""
    annotation_counts = np.bincount(dataset.image_indices, minlength=len(dataset))
    counts = (
        (len(dataset), "image", "images"),
        (np.count_nonzero(annotation_counts == 0), "background image", "background images"),
        (np.count_nonzero(~dataset.is_crowd), "box", "boxes"),
        (np.count_nonzero(dataset.is_crowd), "ignored region", "ignored regions"),
        (sum(record.status == "skipped" for record in dataset.file_records), "skipped file", "skipped files"),
    )
    return ", ".join(f"{count} {singular if count == 1 else plural}" for count, singular, plural in counts)


@lru_cache(maxsize=4096, typed=True)  # the readers call it for every box
def normalize_class_name(name: object) -> str:
    """Removes control and zero-width characters, collapses whitespace and applies Unicode NFC."""
    visible = re.sub(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1b\x7f\u200b\ufeff]", "", str(name))
    return unicodedata.normalize("NFC", " ".join(visible.split()))


def compute_spelling_key(name: str) -> str:
    """Returns a key that is equal for names that differ only in case, spaces, hyphens or underscores."""
    return "".join(character for character in name.casefold() if character not in " -_") or name


def merge_class_ids(id_mappings: Sequence[Mapping[str, ClassId]]) -> dict[str, ClassId]:
    """Returns every class name with its first id, or with a new id if an earlier class has that one."""
    merged_ids: dict[str, ClassId] = {}
    used_ids: set[ClassId] = set()
    entries = list(chain.from_iterable(mapping.items() for mapping in id_mappings))
    max_id = max((class_id for _, class_id in entries if isinstance(class_id, int)), default=0)
    for name, class_id in entries:
        if name in merged_ids:
            continue
        if class_id in used_ids:
            max_id += 1
            class_id = max_id
        merged_ids[name] = class_id
        used_ids.add(class_id)
    return merged_ids


def concatenate_datasets(datasets: Sequence[DetectionDataset]) -> DetectionDataset:
    """Joins `datasets`, matching classes by name. All images are renumbered if any ids collide."""
    if len(datasets) == 1:
        return datasets[0]
    class_ids = merge_class_ids([dataset.ids_by_name for dataset in datasets])
    datasets = [dataset.remap_classes(class_ids) for dataset in datasets]
    columns: dict[str, Any] = {
        name: np.concatenate([getattr(dataset, name) for dataset in datasets])
        for name in (*IMAGE_COLUMNS, "federated_classes", *ANNOTATION_COLUMNS)
    }
    offsets = np.cumsum([0, *map(len, datasets)], dtype=np.int32)
    columns["image_indices"] += np.repeat(offsets[:-1], [len(dataset.boxes) for dataset in datasets])
    if len(set(columns["image_ids"].tolist())) < offsets[-1]:
        columns["image_ids"] = np.arange(1, offsets[-1] + 1)

    def merge_tuples(field_name: str) -> tuple[Any, ...]:
        """The splits of one export repeat each other's entries."""
        return tuple(dict.fromkeys(chain.from_iterable(getattr(dataset, field_name) for dataset in datasets)))

    return replace(
        datasets[0],
        split=datasets[0].split if len({dataset.split for dataset in datasets}) == 1 else "",
        unscaled=any(dataset.unscaled for dataset in datasets),
        declared_class_names=merge_tuples("declared_class_names"),
        problems=merge_tuples("problems"),
        file_records=merge_tuples("file_records"),
        **columns,
    )
