"""The one writer for all outputs: locked, atomic, and replacing only its own unmodified files."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from retina.runtime.errors import InputError, RunError, format_list
from retina.runtime.files import PathLike, create_directory
from retina.runtime.manifest import (
    MANIFEST_SUFFIX,
    METADATA_DIRECTORY_NAME,
    ManifestEntry,
    OutputRole,
    format_entry,
    hash_file,
    is_contained_name,
    read_manifest,
)

# The subprocesses of a killed command may hold its lock for a moment longer.
_LOCK_TIMEOUT_SECONDS = 2


@dataclass(frozen=True)
class OutputWriter:
    """Writes files by their POSIX paths relative to `directory`. Threads and processes may share one writer."""

    directory: Path
    manifest_path: Path
    generation: int
    output_names: tuple[str, ...]
    input_paths: frozenset[str] = frozenset()  # real paths, which are never removed as stale

    @property
    def metadata_directory(self) -> Path:
        """A hidden directory for a command's private state, such as its progress."""
        return self.manifest_path.parent

    @contextmanager
    def create_path(self, name: str, role: OutputRole = "result", durable: bool = True) -> Iterator[Path]:
        """Yields a temporary path with the suffix of `name`, and then renames its file, if any, to `name`.

        Args:
            name: One of `output_names`, or a path below one.
            role: What readers take the file for.
            durable: Whether the file is flushed to disk first, so that it survives a power failure.
        """
        if not is_contained_name(name) or not _is_below(name, self.output_names):
            raise ValueError(f"name={name!r} is not among the declared outputs {self.output_names}")
        path = self.directory / name
        with _replace_atomically(path, durable) as temporary_path:
            yield temporary_path
            if temporary_path.exists():
                # The entry precedes the rename, so that a crash never leaves an unrecorded file.
                self._append_entry(name, role, temporary_path)

    @contextmanager
    def open(self, name: str, role: OutputRole = "result", durable: bool = True) -> Iterator[BinaryIO]:
        with self.create_path(name, role, durable) as temporary_path, temporary_path.open("wb") as file:
            yield file

    def write_bytes(self, name: str, data: bytes | memoryview, role: OutputRole = "result") -> None:
        with self.open(name, role) as file:
            file.write(data)

    def write_json(self, name: str, content: Any, role: OutputRole = "result", indent: int | None = None) -> None:
        """Writes ASCII, so that a reader gets the same names under any locale."""
        self.write_bytes(name, json.dumps(content, indent=indent, allow_nan=False).encode() + b"\n", role)

    def adopt_existing_files(self) -> None:
        """Records the files at `output_names` as this command's, for a directory that has lost its manifest."""
        for name in _list_existing_outputs(self):
            if (self.directory / name).is_file():
                self._append_entry(name, "result", self.directory / name)

    def _append_entry(self, name: str, role: OutputRole, content_path: Path) -> None:
        entry = ManifestEntry(name, role, hash_file(content_path), self.generation)
        with self.manifest_path.open("ab") as manifest:
            manifest.write(format_entry(entry))


@contextmanager
def open_output_directory(
    directory: PathLike,
    command: str,
    output_names: Sequence[str],
    *,
    overwrite: bool = False,
    resume: bool = False,
    input_paths: Iterable[PathLike] = (),
) -> Iterator[OutputWriter]:
    """Locks `directory` and checks it. On success, removes what only earlier invocations of `command` wrote.

    Args:
        directory: The output directory, which is created if necessary.
        command: The command's name. Files of other commands count as the user's.
        output_names: The files and subdirectories that the command may write, relative to `directory`.
        overwrite: Whether the user's files at `output_names` may be replaced.
        resume: Whether the files of the previous invocation count as written by this one.
        input_paths: Files that the command reads, which are never removed as stale.

    Raises:
        InputError: `directory` is locked or read-only, or a file of the user's would be replaced.
    """
    directory = Path(directory)
    with _lock_output(directory, "directory", directory):
        yield from _write_outputs(directory, command, output_names, overwrite, resume, input_paths)


@contextmanager
def open_output_file(
    path: PathLike, command: str, *, overwrite: bool = False, sibling_names: Sequence[str] = ()
) -> Iterator[OutputWriter]:
    """Like `open_output_directory`, for the file `path` and its `sibling_names` in a directory that others share."""
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path}: is a directory, but --out must name a file.")
    file_key = _hash_name(path.name)
    with _lock_output(path.parent, file_key, path):
        yield from _write_outputs(path.parent, f"{command}-{file_key}", [path.name, *sibling_names], overwrite)


