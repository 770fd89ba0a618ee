"""Reading annotations from a file or a directory, in any supported format."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from retina.data.annotations.combination import combine_annotation_sets
from retina.data.annotations.context import ReadContext, read_head
from retina.data.annotations.dataset import DetectionDataset, concatenate_datasets
from retina.data.annotations.formats import coco, cvat, labelme, table, voc, yolo
from retina.data.annotations.formats.builder import AnnotationSet
from retina.data.annotations.image_index import find_parallel_directory
from retina.data.media.images import is_image_name
from retina.runtime.errors import InputError, format_list
from retina.runtime.files import PathLike, map_bytes
from retina.runtime.json_parsing import MAX_JSON_BYTES

_FORMAT_NAMES = "COCO JSON, LabelMe JSON, Pascal VOC, CVAT XML, YOLO or CSV"

# Readers in order of precedence among duplicates. Each marks the files that it uses.
_READERS: dict[str, Callable[[Sequence[str], ReadContext], Iterable[AnnotationSet]]] = {
    "coco": coco.read_coco_files,
    "yaml": yolo.read_data_configs,
    "voc": voc.read_voc_files,
    "cvat": cvat.read_cvat_files,
    "table": table.read_table_files,
    "text": yolo.read_darknet_files,
    "labelme": labelme.read_labelme_files,
}
_CONTENT_PATTERNS = {
    "coco": re.compile(r'\s*\{.*"(images|annotations|categories)"\s*:', re.DOTALL),
    "labelme": re.compile(r'\s*\{.*"(shapes|imageData)"\s*:', re.DOTALL),
    "cvat": re.compile(r"\s*(<[?!][^>]*>\s*)*+<(\w+:)?annotations\b", re.IGNORECASE),
    "voc": re.compile(r"\s*(<[?!][^>]*>\s*)*+<(\w+:)?annotation\b", re.IGNORECASE),
}
# For content that matches no pattern, so that a damaged file reaches a parser and gets its error.
_DEFAULT_READERS = {".json": "coco", ".xml": "voc", ".yaml": "yaml", ".yml": "yaml", ".txt": "text"}
_DEFAULT_READERS |= {".csv": "table", ".tsv": "table", ".jsonl": "", ".ndjson": "", ".geojson": "", ".manifest": ""}

# Boxes in any syntax: a JSON key, an XML name, a CSV heading, an image name and four numbers, or a row of numbers.
_BOX_PATTERN = re.compile(
    rb'"(b?box(es|2d)?|bounding_?box(es)?|points|coordinates|regions|rectanglelabels|annotations?)"\s*:\s*[\[{]\s*[^\s\]}]'
    rb"|[\"<,;\t](x_?min|xtl|bndbox|bbox)[\">,;\t\r\n]"
    rb"|\.(jpe?g|png|tiff?|bmp|webp)\b.{0,200}?([,;| \t\"\[]++-?\d[\d.]*+){4}"
    rb"|\A\s*+[^\s<{]++([ \t]++-?[\d.]++){4}",
    re.IGNORECASE,
)


def read_dataset(path: PathLike, images: PathLike | None = None, split: str | None = None) -> DetectionDataset:
    """Like `read_splits`, but returns only `split` if the export has it, and otherwise each image once."""
    splits = read_splits(path, images)
    if split in splits:
        return splits[split]
    datasets = []
    earlier_paths: set[str] = set()
    for dataset in splits.values():
        is_repeated = np.array([image_path in earlier_paths for image_path in dataset.paths.tolist()], bool)
        datasets.append(dataset.select_images(~is_repeated) if is_repeated.any() else dataset)
        earlier_paths.update(filter(None, dataset.paths.tolist()))
    return concatenate_datasets(datasets)


def read_splits(path: PathLike, images: PathLike | None = None) -> dict[str, DetectionDataset]:
    """Returns the datasets of an export by split name. Images that it assigns to no split are under "".

    Args:
        path: An annotation file, or a directory of them.
        images: The directory of the images, if they are not with the annotations.
    """
    if images is not None and not os.path.isdir(images):
        raise InputError(f"{images}: no such directory of images. Check the path.")
    if not os.path.exists(path):
        raise InputError(f"{path}: no such file or directory of annotations. Check the path.")
    source = Path(os.path.abspath(path))
    is_darknet_file = source.suffix in (".data", ".names") and source.is_file()
    image_directory = None if images is None else Path(os.path.abspath(images))
    context = ReadContext(source.parent if is_darknet_file else source, image_directory)
    if is_darknet_file:
        sets = _read_files([file for file in context.list_files(source.parent) if file.endswith(".txt")], context)
    else:
        sets = _read_directory(context) if source.is_dir() else _read_files([str(source)], context)
    for annotation_set in sets:
        _check_box_convention(annotation_set)
    splits = combine_annotation_sets(sets, context)
    if not splits:
        skipped = [f"{file}: {reason}" for file, _, reason in context.records.values() if not is_image_name(file)]
        raise InputError(f"{path}: has no annotated images as {_FORMAT_NAMES}.{format_list(skipped, 5)}")
    for dataset in splits.values():
        for image_path in context.records.keys() & dataset.paths.tolist():
            context.mark_used(image_path, "image")
    records = tuple(sorted(context.records.values()))
    return {split: replace(dataset, file_records=records) for split, dataset in splits.items()}


def _read_directory(context: ReadContext) -> list[AnnotationSet]:
    """Reads the ground truth; or, if there is none, the YOLO labels beside the directory or retina's predictions."""
    files = context.list_files(context.source)
    run_directories = {os.path.dirname(path) for path in files if path.endswith(os.sep + "last.safetensors")}
    run_prefixes = tuple(directory + os.sep for directory in run_directories - {str(context.source)})
    files_by_role = defaultdict(list)
    for path in files:
        if path.startswith(run_prefixes) or path.endswith(("~", ".bak", ".old", ".orig")):
            context.mark_skipped(path, "a backup, or part of a training run")
        elif not is_image_name(path):
            files_by_role[context.output_roles.get_role(path) or "dataset"].append(path)

    sets = _read_files(files_by_role["dataset"], context)
    has_ground_truth = any(not annotation_set.has_scores for annotation_set in sets)
    usable_sets = []
    for annotation_set in sets:
        # A directory of YOLO labels can only be named as a whole.
        if annotation_set.has_scores and (has_ground_truth or annotation_set.dataset.source.is_file()):
            for origin in set(annotation_set.origins.tolist()) - {""}:
                context.mark_skipped(origin, "has scores; predictions are read only if their file is named")
        else:
            usable_sets.append(annotation_set)
    if usable_sets:
        return usable_sets
    if label_directory := find_parallel_directory(context.source, ["images"], ["labels"]):
        return _read_files(context.list_files(label_directory), context)
    if sets or any(context.output_roles.get_role(path) is None for path in files if is_image_name(path)):
        return []  # the directory has more than the outputs of `predict`
    return _read_files(files_by_role["predictions"], context)


