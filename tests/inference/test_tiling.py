from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import retina
from retina.data.annotations.discovery import read_dataset
from retina.data.pipeline import image_cache
from retina.inference.tiling import compute_tile_grid, merge_tiles
from retina.recipe.geometry import _derive_tile
from retina.structures.detections import Detections
from scripts.studies.mosaic import join_images
from tests.helpers import TINY_SETTINGS, build_coco, build_tiny_model, have_same_weights, write_file


@given(st.integers(1, 900), st.integers(1, 900), st.integers(64, 400))
def test_tiles_cover_image_with_overlap(height, width, tile):
    grid = compute_tile_grid((height, width), tile)
    is_covered = np.zeros((height, width), bool)
    for left, top, right, bottom in grid.windows:
        is_covered[top:bottom, left:right] = True
        assert (right - left, bottom - top) == (min(tile, width), min(tile, height))
    assert is_covered.all()
    assert (np.diff(grid.windows[: grid.column_count, 0]) <= 0.8 * tile + 1).all()


@given(st.integers(0, 999), st.sampled_from([30, 120, 330]), st.booleans())
def test_truncated_boxes_merge_into_their_objects(seed, cell_size, has_context):
    """Each tile detects exactly the part of each object that lies in it. Some objects are larger than a tile."""
    rng = np.random.default_rng(seed)
    grid = compute_tile_grid((700, 1000), 200)
    cells = np.mgrid[: 1001 - cell_size : cell_size, : 701 - cell_size : cell_size].reshape(2, -1).T
    minima = cells + rng.uniform(0, 0.4, cells.shape) * cell_size
    maxima = cells + rng.uniform(0.6, 1, cells.shape) * cell_size
    boxes = np.hstack([minima, maxima])
    labels = rng.integers(2, size=len(boxes))

    def detect_in_window(window):
        origin = np.tile(window[:2], 2)
        clipped_boxes = (boxes.clip(origin, np.tile(window[2:], 2)) - origin).astype(np.float32)
        detections = Detections(clipped_boxes, rng.uniform(0.5, 1, len(boxes)).astype(np.float32), labels)
        return detections[(clipped_boxes[:, 2:] > clipped_boxes[:, :2]).all(1)]

    context_detections = detect_in_window(np.array([0, 0, 1000, 700])) if has_context else None
    merged = merge_tiles([detect_in_window(window) for window in grid.windows], grid, context_detections)
    assert len(merged) == len(boxes)
    assert np.abs(merged.boxes[:, None] - boxes).max(2).min(0).max() < 0.01


@pytest.mark.parametrize("training_scale", [1.0, None])
def test_object_larger_than_tile_is_detected(monkeypatch, training_scale):
    """The backend detects a white square only if all of it is visible."""

    def detect_complete_square(image):
        rows, columns = image[..., 0].nonzero()
        box = [columns.min(initial=999), rows.min(initial=999), columns.max(initial=0) + 1, rows.max(initial=0) + 1]
        is_complete = len(rows) and not image[[0, -1]].any() and not image[:, [0, -1]].any()
        return Detections(np.float32([box]), np.float32([0.9]), np.int64([0]))[: int(is_complete)]

    model = build_tiny_model()
    model.spec = replace(model.spec, preprocessing=replace(model.spec.preprocessing, scale=training_scale))
    detector = retina.Detector(model, "cpu", tile=64)
    monkeypatch.setattr(detector.backend, "detect", lambda images, *_: list(map(detect_complete_square, images)))
    image = np.zeros((128, 128, 3), np.uint8)
    image[20:100, 30:110] = 255
    assert detector.predict(image).boxes.tolist() == [[30, 20, 110, 100]]


def test_tiles_reach_ap_of_separate_images(trained, shapes, tmp_path):
    mosaic_path = join_images(shapes / "train.json", tmp_path)
    separate_ap = retina.evaluate(trained.model, data=shapes / "train.json", split="train").metrics["AP50"]
    assert retina.evaluate(trained.model, data=mosaic_path, tile=160).metrics["AP50"] > 0.8 * separate_ap > 0.1
    assert retina.evaluate(trained.model, data=mosaic_path).metrics["AP50"] < 0.3 * separate_ap
    with pytest.raises(retina.InputError, match="tile must be"):
        retina.load(trained.model, tile=3)


@pytest.mark.parametrize(
    ("image_side", "box_side", "expected_tile"), [(20000, 12, 1024), (20000, 96, 4096), (2000, 8, 0), (6000, 400, 0)]
)
def test_only_huge_images_of_small_objects_are_tiled(tmp_path, image_side, box_side, expected_tile):
    content = build_coco([(1, 1, (0, 0, box_side, box_side))], shape=(image_side, image_side))
    assert _derive_tile(read_dataset(write_file(tmp_path / "a.json", content)), None) == expected_tile


def test_training_on_tiles_keeps_resolution_in_memory_or_on_disk(shapes, tmp_path, monkeypatch):
    train_path = join_images(shapes / "train.json", tmp_path / "data")
    settings = [*TINY_SETTINGS, f"data.train={train_path}", f"data.val={shapes / 'val.json'}", "input.tile=128"]
    model_path = retina.train(*settings, f"out={tmp_path / 'memory'}").model
    monkeypatch.setattr(image_cache, "_CACHE_BYTES", 0)
    assert have_same_weights(retina.train(*settings, f"out={tmp_path / 'disk'}").model, model_path)
    assert not retina.check(train_path, "input.tile=128", out=tmp_path / "checked").problems
    assert not list((tmp_path / "disk").rglob("*pixels*"))
    detector = retina.load(model_path)
    assert detector.resize.compute_size((384, 512)) == (384, 512)
    detector.apply_evaluation_limits(100)
    assert len(detector.predict(read_dataset(train_path).paths[0], 0)) > 100  # the cap holds for each tile
