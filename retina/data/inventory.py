"""The one scan of an input directory, which accounts for every entry in it."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from retina.runtime.errors import InputError, format_list
from retina.runtime.manifest import METADATA_DIRECTORY_NAME, OutputRole, read_output_roles

MAX_DIRECTORY_DEPTH = 32
PREDICTIONS_FILE_NAME = "predictions.json"
COUNTS_FILE_NAME = "counts.csv"

_SYSTEM_NAMES = {
    "__MACOSX",
    "@eaDir",
    "$RECYCLE.BIN",
    "System Volume Information",
    "lost+found",
    "Thumbs.db",
    "desktop.ini",
}


@dataclass
class Inventory:
    """The entries below `root`, by absolute path. Each is in exactly one of `files`, `skipped` and `unreadable`.

    retina's own metadata directories are not entries.

    Attributes:
        files: Each directory's files in name order, followed by those of its subdirectories.
        roles: The role of each of `files` that retina wrote.
        skipped: The reason for each hidden or system entry, and for each link to a directory that is listed already.
        unreadable: The reason for each directory whose content is unknown.
    """

    root: Path
    files: list[str] = field(default_factory=list)
    roles: dict[str, OutputRole] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)

    def list_input_files(self) -> list[str]:
        """Returns `files` without retina's visualizations, predictions and results."""
        return [path for path in self.files if self.roles.get(path, "dataset") == "dataset"]

    def require_complete(self) -> None:
        """Raises an `InputError` that names the `unreadable` directories, if there are any."""
        if self.unreadable:
            reasons = [f"{path}: {reason}" for path, reason in self.unreadable.items()]
            raise InputError(
                f"{self.root}: these directories cannot be listed:{format_list(reasons)}\n"
                "Make them readable, or move them out of the input directory."
            )


class OutputRoles:
    """Tells retina's outputs from the user's files, by the manifests in a file's directory and in those above it."""

    def __init__(self) -> None:
        # Real paths are the keys, so that roles also apply to files that are reached through a link.
        self._file_roles: dict[str, OutputRole] = {}
        self._directory_roles: dict[Path, OutputRole] = {}
        self._loaded_directories: set[Path] = set()
        self._directory_cache: dict[str, tuple[str, OutputRole | None]] = {}

    def get_role(self, path: str) -> OutputRole | None:
        """Returns the role of the file at the absolute `path`, or None if it is not an output."""
        directory, _, name = path.rpartition(os.sep)
        if directory not in self._directory_cache:
            real_directory = Path(os.path.realpath(directory + os.sep))
            ancestors = [real_directory, *real_directory.parents]
            for ancestor in set(ancestors) - self._loaded_directories:
                self._load_manifests(ancestor)
            inherited_role = next(filter(None, map(self._directory_roles.get, ancestors)), None)
            self._directory_cache[directory] = os.path.join(real_directory, ""), inherited_role
        real_prefix, inherited_role = self._directory_cache[directory]
        return self._file_roles.get(real_prefix + name, inherited_role)

    def _load_manifests(self, directory: Path) -> None:
        self._loaded_directories.add(directory)
        roles = read_output_roles(directory) if os.path.isdir(directory / METADATA_DIRECTORY_NAME) else {}
        # Release 0.3.0 wrote no manifest, and a copy of an output directory may lack it.
        if PREDICTIONS_FILE_NAME not in roles and os.path.isfile(directory / PREDICTIONS_FILE_NAME):
            self._directory_roles[directory / "pictures"] = "visualization"
            roles = {
                PREDICTIONS_FILE_NAME: "predictions",
                "predictions.csv": "predictions",
                COUNTS_FILE_NAME: "result",
                **roles,
            }
        # A label file that the user adds while correcting predicted ones belongs with them.
        if any(role == "predictions" and name.startswith("labels/") for name, role in roles.items()):
            self._directory_roles[directory / "labels"] = "predictions"
        self._file_roles.update({os.path.normpath(directory / name): role for name, role in roles.items()})


def scan_directory(directory: str | os.PathLike[str]) -> Inventory:
    """Lists `directory` recursively, following symbolic links. It opens no file except retina's manifests."""
    root = Path(os.path.abspath(directory))
    inventory = Inventory(root)
    output_roles = OutputRoles()
    visited_directories = {str(parent) for parent in root.resolve().parents}

    def visit_directory(path: str, depth: int) -> None:
        real_path = os.path.realpath(path)
        if real_path in visited_directories:
            inventory.skipped[path] = f"a link to {real_path}, which is listed already or contains the link"
            return
        visited_directories.add(real_path)
        try:
            files, subdirectories = _list_directory(path, depth, inventory)
            roles = {file: output_roles.get_role(file) for file in files}
        except OSError as error:
            inventory.unreadable[path] = error.strerror or str(error)
            return
        inventory.files += files
        inventory.roles |= {file: role for file, role in roles.items() if role}
        for subdirectory in subdirectories:
            visit_directory(subdirectory, depth + 1)

    visit_directory(str(root), 0)
    return inventory


def _list_directory(path: str, depth: int, inventory: Inventory) -> tuple[list[str], list[str]]:
    """Returns the files and the subdirectories in name order, and records the other entries in `inventory`."""
    if depth > MAX_DIRECTORY_DEPTH:
        raise OSError(f"nested deeper than the limit of {MAX_DIRECTORY_DEPTH} directories")
    with os.scandir(path) as iterator:
        entries = sorted(iterator, key=lambda entry: entry.name)
    files = []
    subdirectories = []
    for entry in entries:
        if entry.name == METADATA_DIRECTORY_NAME:
            continue
        if entry.name.startswith(".") or entry.name in _SYSTEM_NAMES:
            inventory.skipped[entry.path] = "a hidden or system file"
        elif entry.is_symlink() and not os.path.exists(entry.path):
            # With a suffix it stands for one file, whose reader reports it. Otherwise it may be an unmounted directory.
            if os.path.splitext(entry.name)[1]:
                files.append(entry.path)
            else:
                inventory.unreadable[entry.path] = "a broken symbolic link"
        elif entry.is_dir():
            subdirectories.append(entry.path)
        elif entry.is_file():
            files.append(entry.path)
        else:
            inventory.skipped[entry.path] = "not a regular file"
    return files, subdirectories
