"""Choosing the training and validation splits of a run, and describing their overlap."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from retina.config import Config
from retina.data.annotations.checks import require_images
from retina.data.annotations.dataset import TEXT, DetectionDataset, concatenate_datasets
from retina.data.annotations.discovery import read_dataset, read_splits
from retina.data.annotations.duplicates import NearDuplicateIndex, describe_fixed_camera
from retina.data.annotations.image_hashes import UNKNOWN_HASH, compute_image_hashes, decode_image_hashes
from retina.data.annotations.splits import UNASSIGNED, SplitOptions, assign_splits
from retina.runtime.console import log_info, log_warning
from retina.runtime.errors import InputError

SPLIT_DIRECTORY_NAME = "split"
_SAVED_VAL_NAME = f"{SPLIT_DIRECTORY_NAME}/val.json"
# Finding near-duplicates decodes every image, which would delay the start of a run on a larger dataset by minutes.
_MAX_NEAR_DUPLICATE_BYTES = 2**30


class Splits(NamedTuple):
    """The datasets as they were read, and a sentence for each kind of overlap between them."""

    train: DetectionDataset
    val: DetectionDataset
    leaks: list[str]
    is_generated: bool = False


def load_splits(config: Config, initial_hashes: str | None, is_resumed: bool) -> Splits:
    """Reads the splits that `config.data` names. With no validation split, generates one, or reads the saved one."""
    data = config.data
    assert data.train
    splits = read_splits(data.train, data.train_images)
    if len(splits) == 1 and data.train.is_file():
        splits = {"train": next(iter(splits.values()))}  # a file that the user named, whichever split it holds
    train = splits.get("train") or splits.get(UNASSIGNED)
    if train is None:
        raise InputError(f"{data.train}: has only the splits {', '.join(splits)}. Name the annotations to train on.")
    if "train" in splits and UNASSIGNED in splits:
        log_warning(
            f"{len(splits[UNASSIGNED])} images of {data.train} are in none of its splits, and are left out. "
            "`retina split` assigns them."
        )

    if data.val:
        val = _select_validation_split(read_splits(data.val, data.val_images), data.val)
    elif "val" in splits:
        val = read_splits(data.train, data.val_images)["val"] if data.val_images else splits["val"]
    else:
        require_images(train)
        saved_path = config.out / _SAVED_VAL_NAME
        if not (is_resumed and saved_path.exists()):
            return _generate_splits(config, train, initial_hashes)
        is_val = _read_saved_split(saved_path, train)
        train, val = train.select_images(~is_val), train.select_images(is_val)
    require_images(train, val)

    if sum(map(os.path.getsize, [*train.paths.tolist(), *val.paths.tolist()])) > _MAX_NEAR_DUPLICATE_BYTES:
        log_info("The splits are too large to compare for near-duplicates at the start. `retina check` does that.")
        return Splits(train, val, leaks=[])
    index = NearDuplicateIndex(concatenate_datasets([train, val]))
    return Splits(train, val, _describe_near_duplicates(index, np.arange(len(index.dataset)) >= len(train)))


def _select_validation_split(splits: Mapping[str, DetectionDataset], path: Path) -> DetectionDataset:
    """Splits are never pooled, since that would put a test split among the images that select the model."""
    name = next(name for name in ("val", UNASSIGNED, "test", "train") if name in splits)
    if name != "val" and len(splits) > 1:
        log_warning(f"data.val={path} has no val split, so its {name or 'unassigned'} images are used for validation.")
    return splits[name]


def _generate_splits(config: Config, dataset: DetectionDataset, initial_hashes: str | None) -> Splits:
    index = NearDuplicateIndex(dataset)
    is_trained_on = np.isin(index.hashes, decode_image_hashes(initial_hashes))
    if not dataset.count_boxes_by_image()[~is_trained_on].any():
        is_trained_on[:] = False  # nothing else could be held out, so the metrics will be training-set metrics
    log_info(f"With no data.val, a validation split is generated and saved in {config.out / SPLIT_DIRECTORY_NAME}.")
    if is_trained_on.any():
        log_info(f"The initial model was trained on {is_trained_on.sum()} of the images, which are not held out.")
    options = SplitOptions(config.data.val_fraction, seed=config.train.seed, group_by=config.data.group_by)
    initial_names = np.full(len(dataset), UNASSIGNED, TEXT)
    was_held_out = np.isin(index.hashes, _hash_initial_validation_images(config))
    if not was_held_out.all():
        initial_names[was_held_out] = "val"
    initial_names[is_trained_on] = "train"
    is_val = assign_splits(index, options, initial_names, is_trained_on) == "val"
    train = index.dataset.select_images(~is_val)
    val = index.dataset.select_images(is_val)
    return Splits(train, val, _describe_near_duplicates(index, is_val), is_generated=True)


def _hash_initial_validation_images(config: Config) -> np.ndarray:
    """Returns the hashes of the images that the initial model's run held out, if the model is still in that run."""
    paths = []
    if config.model.init:
        with suppress(InputError):  # most runs generate no split
            paths = read_dataset(Path(config.model.init).parent / _SAVED_VAL_NAME).paths.tolist()
    hashes = compute_image_hashes(paths)
    return hashes[hashes != UNKNOWN_HASH]


def _read_saved_split(path: Path, dataset: DetectionDataset) -> np.ndarray:
    """Returns the mask of the images that `path` lists. They are matched by id, since the data may have moved."""
    try:
        saved_ids = {image["id"] for image in json.loads(path.read_bytes())["images"]}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: the run's saved split cannot be read ({error}). Restore it.") from None
    return np.array([image_id in saved_ids for image_id in dataset.image_ids.tolist()])


def describe_training_images(val: DetectionDataset, is_trained_on: np.ndarray) -> list[str]:
    if is_trained_on.all():
        return ["Every validation image is a training image, so the AP is a training-set metric."]
    if is_trained_on.any():
        return [
            f"{is_trained_on.sum()} of {len(val)} validation images are training images of this run or of the initial "
            f"model, and are not evaluated: {_format_examples(val.file_names[is_trained_on])}."
        ]
    return []


def _describe_near_duplicates(index: NearDuplicateIndex, is_val: np.ndarray) -> list[str]:
    """Exact copies are not counted, since they are removed from validation."""
    groups = index.compute_groups()
    if note := describe_fixed_camera(groups):
        return [note]
    is_leaked = np.isin(groups, groups[~is_val]) & ~np.isin(index.copy_groups, index.copy_groups[~is_val])
    if not is_leaked.any():
        return []
    return [
        f"{is_leaked.sum()} of {is_val.sum()} validation images are near-duplicates of training images, which "
        f"inflates the AP: {_format_examples(index.dataset.file_names[is_leaked])}. "
        "`retina split --resplit` keeps near-duplicates in one split."
    ]


def _format_examples(file_names: np.ndarray, limit: int = 3) -> str:
    """Base names only, since reports include the text."""
    examples = ", ".join(name.replace("\\", "/").rpartition("/")[2] for name in file_names[:limit].tolist())
    return f"{examples} and {len(file_names) - limit} more" if len(file_names) > limit else examples
