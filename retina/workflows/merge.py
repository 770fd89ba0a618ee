"""`retina merge`."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from retina.data.annotations.checks import find_similar_class_names, require_images
from retina.data.annotations.coco_writer import write_coco
from retina.data.annotations.dataset import DetectionDataset, concatenate_datasets
from retina.data.annotations.duplicates import NearDuplicateIndex
from retina.data.annotations.merging import ConflictPolicy, merge_datasets
from retina.data.annotations.splits import (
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
from retina.runtime.output_writer import open_output_file


def merge(
    *labels: PathLike,
    out: PathLike,
    images: PathLike | None = None,
    on_conflict: ConflictPolicy = "error",
    val_fraction: float = 0.0,
    test_fraction: float = 0.0,
    overwrite: bool = False,
) -> DetectionDataset:
    """Writes several datasets as one COCO file, with classes joined by name. Every image keeps its split.

    If some inputs have splits, the images of the others are added to the training split, or divided by the fractions.

    Args:
        labels: The annotation files or export directories.
        out: The COCO file to write, or a directory for `merged.json`. The images are not copied.
        images: The directory of the images of those inputs whose images are not all found beside them.
        on_conflict: For an image that two inputs annotate differently: "error", or whose boxes to keep: those of the
            "first" input, of the "last", or their "union".
        val_fraction: The fraction of the images without a split to add to the validation split.
        test_fraction: The fraction of those images to add to the test split.
        overwrite: Whether to replace a file that this command did not write, or that was modified.

    Returns:
        All images of the merged file, in its order.
    """
    if not labels:
        raise InputError("name the annotations to merge.")
    options = SplitOptions(val_fraction, test_fraction)
    output_path = get_merged_path(out)
    with open_output_file(output_path, "merge", overwrite=overwrite) as writer:
        inputs = [_read_input(path, images, is_only_input=len(labels) == 1) for path in labels]
        datasets = [dataset for dataset, _ in inputs]
        if images or any(dataset.unscaled or (dataset.paths != "").any() for dataset in datasets):
            require_images(*datasets)
        else:
            log_warning("none of the images was found, so the merged file keeps the inputs' file names.")
        dataset, split_names = merge_datasets(datasets, np.concatenate([names for _, names in inputs]), on_conflict)

        new_count = np.count_nonzero(split_names == UNASSIGNED)
        if 0 < new_count < len(dataset) or val_fraction or test_fraction:
            log_info(f"Assigning the {new_count} images that have no split.")
            split_names = assign_splits(NearDuplicateIndex(dataset), options, split_names)
        elif not new_count:
            log_info("Every image keeps its split.")
        splits = partition_dataset(dataset, split_names)
        class_problems = find_similar_class_names(dataset.class_names, output_path.name)
        for message in (*dataset.problems, *class_problems, *list_missing_classes(splits)):
            log_warning(str(message))
        write_coco(splits, writer, output_path.name)
    return concatenate_datasets(list(splits.values()))


def get_merged_path(out: PathLike) -> Path:
    """Returns the file that `merge` writes for `out`."""
    return Path(out) if Path(out).suffix.lower() == ".json" else Path(out) / "merged.json"


def _read_input(path: PathLike, images: PathLike | None, is_only_input: bool) -> tuple[DetectionDataset, np.ndarray]:
    """Prefers an input's complete images to `images`, which may hold another input's images under the same names."""
    if images and not is_only_input:
        with suppress(InputError):  # some formats cannot be read without their images
            dataset, split_names = read_split_names(path)
            if (dataset.paths != "").all():
                log_info(f"{path}: all its images are found without --images, which is not applied to it.")
                return dataset, split_names
    return read_split_names(path, images)
