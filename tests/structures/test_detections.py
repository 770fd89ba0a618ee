import io
import json

import numpy as np
import pytest
from PIL import Image

import retina
from retina.visualization.boxes import get_class_color

IMAGE = np.random.default_rng(0).integers(0, 50, (120, 200, 3), np.uint8)


@pytest.fixture
def detections():
    return retina.Detections(
        np.array([[10.5, 30, 90, 100.25], [120, 40, 180, 110], [200, 120, 200, 120]], np.float32),
        np.array([0.875, 0.5, 0.25], np.float32),
        np.array([2, 0, 2]),
        classes=("cat", "dog", "bird"),
        source="clip.mp4",
        frame_index=7,
        image_size=(120, 200),
        image_loader=lambda: IMAGE,
    )


def test_names_and_counts_cover_every_class(detections):
    assert detections.class_names == ["bird", "cat", "bird"]
    assert detections.count_by_class() == {"cat": 1, "dog": 0, "bird": 2}
    assert detections[:0].count_by_class() == {"cat": 0, "dog": 0, "bird": 0}


def test_selection_keeps_source_and_shapes(detections):
    for selected in (detections[detections.scores > 0.8], detections[0], detections[[0]], detections[:1]):
        assert (selected.boxes.shape, selected.class_names, selected.source) == ((1, 4), ["bird"], "clip.mp4")
    assert [len(detection) for detection in detections] == [1, 1, 1]
    assert detections.select_classes("cat", "dog").scores.tolist() == [0.5]
    with pytest.raises(retina.InputError, match="Did you mean 'bird'"):
        detections.select_classes("birds")
    with pytest.raises(retina.InputError, match="select_classes"):
        detections[detections.class_names == "cat"]


def test_crop_boxes_rounds_outward_and_is_never_empty(detections):
    crops = detections.crop_boxes()
    np.testing.assert_array_equal(crops[0], IMAGE[30:101, 10:90])
    assert [crop.size for crop in crops[1:]] == [(60, 70), (1, 1)]


def test_draw_boxes_draws_on_copy_of_original_size(detections):
    drawn = np.asarray(detections.draw_boxes(captions=False))
    assert tuple(drawn[70, 120]) == get_class_color(0)
    assert (drawn[:30] == IMAGE[:30]).all() and IMAGE.max() < 50
    assert (np.asarray(detections.draw_boxes())[:30] != IMAGE[:30]).any()
    np.testing.assert_array_equal(detections[:0].draw_boxes(), IMAGE)


def test_notebook_gets_image_unless_there_is_none(detections):
    assert Image.open(io.BytesIO(detections._repr_jpeg_())).size == (800, 480)
    assert detections.without_image()._repr_jpeg_() is None
    with pytest.raises(retina.InputError, match="no image"):
        detections.without_image().draw_boxes()


def test_records_are_plain_json(detections):
    assert json.loads(json.dumps(detections.to_records()))[0] == {
        "source": "clip.mp4",
        "frame_index": 7,
        "class_name": "bird",
        "label": 2,
        "score": 0.875,
        "xmin": 10.5,
        "ymin": 30,
        "xmax": 90,
        "ymax": 100.25,
    }


def test_to_supervision_keeps_boxes_and_names(detections):
    pytest.importorskip("supervision")
    converted = detections.to_supervision()
    np.testing.assert_array_equal(converted.xyxy, detections.boxes)
    assert (converted.class_id.tolist(), converted["class_name"].tolist()) == ([2, 0, 2], detections.class_names)
    assert len(detections[:0].to_supervision()) == 0
