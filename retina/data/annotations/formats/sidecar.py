"""What the formats with one annotation file per image share: finding that image, and lists of a split's images."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from retina.data.annotations.context import ReadContext
from retina.data.annotations.formats.builder import AnnotationSet, DatasetBuilder
from retina.data.annotations.image_index import (
    ImageIndex,
    ImageQuery,
    compute_path_key,
    find_image_root,
    infer_split_name,
)
from retina.data.media.images import is_image_name
from retina.runtime.files import read_lines

# Where lists overlap, later ones take precedence.
SPLIT_LIST_STEMS = ("test", "trainval", "validation", "valid", "val", "train")


def find_sidecar_images(index: ImageIndex, annotation_paths: Sequence[str], suffixes: Sequence[str] = ()) -> list[str]:
    """Returns the image that has each annotation file's stem, or "". `suffixes` are the preferred ones, if known."""
    queries = [
        ImageQuery(os.path.dirname(path), Path(path).stem + suffix, any_suffix=True)
        for path, suffix in zip(annotation_paths, suffixes or [""] * len(annotation_paths), strict=True)
    ]
    return index.find_paths(queries)


def build_sidecar_set(builder: DatasetBuilder, context: ReadContext) -> AnnotationSet:
    """Resolves the builder's images, and assigns their splits by directory or from VOC's ImageSets/Main."""
    root = context.image_directory or find_image_root(context.directory)
    index = context.get_image_index(root)
    written_names = [name.replace("\\", "/") for name in builder.file_names]
    # The annotation file's stem comes first: the name inside it is stale if both files were renamed.
    suffixes = [os.path.splitext(name)[1] if is_image_name(name) else "" for name in written_names]
    stem_matches = find_sidecar_images(index, builder.origins, suffixes)
    directories = [os.path.dirname(origin) for origin in builder.origins]
    name_queries = [ImageQuery(*pair, any_suffix=True) for pair in zip(directories, written_names, strict=True)]
    name_matches = index.find_paths(name_queries) if not all(stem_matches) else stem_matches

    image_paths = []
    for image_index, (origin, name) in enumerate(zip(builder.origins, written_names, strict=True)):
        exact_path = "" if context.image_directory else context.find_exact_path(directories[image_index] + os.sep, name)
        if os.path.isabs(name) or Path(name).stem != Path(origin).stem:
            exact_path = stem_matches[image_index] or exact_path
        path = exact_path or stem_matches[image_index] or name_matches[image_index]
        image_paths.append(path)
        builder.file_names[image_index] = get_relative_name(path, root) if path else name or Path(origin).stem
        builder.splits[image_index] = context.infer_split(directories[image_index])

    if context.source.is_dir():
        _apply_voc_split_lists(builder, context)
    return builder.build(image_paths)


def get_relative_name(path: str, root: Path) -> str:
    return path.removeprefix(os.path.join(root, "")).replace(os.sep, "/")


def _apply_voc_split_lists(builder: DatasetBuilder, context: ReadContext) -> None:
    @cache
    def read_splits_by_stem(directory: Path) -> dict[str, str]:
        splits: dict[str, str] = {}
        for stem in SPLIT_LIST_STEMS:
            path = find_image_root(directory) / "ImageSets" / "Main" / f"{stem}.txt"
            if path.is_file():
                context.mark_used(path, "list of a split's images")
                names = [os.path.splitext(line)[0] if is_image_name(line) else line for line in read_lines(path)]
                splits |= {compute_path_key(name)[-1]: infer_split_name(stem) or "train" for name in names}
        return splits

    for index, origin in enumerate(map(Path, builder.origins)):
        stem = compute_path_key(origin.stem)[-1]
        builder.splits[index] = read_splits_by_stem(origin.parent).get(stem, builder.splits[index])
