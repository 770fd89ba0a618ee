"""An annotated video, written in independent segments so that a stopped job repeats at most one."""

import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

from retina.data.media.frames import Frame
from retina.data.media.video_writer import concatenate_videos, open_video_writer, read_frame_size
from retina.inference.writers.job import get_progress_directory
from retina.runtime.output_writer import OutputWriter

SEGMENT_FRAME_COUNT = 100
_SEGMENT_SUFFIX = ".nut"  # a container that keeps timestamps exactly


def get_segment_start(frame_index: int) -> int:
    return frame_index - frame_index % SEGMENT_FRAME_COUNT


class AnnotatedVideo:
    """Each segment holds a fixed range of frame indices, so the result doesn't depend on where the job was stopped."""

    def __init__(self, writer: OutputWriter, source_index: int, output_name: str) -> None:
        self._writer = writer
        self._output_name = output_name
        self._directory = get_progress_directory(writer) / f"video-{source_index}"
        self._partial_path = self._directory / f"partial{_SEGMENT_SUFFIX}"
        self._open_segment = ExitStack()
        self._segment_start: int | None = None
        self._write_frame: Callable[[np.ndarray, float], None]
        self._encoder_thread: ThreadPoolExecutor
        self._pending_frame: Future[None] | None = None
        first_segments = self._list_segments()[:1]
        self._frame_size = read_frame_size(first_segments[0]) if first_segments else None

    def append_frame(self, image: np.ndarray, frame: Frame) -> None:
        """Appends the RGB uint8 `image` at the time of `frame`. When it returns, all earlier segments are complete."""
        assert frame.frame_index is not None and frame.seconds is not None and frame.frame_rate is not None
        if get_segment_start(frame.frame_index) != self._segment_start:
            self.close_segment()
            self._directory.mkdir(exist_ok=True)
            self._frame_size = self._frame_size or (image.shape[0], image.shape[1])
            video_writer = open_video_writer(self._partial_path, frame.frame_rate, self._frame_size)
            self._write_frame = self._open_segment.enter_context(video_writer)
            self._encoder_thread = self._open_segment.enter_context(ThreadPoolExecutor(1))
            self._segment_start = get_segment_start(frame.frame_index)
        self._wait_for_encoder()
        self._pending_frame = self._encoder_thread.submit(self._write_frame, image, frame.seconds)

    def close_segment(self) -> None:
        segment_start = self._segment_start
        if segment_start is not None:
            self._wait_for_encoder()
            self._segment_start = None
            self._open_segment.close()
            self._partial_path.replace(self._directory / f"segment-{segment_start:012}{_SEGMENT_SUFFIX}")

    def discard_segment(self) -> None:
        """Abandons the open segment, if any, after an error."""
        self._segment_start = None
        with suppress(OSError):
            self._open_segment.close()

    def write_output(self) -> None:
        """Joins the segments that exist, if any, into the output file."""
        self.close_segment()
        segment_paths = self._list_segments()
        if segment_paths:
            with self._writer.create_path(self._output_name, "visualization") as path:
                concatenate_videos(segment_paths, path)

    def remove_segments(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)

    def _wait_for_encoder(self) -> None:
        """One frame is encoded while the model works on the next. This raises its error, if any."""
        if self._pending_frame:
            self._pending_frame.result()

    def _list_segments(self) -> list[Path]:
        return sorted(self._directory.glob(f"segment-*{_SEGMENT_SUFFIX}"))
