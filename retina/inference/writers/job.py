"""The identity of a prediction job, and how far it has come."""

import json
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from retina.data.media.sources import Source
from retina.inference.writers.journal import merge_journals, read_journal, release_reserves
from retina.runtime.errors import InputError
from retina.runtime.manifest import METADATA_DIRECTORY_NAME
from retina.runtime.output_writer import OutputWriter

# It is written as an output, so that a job has its generation in the manifest before any image is finished.
JOB_FILE_NAME = f"{METADATA_DIRECTORY_NAME}/predict-job.jsonl"
_STOP_REQUEST_NAME = "stop"


@dataclass
class JobProgress:
    is_finished: np.ndarray  # (number of sources,) bool
    last_frame_indices: dict[int, int] = field(default_factory=dict)  # of the unfinished sources, by source index


def get_progress_directory(writer: OutputWriter) -> Path:
    return writer.metadata_directory / "predict-progress"


def request_stop(writer: OutputWriter) -> None:
    """Makes every process of the job stop after the images that it has begun."""
    with suppress(OSError):  # on a full disk, the other processes stop by themselves
        (get_progress_directory(writer) / _STOP_REQUEST_NAME).touch()


def is_stop_requested(writer: OutputWriter) -> bool:
    return (get_progress_directory(writer) / _STOP_REQUEST_NAME).exists()


def start_job(writer: OutputWriter, settings: dict[str, Any], sources: Sequence[Source]) -> JobProgress:
    """Discards the progress of any earlier job, and records what `resume_job` compares."""
    directory = get_progress_directory(writer)
    (writer.directory / JOB_FILE_NAME).unlink(missing_ok=True)
    if directory.exists():
        shutil.rmtree(directory)
    directory.mkdir()
    with writer.open(JOB_FILE_NAME) as file:
        file.write(json.dumps(settings).encode() + b"\n")
        file.writelines(json.dumps(_describe_source(source)).encode() + b"\n" for source in sources)
    return JobProgress(np.zeros(len(sources), bool))


def resume_job(writer: OutputWriter, settings: dict[str, Any], sources: Sequence[Source]) -> JobProgress:
    """Returns the progress of the recorded job.

    Raises:
        InputError: That job has other `settings` or `sources`, so that the outputs would mix two jobs.
    """
    difference = _find_difference(writer.directory / JOB_FILE_NAME, settings, sources)
    if difference:
        raise InputError(f"{writer.directory}: cannot resume, since {difference}. Undo that, or omit --resume.")
    directory = get_progress_directory(writer)
    directory.mkdir(exist_ok=True)
    (directory / _STOP_REQUEST_NAME).unlink(missing_ok=True)
    release_reserves(directory)
    merge_journals(directory)
    return read_progress(writer, len(sources))


def read_progress(writer: OutputWriter, source_count: int) -> JobProgress:
    progress = JobProgress(np.zeros(source_count, bool))
    for entry in read_journal(get_progress_directory(writer)):
        if entry.is_last:
            progress.is_finished[entry.source_index] = True
            progress.last_frame_indices.pop(entry.source_index, None)
        elif entry.prediction:
            progress.last_frame_indices[entry.source_index] = entry.prediction.frame_index or 0
    return progress


def _find_difference(job_path: Path, settings: dict[str, Any], sources: Sequence[Source]) -> str | None:
    with job_path.open("rb") as file:
        recorded_settings = json.loads(file.readline())
        for key, value in settings.items():
            if recorded_settings.get(key) != value:
                return f"`{key}` was {recorded_settings.get(key)} and is now {value}"
        for recorded, current in zip_longest(map(json.loads, file), map(_describe_source, sources)):
            if recorded == current:
                continue
            if recorded and all(source.name != recorded[0] for source in sources):
                return f"the source {recorded[0]} is missing"
            if recorded and current and recorded[0] == current[0]:
                return f"the source {current[0]} was modified"
            return f"the source {(current or recorded)[0]} was added or reordered"
    return None


def _describe_source(source: Source) -> list[Any]:
    try:
        status = os.stat(source.path)
    except OSError:  # it is listed as a failure when it is read
        return [source.name]
    return [source.name, status.st_size, status.st_mtime_ns]
