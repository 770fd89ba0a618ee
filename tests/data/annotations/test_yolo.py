import shutil

import pytest

from retina import InputError
from retina.data.annotations.checks import require_images
from retina.data.annotations.discovery import read_dataset, read_splits
from tests.data.annotations.export_writers import (
    CAT,
    CLASS_NAMES,
    DOG,
    list_boxes,
    write_darknet,
    write_data_config,
    write_images,
    write_yolo_labels,
)
from tests.helpers import write_file


def count_images_and_boxes(path, images=None):
    splits = read_splits(path, images)
    require_images(*splits.values())
    return {split: (len(dataset), len(dataset.boxes)) for split, dataset in splits.items()}


def test_darknet_polygons_backgrounds_and_index_names(tmp_path):
    write_images(tmp_path, "a.jpg", "b.jpg", "c.jpg", "negatives/a.jpg", "other/d.jpg", "masks/a.png")
    write_file(tmp_path / "a.txt", "3 0.25 0.5 0.5 0.25 0.75 0.75")
    write_file(tmp_path / "b.txt", "")
    dataset = read_dataset(tmp_path)
    assert dataset.file_names.tolist() == ["a.jpg", "b.jpg", "c.jpg", "negatives/a.jpg", "other/d.jpg"]
    assert list_boxes(dataset) == [("a.jpg", "3", 16, 12, 48, 36)]
    write_file(tmp_path / "cfg/obj.names", "cat")
    with pytest.raises(InputError, match="a.txt, line 1: the class 3"):
        read_dataset(tmp_path)


@pytest.mark.parametrize("source", ["", "data.yaml", "labels"])
def test_label_files_are_claimed_by_content_not_name(tmp_path, source):
    names = ["license_plate_1.jpg", "readme.jpg", "test.jpg", "train.jpg", "classes.jpg", "labels.jpg"]
    write_images(tmp_path / "images", *names)
    write_yolo_labels(tmp_path / "labels", dict.fromkeys(names, [CAT]))
    write_file(tmp_path / "labels/LICENSE.txt", "MIT")
    write_data_config(tmp_path / "data.yaml", "train: images")
    dataset = read_dataset(tmp_path / source)
    assert (len(dataset), list_boxes(dataset)) == (6, [(name, *CAT) for name in sorted(names)])


@pytest.mark.parametrize(("keypoint_count", "dimension"), [(4, 2), (4, 3), (3, 3)])
def test_keypoints_after_box_are_ignored(tmp_path, keypoint_count, dimension):
    write_images(tmp_path, "images/a.jpg")
    keypoints = (" 0.2 0.3 2" if dimension == 3 else " 0.2 0.3") * keypoint_count
    write_yolo_labels(tmp_path / "labels", {"a.jpg": [CAT]}, row_suffix=keypoints)
    write_data_config(tmp_path / "data.yaml", f"train: images\nkpt_shape: [{keypoint_count}, {dimension}]")
    for source in ("", "labels"):
        assert list_boxes(read_dataset(tmp_path / source)) == [("a.jpg", *CAT)]
    if dimension == 3:
        with pytest.raises(InputError, match="kpt_shape"):
            read_dataset(write_data_config(tmp_path / "data.yaml", "train: images"))


def test_each_directory_uses_its_class_list(tmp_path):
    for directory, class_names in (("day1", ["cat", "dog"]), ("day2", ["dog", "cat"])):
        write_images(tmp_path / directory, "a.jpg")
        write_darknet(tmp_path / directory, {"a.jpg": [CAT]}, class_names)
    assert list_boxes(read_dataset(tmp_path)) == [("a.jpg", *CAT)] * 2


@pytest.mark.parametrize(
    ("image_directory", "label_directory", "sources"),
    [
        ("test/images", "test/labels", ["test", "test/images", "test/labels"]),
        ("data/test/images", "data/test/labels", ["data/test"]),
        ("images/test", "labels/test", ["images/test", "labels/test"]),
    ],
)
def test_directory_inside_export_gets_its_class_names(tmp_path, image_directory, label_directory, sources):
    write_images(tmp_path / image_directory, "a.jpg")
    write_yolo_labels(tmp_path / label_directory, {"a.jpg": [DOG]})
    write_data_config(tmp_path / "data.yaml", f"test: ../{image_directory}")
    for source in sources:
        dataset = read_dataset(tmp_path / source)
        assert (dataset.class_names, list_boxes(dataset)) == (CLASS_NAMES, [("a.jpg", *DOG)])


