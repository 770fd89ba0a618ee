import numpy as np
import pytest

from retina.config.resolved import ResolvedAugment
from retina.data.annotations.discovery import read_dataset
from retina.data.pipeline.augmentation import AugmentationPipeline
from retina.data.pipeline.box_table import BoxTable
from retina.data.pipeline.default_transforms import DEFAULT_TRANSFORMS, jitter_color
from retina.data.pipeline.planning import SamplePlanner
from retina.data.pipeline.sampler import SampleIndex
from tests.helpers import build_coco, write_file


def draw_plans(image_cache, positions, epoch=0, transforms=DEFAULT_TRANSFORMS):
    planner = SamplePlanner(image_cache, ResolvedAugment(crop=64, transforms=transforms), seed=0)
    return planner.draw_plans([SampleIndex(0, epoch, position, (64, 64)) for position in positions])


def test_plan_depends_on_its_position_and_not_on_its_batch(image_cache):
    whole = draw_plans(image_cache, range(20))
    for actual, expected in zip(draw_plans(image_cache, [17, 5, 11]), whole, strict=True):
        np.testing.assert_array_equal(actual, expected[[17, 5, 11]])
    next_epoch = draw_plans(image_cache, range(20), epoch=1)
    assert len(np.unique([whole.scales, next_epoch.scales])) == 2 * 20 * 5


def test_default_transforms_are_drawn_independently_with_their_probabilities(image_cache):
    plans = draw_plans(image_cache, range(5000))
    events = [plans.is_region_used[:, 3], plans.is_flipped, *(plans.color_shifts[:, 1:3].T != 0)]
    assert np.mean(events, 1) == pytest.approx([0.5, 0.5, 0.7, 0.5], abs=0.03)
    assert np.corrcoef([*events, *plans.color_shifts.T, *plans.scales.T]) == pytest.approx(np.eye(13), abs=0.06)
    assert np.abs(plans.color_shifts).max(0) == pytest.approx([0.25, 51, 4, 30], rel=0.01)
    assert not draw_plans(image_cache, range(50), transforms=DEFAULT_TRANSFORMS[1:]).is_flipped.any()


@pytest.mark.parametrize("sign", [-1, 1])
def test_color_jitter_matches_albumentations(sign):
    image = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    image[:4] = image[:4, :, :1]  # gray
    brightness = {"brightness_limit": [sign * 0.2] * 2, "contrast_limit": [sign * 0.25] * 2}
    hue = {"hue_shift_limit": [sign * 4] * 2, "sat_shift_limit": [sign * 30] * 2}
    for transform, shifts in (
        (DEFAULT_TRANSFORMS[1] | brightness, [0.25, 51, 0, 0]),
        (DEFAULT_TRANSFORMS[2] | hue, [0, 0, 4, 30]),
    ):
        expected, _ = AugmentationPipeline([transform | {"p": 1}])(image, np.empty((0, 5), np.float32), 0)
        assert np.abs(jitter_color(image, *np.multiply(shifts, sign)).astype(int) - expected).max() <= 1


def test_object_is_chosen_by_class_first(tmp_path):
    """The second image has one object of one class, three of another, and a crowd."""
    boxes = [(1, 1, (9, 0, 5, 5))] + [(2, 1 + (x > 0), (x, 0, 5, 5)) for x in range(5)]
    content = build_coco(boxes, ["a.jpg", "b.jpg", "empty.jpg"])
    content["annotations"][-1]["iscrowd"] = 1
    dataset = read_dataset(write_file(tmp_path / "a.json", content))
    objects = BoxTable(dataset, dataset.image_sizes).objects
    assert objects.has_objects(np.arange(3)).tolist() == [True, True, False]
    chosen_boxes = objects.choose_objects(np.full(60, 1), (np.arange(60) + 0.5) / 60)
    assert np.bincount(chosen_boxes[:, 0].astype(int)).tolist() == [30, 10, 10, 10]
