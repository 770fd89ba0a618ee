from dataclasses import replace

import pytest

from retina.data.annotations.discovery import read_dataset
from retina.recipe.flip_sensitivity import find_flip_sensitive_classes
from scripts.studies.unusual_data import DATASET_SPECS, write_dataset
from tests.helpers import get_real_data


@pytest.mark.parametrize(("kind", "expected"), [("facing", ["kind 0", "kind 1"]), ("colour", []), ("grey", [])])
def test_flip_sensitivity_detects_mirrored_classes_from_pixels(tmp_path, kind, expected):
    annotation_path = write_dataset(DATASET_SPECS[kind], tmp_path, 8, seed=0)
    assert find_flip_sensitive_classes(read_dataset(annotation_path)) == expected


def test_flip_sensitivity_detects_directional_class_names(shapes):
    dataset = replace(read_dataset(shapes / "train.json"), class_names=("turnLeft", "right_hand", "bright leftovers"))
    assert find_flip_sensitive_classes(dataset) == ["turnLeft", "right_hand"]


@pytest.mark.parametrize("name", ["bccd", "aquarium"])
def test_flip_sensitivity_is_absent_from_real_datasets(name):
    assert find_flip_sensitive_classes(read_dataset(get_real_data(name) / "train.json")) == []