def _read_files(paths: Sequence[str], context: ReadContext) -> list[AnnotationSet]:
    """Offers each file to the reader for its content, and refuses a file with boxes that no reader uses."""
    reader_names = {path: _detect_format(path) for path in paths}
    context.register_split_names(
        {path if name in ("coco", "cvat", "table") else os.path.dirname(path) for path, name in reader_names.items()}
    )
    sets: list[AnnotationSet] = []
    for name, read_format in _READERS.items():
        format_paths = [path for path in paths if reader_names[path] == name and not context.is_used(path)]
        sets += read_format(format_paths, context) if format_paths else []
    for path, reader_name in reader_names.items():
        if context.is_used(path):
            continue
        if path == str(context.source) or (reader_name is not None and _has_unread_boxes(path)):
            reason = context.records[path].reason if path in context.records else "not an annotation file"
            raise InputError(
                f"{path}: cannot be read as {_FORMAT_NAMES} ({reason}). Correct it or move it away, "
                "or name another file or directory."
            )
    return sets


def _detect_format(path: str) -> str | None:
    """Returns the key of a reader; "" for a data file that has no reader; None for any other file."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix not in _DEFAULT_READERS and not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return None
    head = read_head(path)
    if suffix == ".txt" or (suffix not in _DEFAULT_READERS and "\0" not in head):
        if re.match(r"\d+( 0?\.\d+){4}\s*$", head[:200], re.MULTILINE):
            return "text"
        layout = None if yolo.count_label_cells(head) else table.find_layout(head)
        # Further down in a document or a script, a table is only an example.
        if layout and (suffix == ".txt" or layout.skipped_row_count <= 1):
            return "table"
    names = (name for name, pattern in _CONTENT_PATTERNS.items() if suffix != ".ipynb" and pattern.match(head))
    return next(names, _DEFAULT_READERS.get(suffix))


def _has_unread_boxes(path: str) -> bool:
    """A list of detections is not ground truth, and YAML holds only settings."""
    if path.endswith((".yaml", ".yml")) or coco.is_auxiliary_file(path):
        return False
    data = map_bytes(Path(path), MAX_JSON_BYTES)
    if json.detect_encoding(data[:4]) != "utf-8":
        data = data[:].decode(json.detect_encoding(data[:4]), "replace").encode()
    is_results_list = re.match(rb'\s*\[\s*\{[^{}]*"score"', data) and b'"image_id"' in data[:4096]
    return not is_results_list and bool(_BOX_PATTERN.search(data))


def _check_box_convention(annotation_set: AnnotationSet) -> None:
    """Refuses well-formed boxes in another convention, which would train a useless model."""
    dataset = annotation_set.dataset
    boxes = dataset.boxes
    if not len(boxes):
        return
    if dataset.is_crowd.all():
        raise InputError(f"{dataset.source}: every box is a crowd (iscrowd, ignore, difficult). Set that flag to 0.")
    if boxes.max() <= 1.001 and boxes[:, 2:].max() > 0 and (boxes % 1).any():
        raise InputError(
            f"{dataset.source}: every coordinate is from 0 to 1, so the boxes look normalized. "
            "Multiply them by the image's width and height."
        )
    if annotation_set.format_name != "COCO":
        return
    limits = np.where(dataset.image_sizes > 0, dataset.image_sizes + 1, np.inf)[dataset.image_indices, ::-1]
    overhang_count = (boxes[:, :2] + boxes[:, 2:] > 1.05 * limits).any(axis=1).sum()
    if overhang_count < max(3, 0.1 * len(boxes)):
        return
    if ((boxes[:, 2:] > boxes[:, :2]) & (boxes[:, 2:] <= limits)).all(axis=1).mean() > 0.95:
        raise InputError(
            f"{dataset.source}: {overhang_count} of {len(boxes)} boxes leave their images, but fit if bbox holds "
            "corners (x1, y1, x2, y2). COCO needs [x, y, width, height]: subtract x and y from the last two."
        )
