import numpy as np

from retina.config import load_config
from retina.data.annotations.discovery import read_dataset
from retina.recipe.hardware import Hardware
from retina.recipe.resolution import resolve_config
from retina.training.preview import compute_unmatched_fraction
from tests.helpers import build_coco, write_file


def test_derived_anchors_match_small_thin_boxes(tmp_path):
    rng = np.random.default_rng(0)
    boxes = [(1, 1, (*rng.uniform(0, 400, 2).tolist(), width, 8 * width)) for width in rng.uniform(3.5, 6, 40).tolist()]
    dataset = read_dataset(write_file(tmp_path / "a.json", build_coco(boxes, shape=(512, 512))))
    derived = resolve_config(load_config(None, ["matching.kind=iou"]), dataset, Hardware())
    paper = resolve_config(load_config("paper-r50", ["input.short_side=512"]), dataset, Hardware())
    assert compute_unmatched_fraction(dataset, derived) < 0.1
    assert compute_unmatched_fraction(dataset, paper) > 0.9
    assert (derived.input.size, derived.model.min_level, list(paper.anchors.ratios)) == (608, 2, [0.5, 1, 2])


def test_large_objects_are_matched_at_small_input_size(tmp_path):
    annotations = build_coco([(1, 1, (100, 100, 3500, 2500))], shape=(3000, 4000))
    dataset = read_dataset(write_file(tmp_path / "a.json", annotations))
    config = resolve_config(load_config(), dataset, Hardware())
    assert (config.input.size, config.model.min_level, config.model.max_level) == (320, 3, 5)
    assert compute_unmatched_fraction(dataset, config) == 0
