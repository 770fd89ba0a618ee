"""Reading users' files within size limits. The output writer does all writing."""

import json
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from retina.runtime.errors import InputError

MIB = 1 << 20
PathLike = str | os.PathLike[str]


@contextmanager
def _open_limited(path: Path, limit: int) -> Iterator[BinaryIO]:
    try:
        if not path.is_file():
            raise InputError(f"{path}: {'not a file' if path.exists() else 'no such file'}. Check the path.")
        if path.stat().st_size > limit:
            raise InputError(f"{path}: larger than the limit of {limit // MIB} MiB for this kind of file.")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from None


def read_bytes(path: Path, limit: int) -> bytes:
    """The content of a regular file of at most `limit` bytes."""
    with _open_limited(path, limit) as file:
        return file.read()


def map_bytes(path: Path, limit: int) -> bytes | mmap.mmap:
    """Like `read_bytes`, but a large file is not copied into memory."""
    with _open_limited(path, limit) as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size > 64 * MIB else file.read()


def decode_text(data: bytes, path: Path) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: the text is not in the UTF-8 encoding. Save it as UTF-8.") from None


def read_text(path: Path, limit: int) -> str:
    return decode_text(read_bytes(path, limit), path)


def read_lines(path: Path) -> list[str]:
    """The stripped lines of a list of names or paths, without the empty ones."""
    return [text for line in read_text(path, 256 * MIB).splitlines() if (text := line.strip())]


def create_directory(path: PathLike) -> Path:
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{path}: cannot be used as a directory ({error.strerror}). Choose another path.") from None
    return Path(path)
