import numpy as np
import pytest
from pydantic import ValidationError

from retina.config import load_config
from retina.config.loading import flatten_config, format_config
from retina.data.annotations.discovery import read_dataset
from retina.recipe.geometry import derive_anchors_config
from retina.recipe.hardware import Hardware
from retina.recipe.resolution import resolve_config
from retina.runtime.errors import InputError
from tests.helpers import build_coco, write_file

EIGHT_GPUS = Hardware(True, "bf16", supports_compile=True, world_size=8, local_world_size=8, core_count=64)


@pytest.mark.parametrize("preset", ["default", "nano", "paper-r50"])
def test_resolved_config_is_frozen_and_resolves_to_itself(preset, shapes, tmp_path):
    dataset = read_dataset(shapes / "train.json")
    request = load_config(preset, [f"out={tmp_path}"])
    config = resolve_config(request, dataset, Hardware())
    assert request.train.lr is None
    with pytest.raises(ValidationError, match="frozen"):
        config.train.lr = 1
    saved_request = load_config(write_file(tmp_path / "config.yaml", format_config(config)))
    assert flatten_config(resolve_config(saved_request, dataset, EIGHT_GPUS)) == flatten_config(config) | {
        "train.processes": 8
    }


def test_hardware_sets_the_batch_size_workers_and_precision(shapes):
    dataset = read_dataset(shapes / "train.json")
    config = resolve_config(load_config(None, ["train.steps=5000"]), dataset, EIGHT_GPUS)
    assert (config.train.batch_size, config.data.workers, config.train.precision) == (128, 7, "bf16")
    assert config.train.compile and config.train.lr == pytest.approx(0.0056 * 8**0.5)


def test_anchor_ratios_are_the_clusters_of_the_boxes():
    box_sizes = np.array([(40, 10), (20, 20), (10, 50)] * 50, float)
    anchors = derive_anchors_config(load_config(None, ["matching.kind=iou"]), box_sizes, min_level=3)
    assert anchors.ratios == pytest.approx([0.25, 1, 5], rel=0.05)


def resolve_for_objects(tmp_path, object_sides, image_side, *settings):
    boxes = [(1, 1, (0, 0, side, side)) for side in object_sides]
    dataset = read_dataset(write_file(tmp_path / "a.json", build_coco(boxes, shape=(image_side, image_side))))
    return resolve_config(load_config(None, ["augment.transforms=[]", *settings]), dataset, Hardware())


@pytest.mark.parametrize(
    ("object_sides", "image_side", "settings", "expected_size", "expected_tile"),
    [
        ([16, 16, 60, 60, 60], 1024, [], 576, 0),  # the median object gets 32 px
        ([16, 16, 90, 90, 90], 1024, [], 544, 0),
        ([16], 1024, [], 1216, 0),
        ([16], 1024, ["input.short_side=600"], 1000, 0),
        ([16, 16, 60, 60, 60], 1024, ["extends=accurate"], 768, 0),  # one attention window
        ([16], 1024, ["extends=accurate"], 1216, 0),
        ([16, 16, 60, 60, 60], 1024, ["extends=accurate", "input.max_size=2048"], 1216, 0),
        ([16, 16, 200, 200, 200], 4000, ["extends=accurate"], 1024, 1024),
        ([16, 16, 60, 60, 60], 1024, ["input.max_size=512"], 512, 0),
        ([16, 16, 60, 60, 60], 1024, ["input.max_size=512", "input.size=800"], 800, 0),
        ([200], 1024, ["input.max_size=512"], 320, 0),
        ([16, 16, 200, 200, 200], 4000, ["input.max_size=512"], 512, 0),
        ([8], 2000, ["input.max_size=512"], 512, 512),  # the objects would have 2 px
    ],
)
def test_max_size_bounds_derived_input_size(tmp_path, object_sides, image_side, settings, expected_size, expected_tile):
    config = resolve_for_objects(tmp_path, object_sides, image_side, *settings)
    assert (config.input.size, config.input.tile) == (expected_size, expected_tile)


@pytest.mark.parametrize(("input_size", "expected_level"), [(640, 5), (1024, 6), (2048, 7)])
def test_coarsest_level_lets_distributions_reach_largest_box(tmp_path, input_size, expected_level):
    settings = ["model.box_encoding=distribution", f"input.size={input_size}"]
    assert resolve_for_objects(tmp_path, [50] * 200 + [1000], 1000, *settings).model.max_level == expected_level


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ([], ("task_aligned", "distribution", 0, 4)),
        (["loss.gamma=0"], ("task_aligned", "distribution", 0, 4)),
        (["loss.gamma=1"], ("atss", "deltas", 1, 2)),
        (["loss.gamma_end=1"], ("atss", "deltas", 2, 2)),
        (["loss.kind=focal"], ("atss", "deltas", 2, 2)),
        (["loss.box=l1"], ("atss", "deltas", 2, 2)),
        (["model.box_encoding=deltas"], ("atss", "deltas", 2, 2)),
        (["matching.kind=iou"], ("iou", "deltas", 2, 2)),
        (["matching.kind=task_aligned", "loss.kind=focal"], ("task_aligned", "distribution", 2, 4)),
        (["extends=paper-r50"], ("iou", "deltas", 2, 1)),
        (["extends=torchvision-v2"], ("iou", "deltas", 2, 1)),
        (["extends=coco-r50"], ("atss", "deltas", 2, 2)),
    ],
)
def test_assigner_encoding_and_loss_are_derived_together(tmp_path, settings, expected):
    config = resolve_for_objects(tmp_path, [50], 100, *settings)
    assert (config.matching.kind, config.model.box_encoding, config.loss.gamma, config.loss.box_weight) == expected


@pytest.mark.parametrize(
    ("class_count", "box_count", "settings", "expected"),
    [
        (1, 3, [], 0.005),  # 27 positives among 5,376 anchors
        (1, 50, [], 0.01),
        (100, 120, [], 0.002),
        (1, 3, ["model.min_level=2"], 0.001),
        (1, 1, ["input.size=8192"], 0.0001),
        (1, 3, ["loss.gamma=2"], 0.01),
        (1, 3, ["loss.kind=focal", "loss.gamma=0"], 0.01),
        (1, 3, ["model.prior=0.5"], 0.5),
    ],
)
def test_prior_at_gamma_0_is_the_fraction_of_positive_outputs(tmp_path, class_count, box_count, settings, expected):
    categories = [(class_id, str(class_id)) for class_id in range(class_count)]
    boxes = [(1, index % class_count, (index, 0, 40, 40)) for index in range(box_count)]
    content = build_coco(boxes, categories=categories, shape=(512, 512))
    dataset = read_dataset(write_file(tmp_path / "a.json", content))
    request = load_config(None, ["augment.transforms=[]", "input.size=512", *settings])
    assert resolve_config(request, dataset, Hardware()).model.prior == expected


def test_resolve_config_rejects_l1_loss_for_distributions(tmp_path):
    with pytest.raises(InputError, match="needs model.box_encoding=deltas"):
        resolve_for_objects(tmp_path, [50], 100, "model.box_encoding=distribution", "loss.box=l1")
