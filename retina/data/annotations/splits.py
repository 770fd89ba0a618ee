"""Assigning images to splits: seeded, stable under added images, and with near-duplicates in one split."""

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.sparse import coo_array, csr_array

from retina.data.annotations.dataset import TEXT, DetectionDataset, concatenate_datasets
from retina.data.annotations.discovery import read_splits
from retina.data.annotations.duplicates import (
    MAX_GROUP_FRACTION,
    NEAR_DUPLICATE_CORRELATION,
    NearDuplicateIndex,
    factorize,
    parse_roboflow_source,
)
from retina.data.annotations.holdout import CandidateGroups, select_held_out_groups
from retina.data.annotations.image_index import infer_split_name
from retina.runtime.console import log_info, log_warning
from retina.runtime.errors import InputError
from retina.runtime.files import PathLike

SPLIT_NAMES = ("train", "val", "test")
UNASSIGNED = ""
# With a fixed camera all images are near-duplicates. The threshold then rises until only exact copies are grouped.
_MIN_CORRELATIONS = (NEAR_DUPLICATE_CORRELATION, 0.99, 0.999, np.inf)


@dataclass(frozen=True)
class SplitOptions:
    val_fraction: float
    test_fraction: float = 0.0
    seed: int = 0
    group_by: str | None = None  # a regular expression; file names with the same match stay in one split

    def __post_init__(self) -> None:
        if not (self.val_fraction >= 0 and self.test_fraction >= 0 and self.val_fraction + self.test_fraction < 1):
            raise InputError(
                f"val_fraction={self.val_fraction} and test_fraction={self.test_fraction} must be 0 or more, "
                "and their sum must be below 1."
            )
        if self.seed < 0:
            raise InputError(f"seed={self.seed} must be 0 or more.")


def read_split_names(path: PathLike, images: PathLike | None = None) -> tuple[DetectionDataset, np.ndarray]:
    """Reads all images of an export, and their (images,) split names.

    A source without splits that is named for one, such as `val.json` or `valid/`, is that split.
    """
    splits = read_splits(path, images)
    names = list(splits)
    if names == [UNASSIGNED]:
        names = [_infer_source_split(Path(os.path.abspath(path)))]
    split_sizes = [len(dataset) for dataset in splits.values()]
    return concatenate_datasets(list(splits.values())), np.array(names, TEXT).repeat(split_sizes)


def partition_dataset(dataset: DetectionDataset, split_names: np.ndarray) -> dict[str, DetectionDataset]:
    """Returns the non-empty splits of `dataset`, given its (images,) split names."""
    names = [name for name in (*SPLIT_NAMES, UNASSIGNED) if (split_names == name).any()]
    return {name: replace(dataset.select_images(split_names == name), split=name) for name in names}


def assign_splits(
    index: NearDuplicateIndex,
    options: SplitOptions,
    initial_names: np.ndarray | None = None,
    is_trained_on: np.ndarray | None = None,
) -> np.ndarray:
    """Assigns every image to a split, and prints the resulting fractions.

    An image without a split follows the assigned images of its group. The other groups are divided by the fractions.
    An assigned image keeps its split, except that a requested split that does not exist yet is taken from "train".

    Args:
        index: The images and their near-duplicates.
        options: The fractions, the seed and the grouping.
        initial_names: (images,) existing split names, with `UNASSIGNED` for new images.
        is_trained_on: (images,) mask of images whose groups are never held out.

    Returns:
        (images,) split names.

    Raises:
        InputError: A requested split would be empty.
    """
    dataset = index.dataset
    if initial_names is None:
        initial_names = np.full(len(dataset), UNASSIGNED, TEXT)
    if is_trained_on is None:
        is_trained_on = np.zeros(len(dataset), bool)
    groups, group_keys = _group_images(index, options.group_by)
    split_names = np.where(initial_names == UNASSIGNED, compute_group_split_names(initial_names, groups), initial_names)
    is_new = split_names == UNASSIGNED
    split_names[is_new] = "train"

    # Nominal fractions, not image counts, give each split's threshold, so that it is independent of added images.
    taken_fraction = 0.0
    for name, fraction in (("val", options.val_fraction), ("test", options.test_fraction)):
        if not fraction:
            continue
        is_candidate = split_names == "train"
        pool_fraction = 1 - taken_fraction
        if name in initial_names:
            is_candidate &= is_new
        else:
            pool_fraction = min(pool_fraction, np.mean((initial_names == "train") | is_new))
        is_candidate &= ~np.isin(groups, groups[~is_candidate | is_trained_on])
        if is_candidate.any() and fraction < pool_fraction:
            candidate_groups = np.unique(groups[is_candidate])
            keys = [f"{options.seed}/{name}/{group_keys[group]}" for group in candidate_groups.tolist()]
            candidates = _describe_candidates(dataset, groups, is_candidate, split_names, name, keys)
            pool_ratio = len(dataset) / is_candidate.sum() if is_trained_on.any() else 1.0
            is_selected = select_held_out_groups(candidates, fraction / pool_fraction, pool_ratio)
            split_names[np.isin(groups, candidate_groups[is_selected])] = name
        if name not in split_names or "train" not in split_names:
            raise InputError(
                f"{dataset.source}: cannot hold out a {name} split and keep every class in training: its "
                f"{len(dataset)} images form {len(group_keys)} near-duplicate or group_by groups. Add images."
            )
        taken_fraction += fraction
    _log_splits(dataset, split_names, groups)
    return split_names


