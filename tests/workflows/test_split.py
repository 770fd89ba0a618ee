import re
import shutil

import pytest
from PIL import Image, ImageEnhance

import retina
from retina.data.annotations.discovery import read_dataset
from tests.helpers import build_coco, write_file, write_noise_image
from tests.split_helpers import BOX, add_noise, read_scenes, write_scenes, write_split_export


@pytest.fixture(scope="module")
def augmented_scenes(tmp_path_factory):
    """20 scenes, each as a photo and three altered copies with unrelated names. Two scenes have the rare class."""
    directory = tmp_path_factory.mktemp("scenes")
    file_names = []
    boxes = []
    for scene in range(20):
        photo = Image.open(write_noise_image(directory / "photo.png", (96, 128), scene))
        flipped = photo.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        darkened = ImageEnhance.Brightness(photo).enhance(0.7)
        cropped = photo.crop((2, 1, 128, 96)).resize((128, 96))
        for index, image in enumerate([photo, flipped, darkened, cropped]):
            file_names.append(f"{index}-scene{scene:02}-site{scene // 2}.jpg")
            image.save(directory / file_names[-1])
            boxes.append((len(file_names), 2 if scene in (3, 11) else 1, BOX))
    return write_file(directory / "all.json", build_coco(boxes, file_names, shape=(96, 128)))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("group_by", "group_pattern"), [(None, r"scene\d+"), (r"site\d+", r"site\d+")])
def test_split_keeps_groups_together_and_covers_every_class(augmented_scenes, tmp_path, seed, group_by, group_pattern):
    retina.split(augmented_scenes, out=tmp_path, seed=seed, group_by=group_by)
    train, val = (read_dataset(tmp_path / f"{name}.json") for name in ("train", "val"))
    train_groups, val_groups = ({re.findall(group_pattern, name)[-1] for name in d.file_names} for d in (train, val))
    assert (len(train), len(val)) == (64, 16)
    assert train_groups.isdisjoint(val_groups)
    assert train.count_boxes_by_class().all() and val.count_boxes_by_class().all()
    assert (val.paths != "").all()


def test_split_prints_real_fractions_and_group_count(cli, augmented_scenes, tmp_path):
    status, output = cli("split", augmented_scenes, "--out", tmp_path, "--val-fraction", 0.22, "--group-by", r"site\d+")
    assert status == 0
    assert "Split val: 16 images (20%), 16 boxes (20%), 2 of 10 groups." in output


def test_split_is_stable_under_added_and_reordered_images(tmp_path):
    retina.split(write_scenes(tmp_path / "old/all.json", range(0, 200, 2)), out=tmp_path / "a", test_fraction=0.2)
    retina.split(write_scenes(tmp_path / "new/all.json", range(200)[::-1]), out=tmp_path / "b", test_fraction=0.2)
    before = read_scenes(tmp_path / "a")
    after = read_scenes(tmp_path / "b")
    assert list(before) == ["train", "val", "test"]
    assert all(before[name] < after[name] for name in before)


@pytest.mark.parametrize("seed", range(3))
def test_split_into_same_directory_moves_no_image_of_small_dataset(tmp_path, seed):
    previous = {"train": set(), "val": set()}
    for image_count in (3, 5, 8, 13, 21):
        retina.split(write_scenes(tmp_path / "data/all.json", range(image_count)), out=tmp_path / "split", seed=seed)
        current = read_scenes(tmp_path / "split")
        assert all(previous[name] <= current[name] for name in previous)
        assert len(current["train"]) + len(current["val"]) == image_count
        previous = current


def test_split_keeps_existing_splits_unless_asked(tmp_path):
    export = write_split_export(tmp_path / "export", train=range(20), val=range(20, 30))
    retina.split(export, out=tmp_path / "out", test_fraction=0.2)
    scenes = read_scenes(tmp_path / "out")
    assert scenes["val"] == set(range(20, 30))
    assert scenes["train"] | scenes["test"] == set(range(20))
    assert 4 <= len(scenes["test"]) <= 8

    retina.split(export, out=tmp_path / "out", resplit=True)
    scenes = read_scenes(tmp_path / "out")
    assert list(scenes) == ["train", "val"]  # the stale test.json is removed
    assert scenes["val"] & set(range(20))


def test_split_takes_validation_from_training_and_not_from_test(tmp_path):
    retina.split(write_split_export(tmp_path / "export", train=range(20), test=range(20, 30)), out=tmp_path / "out")
    scenes = read_scenes(tmp_path / "out")
    assert scenes["test"] == set(range(20, 30))
    assert scenes["train"] | scenes["val"] == set(range(20))


def test_split_divides_file_of_one_split(tmp_path):
    splits = retina.split(write_scenes(tmp_path / "data/val.json", range(10)), out=tmp_path / "out")
    assert {name: len(dataset) for name, dataset in splits.items()} == {"train": 8, "val": 2}


def test_split_divides_images_of_fixed_camera(tmp_path):
    annotations = write_scenes(tmp_path / "data/all.json", range(20))
    for frame in range(1, 20):
        add_noise(shutil.copy(tmp_path / "data/scene0.jpg", tmp_path / f"data/scene{frame}.jpg"), frame)
    assert 3 <= len(retina.split(annotations, out=tmp_path / "out")["val"]) <= 5


def test_split_replaces_modified_output_only_with_overwrite(tmp_path):
    annotations = write_scenes(tmp_path / "data/all.json", range(10))
    retina.split(annotations, out=tmp_path / "out")
    edited = write_file(tmp_path / "out/val.json", "edited")
    with pytest.raises(retina.InputError, match=r"val\.json \(modified"):
        retina.split(annotations, out=tmp_path / "out")
    assert edited.read_text() == "edited"
    retina.split(annotations, out=tmp_path / "out", overwrite=True)
    assert len(read_dataset(edited)) == 2


@pytest.mark.parametrize(
    ("image_count", "options", "message"),
    [
        (1, {}, "cannot hold out a val split"),
        (2, {"test_fraction": 0.2}, "cannot hold out a test split"),
        (5, {"val_fraction": 0}, "both 0"),
        (5, {"val_fraction": 0.6, "test_fraction": 0.4}, "below 1"),
        (5, {"group_by": "patient"}, "matches no file name"),
        (5, {"group_by": "("}, "not a regular expression"),
    ],
)
def test_split_rejects_impossible_request(tmp_path, image_count, options, message):
    with pytest.raises(retina.InputError, match=message):
        retina.split(write_scenes(tmp_path / "data/all.json", range(image_count)), out=tmp_path / "out", **options)
    assert not list((tmp_path / "out").glob("*.json"))
