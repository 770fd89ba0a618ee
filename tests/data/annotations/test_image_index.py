import pytest

from retina import InputError
from retina.data.annotations.checks import require_images
from retina.data.annotations.discovery import read_dataset, read_splits
from tests.data.annotations.export_writers import CAT, DOG, FORMAT_WRITERS, write_coco, write_images
from tests.helpers import write_file


def test_names_from_other_machines_are_resolved(tmp_path):
    paths = write_images(tmp_path, "images/a.png", "images/b.JPG", "other/c d.jpg")
    names = ["images\\a.png", "C:\\Users\\me\\set\\images\\b.jpg", "/data/upload/c%20d.jpg"]
    dataset = read_dataset(write_coco(tmp_path / "annotations", dict.fromkeys(names, [CAT])))
    assert dataset.paths.tolist() == list(map(str, paths))


def test_ambiguous_and_missing_images_are_named_together(tmp_path):
    write_images(tmp_path, "day/a.jpg", "night/a.jpg", "night/b.jpg", "masks/c.png")
    dataset = read_dataset(write_coco(tmp_path, dict.fromkeys(["a.jpg", "day/b.jpg", "c.jpg"], [CAT])))
    with pytest.raises(InputError, match=r"(?s)3 of 3.*a\.jpg.*day/b\.jpg.*c\.jpg"):
        require_images(dataset)


def test_each_split_finds_its_images_in_coco_layout(tmp_path):
    for split in ("train", "val"):
        write_images(tmp_path, f"{split}2017/a.jpg")
        write_coco(tmp_path / "annotations", {"a.jpg": [CAT]}, f"instances_{split}2017.json")
    write_coco(tmp_path / "annotations", {"a.jpg": [DOG]}, "person_keypoints_val2017.json")
    write_file(tmp_path / "annotations/captions_val2017.json", {"images": [], "annotations": [{"caption": "a cat"}]})
    paths = {split: dataset.paths.tolist() for split, dataset in read_splits(tmp_path).items()}
    assert paths == {split: [str(tmp_path / f"{split}2017/a.jpg")] for split in ("train", "val")}


@pytest.mark.parametrize("format_name", FORMAT_WRITERS)
def test_namesake_in_other_directory_never_replaces_missing_image(tmp_path, format_name):
    write_images(tmp_path, "JPEGImages/a.jpg")
    for directory in ("AnnotationsVisualization", "overlays"):
        write_images(tmp_path / directory, "a.jpg", "b.jpg")
    FORMAT_WRITERS[format_name](tmp_path / "Annotations", {"a.jpg": [CAT], "b.jpg": [DOG]})
    dataset = read_dataset(tmp_path)
    assert sorted(dataset.paths[dataset.count_boxes_by_image() > 0]) == ["", str(tmp_path / "JPEGImages/a.jpg")]
    assert not any("Visualization" in path for path in dataset.paths.tolist())


@pytest.mark.parametrize("format_name", FORMAT_WRITERS)
def test_output_without_manifest_is_never_joined_to_visualizations(tmp_path, format_name):
    write_images(tmp_path, "out/pictures/a.jpg", "photos/a.jpg")
    write_coco(tmp_path / "out", {"a.jpg": [CAT]}, "predictions.json", score=0.9)
    path = FORMAT_WRITERS[format_name](tmp_path / "out", {"a.jpg": [CAT]})
    for source in (path, tmp_path / "out/predictions.json"):
        assert read_dataset(source).paths.tolist() == [""]
        assert read_dataset(source, tmp_path / "out/pictures").paths.tolist() == [""]
        assert read_dataset(source, tmp_path / "photos").paths.tolist() == [str(tmp_path / "photos/a.jpg")]
