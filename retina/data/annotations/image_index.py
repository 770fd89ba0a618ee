"""Resolving the image names of every annotation format to paths, including names from another machine."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import product
from os.path import dirname
from pathlib import Path
from typing import NamedTuple

from retina.data.media.images import is_image_name

ANNOTATION_DIRECTORY_NAMES = ("labels", "label", "annotations", "annotation", "ann", "anns", "xml", "xmls")
IMAGE_DIRECTORY_NAMES = ("images", "jpegimages")

_SPLIT_WORDS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLIT_WORDS |= dict.fromkeys(("val", "valid", "validation"), "val")
_FORMAT_WORDS = {"instances", "coco", "data", "dataset", "set", "split", "obj", "json", "csv", "tsv"}
_GENERIC_WORDS = {*ANNOTATION_DIRECTORY_NAMES, *IMAGE_DIRECTORY_NAMES, *_FORMAT_WORDS}

PathParts = tuple[str, ...]


class ImageQuery(NamedTuple):
    directory: str  # absolute; `name` is relative to it if the image is where the annotations say
    name: str
    split: str = ""  # decides between images that match equally well
    any_suffix: bool = False  # whether the suffix of `name` is only a preference


class ImageIndex:
    """Finds the image nearest to the annotations, and of those the one with the longest common path suffix.

    Paths are compared as keys, which ignore case and directories such as images/ and labels/.
    """

    def __init__(self, root: Path, paths: Sequence[str]) -> None:
        self.paths = paths
        self._root_key = compute_directory_key(str(root))
        self._directory_names: set[PathParts] = set()
        # Each path is listed under every directory above it (its scopes), with each suffix of its key from there on.
        self._paths_by_scope: dict[tuple[PathParts, PathParts], list[str]] = defaultdict(list)
        for path in paths:
            key = compute_path_key(os.path.splitext(path)[0])
            self._directory_names.add(key[-2:-1])
            for scope_length in range(len(self._root_key), len(key)):
                for start in range(max(scope_length - 1, 0), len(key)):
                    self._paths_by_scope[key[:scope_length], key[start:]].append(path)

    def find_paths(self, queries: Sequence[ImageQuery]) -> list[str]:
        """Returns the path for each query, or "" if no image or several images match."""
        matches = [self._match_query(query) for query in queries]
        # If other names of the same directory match better, a weaker match is a different image with the same name.
        best_scores: dict[PathParts, tuple[int, ...]] = defaultdict(tuple)
        for directory_key, score, _ in matches:
            best_scores[directory_key] = max(best_scores[directory_key], score)
        return [path if score == best_scores[directory_key] else "" for directory_key, score, path in matches]

    def _match_query(self, query: ImageQuery) -> tuple[PathParts, tuple[int, ...], str]:
        """Returns the key of the query's directory, the quality of the match, and the path or ""."""
        stem, suffix = os.path.splitext(query.name) if is_image_name(query.name) else (query.name, "")
        name_key = compute_path_key(stem)
        directory_key = compute_directory_key(query.directory)
        key = directory_key + name_key
        directory_split = _infer_directory_split(query.directory)
        # If a directory of the given name exists, the image must be in it.
        min_length = 2 if len(name_key) > 1 and name_key[-2:-1] in self._directory_names else 1
        scopes = [directory_key[:length] for length in range(len(directory_key), len(self._root_key), -1)]
        for scope, length in product([*scopes, self._root_key], range(len(key), min_length - 1, -1)):
            paths = self._paths_by_scope.get((scope, key[-length:]), [])
            if directory_split and length == 1:
                paths = [path for path in paths if _infer_directory_split(dirname(path)) in (directory_split, "")]
            same_suffix_paths = [path for path in paths if path.lower().endswith(suffix.lower())]
            paths = same_suffix_paths or (paths if query.any_suffix else [])
            if not paths:
                continue
            # Ties go to the same split, and then to a path that has no further directory.
            splits = [bool(query.split) and _infer_directory_split(dirname(path)) == query.split for path in paths]
            is_complete = [len(compute_directory_key(dirname(path))) < len(scope) + length for path in paths]
            ranks = list(zip(splits, is_complete, strict=True))
            path = paths[ranks.index(max(ranks))] if ranks.count(max(ranks)) == 1 else ""
            return key[:-1], (len(scope), length, max(ranks)[1]), path
        return key[:-1], (), ""


def normalize_path_parts(name: str) -> PathParts:
    """Returns the parts of a path, in a form that is independent of the operating system that wrote it."""
    parts = unicodedata.normalize("NFC", name).casefold().replace("\\", "/").split("/")
    return tuple(part for part in parts if part not in ("", ".", ".."))


def match_longest_suffix(parts: PathParts, candidates: Iterable[PathParts]) -> list[PathParts]:
    """Returns the candidates that have the longest common suffix with `parts`."""
    lengths = {candidate: len(os.path.commonprefix([parts[::-1], candidate[::-1]])) for candidate in candidates}
    max_length = max(lengths.values(), default=0)
    return [candidate for candidate, length in lengths.items() if length == max_length]


@lru_cache(maxsize=4096)
def compute_directory_key(directory: str) -> PathParts:
    """Returns the normalized parts without those in which an image's path differs from its annotation file's."""
    omitted_names = ANNOTATION_DIRECTORY_NAMES + IMAGE_DIRECTORY_NAMES
    return tuple(part for part in normalize_path_parts(directory) if part not in omitted_names)


def compute_path_key(path_without_suffix: str) -> PathParts:
    directory, _, stem = path_without_suffix.replace("\\", "/").rpartition("/")
    return (*compute_directory_key(directory), unicodedata.normalize("NFC", stem).casefold())


def infer_split_name(name: str, *, strict: bool = False) -> str:
    """Returns the split that a name such as `fish_val` mentions, or "". If `strict`, other words must be generic."""
    words = set(re.findall("[a-z]+", name.lower())) - _GENERIC_WORDS
    splits = {_SPLIT_WORDS[word] for word in words & _SPLIT_WORDS.keys()}
    return splits.pop() if len(splits) == 1 and (not strict or words <= _SPLIT_WORDS.keys()) else ""


@lru_cache(maxsize=4096)
def _infer_directory_split(directory: str) -> str:
    return infer_split_name("".join(compute_directory_key(directory)[-1:]), strict=True)


def find_parallel_directory(directory: Path, names: Sequence[str], new_names: Sequence[str]) -> Path | None:
    """Returns `directory` with its last part among `names` replaced by one of `new_names`, if that exists."""
    for ancestor in (directory, *directory.parents):
        if ancestor.name.lower() in names:
            spellings = [spelling for name in new_names for spelling in (name, name.title())]
            candidates = (ancestor.parent / spelling / directory.relative_to(ancestor) for spelling in spellings)
            return next(filter(os.path.isdir, candidates), None)
    return None


def find_image_root(directory: Path) -> Path:
    """Returns the directory below which the images for the annotations in `directory` are expected."""
    if directory.name.lower() in ANNOTATION_DIRECTORY_NAMES:
        return directory.parent
    return find_parallel_directory(directory, ANNOTATION_DIRECTORY_NAMES, ("images", "JPEGImages")) or directory