@pytest.mark.parametrize("source", ["", "data.yaml"])
def test_misnamed_label_directory_is_refused(tmp_path, source):
    for batch, label_directory in (("a", "labels"), ("b", "label")):
        write_images(tmp_path / batch, "images/0.jpg")
        write_yolo_labels(tmp_path / batch / label_directory, {"0.jpg": [CAT]})
    write_data_config(tmp_path / "data.yaml", "train: [a/images, b/images]")
    with pytest.raises(InputError, match="b/label/"):
        read_dataset(tmp_path / source)
    shutil.rmtree(tmp_path / "b/label")
    assert count_images_and_boxes(tmp_path / source) == {"train": (2, 1)}


def test_misnamed_label_subdirectory_is_refused(tmp_path):
    write_images(tmp_path / "images", "train/day/0.jpg", "train/night/0.jpg", "test/0.jpg")
    for directory in ("train/day", "train/nihgt", "test"):
        write_yolo_labels(tmp_path / "labels" / directory, {"0.jpg": [CAT]})
    path = write_data_config(tmp_path / "data.yaml", "train: images/train")
    with pytest.raises(InputError, match="nihgt"):
        require_images(read_dataset(path))
    shutil.rmtree(tmp_path / "labels/train/nihgt")
    assert count_images_and_boxes(path) == {"train": (2, 1)}


def test_label_file_beside_its_image_is_read_with_labels_directory(tmp_path):
    write_images(tmp_path / "images", "a.jpg", "b.jpg")
    write_yolo_labels(tmp_path / "labels", {"a.jpg": [CAT]})
    write_yolo_labels(tmp_path / "images", {"b.jpg": [DOG]})
    assert count_images_and_boxes(write_data_config(tmp_path / "data.yaml", "train: images")) == {"train": (2, 2)}


def test_external_image_directory_is_divided_by_labels(tmp_path):
    write_images(tmp_path / "photos", "0.jpg", "1.jpg", "2.jpg")
    write_yolo_labels(tmp_path / "set/labels/train", {"0.jpg": [CAT], "1.jpg": [CAT]})
    write_yolo_labels(tmp_path / "set/labels/val", {"2.jpg": [DOG]})
    path = write_data_config(tmp_path / "set/data.yaml", "train: images/train\nval: images/val")
    assert count_images_and_boxes(path, tmp_path / "photos") == {"train": (2, 2), "val": (1, 1)}


@pytest.mark.parametrize(("list_directory", "line_prefix"), [("data", "./"), ("code", "../data/")])
def test_image_lists_outside_config_directory(tmp_path, list_directory, line_prefix):
    write_images(tmp_path / "data/images", "0.jpg", "1.jpg", "2.jpg")
    write_yolo_labels(tmp_path / "data/labels", {"0.jpg": [CAT], "2.jpg": [DOG]})
    for split, indices in (("train", [1, 0]), ("val", [2])):
        lines = [f"{line_prefix}images/{index}.jpg\n" for index in indices]
        write_file(tmp_path / list_directory / f"{split}.txt", "".join(lines))
    path = write_data_config(tmp_path / "code/parts.yaml", f"path: ../{list_directory}\ntrain: train.txt\nval: val.txt")
    assert count_images_and_boxes(path) == {"train": (2, 1), "val": (1, 1)}


@pytest.mark.parametrize(
    ("text", "message"),
    [("class x y w h\n0 0.5 0.5 0.2 0.2", "must be a number"), ("0 30 20 9 9", "pixels"), ("0 0.5 0.5", "expected")],
)
def test_malformed_label_file_is_refused_not_background(tmp_path, text, message):
    write_images(tmp_path, "a.jpg", "b.jpg")
    write_darknet(tmp_path, {"a.jpg": [CAT]})
    write_file(tmp_path / "b.txt", text)
    with pytest.raises(InputError, match=f"b.txt, line 1: .*{message}"):
        read_dataset(tmp_path)
