"""`retina split`."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np

from retina.data.annotations.checks import require_images
from retina.data.annotations.coco_writer import write_coco
from retina.data.annotations.dataset import DetectionDataset
from retina.data.annotations.duplicates import NearDuplicateIndex
from retina.data.annotations.image_hashes import decode_image_hashes, encode_image_hashes
from retina.data.annotations.splits import (
    SPLIT_NAMES,
    UNASSIGNED,
    SplitOptions,
    assign_splits,
    list_missing_classes,
    partition_dataset,
    read_split_names,
)
from retina.runtime.console import log_info, log_warning
from retina.runtime.errors import InputError
from retina.runtime.files import PathLike
from retina.runtime.output_writer import open_output_directory

_ASSIGNMENT_NAME = "split.assignment"


def split(
    labels: PathLike,
    *,
    out: PathLike,
    images: PathLike | None = None,
    val_fraction: float = 0.2,
    test_fraction: float = 0.0,
    seed: int = 0,
    group_by: str | None = None,
    resplit: bool = False,
    overwrite: bool = False,
) -> dict[str, DetectionDataset]:
    """Writes a COCO file for each split: `train.json`, `val.json` and, if there is a test split, `test.json`.

    Images keep the split that the export gives them, or that an earlier call with the same `out` and options did.

    Args:
        labels: The annotation file or the export's directory.
        out: The output directory. The images are not copied.
        images: The directory of the images, if they are not found beside the annotations.
        val_fraction: The fraction of images to hold out for validation.
        test_fraction: The fraction of images to hold out for testing.
        seed: The seed of the assignment.
        group_by: A regular expression. File names with the same match stay in one split.
        resplit: Whether to discard the existing splits.
        overwrite: Whether to replace files that this command did not write, or that were modified.

    Returns:
        The dataset of each split, by name.
    """
    options = SplitOptions(val_fraction, test_fraction, seed, group_by)
    if not val_fraction + test_fraction:
        raise InputError("val_fraction and test_fraction are both 0, so no image would be held out.")
    output_names = [f"{name}.json" for name in SPLIT_NAMES]
    with open_output_directory(out, "split", output_names, overwrite=overwrite, input_paths=[labels]) as writer:
        dataset, initial_names = read_split_names(labels, images)
        require_images(dataset)
        index = NearDuplicateIndex(dataset)
        assignment_path = writer.metadata_directory / _ASSIGNMENT_NAME
        if resplit or (initial_names == initial_names[0]).all():  # a single split is what the user asks to divide
            initial_names[:] = UNASSIGNED
        if not resplit:
            _restore_assignment(assignment_path, options, index.hashes, initial_names)
        if assigned_count := np.count_nonzero(initial_names != UNASSIGNED):
            log_info(f"{assigned_count} of {len(dataset)} images already have a split. --resplit assigns them anew.")

        split_names = assign_splits(index, options, initial_names)
        splits = partition_dataset(index.dataset, split_names)
        for message in (*dataset.problems, *index.problems.values(), *list_missing_classes(splits)):
            log_warning(str(message))
        for name, split_dataset in splits.items():
            write_coco({name: split_dataset}, writer, f"{name}.json")
        _save_assignment(assignment_path, options, index.hashes, split_names)
    return splits


def _save_assignment(path: Path, options: SplitOptions, hashes: np.ndarray, split_names: np.ndarray) -> None:
    hashes_by_split = {name: encode_image_hashes(hashes[split_names == name]) for name in SPLIT_NAMES}
    path.write_text(json.dumps({"options": asdict(options), "hashes": hashes_by_split}), "ascii")


def _restore_assignment(path: Path, options: SplitOptions, hashes: np.ndarray, split_names: np.ndarray) -> None:
    """Fills in the unassigned `split_names` from the saved assignment, if that is intact and had the same options."""
    with suppress(FileNotFoundError, json.JSONDecodeError):
        assignment = json.loads(path.read_bytes())
        if assignment["options"] == asdict(options):
            for name, encoded_hashes in assignment["hashes"].items():
                split_names[(split_names == UNASSIGNED) & np.isin(hashes, decode_image_hashes(encoded_hashes))] = name
