"""Writes the same annotations in every format. Images are 64 by 48 pixels; boxes are (class name, x1, y1, x2, y2)."""

import csv
import io
import json
from functools import cache
from pathlib import Path
from xml.sax.saxutils import escape, quoteattr

from PIL import Image

from tests.helpers import write_file

CAT = ("cat", 8, 12, 24, 36)
DOG = ("dog", 32, 6, 60, 30)
CLASS_NAMES = ("cat", "dog", "고양이 แมว", "no", "010")


@cache
def encode_image(suffix):
    buffer = io.BytesIO()
    Image.new("RGB", (64, 48), "gray").save(buffer, Image.registered_extensions()[suffix.lower()])
    return buffer.getvalue()


def write_images(directory, *names):
    return [write_file(directory / name, encode_image(Path(name).suffix)) for name in names]


def list_boxes(dataset):
    """Returns (image file name, class name, x1, y1, x2, y2) rows, independent of ids and order."""
    rows = zip(dataset.image_indices, dataset.labels, dataset.get_boxes_xyxy().round(3).tolist(), strict=True)
    return sorted((Path(dataset.paths[index]).name, dataset.class_names[label], *box) for index, label, box in rows)


def get_statuses(dataset, directory):
    return {Path(path).relative_to(directory).as_posix(): status for path, status, _ in dataset.file_records}


def build_coco_document(boxes_by_image, **annotation_fields):
    rows = [(image_id, *box) for image_id, boxes in enumerate(boxes_by_image.values()) for box in boxes]
    return {
        "images": [
            {"id": image_id, "file_name": name, "width": 64, "height": 48}
            for image_id, name in enumerate(boxes_by_image)
        ],
        "categories": [{"id": class_id, "name": name} for class_id, name in enumerate(CLASS_NAMES)],
        "annotations": [
            {"image_id": image_id, "category_id": CLASS_NAMES.index(name), "bbox": [x1, y1, x2 - x1, y2 - y1]}
            | annotation_fields
            for image_id, name, x1, y1, x2, y2 in rows
        ],
    }


def write_coco(directory, boxes_by_image, name="coco.json", **annotation_fields):
    document = build_coco_document(boxes_by_image, **annotation_fields)
    return write_file(directory / name, json.dumps(document, ensure_ascii=False, indent=1))


def write_voc(directory, boxes_by_image, extra_elements=""):
    for file_name, boxes in boxes_by_image.items():
        objects = "".join(
            f"<object><name>{name}</name>{extra_elements}<bndbox>"
            f"<xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
            for name, x1, y1, x2, y2 in boxes
        )
        content = f"<annotation><filename>{escape(file_name)}</filename>\n{objects}</annotation>"
        write_file(directory / f"{Path(file_name).stem}.xml", content)
    return directory


def write_labelme(directory, boxes_by_image):
    for file_name, boxes in boxes_by_image.items():
        shapes = [
            {"label": name, "points": [[x2, y1], [x1, y2]], "shape_type": "rectangle"} for name, x1, y1, x2, y2 in boxes
        ]
        write_file(directory / f"{Path(file_name).stem}.json", {"shapes": shapes, "imagePath": file_name})
    return directory


def write_yolo_labels(directory, boxes_by_image, class_names=CLASS_NAMES, row_suffix=""):
    for file_name, boxes in boxes_by_image.items():
        rows = [
            f"{class_names.index(name)} {(x1 + x2) / 128} {(y1 + y2) / 96} {(x2 - x1) / 64} {(y2 - y1) / 48}"
            for name, x1, y1, x2, y2 in boxes
        ]
        write_file(directory / f"{Path(file_name).stem}.txt", "".join(f"{row}{row_suffix}\n" for row in rows))
    return directory


def write_darknet(directory, boxes_by_image, class_names=CLASS_NAMES):
    write_file(directory / "classes.txt", "\n".join(class_names))
    return write_yolo_labels(directory, boxes_by_image, class_names)


def write_data_config(path, entries):
    return write_file(path, f"{entries}\nnames: [{', '.join(CLASS_NAMES)}]\n")


def write_cvat(directory, boxes_by_image):
    images = ""
    for file_name, boxes in boxes_by_image.items():
        shapes = "".join(
            f'<box label="{name}" xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"/>' for name, x1, y1, x2, y2 in boxes
        )
        images += f'<image name={quoteattr(file_name)} width="64" height="48">{shapes}</image>\n'
    return write_file(directory / "cvat.xml", f"<annotations>\n{images}</annotations>")


def write_keras_csv(directory, boxes_by_image, name="keras.csv", header=""):
    text = io.StringIO()
    for file_name, boxes in boxes_by_image.items():
        rows = [(file_name, *corners, class_name) for class_name, *corners in boxes]
        csv.writer(text, lineterminator="\n").writerows(rows or [(file_name, *[""] * 5)])
    return write_file(directory / name, header + text.getvalue())


def write_header_csv(directory, boxes_by_image, name="header.csv"):
    return write_keras_csv(directory, boxes_by_image, name, "image_path,xmin,ymin,xmax,ymax,label\n")


FORMAT_WRITERS = {
    "coco": write_coco,
    "voc": write_voc,
    "labelme": write_labelme,
    "darknet": write_darknet,
    "cvat": write_cvat,
    "keras": write_keras_csv,
    "header": write_header_csv,
}
