import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from retina.config.resolved import ResolvedAugment
from retina.data.annotations.checks import sanitize_boxes
from retina.data.annotations.dataset import ANNOTATION_COLUMNS, IMAGE_COLUMNS
from retina.data.annotations.discovery import read_dataset
from retina.data.pipeline.batch import IGNORE_LABEL
from retina.data.pipeline.sampler import SampleIndex
from retina.data.pipeline.training_dataset import TrainingDataset
from tests.helpers import build_coco, write_file

GEOMETRIC_TRANSFORMS = [{"name": "HorizontalFlip"}, {"name": "RandomRotate90"}]


@given(position=st.integers(0, 10_000), crop=st.sampled_from([0, 64, 160]))
def test_boxes_and_ignore_boxes_follow_their_pixels(image_cache, position, crop):
    augment = ResolvedAugment(crop=crop, transforms=GEOMETRIC_TRANSFORMS)
    dataset = TrainingDataset(image_cache, augment, (0, 0, 0), seed=0)
    sample = dataset[SampleIndex(0, 0, position, tuple(dataset.compute_padded_sizes()[0].tolist()))]
    is_uncovered = sample.image.max(2) > 128
    for *box, label in sample.boxes:
        x1, y1 = np.floor(box[:2]).astype(int)
        x2, y2 = np.ceil(box[2:]).astype(int)
        interior = sample.image[y1 + 2 : max(y2 - 2, 0), x1 + 2 : max(x2 - 2, 0)]
        assert label in (1, IGNORE_LABEL)
        assert ((interior.max(2) if label == IGNORE_LABEL else interior[..., 0]) > 200).all()
        is_uncovered[y1:y2, x1:x2] = False
    assert not is_uncovered.any()
    assert crop or sample.boxes[:, 4].tolist() == [1, IGNORE_LABEL]


def test_dataset_holds_no_python_objects_for_forked_workers_to_copy(image_cache):
    assert all(getattr(image_cache.dataset, name).dtype != object for name in IMAGE_COLUMNS + ANNOTATION_COLUMNS)


def test_invalid_boxes_are_clipped_or_dropped_and_counted(tmp_path):
    boxes = [(5, 5, 0, 9), (30, 30, -9, 9), (100, 5, 9, 9), (50, -5, 30, 20), (1, 1, 9, 9)]
    path = write_file(tmp_path / "a.json", build_coco([(1, 1, box) for box in boxes]))
    dataset, problems = sanitize_boxes(read_dataset(path))
    assert dataset.boxes.tolist() == [[50, 0, 14, 15], [1, 1, 9, 9]]
    expected_kinds = ("empty_box", "reversed_box", "box_outside", "overhanging_box")
    assert {problem[:2] for problem in problems} == {("a.jpg", kind) for kind in expected_kinds}
