import shutil

import pytest

import retina
from retina.data.annotations.discovery import read_dataset
from tests.helpers import build_coco, write_file, write_noise_image
from tests.split_helpers import BOX, add_noise, read_scenes, write_scenes, write_split_export

CORRECTED_BOX = (30, 10, 20, 20)


def test_merge_joins_classes_by_name_without_id_collisions(tmp_path):
    first = write_scenes(tmp_path / "a/boxes.json", [0, 1], categories=[(1, "cat"), (2, "dog")])
    second = write_scenes(tmp_path / "b/boxes.json", [2], categories=[(1, "dog"), (2, "bird")])
    retina.merge(first, second, first, out=tmp_path / "new/all.json")
    merged = read_dataset(tmp_path / "new/all.json")
    assert merged.ids_by_name == {"cat": 1, "dog": 2, "bird": 3}
    assert merged.paths.tolist() == [str(tmp_path / name) for name in ("a/scene0.jpg", "a/scene1.jpg", "b/scene2.jpg")]
    assert (merged.image_indices.tolist(), merged.labels.tolist()) == ([0, 1, 2], [0, 0, 1])


def test_merge_keeps_splits_and_trains_on_new_images(tmp_path):
    export = write_split_export(tmp_path / "export", train=range(6), val=[6, 7], test=[8, 9])
    new = write_scenes(tmp_path / "new/boxes.json", [6, 10, 11])
    add_noise(shutil.copy(export / "scene8.jpg", tmp_path / "new/scene11.jpg"), seed=0)
    retina.merge(export, new, out=tmp_path / "all.json")
    expected = {"train": {*range(6), 10}, "val": {6, 7}, "test": {8, 9, 11}}
    assert read_scenes(tmp_path / "all.json") == expected

    retina.split(tmp_path / "all.json", out=tmp_path / "split")
    assert read_scenes(tmp_path / "split") == expected


def test_merge_divides_new_images_by_fraction(tmp_path):
    export = write_split_export(tmp_path / "export", train=range(6), val=[6, 7])
    new = write_scenes(tmp_path / "new/boxes.json", range(10, 20))
    retina.merge(export / "train.json", export / "val.json", new, out=tmp_path / "all.json", val_fraction=0.2)
    scenes = read_scenes(tmp_path / "all.json")
    assert scenes["train"] > set(range(6))
    assert scenes["val"] > {6, 7}
    assert (len(scenes["train"]), len(scenes["val"])) == (14, 4)


def test_merge_infers_split_from_file_name_only_beside_another_split(tmp_path):
    train = write_scenes(tmp_path / "a/fish_train.json", [0])
    val = write_scenes(tmp_path / "a/fish_val.json", [1])
    new = write_scenes(tmp_path / "b/field_test_march.json", [2])
    retina.merge(train, val, new, out=tmp_path / "all.json")
    assert read_scenes(tmp_path / "all.json") == {"train": {0, 2}, "val": {1}}


def test_merge_keeps_image_of_two_splits_in_training(tmp_path):
    first = write_split_export(tmp_path / "a", train=[0], val=[1, 2])
    second = write_split_export(tmp_path / "b", train=[1], val=[3])
    retina.merge(first, second, out=tmp_path / "all.json")
    assert read_scenes(tmp_path / "all.json") == {"train": {0, 1}, "val": {2, 3}}


def test_merge_applies_images_only_to_input_that_needs_it(tmp_path):
    first = write_scenes(tmp_path / "a/boxes.json", [0])
    second = write_file(tmp_path / "b/labels/boxes.json", build_coco([(1, 1, CORRECTED_BOX)], ["scene0.jpg"]))
    same_name = write_noise_image(tmp_path / "photos/scene0.jpg", seed=1)
    merged = retina.merge(first, second, images=tmp_path / "photos", out=tmp_path / "all.json")
    assert merged.paths.tolist() == [str(tmp_path / "a/scene0.jpg"), str(same_name)]


def test_merge_writes_nothing_if_image_is_missing(tmp_path):
    first = write_scenes(tmp_path / "a/boxes.json", [0])
    second = write_scenes(tmp_path / "b/boxes.json", [1, 2])
    (tmp_path / "b/scene2.jpg").unlink()
    for images in (None, tmp_path / "b"):
        with pytest.raises(retina.InputError, match=r"scene2\.jpg"):
            retina.merge(first, second, images=images, out=tmp_path / "all.json")
    assert not (tmp_path / "all.json").exists()


@pytest.mark.parametrize(
    ("on_conflict", "expected_boxes"), [("first", [BOX]), ("last", [CORRECTED_BOX]), ("union", [BOX, CORRECTED_BOX])]
)
def test_merge_resolves_conflict_only_on_request(tmp_path, on_conflict, expected_boxes):
    inputs = write_scenes(tmp_path / "a/boxes.json", [0]), write_scenes(tmp_path / "b/boxes.json", [0], CORRECTED_BOX)
    with pytest.raises(retina.InputError, match=r"(?s)scene0\.jpg.*--on-conflict last"):
        retina.merge(*inputs, out=tmp_path / "all.json")
    merged = retina.merge(*inputs, out=tmp_path / "all.json", on_conflict=on_conflict)
    assert len(merged) == 1
    assert list(map(tuple, merged.boxes.tolist())) == expected_boxes


def test_merge_applies_correction_that_deletes_every_box(tmp_path):
    original = write_scenes(tmp_path / "boxes.json", [0, 1])
    corrected = write_file(tmp_path / "corrected.json", build_coco([], ["scene0.jpg"]))
    merged = retina.merge(original, corrected, out=tmp_path / "all.json", on_conflict="last")
    assert merged.count_boxes_by_image().tolist() == [0, 1]


def test_merge_accepts_rounded_boxes_and_complementary_classes(tmp_path):
    cats = write_scenes(tmp_path / "a/boxes.json", [0], categories=[(1, "cat")])
    rounded = write_scenes(tmp_path / "b/boxes.json", [0], (8.4, 7.7, 24, 24), categories=[(1, "cat")])
    dogs = write_scenes(tmp_path / "c/boxes.json", [0], CORRECTED_BOX, categories=[(1, "dog")])
    merged = retina.merge(cats, dogs, rounded, out=tmp_path / "all.json")
    assert (len(merged), merged.labels.tolist()) == (1, [0, 1])


def test_merge_replaces_other_file_only_with_overwrite(tmp_path):
    annotations = write_scenes(tmp_path / "a/boxes.json", [0])
    existing = write_file(tmp_path / "all.json", "notes")
    with pytest.raises(retina.InputError, match="--overwrite"):
        retina.merge(annotations, out=existing)
    assert existing.read_text() == "notes"
    retina.merge(annotations, out=existing, overwrite=True)
    retina.merge(annotations, out=existing)
    assert len(read_dataset(existing)) == 1
