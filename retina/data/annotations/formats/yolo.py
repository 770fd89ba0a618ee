"""The layouts of YOLO exports: splits that a `data.yaml` declares, and Darknet's directories."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from glob import escape, glob
from itertools import chain
from pathlib import Path
from typing import Any

from retina.data.annotations.context import ReadContext, read_head
from retina.data.annotations.formats.builder import AnnotationSet
from retina.data.annotations.formats.sidecar import SPLIT_LIST_STEMS, find_sidecar_images, get_relative_name
from retina.data.annotations.formats.yolo_labels import LabelSchema, Sample, build_yolo_set, parse_schema, split_row
from retina.data.annotations.image_index import (
    ImageIndex,
    ImageQuery,
    compute_directory_key,
    compute_path_key,
    find_image_root,
    find_parallel_directory,
    infer_split_name,
)
from retina.runtime.errors import InputError
from retina.runtime.files import read_lines
from retina.runtime.yaml_parsing import read_yaml

_BACKGROUND_NAME = re.compile(r"background|negative|empty|\bbg\b|\bneg\b", re.IGNORECASE)
_NAME_LIST = re.compile(r".*\.names|_?classes\.txt|labels\.txt|_darknet\.labels", re.IGNORECASE)


def count_label_cells(text: str) -> int:
    """Returns the length of the first row of `text` if that is a row of a label file, and otherwise 0."""
    cells = next(filter(None, map(split_row, text.splitlines())), [])
    return len(cells) if len(cells) >= 5 and all(re.fullmatch(r"[-+\d.,eE]+", cell) for cell in cells) else 0


def read_data_configs(paths: Sequence[str], context: ReadContext) -> Iterator[AnnotationSet]:
    for path in map(Path, paths):
        if path == context.source or _declares_names(path):
            yield from _read_data_config(path, context)


def read_darknet_files(paths: Sequence[str], context: ReadContext) -> Iterator[AnnotationSet]:
    """Reads the label files that no `data.yaml` has claimed."""
    cell_counts = {path: count_label_cells(read_head(path)) for path in paths}
    label_paths = [path for path in paths if cell_counts[path]]
    if not label_paths or not context.source.is_dir():
        return
    explicit_root = context.get_explicit_image_root(Path(label_paths[0]))
    root = explicit_root or find_parallel_directory(context.source, ["labels"], ["images"]) or context.source
    if not explicit_root and not context.get_image_index(root).paths:
        root = find_image_root(context.source)
    is_only_format = not any(map(context.is_used, context.records))
    is_prediction = context.output_roles.get_role(label_paths[0]) == "predictions"
    find_schema = _build_schema_finder(context)

    # A sixth cell is a confidence.
    scored_directories = set(map(os.path.dirname, label_paths))
    scored_directories -= {os.path.dirname(path) for path in label_paths if cell_counts[path] != 6}
    for has_scores in (False, True):
        group = [path for path in paths if (os.path.dirname(path) in scored_directories) == has_scores]
        samples = _pair_files(group, root, context)
        samples = _drop_unlabeled_directories(samples, keep_new_images=is_only_format and not has_scores)
        if is_prediction:  # the images that `predict` was not given are not background images
            samples = [sample for sample in samples if sample.label_path]
        if any(sample.label_path for sample in samples):
            for split, split_samples in _assign_splits(samples, group, root, context).items():
                annotation_set = build_yolo_set(split_samples, split, context.source, find_schema, context)
                yield replace(annotation_set, has_scores=has_scores)


def _read_data_config(path: Path, context: ReadContext) -> Iterator[AnnotationSet]:
    config = _read_config(path)
    schema = parse_schema(config, path)
    samples_by_split: dict[str, list[Sample]] = defaultdict(list)
    for split, location in _list_config_entries(config, path):
        if location.is_file():
            samples_by_split[split] += _read_config_list(location, path.parent, context)
        else:
            samples_by_split[split] += _pair_directory(location, context)
    for split, samples in samples_by_split.items():
        context.mark_used(path, "YOLO dataset configuration")
        yield build_yolo_set(samples, split, path, lambda _: schema, context)
    _reject_misplaced_labels(list(chain.from_iterable(samples_by_split.values())), path, context)


def _declares_names(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml") and bool(
        re.search(r"(?i)(^|[\r\n{,])[ \t\"']*names[ \t\"']*:", read_head(str(path)))
    )


def _is_name_list(path: str) -> bool:
    return bool(_NAME_LIST.fullmatch(os.path.basename(path))) and not count_label_cells(read_head(path))


def _read_config(path: Path) -> dict[str, Any]:
    return {key.lower(): value for key, value in read_yaml(path).items()}


def _list_config_entries(config: dict[str, Any], path: Path) -> Iterator[tuple[str, Path]]:
    """Yields each split's directories and image lists. A path from another machine is matched by its suffix."""
    for key in filter(SPLIT_LIST_STEMS.__contains__, config):
        for entry in config[key] if isinstance(config[key], list) else [config[key]]:
            if not isinstance(entry, str) or entry in ("", "null", "~"):
                continue
            parts = entry.replace("\\", "/").split("/")
            # A bare `images` could be the directory of another split.
            suffixes = [parts[start:] for start in range(1, len(parts)) if parts[start:] not in (["images"], [""])]
            candidates = [path.parent / str(config.get("path", "")) / "/".join(parts)]
            candidates += [path.parent / "/".join(suffix) for suffix in (parts, *suffixes)]
            for candidate in (Path(os.path.normpath(candidate)) for candidate in candidates):
                if os.path.exists(candidate) or find_parallel_directory(candidate, ["images"], ["labels"]):
                    yield infer_split_name(key) or "train", candidate
                    break
            else:
                if key != "test":
                    raise InputError(f"{path}: cannot find {key}: {entry}. Make the path relative to this file.")


