import numpy as np
import pytest

from retina import InputError
from retina.config import load_config
from retina.data.annotations.discovery import read_dataset
from retina.data.annotations.frequency import assign_frequency_groups, compute_repeat_factors
from retina.recipe.balancing import describe_balance
from retina.recipe.hardware import Hardware
from retina.recipe.resolution import resolve_config
from tests.helpers import build_coco, write_file


@pytest.fixture
def long_tail(tmp_path):
    """Cats in 16 of 20 images, and a dog in one of those."""
    boxes = [(image_id, 1, (0, 0, 9, 9)) for image_id in range(1, 17)] + [(1, 1, (9, 9, 9, 9)), (1, 2, (0, 0, 9, 9))]
    return read_dataset(write_file(tmp_path / "a.json", build_coco(boxes, [f"{index}.jpg" for index in range(20)])))


def resolve_settings(dataset, *settings):
    return resolve_config(load_config(None, ["augment.transforms=[]", *settings]), dataset, Hardware())


def test_repeat_factors_follow_their_formula(long_tail):
    assert compute_repeat_factors(long_tail, "over", 0.2) == pytest.approx([2] + [1] * 19)
    assert compute_repeat_factors(long_tail, "under", 0.2) == pytest.approx([1] + [0.5] * 15 + [1] * 4)
    assert assign_frequency_groups(np.array([900, 250, 40, 0, 10])) == ["frequent", "common", "rare", None, "rare"]


def test_class_counts_choose_the_remedy(long_tail):
    config = resolve_settings(long_tail)
    assert config.balance.sampling == "over" and "Rare classes: dog" in describe_balance(config, long_tail)
    balanced = long_tail.select_annotations(long_tail.image_indices == 0)
    config = resolve_settings(balanced)
    assert config.balance.sampling == "none" and describe_balance(config, balanced) == ""


@pytest.mark.parametrize(
    ("rare_box_counts", "settings", "expected"),
    [
        ([1], [], 0.01),
        ([20, 60], [], 0.5),
        ([51], [], 0),
        ([20], ["balance.sampling=none"], 0),
        ([20], ["extends=paper-r50"], 0),
        ([20], ["augment.copy_paste=0.9"], 0.9),
    ],
)
def test_copy_paste_is_derived_for_classes_with_few_boxes(tmp_path, rare_box_counts, settings, expected):
    box_counts = [900, *rare_box_counts]
    boxes = [(1, class_id, (0, 0, 9, 9)) for class_id, count in enumerate(box_counts, 1) for _ in range(count)]
    content = build_coco(boxes, categories=((1, "cat"), (2, "dog"), (3, "fox")))
    dataset = read_dataset(write_file(tmp_path / "a.json", content))
    config = resolve_settings(dataset, *settings)
    assert config.augment.copy_paste == expected
    assert ("is pasted" in describe_balance(config, dataset)) == (expected > 0)


def test_alpha_of_an_unknown_class_is_refused(long_tail):
    with pytest.raises(InputError, match="Did you mean 'dog'"):
        resolve_settings(long_tail, "loss.kind=focal", "loss.alpha={dogs: 0.5}")
