"""COCO JSON, including LVIS's class lists. Polygons are decoded only for annotations that have no bbox."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from retina.data.annotations.context import ReadContext, resolve_recorded_root
from retina.data.annotations.dataset import TEXT, DetectionDataset, FederatedClasses, Problem, normalize_class_name
from retina.data.annotations.formats.builder import MAX_COORDINATE, AnnotationSet, build_text_array
from retina.data.annotations.formats.coco_annotations import (
    Id,
    build_id_array,
    decode_one,
    normalize_id,
    read_annotations,
)
from retina.data.annotations.image_index import infer_split_name
from retina.runtime.errors import InputError


class _Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str = ""
    coco_url: str | None = None
    width: float | None = None
    height: float | None = None
    split: Any = None
    neg_category_ids: list[Id] | None = None
    not_exhaustive_category_ids: list[Id] | None = None


class _Category(msgspec.Struct, gc=False):
    id: Id
    name: str | int | None = None
    supercategory: Any = None


class Document(msgspec.Struct):
    images: list[_Image] | None = None
    annotations: list[msgspec.Raw] | None = None
    categories: list[_Category] | None = None
    info: Any = None


def read_coco_files(paths: Sequence[str], context: ReadContext) -> Iterator[AnnotationSet]:
    for path in paths:
        if path != str(context.source) and is_auxiliary_file(path):
            context.mark_skipped(path, "annotations for another COCO task")
            continue
        document = context.read_json_document(path, Document, "COCO")
        if document and (document.images is None or document.annotations is None):
            context.mark_skipped(path, "not in the COCO format, which needs the lists 'images' and 'annotations'")
        elif document:
            yield _build_annotation_set(document, Path(path), context)


def is_auxiliary_file(path: str) -> bool:
    """Whether the file is one of those that COCO's downloads put beside the `instances_` files."""
    directory, name = os.path.split(path)
    match = re.fullmatch(r"(?:captions|person_keypoints|stuff|panoptic)(_.+\.json)", name)
    return match is not None and os.path.isfile(os.path.join(directory, f"instances{match[1]}"))


def _build_annotation_set(document: Document, path: Path, context: ReadContext) -> AnnotationSet:
    images = document.images or []
    categories = document.categories or []
    annotations = document.annotations or []
    image_ids = [normalize_id(image.id) for image in images]
    category_ids = [normalize_id(category.id) for category in categories]
    columns = read_annotations(annotations, image_ids, category_ids, path)
    if (columns.labels < 0).any():
        index = int(np.argmin(columns.labels))
        raise InputError(
            f"{path}: annotations[{index}] has the category_id {decode_one(annotations[index]).category_id!r}, "
            "which 'categories' does not list. Add that category."
        )
    file_names = [image.file_name or (image.coco_url or "").rpartition("/")[2] for image in images]
    image_root = document.info.get("image_root") if isinstance(document.info, dict) else None
    paths = context.resolve_image_names(file_names, path, resolve_recorded_root(path.parent, image_root))
    image_sizes = np.array([[image.height for image in images], [image.width for image in images]], np.float64).T
    image_sizes = np.nan_to_num(image_sizes).clip(0, MAX_COORDINATE).round().astype(np.int32, order="C")
    names = [normalize_class_name(entry.id if entry.name in (None, "") else entry.name) for entry in categories]
    names_by_id = dict(zip(map(str, category_ids), names, strict=True))

    is_orphan = columns.image_indices < 0
    is_invalid = np.isnan(columns.boxes).any(axis=1) & ~is_orphan
    message = "has a bbox that is not finite, which is dropped. Redraw it."
    problems = [Problem(file_names[index], "invalid_box", message) for index in columns.image_indices[is_invalid]]
    if is_orphan.any():
        message = f"{is_orphan.sum()} annotations have an image_id that 'images' does not list. Add those images."
        problems.append(Problem(str(path), "orphan_boxes", message))
    has_valid_area = np.isfinite(columns.areas) & (columns.areas > 0)
    dataset = DetectionDataset(
        source=path,
        class_names=tuple(names),
        class_ids=tuple(category_ids),
        declared_class_names=tuple(dict.fromkeys(names)),
        image_ids=build_id_array(image_ids),
        file_names=np.array(file_names, TEXT),
        paths=build_text_array(paths),
        image_sizes=image_sizes * image_sizes.all(axis=1, keepdims=True),
        federated_classes=np.fromiter((_read_federated_classes(image, names_by_id) for image in images), object),
        image_indices=columns.image_indices,
        boxes=columns.boxes,
        labels=columns.labels,
        is_crowd=columns.is_crowd,
        areas=np.where(has_valid_area, columns.areas, columns.boxes[:, 2] * columns.boxes[:, 3]),
        problems=tuple(problems),
    )
    order = np.argsort(columns.image_indices, kind="stable")
    dataset = dataset.select_annotations(order[~(is_orphan | is_invalid)[order]])
    file_split = context.infer_split(path)
    splits = [infer_split_name(str(image.split)) or file_split if image.split else file_split for image in images]
    return AnnotationSet(
        dataset.remap_classes(_select_classes(dataset, categories)),
        format_name="COCO",
        origins=np.array([str(path)] * len(images), object),
        splits=np.array(splits, object),
        has_scores=not np.isnan(columns.scores).all(),
    )


def _read_federated_classes(image: _Image, names_by_id: dict[str, str]) -> FederatedClasses | None:
    if image.neg_category_ids is None and image.not_exhaustive_category_ids is None:
        return None

    def get_names(category_ids: list[Id] | None) -> frozenset[str]:
        return frozenset(names_by_id[key] for key in map(str, category_ids or []) if key in names_by_id)

    return FederatedClasses(get_names(image.neg_category_ids), get_names(image.not_exhaustive_category_ids))


def _select_classes(dataset: DetectionDataset, categories: Sequence[_Category]) -> dict[str, int | str]:
    """Returns class ids by name, without the unused parent category that Roboflow lists, at times as a namesake."""
    box_counts = np.bincount(dataset.labels, minlength=len(categories))
    class_ids = dataset.ids_by_name
    for label in np.argsort(box_counts, kind="stable"):  # of namesakes, the one with the most boxes gives the id
        class_ids[dataset.class_names[label]] = dataset.class_ids[label]
    parent_names = {
        normalize_class_name(entry.supercategory) for entry in categories if entry.supercategory != entry.name
    }
    name_counts = Counter(dataset.class_names)
    for name, category, box_count in zip(dataset.class_names, categories, box_counts, strict=True):
        if (
            name in parent_names
            and name_counts[name] == 1
            and not box_count
            and category.supercategory != category.name
        ):
            del class_ids[name]
    return class_ids
