"""Format versions of stored files."""

from pathlib import Path

from retina.runtime.errors import InputError


def check_version(path: Path, version: object, latest_version: int) -> None:
    if not str(version).isdecimal() or int(str(version)) < 1:
        raise InputError(f"{path}: damaged; its format version is {version!r}.")
    if int(str(version)) > latest_version:
        raise InputError(
            f"{path}: has format version {version}, from a newer retina; this one reads up to {latest_version}. "
            "Upgrade retina."
        )