def _read_config_list(list_path: Path, config_directory: Path, context: ReadContext) -> list[Sample]:
    """Looks for label files below `config_directory`, or around the listed images if these are elsewhere."""
    image_paths = list(filter(None, context.resolve_image_names(read_lines(list_path), list_path)))
    if context.image_directory or not image_paths:
        base = config_directory if list_path.is_relative_to(config_directory) else list_path.parent
    else:
        base = Path(os.path.commonpath(map(os.path.dirname, image_paths)))
        base = config_directory if base.is_relative_to(config_directory) else base
    return _select_listed(list_path, _pair_directory(base, context), context.image_directory or base, context)


def _pair_directory(directory: Path, context: ReadContext) -> list[Sample]:
    """Pairs the images in `directory` with the label files in the parallel labels/ directory, or beside them."""
    paths = context.list_files(find_parallel_directory(directory, ["images"], ["labels"]) or directory)
    text_paths = [path for path in paths if path.lower().endswith(".txt")]
    if context.image_directory:
        return _drop_unlabeled_directories(_pair_files(text_paths, context.image_directory, context))
    if directory.is_dir():
        other_paths = set(context.list_files(directory)) - set(paths)
        text_paths += [path for path in other_paths if path.endswith(".txt") and count_label_cells(read_head(path))]
    return _pair_files(text_paths, directory, context)


def _pair_files(text_paths: Sequence[str], root: Path, context: ReadContext) -> list[Sample]:
    """Returns a sample for each label file among `text_paths`, and for each other image below `root`."""
    index = context.get_image_index(root)
    samples = []
    for path, image_path in zip(text_paths, find_sidecar_images(index, text_paths), strict=True):
        if image_path:
            samples.append(Sample(get_relative_name(image_path, root), image_path, path))
        elif count_label_cells(read_head(path)):
            samples.append(Sample(get_relative_name(path, context.directory), "", path))

    unlabeled_paths = set(index.paths) - {sample.image_path for sample in samples}
    samples += [Sample(get_relative_name(path, root), path, "") for path in unlabeled_paths]
    return sorted(samples, key=lambda sample: (compute_path_key(os.path.splitext(sample.name)[0]), sample))


def _drop_unlabeled_directories(samples: Sequence[Sample], keep_new_images: bool = False) -> list[Sample]:
    """Drops the images of directories in which no image has a label file.

    With `keep_new_images`, it drops only the apparent copies of labeled images, such as masks.
    """
    labeled_paths = [sample.image_path for sample in samples if sample.label_path]
    labeled_directories = set(map(os.path.dirname, labeled_paths))
    labeled_stems = {Path(path).stem for path in labeled_paths}

    def is_kept(sample: Sample) -> bool:
        if os.path.dirname(sample.image_path) in labeled_directories:
            return True
        is_new = Path(sample.name).stem not in labeled_stems or bool(_BACKGROUND_NAME.search(sample.name))
        return keep_new_images and is_new

    return list(filter(is_kept, samples))


