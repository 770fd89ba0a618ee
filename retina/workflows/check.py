"""`retina check`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import numpy as np

from retina.config import Config, load_config
from retina.data.annotations.checks import (
    describe_exif_rotations,
    find_duplicate_boxes,
    find_similar_class_names,
    list_missing_images,
    sanitize_boxes,
)
from retina.data.annotations.dataset import DetectionDataset, FileRecord, Problem
from retina.data.annotations.discovery import read_splits
from retina.data.annotations.duplicates import check_duplicates
from retina.data.media.statistics import describe_band_usage
from retina.runtime.files import PathLike
from retina.runtime.output_writer import OutputWriter, open_output_directory
from retina.training.preview import preview_training

_MIN_BOXES_PER_CLASS = 10
_OUTPUT_NAMES = ("check.json", "class_counts.png", "box_sizes.png", "augmented.jpg")


@dataclass(frozen=True)
class CheckResult:
    """The content of `check.json`.

    Attributes:
        images: The number of distinct images.
        boxes: The number of usable boxes.
        classes: The number of usable boxes by class name.
        problems: The faults to fix.
        notes: Facts that need no fix.
        unmatched_share: The fraction of boxes that no anchor matches, if the image sizes are known.
        files: Whether each input file was used, a duplicate or skipped, and why.
    """

    images: int
    boxes: int
    classes: dict[str, int]
    problems: list[Problem]
    notes: list[str] = field(default_factory=list)
    unmatched_share: float | None = None
    files: list[FileRecord] = field(default_factory=list, repr=False)


def check(
    labels: PathLike,
    *overrides: str,
    images: PathLike | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> CheckResult:
    """Finds the faults in a dataset that would degrade a training run.

    Args:
        labels: An annotation file or an export directory.
        overrides: The KEY=VALUE settings of that run.
        images: The directory of the images, if they are not with the annotations.
        out: A directory for `check.json` and the visualizations.
        overwrite: Whether to replace files in `out` that this command did not write, or that were modified.
    """
    config = load_config(None, overrides)
    output = nullcontext() if out is None else open_output_directory(out, "check", _OUTPUT_NAMES, overwrite=overwrite)
    with output as writer:
        result = _check_splits(read_splits(labels, images), config, writer)
        if writer:
            content = vars(result) | {
                "problems": [problem._asdict() for problem in result.problems],
                "files": [record._asdict() for record in result.files],
            }
            writer.write_json("check.json", content, indent=2)
    return result


def _check_splits(splits: dict[str, DetectionDataset], config: Config, writer: OutputWriter | None) -> CheckResult:
    dataset, image_problems, duplicate_problems, duplicate_notes = check_duplicates(splits)
    problems = [*dataset.problems, *list_missing_images(dataset), *image_problems.values(), *duplicate_problems]

    # An image that is in two splits counts once, and one that cannot be decoded is not opened again.
    indices = np.arange(len(dataset))
    is_first = dataset.find_first_occurrences() == indices
    split_names = np.repeat(list(splits), [len(split_dataset) for split_dataset in splits.values()])[is_first]
    dataset = replace(dataset, paths=np.where(np.isin(indices, list(image_problems)), "", dataset.paths))
    dataset, box_problems = sanitize_boxes(dataset.select_images(is_first))
    problems += box_problems
    problems += find_duplicate_boxes(dataset)
    problems += find_similar_class_names(dataset.class_names, dataset.source.name)

    box_counts = dict(zip(dataset.class_names, dataset.count_boxes_by_class().tolist(), strict=True))
    sources = dict.fromkeys(str(split_dataset.source) for split_dataset in splits.values())
    image_paths = list(filter(None, dataset.paths.tolist()))
    notes = [f"Annotations: {', '.join(sources)}", *_describe_files(dataset.file_records), *duplicate_notes]
    notes += [*describe_exif_rotations(image_paths), *describe_band_usage(image_paths), *_describe_classes(box_counts)]

    box_count = sum(box_counts.values())
    unmatched_fraction = None
    if box_count:
        train = dataset.select_images(split_names == "train") if "train" in splits else dataset
        preview_problems, preview_notes, unmatched_fraction = preview_training(
            dataset, train if train.count_boxes_by_class().any() else dataset, config, writer
        )
        problems += [*preview_problems, *_find_classes_absent_from_train(train, box_counts)]
        notes += preview_notes
    else:
        problems.append(Problem(dataset.source.name, "no_boxes", "has no usable boxes. Annotate some objects."))
    files = list(dataset.file_records)
    return CheckResult(len(dataset), box_count, box_counts, problems, notes, unmatched_fraction, files)


def _find_classes_absent_from_train(train: DetectionDataset, box_counts: dict[str, int]) -> Iterator[Problem]:
    for name, train_count in zip(train.class_names, train.count_boxes_by_class(), strict=True):
        if box_counts[name] and not train_count:
            message = f"{name!r} has no training boxes. Move some of its images to the training split."
            yield Problem(train.source.name, "class_not_in_train", message)


def _describe_files(records: Sequence[FileRecord]) -> Iterator[str]:
    counts = Counter(record.status for record in records)
    yield f"Files: {counts['used']} used, {counts['duplicate']} duplicate, {counts['skipped']} skipped."
    paths_by_reason: dict[str, list[str]] = {}
    for record in records:
        if record.status == "skipped":
            paths_by_reason.setdefault(record.reason, []).append(record.path)
    for reason, paths in list(paths_by_reason.items())[:10]:
        others = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
        yield f"Skipped {paths[0]}{others}: {reason}."


def _describe_classes(box_counts: dict[str, int]) -> Iterator[str]:
    ranked = sorted((count, name) for name, count in box_counts.items() if count)
    if len(ranked) > 1:
        min_count, rarest_name = ranked[0]
        max_count, most_frequent_name = ranked[-1]
        yield f"Imbalance: {most_frequent_name} outnumbers {rarest_name} {max_count / min_count:.1f} to 1."
    if rare_names := [name for count, name in ranked if count < _MIN_BOXES_PER_CLASS]:
        yield f"Too few boxes (under {_MIN_BOXES_PER_CLASS}) to train or evaluate reliably: {', '.join(rare_names)}."
    if unused_names := [name for name, count in box_counts.items() if not count]:
        yield f"Classes with no boxes: {', '.join(unused_names)}."