def compute_group_split_names(split_names: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Returns, for each image, the first of `SPLIT_NAMES` that occurs in its group, or else `UNASSIGNED`."""
    group_names = np.full(len(groups), UNASSIGNED, TEXT)
    for name in reversed(SPLIT_NAMES):
        group_names[np.isin(groups, groups[split_names == name])] = name
    return group_names


def list_missing_classes(splits: Mapping[str, DetectionDataset]) -> list[str]:
    """Returns a sentence for each split that lacks a class with boxes in another. All have the same class list."""
    box_counts = {name: dataset.count_boxes_by_class() for name, dataset in splits.items()}
    has_boxes = np.any(list(box_counts.values()), axis=0)
    sentences = []
    for name, dataset in splits.items():
        missing_names = [dataset.class_names[label] for label in np.flatnonzero(has_boxes & (box_counts[name] == 0))]
        if name and missing_names:
            sentences.append(f"the {name} split has no boxes of these classes: {', '.join(missing_names)}.")
    return sentences


def _infer_source_split(source: Path) -> str:
    """A name with other words, such as `field_test_march.json`, is a split only beside a file of another split."""
    if source.is_dir():
        return infer_split_name(source.name, strict=True)
    split_name = infer_split_name(source.stem)
    if split_name and not infer_split_name(source.stem, strict=True):
        sibling_splits = {infer_split_name(path.stem) for path in source.parent.glob(f"*{source.suffix}")}
        if sibling_splits <= {split_name, UNASSIGNED}:
            split_name = UNASSIGNED
    return split_name or infer_split_name(source.parent.name, strict=True)


def _group_images(index: NearDuplicateIndex, group_by: str | None) -> tuple[np.ndarray, list[str]]:
    """Returns (images,) group indices, and for each group a key that added images are unlikely to change."""
    file_names = index.dataset.file_names.tolist()
    name_keys = _match_file_names(file_names, group_by) if group_by else [None] * len(file_names)
    name_groups = factorize(name_keys)
    max_group_size = max(MAX_GROUP_FRACTION * len(file_names), float(np.bincount(name_groups).max()))
    for min_correlation in _MIN_CORRELATIONS:
        groups = index.compute_groups(min_correlation, name_groups)
        if np.bincount(groups).max() <= max_group_size:
            break
    if min_correlation != NEAR_DUPLICATE_CORRELATION and not group_by:
        log_warning(
            "nearly all images show the same scene, so only close copies are kept in one split. "
            "If they are consecutive frames, set group_by to split them by recording."
        )

    base_names = [os.path.basename(name) for name in file_names]
    hashes = index.hashes.tolist()
    keys: dict[int, str] = {}
    for image in sorted(range(len(file_names)), key=lambda image: (base_names[image], hashes[image])):
        key = name_keys[image] or parse_roboflow_source(base_names[image]) or hashes[image] or base_names[image]
        keys.setdefault(groups[image], str(key))
    return groups, [keys[group] for group in range(len(keys))]


def _match_file_names(file_names: list[str], pattern: str) -> list[str | None]:
    """Returns the capture groups of `pattern` in each name, or else its whole match; None if it does not match."""
    try:
        matches = [re.search(pattern, name) for name in file_names]
    except re.error as error:
        raise InputError(f"group_by {pattern!r} is not a regular expression ({error}).") from None
    if not any(matches):
        raise InputError(f"group_by {pattern!r} matches no file name, such as {file_names[0]!r}. Correct it.")
    return [ascii(match.groups() or match[0]) if match else None for match in matches]


def _describe_candidates(
    dataset: DetectionDataset,
    groups: np.ndarray,
    is_candidate: np.ndarray,
    split_names: np.ndarray,
    held_out_name: str,
    keys: list[str],
) -> CandidateGroups:
    """`is_candidate` is an (images,) mask of whole groups, and `keys` has an entry for each of those groups."""
    candidate_images = dataset.select_images(is_candidate)
    candidate_images = candidate_images.select_annotations(~candidate_images.is_crowd)
    group_indices = np.unique(groups[is_candidate], return_inverse=True)[1]
    coordinates = group_indices[candidate_images.image_indices], candidate_images.labels
    box_counts = coo_array((np.ones(len(candidate_images.labels)), coordinates), (len(keys), len(dataset.class_names)))
    return CandidateGroups(
        priorities=np.array([_compute_priority(key) for key in keys]),
        image_counts=np.bincount(group_indices),
        box_counts=csr_array(box_counts),
        fixed_train_boxes=dataset.select_images((split_names == "train") & ~is_candidate).count_boxes_by_class(),
        fixed_held_out_boxes=dataset.select_images(split_names == held_out_name).count_boxes_by_class(),
    )


def _compute_priority(key: str) -> float:
    digest = hashlib.sha256(os.fsencode(key)).digest()
    return int.from_bytes(digest[:6], "big") / 2**48


def _log_splits(dataset: DetectionDataset, split_names: np.ndarray, groups: np.ndarray) -> None:
    box_counts = dataset.count_boxes_by_image()
    for name in SPLIT_NAMES:
        mask = split_names == name
        if mask.any():
            box_fraction = box_counts[mask].sum() / max(box_counts.sum(), 1)
            log_info(
                f"Split {name}: {mask.sum()} images ({mask.mean():.0%}), {box_counts[mask].sum()} boxes "
                f"({box_fraction:.0%}), {len(np.unique(groups[mask]))} of {groups.max() + 1} groups."
            )
    is_train = split_names == "train"
    if leaked_count := np.isin(groups[~is_train], groups[is_train]).sum():
        log_warning(
            f"the existing splits put {leaked_count} held-out images in a group with training images, which inflates "
            "the AP. `retina split --resplit` assigns all images anew."
        )
