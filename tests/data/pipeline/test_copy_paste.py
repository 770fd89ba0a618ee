import numpy as np
import pytest
import torch
from PIL import Image

from retina.config.resolved import ResolvedAugment
from retina.data.annotations.discovery import read_dataset
from retina.data.pipeline.batch import IGNORE_LABEL, collate_samples
from retina.data.pipeline.default_transforms import HORIZONTAL_FLIP
from retina.data.pipeline.device_loader import DeviceLoader
from retina.data.pipeline.image_cache import ImageCache
from retina.data.pipeline.planning import PATCH_INDEX
from retina.data.pipeline.sampler import SampleIndex
from retina.data.pipeline.training_dataset import TrainingDataset
from retina.structures.boxes import box_area
from retina.structures.image_sizes import ResizeSpec
from tests.helpers import build_coco, write_file

COMMON_LABEL = 0
RARE_LABEL = 1


@pytest.fixture
def annotations(tmp_path):
    """Image 0 has nine red objects of a common class, and image 1 has one green object of a rare class."""
    common_boxes = [(x, y, 14, 14) for x in (10, 50, 90) for y in (8, 40, 72)]
    boxes_by_image = [common_boxes, [(4, 30, 40, 24)]]
    for index, boxes in enumerate(boxes_by_image):
        image = np.zeros((96, 128, 3), np.uint8)
        for x, y, width, height in boxes:
            image[y : y + height, x : x + width, index] = 255
        Image.fromarray(image).save(tmp_path / f"{index}.png")
    rows = [(index + 1, index + 1, box) for index, boxes in enumerate(boxes_by_image) for box in boxes]
    return read_dataset(write_file(tmp_path / "a.json", build_coco(rows, ["0.png", "1.png"], shape=(96, 128))))


def build_dataset(annotations, **settings):
    augment = ResolvedAugment(**{"transforms": [HORIZONTAL_FLIP], "mosaic": 0, "copy_paste": 1, **settings})
    return TrainingDataset(ImageCache(annotations, ResizeSpec(128)), augment, (0, 0, 0), seed=0)


def list_indices(dataset, count):
    padded_size = tuple(dataset.compute_padded_sizes()[0].tolist())
    return [SampleIndex(0, 0, position, padded_size) for position in range(count)]


@pytest.mark.parametrize("settings", [{"crop": 96}, {"crop": 0, "scale": (1, 1)}])
def test_pasted_box_encloses_the_pixels_of_the_rare_object(annotations, settings):
    dataset = build_dataset(annotations, **settings)
    for index in list_indices(dataset, 30):
        sample = dataset[index]
        rows, columns = np.nonzero(sample.image[..., 1] > 127)
        [box] = sample.boxes[sample.boxes[:, 4] == RARE_LABEL]
        assert box[:4] == pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=0.75)
        assert sample.image_indices == [0, 1]


def test_object_under_the_patch_is_ignored(annotations):
    dataset = build_dataset(annotations, crop=0, scale=(1, 1))
    visible_fractions = {COMMON_LABEL: [], IGNORE_LABEL: []}
    for index in list_indices(dataset, 60):
        sample = dataset[index]
        for box in sample.boxes[sample.boxes[:, 4] != RARE_LABEL].astype(int):
            red_pixel_count = np.count_nonzero(sample.image[box[1] : box[3], box[0] : box[2], 0])
            visible_fractions[box[4]].append(red_pixel_count / box_area(box))
    assert max(visible_fractions[IGNORE_LABEL]) < 0.3 <= min(visible_fractions[COMMON_LABEL]) < 1


def test_patches_occur_with_their_probability(annotations):
    dataset = build_dataset(annotations, crop=96, copy_paste=0.3)
    plans = dataset.planner.draw_plans(list_indices(dataset, 3000))
    assert plans.is_region_used[:, PATCH_INDEX].mean() == pytest.approx(0.3, abs=0.03)


def test_nothing_is_pasted_without_a_rare_class(annotations):
    dataset = build_dataset(annotations.select_images(np.array([True, False])), crop=96)
    assert not dataset.planner.draw_plans(list_indices(dataset, 20)).is_region_used[:, PATCH_INDEX].any()


@pytest.mark.parametrize("settings", [{"crop": 96, "mosaic": 0.5}, {"crop": 0, "scale": (1, 1)}])
def test_device_pastes_like_the_host(annotations, graph_device, settings):
    dataset = build_dataset(annotations, copy_paste=0.7, **settings)
    loader = DeviceLoader(build_dataset(annotations, copy_paste=0.7, **settings), graph_device)
    indices = list_indices(dataset, 24)
    for start in range(0, 24, 6):
        expected = collate_samples([dataset[index] for index in indices[start : start + 6]])
        actual = loader.load_batch(indices[start : start + 6])
        torch.testing.assert_close(actual[1:5], expected[1:5], rtol=0, atol=1e-4)
        # OpenCV rounds positions to 1/32 of a pixel, which is up to 8 levels at a corner of an object.
        torch.testing.assert_close(actual.images.cpu().float(), expected.images.float(), rtol=0, atol=8)
