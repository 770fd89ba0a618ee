import numpy as np
import pytest

from retina.data.annotations.class_overlap import find_overlapping_classes
from retina.data.annotations.discovery import read_dataset
from retina.structures.box_pairs import iterate_overlapping_pairs
from retina.structures.boxes import box_iou
from tests.helpers import build_coco, write_file

CATEGORIES = ((1, "person"), (2, "rider"), (3, "car"))


@pytest.mark.parametrize("iou_threshold", [0, 0.3, 0.7])
def test_overlapping_pairs_equal_those_of_iou_matrix(iou_threshold):
    rng = np.random.default_rng(0)
    corners = rng.uniform(-20, 60, (300, 2))
    boxes = np.hstack([corners, corners + rng.uniform(0, 60, (300, 2))])
    groups = rng.integers(0, 3, 300)
    is_pair = (box_iou(boxes[:, None], boxes) > iou_threshold) & (groups[:, None] == groups)
    expected = np.argwhere(np.triu(is_pair, 1)).tolist()
    pairs = np.hstack(list(iterate_overlapping_pairs(boxes, iou_threshold, groups)))
    assert expected
    assert sorted(np.sort(pairs, axis=0).T.tolist()) == expected


def test_find_overlapping_classes_ignores_rare_errors_and_other_images(tmp_path):
    boxes = []
    for image_id in range(1, 201):
        boxes += [(image_id, 1, (0, 0, 20, 40)), (image_id, 3, (30, 0, 30, 20))]
    boxes += [(1, 2, (1, 0, 20, 40)), (2, 3, (0, 1, 20, 40)), (201, 2, (30, 0, 30, 20))]
    content = build_coco(boxes, [f"{index}.jpg" for index in range(201)], CATEGORIES)
    dataset = read_dataset(write_file(tmp_path / "train.json", content))
    assert find_overlapping_classes(dataset, 0.6) == (("person", "rider"),)
