"""The state that the format readers share: directory scans, image lookup, and the status of each file."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec

from retina.data.annotations.dataset import FileRecord
from retina.data.annotations.image_index import ImageIndex, ImageQuery, find_image_root, infer_split_name
from retina.data.inventory import PREDICTIONS_FILE_NAME, Inventory, OutputRoles, scan_directory
from retina.data.media.images import is_image_name
from retina.runtime.errors import InputError
from retina.runtime.json_parsing import JsonSchemaError, read_json

_HEAD_BYTES = 1 << 16
_VISUALIZATION_DIRECTORY = re.compile(r"visuali[sz]ation[^/\\]*[/\\]", re.IGNORECASE)  # as LabelMe's converters write


class _PredictionsInfo(msgspec.Struct):
    image_root: str | None = None


class _PredictionsHeader(msgspec.Struct):
    info: _PredictionsInfo


class ReadContext:
    """One read of `source`, a file or a directory. `image_directory` overrides where images are looked for."""

    def __init__(self, source: Path, image_directory: Path | None) -> None:
        self.source = source
        self.directory = source if source.is_dir() else source.parent
        self.image_directory = image_directory
        self.output_roles = OutputRoles()
        self.records: dict[str, FileRecord] = {}
        self._inventories: dict[Path, Inventory] = {}
        self._image_indexes: dict[Path, ImageIndex] = {}
        self._recorded_roots: dict[Path, Path | None] = {}
        self._splits_by_depth: dict[int, set[str]] = defaultdict(set)

    def list_files(self, directory: Path) -> list[str]:
        """Returns all files below `directory`, and records each entry as skipped until it is marked as used."""
        inventory = self.get_inventory(directory)
        inventory.require_complete()
        reasons = dict(inventory.skipped)
        for path in inventory.files:
            if inventory.roles.get(path, "dataset") != "dataset":
                reasons[path] = f"an output of retina ({inventory.roles[path]})"
            else:
                reasons[path] = "an image without annotations" if is_image_name(path) else "not an annotation file"
        for path, reason in reasons.items():
            self.records.setdefault(path, FileRecord(path, "skipped", reason))
        return inventory.files

    def mark_used(self, path: str | Path, reason: str) -> None:
        self.records[str(path)] = FileRecord(str(path), "used", reason)

    def mark_skipped(self, path: str | Path, reason: str) -> None:
        self.records[str(path)] = FileRecord(str(path), "skipped", reason)

    def read_json_document(self, path: str, schema: type, format_name: str) -> Any:
        """Returns the decoded file and marks it as used; or returns None if it is valid JSON of another kind."""
        try:
            document = read_json(Path(path), schema)
        except JsonSchemaError as error:
            self.mark_skipped(path, f"not in the {format_name} format: {error.__cause__}")
            return None
        self.mark_used(path, f"{format_name} annotations")
        return document

    def is_used(self, path: str) -> bool:
        return path in self.records and self.records[path].status == "used"

    def register_split_names(self, paths: set[str]) -> None:
        """Notes the splits that the names along `paths` mention, for `infer_split`."""
        for path in paths:
            for depth, name in enumerate(self._get_relative_parts(path)):
                self._splits_by_depth[depth].add(infer_split_name(name))

    def infer_split(self, path: str | Path) -> str:
        """Returns the split that the nearest name on `path` gives. `field_test` counts only beside another split."""
        for depth, name in reversed(list(enumerate(self._get_relative_parts(str(path))))):
            if split := infer_split_name(name, strict=len(self._splits_by_depth[depth] - {""}) < 2):
                return split
        return ""

    def get_image_index(self, root: Path) -> ImageIndex:
        if root not in self._image_indexes:
            inventory = self.get_inventory(root)
            # The images that `predict` wrote beside its pre-labels count only where their directory is named.
            is_prelabel_directory = root.name == "images" and (root.parent / PREDICTIONS_FILE_NAME).is_file()
            paths = filter(is_image_name, inventory.files if is_prelabel_directory else inventory.list_input_files())
            paths = filter(lambda path: not _VISUALIZATION_DIRECTORY.search(path, len(str(root))), paths)
            self._image_indexes[root] = ImageIndex(root, list(paths))
        return self._image_indexes[root]

    def get_explicit_image_root(self, annotation_path: Path) -> Path | None:
        """Returns `image_directory`, or else the source directory that `predict` recorded for its outputs."""
        if self.image_directory or self.output_roles.get_role(str(annotation_path)) != "predictions":
            return self.image_directory
        directory = next(filter(lambda path: (path / PREDICTIONS_FILE_NAME).is_file(), annotation_path.parents), None)
        if directory and directory not in self._recorded_roots:
            self._recorded_roots[directory] = None
            with suppress(InputError):  # the images are then reported as missing
                header = read_json(directory / PREDICTIONS_FILE_NAME, _PredictionsHeader)
                self._recorded_roots[directory] = resolve_recorded_root(directory, header.info.image_root)
        return self._recorded_roots[directory] if directory else None

    def resolve_image_names(self, names: Sequence[str], annotation_path: Path, root: Path | None = None) -> list[str]:
        """Returns the path of each image that one file names, or "" if it is missing or ambiguous.

        Args:
            names: The names as written.
            annotation_path: The file that contains them.
            root: The directory that the file says they are relative to, if any.
        """
        root = self.image_directory or root or self.get_explicit_image_root(annotation_path)
        names = [name.replace("\\", "/") for name in names]
        bases = [root] if root else [annotation_path.parent, annotation_path.parent.parent, self.directory]
        stem = annotation_path.stem.removeprefix("instances_")
        subdirectories = ("", stem, f"images/{stem}", f"{stem}/images", "images", "JPEGImages", "data")
        candidates = [os.path.join(base, name, "") for base in bases for name in subdirectories]
        sample = names[:: max(len(names) // 30, 1)]
        prefix = max(candidates, key=lambda prefix: sum(bool(self.find_exact_path(prefix, name)) for name in sample))
        paths = [self.find_exact_path(prefix, name) for name in names]
        if all(paths):
            return paths

        directory = os.path.normpath(prefix)
        index = self.get_image_index(Path(directory) if any(paths) else root or find_image_root(self.directory))
        split = infer_split_name(annotation_path.stem)
        for decode in (str, unquote):
            if index.paths and not all(paths):
                matches = index.find_paths([ImageQuery(directory, decode(name), split) for name in names])
                paths = [path or match for path, match in zip(paths, matches, strict=True)]
        return paths

    def find_exact_path(self, prefix: str, name: str) -> str:
        """Returns the file `name`, which is absolute or follows `prefix`; "" if it is missing or a visualization."""
        path = name if os.path.isabs(name) else prefix + name
        if not os.path.isfile(path):
            return ""
        path = os.path.normpath(path)
        return "" if self.output_roles.get_role(path) == "visualization" else path

    def get_inventory(self, directory: Path) -> Inventory:
        """Returns the scan of `directory`, without recording its entries."""
        if directory not in self._inventories:
            self._inventories[directory] = scan_directory(directory)
        return self._inventories[directory]

    def _get_relative_parts(self, path: str) -> list[str]:
        """The name of `source` itself and those above it assign no split."""
        prefix = os.path.join(self.source, "")
        return path.removeprefix(prefix).split(os.sep) if path.startswith(prefix) else []


def resolve_recorded_root(directory: Path, image_root: object) -> Path | None:
    """Returns the `info.image_root` of a JSON file in `directory` as an absolute path, if that directory exists."""
    if not isinstance(image_root, str) or not os.path.isdir(directory / image_root):
        return None
    return Path(os.path.normpath(directory.resolve() / image_root))


def read_head(path: str) -> str:
    """Returns the start of a file as text, for detecting its format."""
    try:
        with open(path, "rb") as file:
            data = file.read(_HEAD_BYTES)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from None
    return data.decode(json.detect_encoding(data), "replace")
