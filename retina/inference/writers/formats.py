"""Predictions as COCO JSON, CSV tables and YOLO labels. Each is streamed, so memory doesn't grow with them."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from retina.inference.writers.names import get_frame_name
from retina.structures.detections import Detections, to_coco_columns
from retina.structures.image_sizes import ImageSize
from retina.structures.model_spec import ClassInfo

_CSV_HEADER = ("file", "xmin", "ymin", "xmax", "ymax", "class", "score", "image_width", "image_height")
_CSV_FRAME_HEADER = ("frame", "seconds")
# Apostrophes that already precede a formula are escaped too, so that a reader can always remove exactly one.
_FORMULA_PATTERN = re.compile(r"'*[=+\-@\t\r]")


class Prediction(NamedTuple):
    """The detections of one image or frame."""

    source_name: str
    frame_index: int | None
    seconds: float | None
    image_size: ImageSize
    detections: Detections

    @property
    def file_name(self) -> str:
        return get_frame_name(self.source_name, self.frame_index)


def write_coco(
    file: BinaryIO,
    read_predictions: Callable[[], Iterable[Prediction]],
    classes: Sequence[ClassInfo],
    info: dict[str, Any],
) -> None:
    """Writes a COCO dataset with a `score` on each annotation. Each call of `read_predictions` starts a new pass."""
    file.write(b'{"info": ' + json.dumps(info).encode())
    _write_json_member(file, "annotations", _iterate_coco_annotations(read_predictions(), classes))
    _write_json_member(file, "images", _iterate_coco_images(read_predictions()))
    _write_json_member(file, "categories", ({"id": category.id, "name": category.name} for category in classes))
    file.write(b"}\n")


def write_csv(file: BinaryIO, predictions: Iterable[Prediction], classes: Sequence[ClassInfo]) -> None:
    """Writes a row for each detection, and a row without a box for each image that has none."""
    class_names = [_escape_formula(category.name) for category in classes]
    with _open_csv_writer(file, "utf-8-sig") as csv_writer:  # spreadsheets recognize UTF-8 by its byte order mark
        csv_writer.writerow(_CSV_HEADER + _CSV_FRAME_HEADER)
        for prediction in predictions:
            detections = prediction.detections
            boxes = detections.boxes.astype(float).round(2).tolist()
            scores = detections.scores.astype(float).round(4).tolist()
            detection_cells = [
                [*box, class_names[label], score]
                for box, label, score in zip(boxes, detections.labels, scores, strict=True)
            ]
            height, width = prediction.image_size
            file_cell = _escape_formula(prediction.file_name)
            for cells in detection_cells or [[None] * 6]:
                csv_writer.writerow([file_cell, *cells, width, height, prediction.frame_index, prediction.seconds])


def write_counts(file: BinaryIO, predictions: Iterable[Prediction], classes: Sequence[ClassInfo]) -> None:
    """Writes a row for each image or frame, with the number of its detections of each class."""
    with _open_csv_writer(file, "utf-8") as csv_writer:
        csv_writer.writerow(["file", "frame", *(_escape_formula(category.name) for category in classes)])
        for prediction in predictions:
            counts = np.bincount(prediction.detections.labels, minlength=len(classes)).tolist()
            csv_writer.writerow([_escape_formula(prediction.source_name), prediction.frame_index, *counts])


def write_yolo(file: BinaryIO, prediction: Prediction) -> None:
    """Writes a row for each detection: the class index, and the center and size as fractions of the image."""
    boxes = prediction.detections.boxes / np.tile(prediction.image_size[::-1], 2)
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2
    sizes = boxes[:, 2:] - boxes[:, :2]
    for label, (x, y), (width, height) in zip(prediction.detections.labels, centers, sizes, strict=True):
        file.write(f"{label} {x:.7f} {y:.7f} {width:.7f} {height:.7f}\n".encode())


def write_json_array(file: BinaryIO, entries: Iterable[dict[str, Any]]) -> None:
    """Writes each entry on a line of its own."""
    file.write(b"[")
    separator = b"\n"
    for entry in entries:
        file.write(separator + json.dumps(entry).encode())
        separator = b",\n"
    file.write(b"]")


def _iterate_coco_annotations(
    predictions: Iterable[Prediction], classes: Sequence[ClassInfo]
) -> Iterator[dict[str, Any]]:
    annotation_id = 0
    for image_id, prediction in enumerate(predictions, 1):
        boxes, scores = to_coco_columns(prediction.detections)
        for label, box, score in zip(prediction.detections.labels, boxes.tolist(), scores.tolist(), strict=True):
            annotation_id += 1
            yield {
                "id": annotation_id,
                "image_id": image_id,
                "category_id": classes[label].id,
                "bbox": box,
                "area": round(box[2] * box[3], 3),
                "iscrowd": 0,
                "segmentation": [],
                "score": score,
            }


def _iterate_coco_images(predictions: Iterable[Prediction]) -> Iterator[dict[str, Any]]:
    for image_id, prediction in enumerate(predictions, 1):
        height, width = prediction.image_size
        entry: dict[str, Any] = {"id": image_id, "file_name": prediction.file_name, "width": width, "height": height}
        if prediction.frame_index is not None:
            entry.update(video=prediction.source_name, frame=prediction.frame_index, seconds=prediction.seconds)
        if prediction.detections.truncated:
            entry["detections_truncated"] = True
        yield entry


def _write_json_member(file: BinaryIO, key: str, entries: Iterable[dict[str, Any]]) -> None:
    file.write(f',\n"{key}": '.encode())
    write_json_array(file, entries)


@contextmanager
def _open_csv_writer(file: BinaryIO, encoding: str) -> Iterator[Any]:
    with io.TextIOWrapper(file, encoding, errors="backslashreplace", newline="") as text_file:
        yield csv.writer(text_file)


def _escape_formula(cell: str) -> str:
    """A leading apostrophe keeps a spreadsheet from evaluating `cell`."""
    return f"'{cell}" if _FORMULA_PATTERN.match(cell) else cell