def _assign_splits(
    samples: Sequence[Sample], text_paths: Sequence[str], root: Path, context: ReadContext
) -> dict[str, list[Sample]]:
    """Uses the lists among `text_paths`, such as train.txt, and then the names of directories."""
    samples_by_split: dict[str, list[Sample]] = defaultdict(list)
    for path in map(Path, sorted(set(text_paths) - {sample.label_path for sample in samples})):
        is_other_voc_task = "ImageSets" in path.parts and path.parent.name != "Main"
        if path.stem.lower() in SPLIT_LIST_STEMS and infer_split_name(path.stem) and not is_other_voc_task:
            samples_by_split[infer_split_name(path.stem)] += _select_listed(path, samples, root, context)
    listed_samples = set(chain.from_iterable(samples_by_split.values()))
    for sample in samples:
        if sample not in listed_samples and (sample.label_path or not listed_samples):
            directory = os.path.dirname(sample.label_path or os.path.join(context.source, sample.name))
            samples_by_split[context.infer_split(directory)].append(sample)
    return samples_by_split


def _select_listed(list_path: Path, samples: Sequence[Sample], root: Path, context: ReadContext) -> list[Sample]:
    """Returns the samples that the lines of `list_path` name. Any other line becomes a missing image."""
    context.mark_used(list_path, "list of a split's images")
    samples_by_path = defaultdict(list)
    for sample in samples:
        samples_by_path[sample.image_path or sample.label_path].append(sample)
    lines = read_lines(list_path)
    queries = [ImageQuery(str(list_path.parent), line, any_suffix=True) for line in lines]
    listed_samples = []
    for line, path in zip(lines, ImageIndex(root, list(samples_by_path)).find_paths(queries), strict=True):
        listed_samples += samples_by_path.get(path, [Sample(line, "", "")])
    return listed_samples


def _reject_misplaced_labels(samples: Sequence[Sample], config_path: Path, context: ReadContext) -> None:
    """Refuses a directory whose images would all train as background, although nearby files annotate them."""
    labeled_directories = {os.path.dirname(sample.image_path) for sample in samples if sample.label_path}
    images_by_root: dict[Path, dict[str, Path]] = defaultdict(dict)
    for sample in samples:
        if sample.image_path and os.path.dirname(sample.image_path) not in labeled_directories:
            image_path = Path(sample.image_path)
            image_roots = (parent for parent in list(image_path.parents)[:3] if parent.name.lower() == "images")
            images_by_root[next(image_roots, image_path.parent).parent][image_path.stem] = image_path
    # Unless only the config was named, the other formats' readers see their files.
    suffixes = (".txt",) if context.source.is_dir() else (".txt", ".xml", ".json")
    for root, images_by_stem in images_by_root.items():
        for path in map(Path, context.get_inventory(root).list_input_files()):
            if path.stem not in images_by_stem or path.suffix.lower() not in suffixes or context.is_used(str(path)):
                continue
            owner = find_parallel_directory(path.parent, ["labels"], ["images"])
            if owner in (None, images_by_stem[path.stem].parent):
                raise InputError(
                    f"{config_path}: {images_by_stem[path.stem].parent} has no YOLO label files, but {path} exists. "
                    "They must be beside the images, or in a directory named labels in place of images."
                )


def _build_schema_finder(context: ReadContext) -> Callable[[str], LabelSchema]:
    """Returns a function that finds the nearest list of class names at or above a directory of label files."""
    # The source may be a part of an export, such as export/test/labels.
    min_depth = max(len(compute_directory_key(str(context.source))) - 2, 0)

    def read_schema(paths: Sequence[str]) -> LabelSchema | None:
        schemas = {path: parse_schema(_read_config(path), path) for path in map(Path, paths) if _declares_names(path)}
        list_paths = [Path(path) for path in paths if _is_name_list(path)]
        schemas = schemas or {path: LabelSchema(dict(enumerate(read_lines(path)))) for path in list_paths}
        schema = next(iter(schemas.values()), None)
        if any(other != schema for other in schemas.values()):
            raise InputError(f"{' and '.join(map(str, schemas))} give different class names. Remove one.")
        for path in schemas:
            context.mark_used(path, "class names")
        return schema

    @cache
    def find_schema(directory: str) -> LabelSchema:
        if len(compute_directory_key(directory)) < min_depth or directory == os.path.dirname(directory):
            return LabelSchema({})
        schema = read_schema(sorted(glob(os.path.join(escape(directory), "*"))))
        if not schema and directory == str(context.source):  # Darknet may keep the list in a directory such as cfg/
            schema = read_schema(context.list_files(context.source))
        return schema or find_schema(os.path.dirname(directory))

    return find_schema
