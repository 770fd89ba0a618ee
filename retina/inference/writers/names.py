"""The names of the files that `predict` writes for each source."""

import os
from collections.abc import Sequence
from hashlib import sha256

from retina.data.media.sources import Source
from retina.runtime.errors import InputError

VISUALIZATION_DIRECTORY = "pictures"
YOLO_DIRECTORY = "labels"
IMAGE_DIRECTORY = "images"
# CVAT, Label Studio and ultralytics all read these.
PORTABLE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".webp"})
_MAX_NAME_BYTES = 255  # of the common file systems


def get_frame_name(source_name: str, frame_index: int | None) -> str:
    """The `file_name` in the outputs."""
    return source_name if frame_index is None else f"{source_name}/frame_{frame_index:06}.jpg"


def assign_visualization_names(sources: Sequence[Source]) -> list[str]:
    """A name for each source's annotated image or video, distinct even where the file system ignores case."""
    names = []
    used_keys = set()
    for source_number, source in enumerate(sources, 1):
        suffix = ".mp4" if source.is_video else ".jpg"
        stem, source_suffix = os.path.splitext(source.name)
        name = source.name if source_suffix.lower() == suffix else _append_suffix(source.name, suffix)
        while name.casefold() in used_keys:
            stem = f"{stem}-{source_number}"
            name = _append_suffix(stem, suffix)
        used_keys.add(name.casefold())
        names.append(f"{VISUALIZATION_DIRECTORY}/{name}")
    return names


def get_frame_visualization_name(source: Source, visualization_name: str, frame_index: int | None) -> str:
    """The frames of an animation or a multi-page file go into a directory with the source's name."""
    if frame_index is not None and visualization_name.endswith(f"{source.name}.jpg"):
        visualization_name = visualization_name.removesuffix(".jpg")
    return get_frame_name(visualization_name, frame_index)


def get_yolo_name(frame_name: str) -> str:
    return f"{YOLO_DIRECTORY}/{_append_suffix(os.path.splitext(frame_name)[0], '.txt')}"


def get_portable_name(frame_name: str) -> str:
    """The name below `IMAGE_DIRECTORY`. An image in a format that labeling tools cannot read becomes a PNG file."""
    stem, suffix = os.path.splitext(frame_name)
    return frame_name if suffix.lower() in PORTABLE_SUFFIXES else _append_suffix(stem, ".png")


def check_unique_stems(sources: Sequence[Source]) -> None:
    """YOLO and CVAT pair an image with its annotations by the stem, so a collision cannot be renamed away."""
    source_names_by_key: dict[str, str] = {}
    for source in sources:
        if source.is_video:
            continue
        first_name = source_names_by_key.setdefault(get_yolo_name(source.name).casefold(), source.name)
        if first_name != source.name:
            raise InputError(
                f"{first_name} and {source.name} would share one YOLO label file or CVAT frame. Rename one."
            )


def _append_suffix(name: str, suffix: str) -> str:
    """If the last component would exceed the file system's limit, its end is replaced by a hash."""
    directory, separator, file_name = name.rpartition("/")
    if len(os.fsencode(file_name + suffix)) > _MAX_NAME_BYTES:
        suffix = f"-{sha256(os.fsencode(file_name)).hexdigest()[:8]}{suffix}"
        while len(os.fsencode(file_name + suffix)) > _MAX_NAME_BYTES:
            file_name = file_name[:-1]
    return directory + separator + file_name + suffix
