import json
import shutil

import pytest

from retina.config import load_config
from retina.data.annotations.coco_writer import write_coco
from retina.data.annotations.discovery import read_dataset
from retina.data.annotations.image_hashes import find_training_images
from retina.recipe.training_data import DataRecord, load_training_data
from retina.runtime.errors import InputError
from retina.runtime.output_writer import open_output_directory
from tests.helpers import write_edited_copy, write_file
from tests.split_helpers import add_noise, get_scenes, write_scenes, write_split_export

# The split that release 0.3.0 generates for 10 scenes, and the fingerprint that its checkpoint stores.
RELEASE_VAL = {4, 6}
RELEASE_FINGERPRINT = "df8f07db057818273c67d1d5e7982af98974cfa77e99073eaba09767417bd01e"
RELEASE_FINGERPRINT_WITH_PARENT = "4bef3136a81b132b699ae789dd24e881d7aad8f5e05322ef2051ad2c4b879cd0"


def load_data(source, *overrides, initial_hashes=None, resumed=None):
    config = load_config(None, [f"data.train={source}", f"out={source.parent / 'run'}", *overrides])
    return load_training_data(config, initial_hashes, resumed)


def test_validation_excludes_training_images_of_run_and_initial_model(tmp_path):
    initial = load_data(write_split_export(tmp_path / "first", train=[0, 1], val=[9]))
    export = write_split_export(tmp_path / "second", train=[2, 3], val=[1, 3, 4, 5])
    data = load_data(export, initial_hashes=initial.training_image_hashes)
    assert get_scenes(data.val) == {4, 5}
    assert (data.excluded_image_count, data.is_training_set) == (2, False)
    assert [leak.startswith("2 of 4 validation images are training images") for leak in data.leaks] == [True]

    all_images = read_dataset(write_scenes(tmp_path / "all/boxes.json", range(10)))
    assert find_training_images(all_images, data.training_image_hashes).tolist() == [True] * 4 + [False] * 6


def test_validation_on_training_images_alone_is_flagged(tmp_path):
    annotations = write_scenes(tmp_path / "boxes.json", range(4))
    data = load_data(annotations, f"data.val={annotations}")
    assert (len(data.val), data.excluded_image_count, data.is_training_set) == (4, 0, True)
    assert "training-set metric" in data.leaks[0]


def test_near_duplicates_across_splits_are_reported_without_paths(tmp_path):
    export = write_split_export(tmp_path / "export", train=range(4), val=[4, 5])
    add_noise(shutil.copy(export / "scene0.jpg", export / "scene4.jpg"), seed=0)
    absolute = write_edited_copy(export / "val.json", tmp_path / "absolute.json")
    [leak] = load_data(export, f"data.val={absolute}").leaks
    assert leak.startswith("1 of 2 validation images are near-duplicates")
    assert "scene4.jpg" in leak and str(tmp_path) not in leak


@pytest.mark.parametrize("seed", range(3))
def test_generated_split_of_fine_tuning_keeps_initial_split(tmp_path, seed):
    initial = load_data(write_scenes(tmp_path / "boxes.json", range(30)), f"train.seed={seed}")
    with open_output_directory(tmp_path / "initial", "train", ["split"]) as writer:
        write_coco({"val": initial.generated_splits["val"]}, writer, "split/val.json")
    annotations = write_scenes(tmp_path / "boxes.json", range(50))
    overrides = f"model.init={tmp_path / 'initial/best.safetensors'}", "train.seed=7"
    data = load_data(annotations, *overrides, initial_hashes=initial.training_image_hashes)
    assert get_scenes(initial.train) < get_scenes(data.train)
    assert get_scenes(initial.val) < get_scenes(data.val)
    assert (data.excluded_image_count, data.leaks) == (0, ())


def test_generated_split_trains_on_most_new_images(tmp_path):
    initial = load_data(write_split_export(tmp_path / "first", train=range(40), val=[99]))
    data = load_data(write_scenes(tmp_path / "boxes.json", range(50)), initial_hashes=initial.training_image_hashes)
    assert get_scenes(data.val) < set(range(40, 50))
    assert 1 <= len(data.val) <= 4


def test_generated_split_of_training_images_alone_is_flagged(tmp_path):
    initial = load_data(write_split_export(tmp_path / "first", train=range(10), val=[99]))
    data = load_data(tmp_path / "first/train.json", initial_hashes=initial.training_image_hashes)
    assert (len(data.val), data.is_training_set) == (2, True)


def test_test_split_is_used_for_neither_training_nor_validation(tmp_path):
    data = load_data(write_split_export(tmp_path / "export", train=range(10), test=range(10, 15)))
    assert get_scenes(data.train) | get_scenes(data.val) == set(range(10))
    assert list(data.generated_splits) == ["train", "val"]


def test_resume_reads_saved_split(tmp_path):
    annotations = write_scenes(tmp_path / "boxes.json", range(10))
    assert get_scenes(load_data(annotations).val) != RELEASE_VAL
    write_file(tmp_path / "run/split/val.json", {"images": [{"id": scene + 1} for scene in RELEASE_VAL]})
    data = load_data(annotations, resumed=DataRecord(RELEASE_FINGERPRINT, ()))
    assert get_scenes(data.val) == RELEASE_VAL
    assert data.generated_splits == {}


def test_resume_restores_parent_class_of_released_run(tmp_path):
    annotations = write_scenes(tmp_path / "boxes.json", range(10))
    content = json.loads(annotations.read_text())
    children = [category | {"supercategory": "pets"} for category in content["categories"]]
    write_file(annotations, content | {"categories": [{"id": 0, "name": "pets", "supercategory": "none"}, *children]})
    assert load_data(annotations).train.class_names == ("cat", "dog")
    write_file(tmp_path / "run/split/val.json", {"images": [{"id": scene + 1} for scene in RELEASE_VAL]})
    data = load_data(annotations, resumed=DataRecord(RELEASE_FINGERPRINT_WITH_PARENT, ()))
    assert data.train.class_names == ("pets", "cat", "dog")


def test_resume_keeps_sample_order_when_images_are_damaged_or_repaired(tmp_path, capsys):
    export = write_split_export(tmp_path / "export", train=range(6), val=[6])
    write_file(export / "scene0.jpg", "damaged")
    started = load_data(export)
    write_scenes(export / "train.json", range(6))
    write_file(export / "scene1.jpg", "damaged")
    data = load_data(export, initial_hashes=started.training_image_hashes, resumed=started.record)
    assert get_scenes(data.train) == get_scenes(started.train) == {1, 2, 3, 4, 5}
    assert list(data.failures) == [str(export / "scene1.jpg")]
    assert "scene1.jpg" in capsys.readouterr().err
    assert data.record == started.record


def test_resume_names_damaged_image_of_unknown_size(tmp_path):
    export = write_split_export(tmp_path / "export", train=range(6), val=[6])
    content = json.loads((export / "train.json").read_text())
    content["images"] = [{"id": image["id"], "file_name": image["file_name"]} for image in content["images"]]
    write_file(export / "train.json", content)
    started = load_data(export)
    write_file(export / "scene1.jpg", "damaged")
    with pytest.raises(InputError, match=r"now unusable:\n.*scene1\.jpg"):
        load_data(export, resumed=started.record)


def test_resume_rejects_changed_annotations(tmp_path):
    export = write_split_export(tmp_path / "export", train=range(6), val=[6])
    started = load_data(export)
    write_scenes(export / "train.json", range(6), box=(1, 1, 9, 9))
    with pytest.raises(InputError, match="other annotations"):
        load_data(export, resumed=started.record)
