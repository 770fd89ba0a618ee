"""Combining annotation sets: different images are joined, duplicates are dropped, and conflicts are refused."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from retina.data.annotations.context import ReadContext
from retina.data.annotations.dataset import DetectionDataset, FileRecord, concatenate_datasets
from retina.data.annotations.formats.builder import AnnotationSet
from retina.runtime.errors import InputError

# Converters round to whole pixels, and some count from 1.
_TOLERANCE_PIXELS = 1.5


class _Entry(NamedTuple):
    """One image of an annotation set."""

    annotation_set: AnnotationSet
    image_index: int
    origin: str
    split: str


def combine_annotation_sets(sets: Sequence[AnnotationSet], context: ReadContext) -> dict[str, DetectionDataset]:
    """Returns the datasets by split name. Of duplicates, one with a split is kept, and then the first in `sets`."""
    keep_masks = {annotation_set: np.ones(len(annotation_set.dataset), bool) for annotation_set in sets}
    duplicate_origins = {}
    for entries in _group_repeated_images(sets):
        kept_entries: list[_Entry] = []
        for entry in sorted(
            entries, key=lambda entry: (not entry.origin, entry.annotation_set.is_empty, not entry.split)
        ):
            if original := _find_original(entry, kept_entries):
                keep_masks[entry.annotation_set][entry.image_index] = False
                duplicate_origins[entry.origin] = original.origin
            else:
                kept_entries.append(entry)

    datasets_by_split: dict[str, list[DetectionDataset]] = {"train": [], "val": [], "test": [], "": []}
    for annotation_set, keep_mask in keep_masks.items():
        used_origins = set(annotation_set.origins[keep_mask].tolist()) - {""}
        if not used_origins and not keep_mask.all():  # a copy of other annotations adds no background images
            continue
        for origin in used_origins:
            duplicate_origins.pop(origin, None)
        for split, datasets in datasets_by_split.items():
            mask = keep_mask & (annotation_set.splits == split)
            if mask.any():
                dataset = annotation_set.dataset if mask.all() else annotation_set.dataset.select_images(mask)
                datasets.append(replace(dataset, split=split))
    for origin in duplicate_origins.keys() - {""}:
        context.records[origin] = FileRecord(origin, "duplicate", f"adds nothing to {duplicate_origins[origin]}")
    return {split: concatenate_datasets(datasets) for split, datasets in datasets_by_split.items() if datasets}


def _group_repeated_images(sets: Sequence[AnnotationSet]) -> list[list[_Entry]]:
    """A missing image is identified by its name."""
    datasets = [annotation_set.dataset for annotation_set in sets]
    keys = [np.where(dataset.paths == "", dataset.file_names, dataset.paths).tolist() for dataset in datasets]
    repeated_keys = {key for key, count in Counter(chain.from_iterable(keys)).items() if key and count > 1}
    groups = defaultdict(list)
    for annotation_set, set_keys in zip(sets, keys, strict=True):
        for index, key in enumerate(set_keys):
            if key in repeated_keys:
                origin = annotation_set.origins[index]
                groups[key].append(_Entry(annotation_set, index, origin, annotation_set.splits[index]))
    return list(groups.values())


def _find_original(entry: _Entry, kept_entries: Sequence[_Entry]) -> _Entry | None:
    """Returns the kept entry that makes `entry` redundant, if there is one."""
    if not kept_entries:
        return None
    original = next((kept for kept in kept_entries if entry.split in (kept.split, "")), None)
    other = original or kept_entries[0]
    is_same_format = entry.annotation_set.format_name == other.annotation_set.format_name
    # An implied background image, or a mere list of images in another format, contradicts no annotation.
    if other.origin and (not entry.origin or (entry.annotation_set.is_empty and not is_same_format)):
        return other
    if original and _have_same_boxes(entry, original, is_same_format):
        return original
    dataset = entry.annotation_set.dataset
    path = dataset.paths[entry.image_index]
    name = path or dataset.file_names[entry.image_index]
    if original and entry.origin == original.origin:
        raise InputError(f"{entry.origin}: the image {name} is listed twice, with different boxes. Merge its entries.")
    if path and (original or not is_same_format):
        conflict = "differently" if original else f"in different splits ({other.split} and {entry.split})"
        raise InputError(
            f"{other.origin} and {entry.origin} annotate {name} {conflict}. Name the one to read, or remove the other."
        )
    return None  # the image is in two splits, which `check` reports; or two missing images have one name


def _have_same_boxes(first: _Entry, second: _Entry, is_same_format: bool) -> bool:
    """Allows for what a conversion loses: precision, order, overhang, crowd flags and class names."""
    entries = first, second
    image_size = max(entry.annotation_set.dataset.get_image_size(entry.image_index) for entry in entries)
    has_names = [not all(map(str.isdecimal, entry.annotation_set.dataset.class_names)) for entry in entries]

    def sort_boxes(entry: _Entry, with_crowds: bool) -> tuple[list[str], np.ndarray]:
        """Sorting each coordinate separately within a class needs no matching of boxes, and tolerates rounding."""
        dataset = entry.annotation_set.dataset
        annotations = dataset.get_annotation_slice(entry.image_index)
        mask = with_crowds | ~dataset.is_crowd[annotations]
        boxes = dataset.get_boxes_xyxy(annotations)[mask].clip(0, image_size[::-1] * 2 if image_size[0] else None)
        labels = dataset.labels[annotations][mask].tolist()
        names = [dataset.class_names[label] if has_names[0] == has_names[1] else "" for label in labels]
        columns = [*boxes.T, boxes.mean(axis=1)]
        return sorted(names), np.array([column[np.lexsort((column, names))] for column in columns])

    for with_crowds in (False,) if is_same_format else (False, True):
        first_names, first_boxes = sort_boxes(first, with_crowds)
        second_names, second_boxes = sort_boxes(second, with_crowds)
        if first_names == second_names and (np.abs(first_boxes - second_boxes) <= _TOLERANCE_PIXELS).all():
            return True
    return False
