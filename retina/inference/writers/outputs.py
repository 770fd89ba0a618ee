"""The outputs of one prediction job: those of each frame as it is finished, and the combined files at the end."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from retina.data.inventory import COUNTS_FILE_NAME, PREDICTIONS_FILE_NAME
from retina.data.media.errors import ImageError
from retina.data.media.frames import Frame
from retina.data.media.images import DecodedImage
from retina.data.media.sources import SourceList
from retina.inference.engine import Outcome
from retina.inference.writers import names, prelabels
from retina.inference.writers.annotated_video import AnnotatedVideo, get_segment_start
from retina.inference.writers.formats import Prediction, write_coco, write_counts, write_csv, write_yolo
from retina.inference.writers.job import JobProgress, get_progress_directory
from retina.inference.writers.journal import DiskReserve, JournalEntry, open_journal, read_predictions, release_reserves
from retina.inference.writers.output_selection import CSV_FILE_NAME, OutputSelection
from retina.runtime.output_writer import OutputWriter
from retina.structures.detections import Detections
from retina.structures.model_spec import ModelSpec
from retina.visualization.boxes import JPEG_QUALITY, MAX_VISUALIZATION_SIDE, draw_boxes


class SourceItem(NamedTuple):
    source_index: int
    frame: Frame | ImageError
    is_last: bool  # of its source


class FinishedItem(NamedTuple):
    entry: JournalEntry
    frame: Frame | None = None
    video_image: np.ndarray | None = None  # the annotated frame, if it belongs into a video


class JobOutputs:
    """Writes the outputs of `source_list`. Every process has one, and records its own sources."""

    def __init__(
        self,
        writer: OutputWriter,
        selection: OutputSelection,
        source_list: SourceList,
        spec: ModelSpec,
        tile_size: int | None,
    ) -> None:
        self.writer = writer
        self.sources = source_list.sources
        self._selection = selection
        self._image_root = source_list.root
        self._classes = spec.classes
        self._class_names = spec.class_names
        self._training_image_hashes = spec.training_image_hashes
        self._max_class_name_bytes = max(len(json.dumps(name)) for name in self._class_names)
        self._tile_size = tile_size
        self._directory = get_progress_directory(writer)
        self._visualization_names = names.assign_visualization_names(self.sources) if selection.pictures else []

    def get_first_frame_index(self, source_index: int, progress: JobProgress) -> int:
        """The frame at which an unfinished source continues."""
        last_frame_index = progress.last_frame_indices.get(source_index)
        if last_frame_index is None:
            return 0
        if self._has_annotated_video(source_index):
            return get_segment_start(last_frame_index)
        return last_frame_index + 1

    def write_frame_files(self, item: SourceItem, outcome: Outcome) -> FinishedItem:
        """Writes the files that hold only this frame. Safe to call from threads, in any order."""
        if isinstance(outcome, ImageError):
            return FinishedItem(JournalEntry(item.source_index, item.is_last, failure=outcome.reason))
        frame = item.frame
        assert isinstance(frame, Frame)
        decoded, detections = outcome
        source = self.sources[item.source_index]
        seconds = None if frame.seconds is None else round(frame.seconds, 4)
        prediction = Prediction(source.name, frame.frame_index, seconds, decoded.original_size, detections)
        if self._selection.yolo:
            with self.writer.open(names.get_yolo_name(prediction.file_name), "predictions", durable=False) as file:
                write_yolo(file, prediction)
        if self._selection.images:
            prelabels.write_image(self.writer, source, detections)
        video_image = None
        if self._has_annotated_video(item.source_index):
            video_image = np.asarray(self._draw_detections(decoded, detections, keep_size=True))
        elif self._selection.pictures:
            is_tiled = self._tile_size is not None and max(decoded.original_size) > self._tile_size
            source_name = self._visualization_names[item.source_index]
            name = names.get_frame_visualization_name(source, source_name, frame.frame_index)
            with self.writer.open(name, "visualization", durable=False) as file:
                self._draw_detections(decoded, detections, keep_size=is_tiled).save(file, "JPEG", quality=JPEG_QUALITY)
        return FinishedItem(JournalEntry(item.source_index, item.is_last, prediction), frame, video_image)

    def record_items(self, items: Iterable[FinishedItem], rank: int) -> Iterator[FinishedItem]:
        """Appends `items`, which are in source order, to their videos and to the journal, and then yields each."""
        reserve = DiskReserve(self._directory, rank)
        if rank == 0:
            reserve.reserve(self._estimate_initial_bytes())
        video = None
        try:
            with open_journal(self._directory, rank) as append_entry:
                for item in items:
                    entry = item.entry
                    if self._has_annotated_video(entry.source_index):
                        video = video or self._open_video(entry.source_index)
                        _append_to_video(video, item)
                    if entry.prediction:
                        reserve.reserve(self._estimate_bytes(entry.prediction))
                    # The entry comes last: whatever the journal holds is finished.
                    append_entry(entry)
                    if video and entry.is_last:
                        video.remove_segments()
                        video = None
                    yield item
            if video:
                video.close_segment()
        finally:
            if video:
                video.discard_segment()

    def write_combined_files(self, thresholds: dict[str, float], controls: dict[str, Any], is_complete: bool) -> None:
        """Writes the files that hold all predictions, from the journals of all processes."""
        release_reserves(self._directory)

        def read_originals() -> Iterator[Prediction]:
            return read_predictions(self._directory)

        def read_prelabels() -> Iterator[Prediction]:
            return map(prelabels.refer_to_written_image, read_originals())

        image_root = self._image_root
        read_annotations = read_originals
        if self._selection.images and any(prediction.frame_index is not None for prediction in read_originals()):
            image_root = self.writer.directory / names.IMAGE_DIRECTORY  # only there do frames exist as files
            read_annotations = read_prelabels
        info = {
            "generator": "retina predict",
            "image_root": _compute_relative_path(image_root, self.writer.directory),
            "thresholds": thresholds,
            "complete": is_complete,
            "training_image_hashes": self._training_image_hashes,
        }
        if controls:
            info["controls"] = controls
        with self.writer.open(PREDICTIONS_FILE_NAME, "predictions") as file:
            write_coco(file, read_annotations, self._classes, info)
        with self.writer.open(COUNTS_FILE_NAME) as file:
            write_counts(file, read_originals(), self._classes)
        if self._selection.csv:
            with self.writer.open(CSV_FILE_NAME, "predictions") as file:
                write_csv(file, read_annotations(), self._classes)
        if self._selection.yolo:
            prelabels.write_yolo_class_lists(self.writer, self._class_names)
        if self._selection.cvat:
            prelabels.write_cvat(self.writer, read_prelabels, self._classes)
        if self._selection.label_studio:
            prelabels.write_label_studio(self.writer, read_prelabels(), self._class_names)

    def write_unfinished_videos(self, progress: JobProgress) -> None:
        for source_index in filter(self._has_annotated_video, progress.last_frame_indices):
            self._open_video(source_index).write_output()

    def _has_annotated_video(self, source_index: int) -> bool:
        return self._selection.pictures and self.sources[source_index].is_video

    def _open_video(self, source_index: int) -> AnnotatedVideo:
        return AnnotatedVideo(self.writer, source_index, self._visualization_names[source_index])

    def _draw_detections(self, decoded: DecodedImage, detections: Detections, keep_size: bool) -> Image.Image:
        side = min(max(decoded.original_size), MAX_VISUALIZATION_SIDE) if keep_size else None
        return draw_boxes(
            decoded.image,
            detections.boxes,
            detections.labels,
            self._class_names,
            detections.scores,
            decoded.original_size,
            side,
            self._selection.captions,
        )

    def _estimate_bytes(self, prediction: Prediction) -> int:
        return self._selection.estimate_bytes(prediction, len(self._classes), self._max_class_name_bytes)

    def _estimate_initial_bytes(self) -> int:
        """The size of `info` and the class lists, and of the predictions that a resumed job has already."""
        class_bytes = (10 * self._max_class_name_bytes + 200) * len(self._classes)  # up to ten copies of each
        hash_bytes = len(self._training_image_hashes or "")
        return class_bytes + hash_bytes + sum(map(self._estimate_bytes, read_predictions(self._directory)))


def _append_to_video(video: AnnotatedVideo, item: FinishedItem) -> None:
    if item.frame and item.video_image is not None:
        video.append_frame(item.video_image, item.frame)
    if item.entry.is_last:
        video.write_output()


def _compute_relative_path(path: Path, start: Path) -> str:
    with suppress(ValueError):  # on another Windows drive, only the absolute path exists
        path = Path(os.path.relpath(path.resolve(), start.resolve()))
    return path.as_posix()
