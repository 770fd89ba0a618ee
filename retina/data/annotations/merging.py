"""Merging datasets that may annotate the same images."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Literal, get_args

import numpy as np
from scipy.spatial import KDTree

from retina.data.annotations.checks import measure_images
from retina.data.annotations.dataset import DetectionDataset, concatenate_datasets
from retina.data.annotations.image_hashes import UNKNOWN_HASH, compute_image_hashes
from retina.data.annotations.splits import SPLIT_NAMES, UNASSIGNED, compute_group_split_names
from retina.runtime.console import log_info, log_warning
from retina.runtime.errors import InputError, format_list

ConflictPolicy = Literal["error", "first", "last", "union"]

_BOX_TOLERANCE = 1.0  # pixels; a conversion between annotation formats may round by this much


def merge_datasets(
    datasets: Sequence[DetectionDataset], split_names: np.ndarray, on_conflict: ConflictPolicy
) -> tuple[DetectionDataset, np.ndarray]:
    """Joins `datasets` by class name, and lists each image that several of them annotate once.

    Two datasets conflict on an image if their boxes differ, unless they have no class in common.

    Args:
        datasets: The inputs, in order.
        split_names: (images,) split names of the concatenated inputs.
        on_conflict: Whether to refuse a conflict, or to keep the boxes of the first input, of the last, or of both.

    Returns:
        The merged dataset and its (images,) split names. An image in several splits is in the first of `SPLIT_NAMES`.
    """
    if on_conflict not in get_args(ConflictPolicy):
        raise InputError(f"on_conflict={on_conflict!r} must be one of {', '.join(get_args(ConflictPolicy))}.")
    dataset = concatenate_datasets(datasets)
    input_indices = np.repeat(np.arange(len(datasets)), [len(part) for part in datasets])
    first_indices = _find_first_copies(dataset, input_indices)
    is_first = first_indices == np.arange(len(dataset))
    if is_first.all():
        return dataset, split_names

    class_sets = [set(part.class_names) for part in datasets]
    # An input without classes, such as VOC files from which every box was deleted, contradicts any other.
    is_complementary = np.array([[bool(a and b) and a.isdisjoint(b) for b in class_sets] for a in class_sets])
    is_kept, conflicts = _resolve_annotations(dataset, first_indices, input_indices, is_complementary, on_conflict)
    if conflicts and on_conflict == "error":
        examples = [
            f"{dataset.file_names[index]} ({datasets[input_indices[first_indices[index]]].source} and "
            f"{datasets[input_indices[index]].source})"
            for index in conflicts
        ]
        raise InputError(
            f"{len(conflicts)} images have different boxes in two inputs:{format_list(examples, 5)}\n"
            "If the later input is a correction, pass --on-conflict last. The alternatives are first and union."
        )
    log_info(f"{(~is_first).sum()} images occur more than once in the inputs, and are listed once.")
    if conflicts:
        log_info(f"{len(conflicts)} of them have different boxes, which --on-conflict {on_conflict} resolved.")

    annotation_indices = np.flatnonzero(is_kept)
    merged = replace(dataset, image_indices=first_indices[dataset.image_indices])
    merged = merged.select_annotations(
        annotation_indices[np.argsort(merged.image_indices[annotation_indices], kind="stable")]
    )
    return merged.select_images(is_first), _resolve_split_names(split_names, first_indices)[is_first]


def _find_first_copies(dataset: DetectionDataset, input_indices: np.ndarray) -> np.ndarray:
    """Returns, for each image, the first index with its path, or else with its content in an earlier input."""
    hashes = compute_image_hashes(dataset.paths.tolist()).tolist()
    # Copies with different EXIF orientations have equal hashes, but their boxes are in different coordinates.
    image_sizes = measure_images(dataset)[0].image_sizes.tolist()
    first_indices = dataset.find_first_occurrences()
    first_index_by_content: dict[Hashable, int] = {}
    for index, (content_hash, image_size) in enumerate(zip(hashes, image_sizes, strict=True)):
        if first_indices[index] != index:
            first_indices[index] = first_indices[first_indices[index]]
        elif content_hash != UNKNOWN_HASH:
            first_index = first_index_by_content.setdefault((content_hash, *image_size), index)
            if input_indices[first_index] != input_indices[index]:
                first_indices[index] = first_index
    return first_indices


def _resolve_annotations(
    dataset: DetectionDataset,
    first_indices: np.ndarray,
    input_indices: np.ndarray,
    is_complementary: np.ndarray,
    on_conflict: ConflictPolicy,
) -> tuple[np.ndarray, list[int]]:
    """Returns a (boxes,) mask of the annotations to keep, and the images that conflict with an earlier copy.

    `is_complementary` is an (inputs, inputs) mask of the pairs of inputs that annotate different classes.
    """
    # The scale puts boxes of different classes or crowd flags further apart than the tolerance.
    categories = np.column_stack([dataset.labels, dataset.is_crowd]) * 2 * _BOX_TOLERANCE
    points = np.hstack([dataset.get_boxes_xyxy(), categories])
    annotation_indices = np.arange(len(points))
    is_kept = np.ones(len(points), bool)
    conflicts = []
    earlier_copies: dict[int, list[int]] = {}
    for index in np.flatnonzero(first_indices != np.arange(len(dataset))).tolist():
        copies = earlier_copies.setdefault(first_indices[index], [first_indices[index]])
        comparable_copies = [copy for copy in copies if not is_complementary[input_indices[copy], input_indices[index]]]
        copies.append(index)
        if not comparable_copies:
            continue
        earlier = np.concatenate([annotation_indices[dataset.get_annotation_slice(copy)] for copy in comparable_copies])
        earlier = earlier[is_kept[earlier]]
        later = annotation_indices[dataset.get_annotation_slice(index)]

        is_repeated = _match_boxes(points[later], points[earlier])
        if not (is_repeated.all() and _match_boxes(points[earlier], points[later]).all()):
            conflicts.append(index)
        if on_conflict == "last":
            is_kept[earlier] = False
        elif on_conflict == "union":
            is_kept[later[is_repeated]] = False
        else:
            is_kept[later] = False
    return is_kept, conflicts


def _match_boxes(points: np.ndarray, reference_points: np.ndarray) -> np.ndarray:
    """Returns whether each of `points` is within the tolerance of a reference point in every coordinate."""
    return KDTree(reference_points).query(points, p=np.inf)[0] <= _BOX_TOLERANCE


def _resolve_split_names(split_names: np.ndarray, first_indices: np.ndarray) -> np.ndarray:
    """Training takes precedence, since a model may have been trained on such an image."""
    resolved_names = compute_group_split_names(split_names, first_indices)
    if moved_count := ((split_names != UNASSIGNED) & (split_names != resolved_names)).sum():
        log_warning(f"{moved_count} images are in two splits. Each is kept in the first of {', '.join(SPLIT_NAMES)}.")
    return resolved_names
