"""The images and videos that `predict` is given."""

import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from retina.data.inventory import OutputRoles, scan_directory
from retina.data.media.errors import ImageError
from retina.data.media.images import is_image_name, read_image_header
from retina.data.media.video import is_video_content, is_video_name
from retina.runtime.errors import InputError
from retina.runtime.files import PathLike
from retina.runtime.manifest import OutputRole

# Annotation files can outnumber the images, so they are not probed. Nor are playlists, which name other files.
_UNPROBED_SUFFIXES = frozenset(
    {".txt", ".json", ".xml", ".csv", ".yaml", ".yml", ".md", ".html", ".m3u8", ".mpd", ".ffconcat"}
)


class Source(NamedTuple):
    path: str  # absolute
    name: str  # a POSIX path, relative to `SourceList.root`
    is_video: bool


@dataclass(frozen=True)
class SourceList:
    root: Path  # the deepest directory that contains all the arguments
    sources: list[Source]
    skipped: dict[str, str]  # the reason for every other entry of the directories, by path


def find_sources(paths: Sequence[PathLike]) -> SourceList:
    """Lists the images and videos in `paths`, each once. A file that is named itself is never skipped.

    A path that doesn't exist but has wildcards is a glob pattern, in which `**` matches any number of directories.

    Raises:
        InputError: A path doesn't exist, a directory cannot be listed, or there is no image or video.
    """
    if not paths:
        raise InputError("name at least one image, video or directory.")
    is_video_by_path: dict[str, bool] = {}
    skipped: dict[str, str] = {}
    directories: list[str] = []
    for argument in map(os.fsdecode, paths):
        if is_glob_pattern(argument):
            directories += _add_matches(argument, is_video_by_path, skipped)
            continue
        path = os.path.abspath(argument)
        try:
            os.stat(path)
        except OSError as error:
            raise InputError(f"{path}: {(error.strerror or '').lower()}. Check the path.") from None
        if os.path.isdir(path):
            directories.append(path)
            _add_directory(path, is_video_by_path, skipped)
        else:
            directories.append(os.path.dirname(path))
            is_video_by_path[path] = is_video_file(path)
    if not is_video_by_path:
        outputs_note = f" Skipped: {summarize_skipped(skipped)}." if skipped else ""
        raise InputError(f"{', '.join(map(str, paths))}: no images or videos there.{outputs_note}")
    root = os.path.commonpath(directories)
    prefix_length = len(os.path.join(root, ""))
    sources = [
        Source(path, path[prefix_length:].replace(os.sep, "/"), is_video) for path, is_video in is_video_by_path.items()
    ]
    return SourceList(Path(root), sources, {path: skipped[path] for path in skipped if path not in is_video_by_path})


def is_glob_pattern(path: str) -> bool:
    return glob.escape(path) != path and not os.path.lexists(path)


def is_video_file(path: str) -> bool:
    """Decides by the suffix if that is known, and otherwise by the content."""
    suffix = os.path.splitext(path)[1].lower()
    if is_image_name(path) or suffix in _UNPROBED_SUFFIXES:
        return False
    return is_video_name(path) or is_video_content(path)


def summarize_skipped(skipped: dict[str, str]) -> str:
    """The count and an example for each reason."""
    paths_by_reason: dict[str, list[str]] = {}
    for path, reason in skipped.items():
        paths_by_reason.setdefault(reason, []).append(path)
    return "; ".join(f"{len(paths)} as {reason}, such as {paths[0]}" for reason, paths in paths_by_reason.items())


def _add_directory(directory: str, is_video_by_path: dict[str, bool], skipped: dict[str, str]) -> None:
    inventory = scan_directory(directory)
    inventory.require_complete()
    skipped.update(inventory.skipped)
    for path in inventory.files:
        _add_file(path, inventory.roles.get(path), is_video_by_path, skipped)


def _add_matches(pattern: str, is_video_by_path: dict[str, bool], skipped: dict[str, str]) -> set[str]:
    """Treats the matches as the entries of a directory. Returns the directories that contain them."""
    matches = sorted(map(os.path.abspath, glob.glob(pattern, recursive=True)))
    if not matches:
        raise InputError(f"{pattern}: no such file, and as a pattern it matches none. Check the path.")
    output_roles = OutputRoles()
    directories = set()
    for path in matches:
        if os.path.isdir(path):
            directories.add(path)
            _add_directory(path, is_video_by_path, skipped)
        else:
            directories.add(os.path.dirname(path))
            _add_file(path, output_roles.get_role(path), is_video_by_path, skipped)
    return directories


def _add_file(path: str, role: OutputRole | None, is_video_by_path: dict[str, bool], skipped: dict[str, str]) -> None:
    if role not in (None, "dataset"):
        skipped[path] = "an earlier output of retina"
    elif is_video_file(path):
        is_video_by_path[path] = True
    elif is_image_name(path) or _is_image_without_suffix(path):
        is_video_by_path[path] = False
    else:
        skipped[path] = "not a supported image or video"


def _is_image_without_suffix(path: str) -> bool:
    """Unknown suffixes are not probed: a camera's raw file is a TIFF whose first page is a thumbnail."""
    if os.path.splitext(path)[1][1:2].isalpha():
        return False
    try:
        read_image_header(path)
    except ImageError as error:
        return error.kind == "unreadable_image"  # it may be one, so its failure is listed
    return True
