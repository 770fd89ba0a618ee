"""Which outputs a prediction job writes: their names, their size, and whether they fit beside the sources."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from retina.data.inventory import COUNTS_FILE_NAME, PREDICTIONS_FILE_NAME
from retina.data.media.sources import Source, SourceList
from retina.inference.writers import names, prelabels
from retina.inference.writers.formats import Prediction
from retina.inference.writers.job import JOB_FILE_NAME
from retina.runtime.errors import InputError

CSV_FILE_NAME = "predictions.csv"
_MAX_ENTRY_BYTES = 200  # of a COCO entry or a CSV row, without its names
_MAX_COUNT_BYTES = 7


@dataclass(frozen=True)
class OutputSelection:
    """The outputs besides `predictions.json` and `counts.csv`."""

    pictures: bool
    captions: bool
    csv: bool
    yolo: bool
    cvat: bool
    label_studio: bool
    images: bool = False  # the plain images and frames that go with pre-labels; set by `resolve`

    def resolve(self, directory: Path, source_list: SourceList) -> "OutputSelection":
        """Returns the selection with `images` set, or raises an `InputError` if it cannot be written to `directory`."""
        sources = source_list.sources
        needs_images = self.yolo or self.cvat or self.label_studio
        if needs_images:
            names.check_unique_stems(sources)
        # YOLO labels for the directory `images` can be written beside it.
        image_directory = os.path.realpath(directory / names.IMAGE_DIRECTORY)
        is_source_directory = image_directory == os.path.realpath(source_list.root)
        if is_source_directory and not (self.cvat or self.label_studio or any(source.is_video for source in sources)):
            needs_images = False
        for name, is_written in ((names.VISUALIZATION_DIRECTORY, self.pictures), (names.IMAGE_DIRECTORY, needs_images)):
            if is_written and (paths := list_sources_below(directory / name, sources)):
                raise InputError(f"{paths[0]}: lies where {name}/ is written. Choose another --out.")
        return replace(self, images=needs_images)

    def list_names(self) -> list[str]:
        output_names = [JOB_FILE_NAME, PREDICTIONS_FILE_NAME, COUNTS_FILE_NAME]
        if self.pictures:
            output_names.append(names.VISUALIZATION_DIRECTORY)
        if self.csv:
            output_names.append(CSV_FILE_NAME)
        if self.images:
            output_names.append(names.IMAGE_DIRECTORY)
        if self.yolo:
            output_names += [names.YOLO_DIRECTORY, prelabels.YOLO_CLASSES_NAME]
        if self.yolo and self.images:
            output_names.append(prelabels.YOLO_CONFIG_NAME)
        if self.cvat:
            output_names += [prelabels.CVAT_ANNOTATIONS_NAME, prelabels.CVAT_LABELS_NAME]
        if self.label_studio:
            output_names += [prelabels.LABEL_STUDIO_TASKS_NAME, prelabels.LABEL_STUDIO_CONFIG_NAME]
        return output_names

    def estimate_bytes(self, prediction: Prediction, class_count: int, max_class_name_bytes: int) -> int:
        """An upper bound on what `prediction` adds to the files that are written at the end of the job."""
        entry_count = len(prediction.detections) + 1
        name_bytes = len(json.dumps(prediction.file_name))
        coco_bytes = entry_count * _MAX_ENTRY_BYTES + 2 * name_bytes
        byte_count = coco_bytes + name_bytes + _MAX_COUNT_BYTES * (class_count + 2)
        if self.csv:
            byte_count += entry_count * (_MAX_ENTRY_BYTES + name_bytes + max_class_name_bytes)
        if self.cvat:
            byte_count += coco_bytes
        if self.label_studio:
            byte_count += entry_count * (2 * _MAX_ENTRY_BYTES + max_class_name_bytes) + 3 * name_bytes
        return byte_count


def list_sources_below(directory: Path, sources: Sequence[Source]) -> list[str]:
    """Returns the paths of the `sources` that lie in `directory`, also through links."""
    if not directory.is_dir():
        return []
    prefix = os.path.join(os.path.realpath(directory), "")
    return [source.path for source in sources if os.path.realpath(source.path).startswith(prefix)]
