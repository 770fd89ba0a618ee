"""The append-only record of finished images, from which the outputs are written and a stopped job resumes.

Each process appends to its own file in source order, so that the files can be merged as streams.
"""

import heapq
import json
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from retina.inference.writers.formats import Prediction
from retina.structures.detections import Detections

_MERGED_NAME = "merged.journal"
_RESERVE_BLOCK_BYTES = 1 << 15


class JournalEntry(NamedTuple):
    source_index: int
    is_last: bool  # of its source
    prediction: Prediction | None = None
    failure: str | None = None  # the reason; it is the last entry of its source


def read_journal(directory: Path) -> Iterator[JournalEntry]:
    """The entries of all processes in source and frame order. Of a repeated entry, the latest counts."""
    paths = [*sorted(directory.glob("rank-*.journal")), directory / _MERGED_NAME]
    entries = heapq.merge(*map(_read_entries, paths), key=_get_sort_key)
    for _, repeated_entries in groupby(entries, _get_sort_key):
        yield next(repeated_entries)


def merge_journals(directory: Path) -> None:
    """Moves the entries of every process into one file, so that any number of processes can continue."""
    rank_paths = list(directory.glob("rank-*.journal"))
    if not rank_paths:
        return
    temporary_path = directory / "merged.partial"
    with temporary_path.open("wb") as file:
        file.writelines(map(_encode_entry, read_journal(directory)))
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(directory / _MERGED_NAME)
    for path in rank_paths:
        path.unlink()


def read_predictions(directory: Path) -> Iterator[Prediction]:
    return (entry.prediction for entry in read_journal(directory) if entry.prediction)


@contextmanager
def open_journal(directory: Path, rank: int) -> Iterator[Callable[[JournalEntry], None]]:
    """Yields `append_entry(entry)`. When it returns, the entry survives the end of the process."""

    def append_entry(entry: JournalEntry) -> None:
        file.write(_encode_entry(entry))
        file.flush()

    with (directory / f"rank-{rank}.journal").open("wb") as file:
        yield append_entry


class DiskReserve:
    """A file as large as the outputs will be. Deleting it makes room for them when the disk is full."""

    def __init__(self, directory: Path, rank: int) -> None:
        self._path = directory / f"rank-{rank}.reserve"
        self._spare_bytes = 0

    def reserve(self, byte_count: int) -> None:
        # One block stays spare, for the manifest and for rounding to the file system's blocks.
        self._spare_bytes -= byte_count
        while self._spare_bytes < _RESERVE_BLOCK_BYTES:
            with self._path.open("ab") as file:
                file.write(os.urandom(_RESERVE_BLOCK_BYTES))  # a file system may compress zeros away
            self._spare_bytes += _RESERVE_BLOCK_BYTES


def release_reserves(directory: Path) -> None:
    for path in directory.glob("*.reserve"):
        path.unlink()


def _get_sort_key(entry: JournalEntry) -> tuple[int, float]:
    if entry.prediction is None:
        return entry.source_index, math.inf
    return entry.source_index, entry.prediction.frame_index or 0


def _read_entries(path: Path) -> Iterator[JournalEntry]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            try:
                fields = json.loads(line)
            except ValueError:  # a crash or a full disk cut the line short
                return
            yield _decode_entry(fields)


def _encode_entry(entry: JournalEntry) -> bytes:
    fields = entry._asdict()
    if entry.prediction:
        detections = entry.prediction.detections
        fields["prediction"] = entry.prediction._asdict() | {
            "detections": {
                "boxes": detections.boxes.tolist(),
                "scores": detections.scores.tolist(),
                "labels": detections.labels.tolist(),
                "truncated": bool(detections.truncated),
            }
        }
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


def _decode_entry(fields: dict[str, Any]) -> JournalEntry:
    prediction_fields = fields["prediction"]
    if prediction_fields:
        columns = prediction_fields["detections"]
        prediction_fields["detections"] = Detections(
            np.array(columns["boxes"], np.float32).reshape(-1, 4),
            np.array(columns["scores"], np.float32),
            np.array(columns["labels"], np.int64),
            columns["truncated"],
        )
        fields["prediction"] = Prediction(**prediction_fields)
    return JournalEntry(**fields)
