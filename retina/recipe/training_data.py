"""The training and validation datasets of a run: checked, under the model's classes, and free of validation leakage."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from retina.config import Config
from retina.data.annotations.checks import find_similar_class_names, measure_images, sanitize_boxes
from retina.data.annotations.classes import resolve_class_renames
from retina.data.annotations.dataset import ClassId, DetectionDataset, Problem, format_dataset_summary, merge_class_ids
from retina.data.annotations.image_hashes import compute_image_hashes, encode_image_hashes, find_training_images
from retina.data.media.statistics import describe_band_usage
from retina.evaluation.metrics import check_evaluation_limits
from retina.recipe.training_splits import Splits, describe_training_images, load_splits
from retina.runtime.console import log_info, log_warning
from retina.runtime.errors import InputError, format_list


class DataRecord(NamedTuple):
    """What a checkpoint stores about its data, so that a resumed run gets the same samples."""

    fingerprint: str
    skipped_images: tuple[str, ...]  # file names; checkpoints up to version 3 have paths, and later failures too


@dataclass(frozen=True)
class TrainingData:
    """The datasets of a run.

    Attributes:
        train: The readable training images under the model's classes, with clipped and non-empty boxes.
        val: The validation images, with their annotations unchanged.
        renames: The model's class name for each class of the annotations that it learns.
        excluded_classes: The classes that `data.classes` drops.
        failures: The reason for each unusable training image, by path.
        generated_splits: The "train" and "val" datasets to save, if this invocation generated them.
        training_image_hashes: The value for `ModelSpec`, which includes the initial model's hashes.
        excluded_image_count: The number of training images that were removed from `val`.
        is_training_set: Whether `val` has only training images, which were therefore kept.
        leaks: A sentence for each kind of overlap between the training and the validation images.
        record: The argument `resumed` of `load_training_data` for a later invocation.
    """

    train: DetectionDataset
    val: DetectionDataset
    renames: dict[str, str]
    excluded_classes: tuple[str, ...]
    failures: dict[str, str]
    generated_splits: dict[str, DetectionDataset]
    training_image_hashes: str
    excluded_image_count: int
    is_training_set: bool
    leaks: tuple[str, ...]
    record: DataRecord


class _ChangedDataError(InputError):
    """The data differs from that of the resumed run."""


def load_training_data(
    config: Config, initial_hashes: str | None = None, resumed: DataRecord | None = None
) -> TrainingData:
    """Reads and checks the data of a run, and prints its counts and problems.

    Args:
        config: The run's settings.
        initial_hashes: The `training_image_hashes` of the initial model, or of the checkpoint when resuming.
        resumed: The record of the checkpoint, when resuming.

    Raises:
        InputError: The data is unusable, or differs from that of the resumed run.
    """
    splits = load_splits(config, initial_hashes, is_resumed=resumed is not None)
    check_evaluation_limits(splits.val)
    try:
        return _prepare_data(config, splits, initial_hashes, resumed)
    except _ChangedDataError:
        # A run that release 0.3.0 started has an output for each parent category, such as Roboflow's.
        splits = splits._replace(train=_restore_parent_classes(splits.train), val=_restore_parent_classes(splits.val))
        return _prepare_data(config, splits, initial_hashes, resumed)


def _prepare_data(
    config: Config, splits: Splits, initial_hashes: str | None, resumed: DataRecord | None
) -> TrainingData:
    train, renames = _select_classes(config, splits.train)
    excluded_classes: tuple[str, ...] = ()
    if config.data.classes is not None:
        all_classes = merge_class_ids([splits.train.ids_by_name, splits.val.ids_by_name])
        excluded_classes = tuple(name for name in all_classes if name not in renames)

    train, image_problems = measure_images(train)
    if len(image_problems) > len(train) / 2:
        examples = format_list(list(image_problems.values()))
        raise InputError(f"{train.source}: {len(image_problems)} of {len(train)} images are unusable:{examples}")
    is_skipped = np.isin(np.arange(len(train)), list(image_problems))
    hashes = encode_image_hashes(compute_image_hashes(train.paths[~is_skipped].tolist()), initial_hashes)
    is_trained_on = find_training_images(splits.val, hashes)
    # Validation on nothing but training images can only be intended, as in a test of overfitting.
    is_training_set = bool(is_trained_on.all())
    val = splits.val if is_training_set else splits.val.select_images(~is_trained_on)

    if resumed:
        is_skipped = _restore_skipped_images(train, val, image_problems, resumed, config.out)
    skipped_images = tuple(train.file_names[is_skipped].tolist())
    train, box_problems = sanitize_boxes(train.select_images(~is_skipped))
    _require_boxes(train, excluded_classes=())
    _require_boxes(val, excluded_classes)

    leaks = (*describe_training_images(splits.val, is_trained_on), *splits.leaks)
    if excluded_classes:
        log_info(f"data.classes leaves out: {', '.join(excluded_classes)}.")
    log_info(f"Training: {format_dataset_summary(train)}.")
    log_info(f"Validation: {format_dataset_summary(val)}.")
    for message in (*leaks, *describe_band_usage(train.paths.tolist())):
        log_warning(message)
    class_problems = find_similar_class_names(train.class_names, train.source.name)
    _log_problems([*train.problems, *val.problems, *image_problems.values(), *box_problems, *class_problems])
    return TrainingData(
        train=train,
        val=val,
        renames=renames,
        excluded_classes=excluded_classes,
        failures={problem.file: problem.message for problem in image_problems.values()},
        generated_splits={"train": splits.train, "val": splits.val} if splits.is_generated else {},
        training_image_hashes=hashes,
        excluded_image_count=len(splits.val) - len(val),
        is_training_set=is_training_set,
        leaks=leaks,
        record=DataRecord(_compute_fingerprint(train, val), skipped_images),
    )


def _select_classes(config: Config, dataset: DetectionDataset) -> tuple[DetectionDataset, dict[str, str]]:
    renames = resolve_class_renames(config.data.classes, dataset.class_names)
    dataset_ids = dataset.ids_by_name
    class_ids: dict[str, ClassId] = {}
    for name, new_name in renames.items():
        class_ids.setdefault(new_name, dataset_ids[name])
    # Dropped classes are removed first, since one may have the name that another class is renamed to.
    selected = dataset.remap_classes({name: dataset_ids[name] for name in renames})
    return selected.remap_classes(class_ids, renames), renames


def _restore_parent_classes(dataset: DetectionDataset) -> DetectionDataset:
    """The ids of the restored classes are placeholders: the checkpoint has the real ones."""
    class_ids = dataset.ids_by_name
    class_names = (*dataset.declared_class_names, *dataset.class_names)
    return dataset.remap_classes({name: class_ids.get(name, name) for name in class_names})


def _restore_skipped_images(
    train: DetectionDataset,
    val: DetectionDataset,
    image_problems: Mapping[int, Problem],
    resumed: DataRecord,
    run_directory: Path,
) -> np.ndarray:
    """Returns the mask of the training images that the resumed run skipped at its start.

    An image that was damaged since then stays in the dataset, so that the order of the samples is unchanged.
    """
    recorded_names = set(resumed.skipped_images)
    names_and_paths = zip(train.file_names.tolist(), train.paths.tolist(), strict=True)
    is_recorded = np.array([not recorded_names.isdisjoint(names) for names in names_and_paths])
    is_unusable = np.isin(np.arange(len(train)), list(image_problems))
    # The second and third masks apply to the records of checkpoints up to version 3.
    for is_skipped in (is_recorded, is_recorded & is_unusable, is_unusable):
        usable = sanitize_boxes(train.select_images(~is_skipped))[0]
        if usable.image_sizes.all() and _compute_fingerprint(usable, val) == resumed.fingerprint:
            return is_skipped

    damaged_images = [problem for index, problem in image_problems.items() if not is_recorded[index]]
    damaged_images += measure_images(val)[1].values()
    cause = "other annotations. Resume with the same ones"
    if damaged_images:
        cause = f"other data. These images are now unusable:{format_list(damaged_images)}\nRestore them"
    raise _ChangedDataError(f"{run_directory} was started with {cause}, or start a new run from model.init.")


def _compute_fingerprint(train: DetectionDataset, val: DetectionDataset) -> str:
    """Checkpoints of every version store this digest, so its definition is fixed."""
    digest = hashlib.sha256()
    for dataset in (train, val):
        digest.update(repr((dataset.class_names, dataset.file_names.tolist())).encode())
        for column in (dataset.image_indices, dataset.boxes, dataset.labels, dataset.is_crowd):
            digest.update(column.tobytes())
    return digest.hexdigest()


def _require_boxes(dataset: DetectionDataset, excluded_classes: Sequence[str]) -> None:
    is_selected = np.array([name not in excluded_classes for name in dataset.class_names], bool)
    if not dataset.count_boxes_by_class()[is_selected].any():
        raise InputError(f"{dataset.source}: has no usable boxes. Run `retina check` on it.")


def _log_problems(problems: Sequence[Problem]) -> None:
    problems_by_kind = defaultdict(list)
    for problem in dict.fromkeys(problems):
        problems_by_kind[problem.kind].append(problem)
    for kind, examples in problems_by_kind.items():
        log_warning(f"{kind.replace('_', ' ')} ({len(examples)}):{format_list(examples, 3)}")