def _write_outputs(
    directory: Path,
    manifest_name: str,
    output_names: Sequence[str],
    overwrite: bool,
    resume: bool = False,
    input_paths: Iterable[PathLike] = (),
) -> Iterator[OutputWriter]:
    manifest_path = directory / METADATA_DIRECTORY_NAME / f"{manifest_name}{MANIFEST_SUFFIX}"
    last_generation = max((entry.generation for entry in read_manifest(manifest_path)), default=0)
    generation = last_generation if resume else last_generation + 1
    real_input_paths = frozenset(map(os.path.realpath, input_paths))
    writer = OutputWriter(directory, manifest_path, generation, tuple(output_names), real_input_paths)
    if not overwrite:
        check_replaceable(writer)
    yield writer
    remove_stale_files(writer)


@contextmanager
def _lock_output(directory: Path, lock_name: str, output_path: Path) -> Iterator[None]:
    """The operating system releases the lock when its process ends, however that happens."""
    metadata_directory = create_directory(directory) / METADATA_DIRECTORY_NAME
    try:
        metadata_directory.mkdir(exist_ok=True)
        lock = FileLock(metadata_directory / f"{lock_name}.lock", timeout=_LOCK_TIMEOUT_SECONDS).acquire()
    except Timeout:
        raise InputError(f"{output_path}: another command is writing to it. Wait, or choose another output.") from None
    except OSError as error:
        raise InputError(f"{output_path}: cannot be written ({error.strerror}). Choose another output.") from None
    with lock:
        yield


def check_replaceable(writer: OutputWriter) -> None:
    """Raises an `InputError` if a file at an output path is the user's, or if any earlier output was modified.

    Even a modified output that would not be rewritten counts: removing its siblings would destroy a corrected dataset.
    """
    entries_by_name = _group_entries(writer.manifest_path)
    names = dict.fromkeys([*_list_existing_outputs(writer), *entries_by_name])
    conflicts = []
    for name in names:
        path = writer.directory / name
        if not os.path.lexists(path):
            continue
        if name not in entries_by_name:
            conflicts.append(f"{path} (not written by this command)")
        elif not _is_unmodified(path, entries_by_name[name]):
            conflicts.append(f"{path} (modified since it was written)")
    if conflicts:
        raise InputError(
            f"refusing to replace these files:{format_list(conflicts, 5)}\n"
            "Choose another output, or pass --overwrite to replace them."
        )


def _list_existing_outputs(writer: OutputWriter) -> Iterator[str]:
    """Each declared name, or the files below it if it is a directory. Hidden files are the system's or temporary."""
    for name in writer.output_names:
        if not (writer.directory / name).is_dir() or Path(name).suffix:
            yield name
            continue
        for parent, _, file_names in (writer.directory / name).walk():
            prefix = parent.relative_to(writer.directory).as_posix()
            yield from (f"{prefix}/{file_name}" for file_name in file_names if not file_name.startswith("."))


def remove_stale_files(writer: OutputWriter) -> None:
    """Removes the unmodified files of earlier invocations, and compacts the manifest to one entry for each file."""
    with _replace_atomically(writer.manifest_path, durable=True) as temporary_path, temporary_path.open("wb") as file:
        for name, entries in _group_entries(writer.manifest_path).items():
            path = writer.directory / name
            if entries[-1].generation == writer.generation or os.path.realpath(path) in writer.input_paths:
                file.write(format_entry(entries[-1]))
            elif _is_unmodified(path, entries):
                path.unlink()
                _remove_empty_parents(writer.directory, name)


def _remove_empty_parents(directory: Path, name: str) -> None:
    with suppress(OSError):  # the first directory that is not empty
        for parent in Path(name).parents[:-1]:
            (directory / parent).rmdir()


def _group_entries(manifest_path: Path) -> dict[str, list[ManifestEntry]]:
    entries_by_name = defaultdict(list)
    for entry in read_manifest(manifest_path):
        entries_by_name[entry.name].append(entry)
    return entries_by_name


def _is_unmodified(path: Path, entries: Sequence[ManifestEntry]) -> bool:
    """Any recorded version counts, since a crash may fall between an entry and its rename."""
    try:
        return hash_file(path) in {entry.sha256 for entry in entries}
    except OSError:
        return False


def _is_below(name: str, output_names: Sequence[str]) -> bool:
    return any(name == output_name or name.startswith(f"{output_name}/") for output_name in output_names)


def _hash_name(name: str) -> str:
    """A short key, since `name` may be at the length limit of the file system."""
    return sha256(os.fsencode(name)).hexdigest()[:16]


@contextmanager
def _replace_atomically(path: Path, durable: bool) -> Iterator[Path]:
    temporary_path = path.with_name(f".{_hash_name(path.name)}.partial{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.unlink(missing_ok=True)  # of a killed command
        yield temporary_path
        if not temporary_path.exists():
            return
        if durable:
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise RunError(f"{path}: cannot be written ({error.strerror}). Files saved earlier are intact.") from None
    finally:
        with suppress(OSError):
            temporary_path.unlink()
