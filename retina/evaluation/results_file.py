"""Reading and writing detections as JSON: a COCO results list, or a COCO dataset whose annotations have scores."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from retina.data.annotations.dataset import DetectionDataset, normalize_class_name
from retina.data.annotations.formats.coco import Document
from retina.data.annotations.formats.coco_annotations import Id, decode_one, read_annotations
from retina.data.annotations.image_index import ImageIndex, ImageQuery
from retina.evaluation.class_mapping import ClassMapping, map_classes
from retina.evaluation.evaluator import Evaluation
from retina.evaluation.predictions import DatasetPredictions
from retina.evaluation.provenance import Provenance
from retina.evaluation.results_conventions import (
    IdColumn,
    find_convention_errors,
    list_category_id_conventions,
    list_image_id_conventions,
)
from retina.runtime.errors import InputError
from retina.runtime.files import PathLike
from retina.runtime.json_parsing import read_json

MAX_EVALUATION_THRESHOLD = 0.05  # the score limit of COCO evaluation in torchvision, detectron2 and MMDetection


class _Info(msgspec.Struct):
    """The keys of `info` that `predict` writes, and those that `eval` writes into its first detection."""

    image_root: str | None = None
    thresholds: dict[str, float] = {}
    controls: dict[str, Any] = {}
    complete: bool = True
    training_image_hashes: str | None = None
    evaluated_image_ids: list[Id] | None = None
    training_set: bool = False


class _InfoHolder(msgspec.Struct):
    info: Any = None


class _ResultsDocument(Document):
    info: Any = None


@dataclass(frozen=True)
class ResultsFile:
    """A parsed file, before it is joined to a dataset."""

    path: Path
    entries: Sequence[msgspec.Raw]
    document: Document | None  # if the file has its own lists of images and categories
    info: _Info

    def find_covered_images(self, dataset: DetectionDataset) -> np.ndarray:
        """A mask without the images that the `eval` command that wrote this file left out."""
        if self.info.evaluated_image_ids is None:
            return np.ones(len(dataset), bool)
        evaluated_ids = set(map(str, self.info.evaluated_image_ids))
        return np.array([str(image_id) in evaluated_ids for image_id in dataset.image_ids.tolist()], bool)


def is_results_file(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".json"


def read_results(path: Path) -> ResultsFile:
    """Parses a file of detections.

    Raises:
        InputError: It is malformed, or `predict` left out detections that AP needs.
    """
    content: list[msgspec.Raw] | _ResultsDocument = read_json(path, list[msgspec.Raw] | _ResultsDocument)
    if isinstance(content, list):
        return ResultsFile(path, content, None, _parse_first_entry_info(content))
    if content.annotations is None:
        raise InputError(f"{path}: expected a COCO results list, or a COCO dataset whose annotations have scores.")
    info = _parse_info(content.info)
    if not info.complete:
        raise InputError(f"{path}: `retina predict` was stopped before it finished. Repeat that command with --resume.")
    max_threshold = max(info.thresholds.values(), default=0)
    if max_threshold > MAX_EVALUATION_THRESHOLD:
        raise InputError(
            f"{path}: was written with score thresholds of up to {max_threshold:.2f}, but AP needs the low-scoring "
            "detections too. Run `retina eval MODEL --data DATA --out DIR`, or predict again with "
            "`retina predict MODEL IMAGES --threshold 0.02 --out DIR`."
        )
    return ResultsFile(path, content.annotations, content if content.images and content.categories else None, info)


def evaluate_results(
    results: ResultsFile, dataset: DetectionDataset, image_mask: np.ndarray | None = None
) -> Evaluation:
    """Validates `results` against `dataset`, and joins them: a list by ids, a document by file and class names.

    Args:
        results: The output of `read_results`.
        dataset: The ground truth.
        image_mask: The images to evaluate; all by default. Detections in the others are discarded.

    Raises:
        InputError: The file has unknown ids, or another convention for its ids or boxes.
    """
    selected_dataset = dataset if image_mask is None else dataset.select_images(image_mask)
    if results.document is not None:
        return _join_by_names(results, results.document, selected_dataset)
    predictions = _join_by_ids(results, dataset)
    if image_mask is not None:
        predictions = predictions.select_images(image_mask)
    class_count = len(dataset.class_names)
    class_mapping = ClassMapping(selected_dataset, dataset.class_names, np.arange(class_count), class_count)
    return Evaluation(class_mapping, predictions)


def build_results_list(evaluation: Evaluation, provenance: Provenance) -> list[dict[str, Any]]:
    """Builds COCO's results list in the ids of the annotations. A class that they lack has no id, and is omitted."""
    dataset = evaluation.dataset
    predictions = evaluation.predictions[evaluation.predictions.labels < evaluation.class_mapping.annotated_class_count]
    image_ids = dataset.image_ids.tolist()
    columns = (predictions.image_indices, predictions.labels, predictions.boxes, predictions.scores)
    entries = [
        {"image_id": image_ids[image_index], "category_id": dataset.class_ids[label], "bbox": box, "score": score}
        for image_index, label, box, score in zip(*(column.tolist() for column in columns), strict=True)
    ]
    if entries and (provenance.excluded_images or provenance.training_set):
        # The format has no header. Without this key, the excluded images would be read back as false negatives.
        entries[0]["info"] = {"evaluated_image_ids": image_ids, "training_set": provenance.training_set}
    return entries


def _parse_info(info: Any) -> _Info:
    try:
        return msgspec.convert(info, _Info)
    except msgspec.ValidationError:  # other programs write anything here
        return _Info()


