"""Pre-labels: what a YOLO dataset, CVAT and Label Studio each need, and the images that they refer to."""

import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from html import escape
from typing import Any
from urllib.parse import quote

import numpy as np
import yaml
from PIL import Image

from retina.data.media.images import read_image_header
from retina.data.media.sources import Source
from retina.inference.writers import names
from retina.inference.writers.formats import Prediction, write_coco, write_json_array
from retina.runtime.output_writer import OutputWriter
from retina.structures.detections import Detections
from retina.structures.model_spec import ClassInfo

YOLO_CLASSES_NAME = "classes.txt"
YOLO_CONFIG_NAME = "data.yaml"
CVAT_ANNOTATIONS_NAME = "cvat.json"
CVAT_LABELS_NAME = "cvat-labels.json"
LABEL_STUDIO_TASKS_NAME = "label-studio.json"
LABEL_STUDIO_CONFIG_NAME = "label-studio.xml"

_JPEG_QUALITY = 95
_YOLO_CONFIG_HEADER = "# Pre-labels. YOLO requires `val`: before you train, point it at images that are held out.\n"
_LABEL_STUDIO_URL_PREFIX = "/data/local-files/?d="  # followed by a path below LOCAL_FILES_DOCUMENT_ROOT


def write_image(writer: OutputWriter, source: Source, detections: Detections) -> None:
    """Copies an image file that labeling tools show as the model saw it. Any other image or frame is encoded."""
    name = names.get_portable_name(names.get_frame_name(source.name, detections.frame_index))
    with writer.create_path(f"{names.IMAGE_DIRECTORY}/{name}", "predictions", durable=False) as path:
        if detections.frame_index is None and name == source.name and _is_portable(source.path):
            shutil.copyfile(source.path, path)
        else:
            Image.fromarray(detections.image).save(path, quality=_JPEG_QUALITY, compress_level=1)


def refer_to_written_image(prediction: Prediction) -> Prediction:
    """Returns `prediction` with the `file_name` under which `write_image` wrote its image."""
    if prediction.frame_index is not None:
        return prediction
    return prediction._replace(source_name=names.get_portable_name(prediction.source_name))


def write_yolo_class_lists(writer: OutputWriter, class_names: Sequence[str]) -> None:
    """Writes `classes.txt`, and `data.yaml` if it is among the job's outputs."""
    writer.write_bytes(YOLO_CLASSES_NAME, "".join(f"{name}\n" for name in class_names).encode(), "predictions")
    if YOLO_CONFIG_NAME in writer.output_names:
        # With no `path`, the directories are relative to this file.
        config = {"train": names.IMAGE_DIRECTORY, "val": names.IMAGE_DIRECTORY, "names": dict(enumerate(class_names))}
        text = _YOLO_CONFIG_HEADER + yaml.safe_dump(config, allow_unicode=True, sort_keys=False)
        writer.write_bytes(YOLO_CONFIG_NAME, text.encode())


def write_cvat(
    writer: OutputWriter, read_predictions: Callable[[], Iterable[Prediction]], classes: Sequence[ClassInfo]
) -> None:
    """Writes annotations for CVAT's COCO 1.0 importer, and the label list of the task."""
    # The importer takes the category id 0 for "no label", and refuses ids that are not integers.
    numbered_classes = [replace(class_info, id=number) for number, class_info in enumerate(classes, 1)]
    with writer.open(CVAT_ANNOTATIONS_NAME) as file:
        write_coco(file, read_predictions, numbered_classes, {})
    labels = [{"name": class_info.name, "type": "rectangle", "attributes": []} for class_info in classes]
    writer.write_json(CVAT_LABELS_NAME, labels, indent=2)


def write_label_studio(writer: OutputWriter, predictions: Iterable[Prediction], class_names: Sequence[str]) -> None:
    """Writes a task with a prediction for each image, and the project's labeling configuration."""
    with writer.open(LABEL_STUDIO_TASKS_NAME) as file:
        write_json_array(file, (_build_label_studio_task(prediction, class_names) for prediction in predictions))
    lines = [
        "<View>",
        '  <Image name="image" value="$image"/>',
        '  <RectangleLabels name="label" toName="image">',
        *(f'    <Label value="{escape(name)}"/>' for name in class_names),
        "  </RectangleLabels>",
        "</View>\n",
    ]
    writer.write_bytes(LABEL_STUDIO_CONFIG_NAME, "\n".join(lines).encode())


def _is_portable(path: str) -> bool:
    """The tools clip samples of more than 8 bits, and agree on the EXIF orientation only for JPEG files."""
    header = read_image_header(path)
    return not header.is_high_bit_depth and (header.orientation == 1 or path.lower().endswith((".jpg", ".jpeg")))


def _build_label_studio_task(prediction: Prediction, class_names: Sequence[str]) -> dict[str, Any]:
    detections = prediction.detections
    height, width = prediction.image_size
    percent_boxes = 100 * detections.boxes.astype(float) / (width, height, width, height)
    percent_boxes[:, 2:] -= percent_boxes[:, :2]
    scores = detections.scores.astype(float).round(4).tolist()
    regions = [
        {
            "id": f"box{index}",
            "type": "rectanglelabels",
            "from_name": "label",
            "to_name": "image",
            "original_width": width,
            "original_height": height,
            "image_rotation": 0,
            "score": scores[index],
            "value": {
                **dict(zip(("x", "y", "width", "height"), box, strict=True)),
                "rotation": 0,
                "rectanglelabels": [class_names[detections.labels[index]]],
            },
        }
        for index, box in enumerate(percent_boxes.round(5).tolist())
    ]
    path = f"{names.IMAGE_DIRECTORY}/{prediction.file_name}"
    mean_score = round(float(np.mean(scores or [0])), 4)
    return {
        "data": {"image": _LABEL_STUDIO_URL_PREFIX + quote(os.fsencode(path))},
        "predictions": [{"model_version": "retina", "score": mean_score, "result": regions}],
    }
