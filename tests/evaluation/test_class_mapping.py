import pytest

import retina
from retina.data.annotations.discovery import read_dataset
from retina.evaluation.class_mapping import map_classes
from tests.helpers import build_coco, write_file


@pytest.fixture
def dataset(tmp_path):
    coco = build_coco([(1, 1, (2, 2, 20, 20)), (1, 2, (30, 10, 20, 30))])
    return read_dataset(write_file(tmp_path / "annotations.json", coco))


def test_map_classes_joins_by_name(dataset):
    assert map_classes(dataset, ["Dog", "bird", "cat"]).dataset_labels.tolist() == [1, 2, 0]
    assert map_classes(dataset, ["dog"]).list_missing_classes() == ["cat"]


def test_map_classes_applies_training_renames(dataset):
    assert map_classes(dataset, ["dog"], dropped_names=["cat"]).dataset.count_boxes_by_class().tolist() == [1]
    assert map_classes(dataset, ["pet"], {"cat": "pet", "dog": "pet"}).dataset.count_boxes_by_class().tolist() == [2]


def test_map_classes_takes_numeric_names_as_ids(dataset):
    assert map_classes(dataset, ["0", "1", "2"]).dataset_names == {"0": "0", "1": "cat", "2": "dog"}


def test_map_classes_refuses_disjoint_names(dataset):
    with pytest.raises(retina.InputError, match="share no name"):
        map_classes(dataset, ["car"])