def _parse_first_entry_info(entries: Sequence[msgspec.Raw]) -> _Info:
    try:
        return _parse_info(msgspec.json.decode(entries[0], type=_InfoHolder).info)
    except (IndexError, msgspec.DecodeError, UnicodeError):  # `read_annotations` reports a malformed entry
        return _Info()


def _join_by_ids(results: ResultsFile, dataset: DetectionDataset) -> DatasetPredictions:
    image_ids = dataset.image_ids.tolist()
    predictions = _read_predictions(results, image_ids, dataset.class_ids)
    image_column = _build_id_column(results, "image_id", predictions.image_indices, image_ids)
    category_column = _build_id_column(results, "category_id", predictions.labels, dataset.class_ids)
    image_conventions = list_image_id_conventions(dataset, image_column)
    label_conventions = list_category_id_conventions(dataset, category_column)
    _check_conventions(results, dataset, predictions, image_conventions, label_conventions)
    _check_known_ids(results, predictions, f"Use the ids of {dataset.source.name}.")
    return predictions


def _join_by_names(results: ResultsFile, document: Document, dataset: DetectionDataset) -> Evaluation:
    images = document.images or []
    categories = document.categories or []
    class_mapping = map_classes(dataset, [normalize_class_name(category.name) for category in categories])
    dataset_image_indices = _map_file_names(results, [image.file_name for image in images], dataset)
    listed = _read_predictions(results, [image.id for image in images], [category.id for category in categories])
    _check_known_ids(results, listed, "Use the ids of the file's own 'images' and 'categories'.")
    image_indices = dataset_image_indices[listed.image_indices]
    labels = class_mapping.dataset_labels[listed.labels]
    predictions = DatasetPredictions(image_indices, listed.boxes, listed.scores, labels)[image_indices >= 0]
    _check_conventions(
        results, class_mapping.dataset, predictions, {"": predictions.image_indices}, {"": predictions.labels}
    )
    return Evaluation(class_mapping, predictions)


def _read_predictions(results: ResultsFile, image_ids: Sequence[Id], category_ids: Sequence[Id]) -> DatasetPredictions:
    """Image and class indices are positions in `image_ids` and `category_ids`, or -1."""
    image_indices, labels, boxes, _, _, scores = read_annotations(
        results.entries, image_ids, category_ids, results.path
    )
    _check_entries(results, "score", np.isfinite(scores), "Give each detection a numeric score.")
    _check_entries(results, "bbox", np.isfinite(boxes).all(1), "Give each detection four finite numbers.")
    return DatasetPredictions(image_indices.astype(int), boxes, scores, labels.astype(int))


def _build_id_column(results: ResultsFile, key: str, indices: np.ndarray, known_ids: Sequence[Id]) -> IdColumn:
    codes_by_id = {str(known_id): code for code, known_id in enumerate(known_ids)}
    codes = indices.copy()
    for entry_index in np.flatnonzero(indices < 0).tolist():
        unknown_id = str(getattr(decode_one(results.entries[entry_index]), key))
        codes[entry_index] = codes_by_id.setdefault(unknown_id, len(codes_by_id))
    return IdColumn(list(codes_by_id), codes)


def _check_conventions(
    results: ResultsFile,
    dataset: DetectionDataset,
    predictions: DatasetPredictions,
    image_conventions: dict[str, np.ndarray],
    label_conventions: dict[str, np.ndarray],
) -> None:
    errors = find_convention_errors(
        dataset, predictions.boxes, predictions.scores, image_conventions, label_conventions
    )
    if errors:
        raise InputError(
            f"{results.path}: the detections fit the ground truth only if {' and '.join(errors)}. Convert the file."
        )


def _check_known_ids(results: ResultsFile, predictions: DatasetPredictions, remedy: str) -> None:
    _check_entries(results, "image_id", predictions.image_indices >= 0, remedy)
    _check_entries(results, "category_id", predictions.labels >= 0, remedy)


def _check_entries(results: ResultsFile, key: str, is_valid: np.ndarray, remedy: str) -> None:
    if not is_valid.all():
        entry_index = int(is_valid.argmin())
        value = getattr(decode_one(results.entries[entry_index]), key)
        raise InputError(f"{results.path}: detection {entry_index} has the {key} {value!r}. {remedy}")


def _map_file_names(results: ResultsFile, file_names: Sequence[str], dataset: DetectionDataset) -> np.ndarray:
    """The dataset's image index for each of `file_names`, or -1. Every image of the dataset must be among them."""
    image_root = results.path.absolute().parent / (results.info.image_root or "")
    listed_paths = [os.path.normpath(image_root / file_name.replace("\\", "/")) for file_name in file_names]
    index = ImageIndex(Path(os.path.dirname(os.path.commonprefix(listed_paths))), listed_paths)
    queries = [
        ImageQuery(*os.path.split(path)) if path else ImageQuery(str(dataset.source.parent), file_name)
        for path, file_name in zip(dataset.paths.tolist(), dataset.file_names.tolist(), strict=True)
    ]
    positions_by_path = {path: position for position, path in enumerate(listed_paths)}
    image_indices = np.full(len(file_names), -1)
    for image_index, path in enumerate(index.find_paths(queries)):
        if not path or image_indices[positions_by_path[path]] >= 0:
            raise InputError(
                f"{results.path}: has no unique entry for {dataset.file_names[image_index]}. "
                "Predict on all images of --data, or choose another --split."
            )
        image_indices[positions_by_path[path]] = image_index
    return image_indices
