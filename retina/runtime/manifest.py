"""The manifests in which an output directory records the files that retina wrote to it."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

METADATA_DIRECTORY_NAME = ".retina"
MANIFEST_SUFFIX = ".manifest.jsonl"

# Readers of images and annotations use only the files of the role "dataset".
OutputRole = Literal["result", "predictions", "visualization", "dataset"]


class ManifestEntry(NamedTuple):
    name: str  # a POSIX path, relative to the output directory
    role: OutputRole
    sha256: str
    generation: int  # counts the invocations of the command; a resumed one keeps its number


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def format_entry(entry: ManifestEntry) -> bytes:
    # The leading newline separates the entry from a line that a crash left incomplete.
    return b"\n" + json.dumps(entry).encode()


def read_manifest(manifest_path: Path) -> Iterator[ManifestEntry]:
    """The entries in the order of writing. A name recurs if its file was written several times."""
    with suppress(FileNotFoundError), manifest_path.open("rb") as file:
        for line in file:
            try:
                entry = ManifestEntry(*json.loads(line))
            except (ValueError, TypeError):
                continue
            if is_contained_name(entry.name):
                yield entry


def read_output_roles(directory: Path) -> dict[str, OutputRole]:
    """The role of each file that any command wrote to `directory`, by relative POSIX path."""
    manifest_paths = sorted((directory / METADATA_DIRECTORY_NAME).glob(f"*{MANIFEST_SUFFIX}"))
    return {entry.name: entry.role for path in manifest_paths for entry in read_manifest(path)}


def is_contained_name(name: str) -> bool:
    """Whether the relative path `name` stays inside its directory."""
    path = Path(name)
    return not path.anchor and ".." not in path.parts
