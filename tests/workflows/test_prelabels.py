"""The expectations follow the importers: Datumaro's for CVAT, `label-studio-sdk`'s, and ultralytics' dataset loader."""

import json
import shutil
from dataclasses import replace
from urllib.parse import parse_qs, urlsplit
from xml.etree import ElementTree

import numpy as np
import pytest
import tifffile
import yaml
from PIL import Image

import retina
from retina.data.annotations.discovery import read_dataset
from tests.helpers import write_noise_image

CLASS_NAMES = ["no", "010", 'a<b & "c"']
IMAGE_NAMES = ["a #1.jpg", *(f"clip.mp4/frame_{index:06}.jpg" for index in (0, 2)), "thermal.png"]


@pytest.fixture(scope="module")
def prelabels(trained, shapes, tmp_path_factory):
    """The output directory for an image, a video and a 16-bit TIFF, of a model with the category ids 0, "x" and 9."""
    pytest.importorskip("av")
    from tests.data.media.videos import write_video

    directory = tmp_path_factory.mktemp("prelabels")
    write_video(directory / "sources/clip.mp4", frame_count=3)
    shutil.copy(shapes / "val/0001.jpg", directory / "sources/a #1.jpg")
    tifffile.imwrite(directory / "sources/thermal.tif", np.asarray(Image.open(shapes / "val/0002.jpg"), np.uint16))
    detector = retina.load(trained.model, "cpu")
    spec = detector.spec
    classes = [
        replace(entry, name=name, id=class_id)
        for entry, name, class_id in zip(spec.classes, CLASS_NAMES, (0, "x", 9), strict=True)
    ]
    detector.model.spec = replace(spec, classes=tuple(classes), overlapping_classes=None)
    detector.save(directory / "model.safetensors")
    options = {"threshold": 0.05, "frame_stride": 2, "yolo": True, "cvat": True, "label_studio": True}
    retina.predict(directory / "model.safetensors", directory / "sources", out=directory / "out", **options)
    return directory / "out"


@pytest.fixture
def expected_boxes(prelabels):
    """The image index, class name and xywh box of each detection."""
    content = json.loads((prelabels / "predictions.json").read_text())
    names_by_id = {category["id"]: category["name"] for category in content["categories"]}
    assert list(names_by_id) == [0, "x", 9] and content["annotations"]
    return [
        (entry["image_id"] - 1, names_by_id[entry["category_id"]], pytest.approx(entry["bbox"], abs=0.01))
        for entry in content["annotations"]
    ]


def test_images_are_copied_or_encoded_without_boxes(prelabels):
    directory = prelabels / "images"
    assert sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*.*g")) == IMAGE_NAMES
    assert (directory / "a #1.jpg").read_bytes() == (prelabels.parent / "sources/a #1.jpg").read_bytes()
    assert np.asarray(Image.open(directory / "thermal.png")).max() == 255


def test_cvat_file_has_positive_integer_ids(prelabels, expected_boxes):
    content = json.loads((prelabels / "cvat.json").read_text())
    assert content["categories"] == [{"id": number, "name": name} for number, name in enumerate(CLASS_NAMES, 1)]
    assert [image["file_name"] for image in content["images"]] == IMAGE_NAMES
    assert [
        (entry["image_id"] - 1, CLASS_NAMES[entry["category_id"] - 1], entry["bbox"])
        for entry in content["annotations"]
    ] == expected_boxes
    assert [label["name"] for label in json.loads((prelabels / "cvat-labels.json").read_text())] == CLASS_NAMES


def test_label_studio_tasks_match_their_config(prelabels, expected_boxes):
    control = ElementTree.parse(prelabels / "label-studio.xml").find("RectangleLabels")
    assert [label.get("value") for label in control] == CLASS_NAMES
    boxes = []
    for index, task in enumerate(json.loads((prelabels / "label-studio.json").read_text())):
        [name] = parse_qs(urlsplit(task["data"]["image"]).query)["d"]
        scale = np.tile(Image.open(prelabels / name).size, 2) / 100
        for region in task["predictions"][0]["result"]:
            assert (region["from_name"], region["to_name"]) == (control.get("name"), control.get("toName"))
            box = scale * [region["value"][key] for key in ("x", "y", "width", "height")]
            boxes.append((index, *region["value"]["rectanglelabels"], box.tolist()))
    assert boxes == expected_boxes


def test_yolo_dataset_has_label_file_beside_each_image(prelabels):
    config = yaml.safe_load((prelabels / "data.yaml").read_text())
    assert config == {"train": "images", "val": "images", "names": dict(enumerate(CLASS_NAMES))}
    assert all((prelabels / "labels" / name).with_suffix(".txt").is_file() for name in IMAGE_NAMES)


@pytest.mark.parametrize("name", ["", "predictions.json", "labels", "data.yaml", "cvat.json"])
def test_prelabels_with_frames_read_back(prelabels, expected_boxes, name):
    dataset = read_dataset(prelabels / name)
    assert sorted(dataset.paths.tolist()) == [str(prelabels / "images" / name) for name in IMAGE_NAMES]
    assert len(dataset.boxes) == len(expected_boxes)


def test_copied_images_are_not_predicted_again(trained, tmp_path):
    write_noise_image(tmp_path / "a.jpg")
    for _ in range(2):
        result = retina.predict(trained.model, tmp_path, out=tmp_path / "out", yolo=True)
    assert result.images == 1
    assert set(result.skipped.values()) == {"an earlier output of retina"}


def test_yolo_labels_are_written_beside_users_images(trained, tmp_path):
    path = write_noise_image(tmp_path / "images/a.jpg")
    retina.predict(trained.model, path.parent, out=tmp_path, yolo=True)
    assert (tmp_path / "labels/a.txt").exists()
    with pytest.raises(retina.InputError, match="lies where images/ is written"):
        retina.predict(trained.model, path.parent, out=tmp_path, cvat=True, overwrite=True)
