"""Running the job of the `predict` command: opening it, processing its sources, and finishing its outputs."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from retina.data.inventory import PREDICTIONS_FILE_NAME
from retina.data.media.frames import Frame, read_frames
from retina.data.media.sources import Source
from retina.data.media.streams import StreamItem
from retina.inference.detector import Detector
from retina.inference.selection import Selector
from retina.inference.writers import job
from retina.inference.writers.journal import read_journal
from retina.inference.writers.output_selection import OutputSelection, list_sources_below
from retina.inference.writers.outputs import JobOutputs, SourceItem
from retina.runtime.console import log_info, log_warning, track_progress
from retina.runtime.distributed import DistributedContext
from retina.runtime.errors import Interrupted, RunError, convert_write_errors, format_list
from retina.runtime.output_writer import OutputWriter, open_output_directory
from retina.runtime.signals import handle_stop_signals
from retina.runtime.threads import prefetch_map


@dataclass(frozen=True)
class PredictResult:
    predictions: Path
    images: int  # and frames
    detections: int
    failures: dict[str, str]  # the files that could not be read, or not wholly, each with its reason
    skipped: dict[str, str] = field(default_factory=dict)  # the directories' other entries, each with its reason
    truncated: list[str] = field(default_factory=list)  # the `file_name` of each image that reached a detection limit


@contextmanager
def open_job(
    directory: Path,
    selection: OutputSelection,
    settings: dict[str, Any],
    sources: Sequence[Source],
    resume: bool,
    overwrite: bool,
) -> Iterator[tuple[OutputWriter, job.JobProgress]]:
    """Locks `directory`, and starts or resumes its job."""
    resume = resume and os.path.exists(directory / job.JOB_FILE_NAME)
    with open_output_directory(
        directory,
        "predict",
        selection.list_names(),
        overwrite=overwrite,
        resume=resume,
        input_paths=list_sources_below(directory, sources),
    ) as writer:
        with convert_write_errors(directory):
            progress = (job.resume_job if resume else job.start_job)(writer, settings, sources)
        if resume:
            log_info(f"Resuming: {progress.is_finished.sum()} of {len(sources)} files are finished.")
        for source_index, frame_index in progress.last_frame_indices.items():
            log_info(f"{sources[source_index].name} is finished up to frame {frame_index}.")
        yield writer, progress


@dataclass
class JobRunner:
    """One process's part in a job that `open_job` has opened."""

    detector: Detector
    selector: Selector
    frame_stride: int
    outputs: JobOutputs
    progress: job.JobProgress  # at the start
    context: DistributedContext
    _stop_event: threading.Event = field(default_factory=threading.Event)

    def run(self, skipped: dict[str, str]) -> PredictResult:
        """Processes the unfinished sources, and writes the combined outputs. `skipped` is passed on to the result."""
        with handle_stop_signals(self._stop_event.set):
            write_errors = [error for error in self.context.all_gather(self._run_shard()) if error]
            return self.context.run_on_main_process(partial(self._finish_job, skipped, write_errors))

    def _run_shard(self) -> RunError | None:
        """Processes this rank's shard of the sources, and returns the write error that stopped it, if any."""
        outputs = self.outputs
        source_indices = np.flatnonzero(~self.progress.is_finished)[self.context.rank :: self.context.world_size]

        def describe_item(item: SourceItem) -> StreamItem:
            return StreamItem(outputs.sources[item.source_index].path, item.frame)

        # Decoding, detection and drawing overlap.
        outcomes = self.detector.detect_frames(self._iterate_items(source_indices), describe_item, self.selector)
        finished_items = prefetch_map(
            lambda outcome: outputs.write_frame_files(*outcome), outcomes, self.detector.thread_count
        )
        finished_count = 0
        try:
            # Closing waits for the threads, which after an error would write into the reserved space or past the lock.
            with (
                closing(finished_items),
                convert_write_errors(outputs.writer.directory),
                track_progress("Predicting") as report_progress,
            ):
                for entry, frame, _ in outputs.record_items(finished_items, self.context.rank):
                    finished_count += entry.is_last
                    fraction_read = frame.fraction_read if frame and not entry.is_last else 0
                    name = entry.prediction.file_name if entry.prediction else ""
                    report_progress((finished_count + fraction_read) / len(source_indices), name)
        except RunError as error:
            job.request_stop(outputs.writer)
            return error
        return None

    def _iterate_items(self, source_indices: np.ndarray) -> Iterator[SourceItem]:
        """The frames that remain to be processed, until a stop is requested."""
        intensity_mapping = self.detector.spec.preprocessing.intensity_mapping
        for source_index in map(int, source_indices):
            first_frame_index = self.outputs.get_first_frame_index(source_index, self.progress)
            frames = read_frames(self.outputs.sources[source_index], intensity_mapping, self.frame_stride)
            for frame, next_frame in pairwise(chain(frames, [None])):
                if self._should_stop():
                    return
                assert frame is not None
                if not isinstance(frame, Frame) or (frame.frame_index or 0) >= first_frame_index:
                    yield SourceItem(source_index, frame, is_last=next_frame is None)

    def _should_stop(self) -> bool:
        if self._stop_event.is_set():
            job.request_stop(self.outputs.writer)
            return True
        return job.is_stop_requested(self.outputs.writer)

    def _finish_job(self, skipped: dict[str, str], write_errors: Sequence[RunError]) -> PredictResult:
        """Writes the combined outputs, also those of a stopped job, which then raises its cause."""
        outputs = self.outputs
        directory = outputs.writer.directory
        progress = job.read_progress(outputs.writer, len(outputs.sources))
        is_complete = bool(progress.is_finished.all())
        with convert_write_errors(directory):
            outputs.write_combined_files(self.selector.thresholds, self.selector.describe_controls(), is_complete)
            if not write_errors:
                outputs.write_unfinished_videos(progress)
        result = _summarize_journal(outputs, skipped)
        if result.truncated:
            self._warn_of_truncation(result.truncated)
        if is_complete:
            return result
        status = f"{result.predictions} holds the {result.images} finished images. Continue with --resume."
        if write_errors:
            raise RunError(f"{write_errors[0]} {status}")
        if self._stop_event.is_set() or job.is_stop_requested(outputs.writer):
            raise Interrupted(f"stopped by a signal. {status}")
        raise RunError(f"{directory}: lacks some processes' results. All machines must share it. {status}")

    def _warn_of_truncation(self, file_names: list[str]) -> None:
        advice = "Raise the threshold, use --tile, or use the .safetensors file in place of an exported one."
        if self.selector.max_detections:
            advice = f"--max-detections is {self.selector.max_detections}."
        log_warning(
            f"{len(file_names)} images reached the limit on detections, so their counts may be too low. {advice} "
            f"They have `detections_truncated` in {PREDICTIONS_FILE_NAME}:{format_list(file_names, 100)}"
        )


def _summarize_journal(outputs: JobOutputs, skipped: dict[str, str]) -> PredictResult:
    image_count = 0
    detection_count = 0
    failures = {}
    truncated_names = []
    for entry in read_journal(job.get_progress_directory(outputs.writer)):
        if entry.failure:
            failures[outputs.sources[entry.source_index].path] = entry.failure
        if entry.prediction:
            image_count += 1
            detection_count += len(entry.prediction.detections)
            if entry.prediction.detections.truncated:
                truncated_names.append(entry.prediction.file_name)
    predictions_path = outputs.writer.directory / PREDICTIONS_FILE_NAME
    return PredictResult(predictions_path, image_count, detection_count, failures, skipped, truncated_names)
