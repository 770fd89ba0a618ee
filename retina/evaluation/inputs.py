"""Choosing the images that `eval`, `compare`, `thresholds` and `export` evaluate: one split, minus training images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from retina.data.annotations.checks import require_images
from retina.data.annotations.dataset import DetectionDataset, format_dataset_summary
from retina.data.annotations.discovery import read_splits
from retina.data.annotations.image_hashes import compute_image_hashes, decode_image_hashes
from retina.data.annotations.image_index import infer_split_name
from retina.evaluation.metrics import check_evaluation_limits
from retina.evaluation.provenance import Provenance, shorten_path
from retina.evaluation.results_file import ResultsFile
from retina.runtime.console import log_info, log_warning
from retina.runtime.errors import InputError
from retina.runtime.files import PathLike
from retina.structures.model_spec import ModelSpec

SPLIT_NAMES = ("train", "val", "test")
DetectionSource = tuple[PathLike, ModelSpec | ResultsFile]  # the path as the user gave it, and what it holds


@dataclass(frozen=True)
class ImageSelection:
    dataset: DetectionDataset  # the images to evaluate
    provenance: Provenance
    splits: dict[str, DetectionDataset]  # everything that was read
    split_dataset: DetectionDataset  # the chosen split, in full
    image_mask: np.ndarray  # selects `dataset` from `split_dataset`
    has_unequal_training_images: bool  # whether an evaluated image is a known training image of only some models


def select_evaluation_images(
    data: PathLike, images: PathLike | None, split: str | None, sources: Sequence[DetectionSource]
) -> ImageSelection:
    """Reads the annotations, chooses the images, and logs their counts.

    The images that any of `sources` was trained on are excluded, unless `split` is "train" or no others exist. In
    those two cases the provenance marks the metrics as training-set metrics.

    Args:
        data: An annotation file or directory.
        images: The image directory, if it is not found from `data`.
        split: "train", "val" or "test". The default is "val", then "test", then the only split that `data` has.
        sources: The models and results files that will be evaluated.
    """
    if split is not None and split not in SPLIT_NAMES:
        raise InputError(f"--split must be train, val or test, not {split!r}.")
    splits = read_splits(data, images)
    split_name = _choose_split(data, splits, split)
    split_dataset = splits[split_name]
    for problem in split_dataset.problems:
        log_warning(str(problem))
    if split_dataset.unscaled or any(isinstance(source, ModelSpec) for _, source in sources):
        require_images(split_dataset)

    training_masks = _find_training_images(split_dataset, sources)
    known_masks = [mask for mask in training_masks if mask is not None]
    is_training_image = np.any([np.zeros(len(split_dataset), bool), *known_masks], axis=0)
    is_covered, notes = _find_covered_images(split_dataset, sources)
    if split != "train":
        image_mask = is_covered & ~is_training_image
    elif len(splits) == 1:
        image_mask = is_covered & is_training_image
    else:
        image_mask = is_covered
    if not image_mask.any():
        image_mask = is_covered

    training_count = int((is_training_image & image_mask).sum())
    is_unknown = len(known_masks) < len(sources) and not training_count
    is_train_split = split_name == "train" or (split == "train" and not split_name and is_unknown)
    if split == "train" and not is_train_split and not training_count:
        raise InputError(f"{data}: has no train split, and none of its images is a known training image. Omit --split.")
    notes += _describe_unknown_training_images(sources, training_masks)
    provenance = Provenance(
        model=" and ".join(shorten_path(path) for path, _ in sources),
        data=shorten_path(data),
        split=split_name or split,
        training_set=bool(training_count) or (is_unknown and is_train_split),
        training_images=None if is_unknown else training_count,
        excluded_images=int((is_training_image & ~image_mask).sum()),
        notes=tuple(notes),
    )
    dataset = split_dataset if image_mask.all() else split_dataset.select_images(image_mask)
    check_evaluation_limits(dataset)
    _log_selection(dataset, provenance)
    is_unequal = False
    if training_count:
        is_unequal = any(mask is None or (mask != is_training_image)[image_mask].any() for mask in training_masks)
    return ImageSelection(dataset, provenance, splits, split_dataset, image_mask, is_unequal)


def _choose_split(data: PathLike, splits: dict[str, DetectionDataset], requested: str | None) -> str:
    for name in ("val", "test") if requested is None else (requested,):
        if name in splits:
            return name
    if len(splits) == 1:
        [name] = splits
        # The model's hashes divide such data into training images and held-out ones.
        is_divisible = requested == "train" or (requested == "val" and name != "test")
        if requested is None or is_divisible or (not name and infer_split_name(Path(data).stem) == requested):
            return name
    descriptions = [f"{name or 'no split'} ({len(dataset)} images)" for name, dataset in splits.items()]
    raise InputError(
        f"{data}: has no {requested or 'val or test'} split. It has: {', '.join(descriptions)}. "
        "Choose one with --split, or pass the annotations to evaluate as --data."
    )


def _find_training_images(dataset: DetectionDataset, sources: Sequence[DetectionSource]) -> list[np.ndarray | None]:
    """A mask for each source, or None if it does not record its training images. Each file is hashed at most once."""
    image_hashes = None
    masks: list[np.ndarray | None] = []
    for _, source in sources:
        encoded_hashes = (source.info if isinstance(source, ResultsFile) else source).training_image_hashes
        if isinstance(source, ResultsFile) and source.info.training_set:
            masks.append(source.find_covered_images(dataset))
        elif encoded_hashes is None or (dataset.paths == "").any():  # a results file needs no images
            masks.append(None)
        else:
            if image_hashes is None:
                image_hashes = compute_image_hashes(dataset.paths.tolist())
            masks.append(np.isin(image_hashes, decode_image_hashes(encoded_hashes)))
    return masks


def _describe_unknown_training_images(
    sources: Sequence[DetectionSource], training_masks: Sequence[np.ndarray | None]
) -> Iterator[str]:
    for (path, source), training_mask in zip(sources, training_masks, strict=True):
        if training_mask is not None:
            continue
        if isinstance(source, ModelSpec):
            yield f"{shorten_path(path)} does not record its training images, so they cannot be left out."
        elif source.info.training_image_hashes:
            yield f"Some image files are missing, so the training images of {shorten_path(path)} are not left out."


def _find_covered_images(dataset: DetectionDataset, sources: Sequence[DetectionSource]) -> tuple[np.ndarray, list[str]]:
    """The mask of the images that every results file covers, and a note for each file that is incomplete."""
    is_covered = np.ones(len(dataset), bool)
    notes = []
    for path, source in sources:
        if not isinstance(source, ResultsFile):
            continue
        if source.info.controls:
            controls = ", ".join(f"{name}={value}" for name, value in source.info.controls.items())
            notes.append(f"{shorten_path(path)} was predicted with {controls}, so its AP is not the model's own.")
        mask = source.find_covered_images(dataset)
        is_covered &= mask
        if not is_covered.any():
            raise InputError(f"{path}: was written for other images than those of {dataset.source}. Check --split.")
        if not mask.all():
            notes.append(f"{shorten_path(path)} covers {mask.sum()} of the {len(mask)} images; the rest are left out.")
    return is_covered, notes


def _log_selection(dataset: DetectionDataset, provenance: Provenance) -> None:
    subject = f"the {provenance.split} split of {provenance.data}" if provenance.split else provenance.data
    log_info(f"Evaluating {subject}: {format_dataset_summary(dataset)}.")
    if provenance.excluded_images:
        log_info(
            f"Left out {provenance.excluded_images} training images of {provenance.model}. "
            "To evaluate them, pass --split train."
        )
    for note in provenance.notes:
        log_info(note)
    for warning in provenance.list_warnings():
        log_warning(warning)
