"""The errors that users are shown without a traceback, and helpers that format their messages."""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

# torch reports a failed allocation as a RuntimeError, with a message that depends on the device.
_OUT_OF_MEMORY_PATTERN = re.compile("out of memory|can't allocate memory|not enough memory|bad_alloc")


class RetinaError(Exception):
    """An error whose message is all that the user needs."""

    exit_status = 2


class InputError(RetinaError, ValueError):
    """Invalid input or usage. The message names the file, the location and the fix."""


class RunError(RetinaError):
    """Work that had started could not continue. Files that were saved earlier are intact."""

    exit_status = 3


class Interrupted(RunError):
    """A signal stopped the command, after its progress was saved."""

    exit_status = 130


@contextmanager
def convert_memory_errors() -> Iterator[None]:
    """Raises a failed allocation, on the host or on a GPU, as a `RunError`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _OUT_OF_MEMORY_PATTERN.search(str(error)):
            raise
        raise RunError(
            f"out of memory ({summarize_error(error)}). "
            "Lower train.micro_batch or data.workers in training, and --batch-size or --size in inference."
        ) from None


@contextmanager
def convert_write_errors(directory: Path) -> Iterator[None]:
    """Raises an `OSError` as a `RunError` that names the output `directory` and the cause."""
    try:
        yield
    except OSError as error:
        raise RunError(f"{directory}: cannot be written ({error.strerror}).") from None


def format_list(items: Sequence[object], limit: int = 20) -> str:
    """The first `limit` items, each on an indented line."""
    lines = [f"\n  {item}" for item in items[:limit]]
    if len(items) > limit:
        lines.append(f"\n  and {len(items) - limit} more")
    return "".join(lines)


def suggest_closest_match(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the choice closest to a misspelled `word`, or an empty string if none is close."""
    choice_by_casefold = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(word.casefold(), choice_by_casefold, n=1)
    return f" Did you mean {choice_by_casefold[matches[0]]!r}?" if matches else ""


def summarize_error(error: BaseException) -> str:
    """The first line of a library's error message, or the error's type if it has none."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
