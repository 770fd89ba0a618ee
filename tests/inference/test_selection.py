from dataclasses import replace

import numpy as np
import pytest
import torch
from torchvision.ops import nms

import retina
from retina.inference.selection import apply_nms
from scripts.peer import generate_random_boxes
from tests.helpers import build_tiny_model

IMAGE = np.zeros((64, 64, 3), np.uint8)
LOCATION_COUNT = 16**2 + 8**2 + 4**2


def build_detector(overlapping_classes=None, anchor_size=0.3):
    """Classes a, b and c have the same box at every location, with scores of 0.9, 0.7 and 0.5."""
    model = build_tiny_model(("a", "b", "c"), anchors=((anchor_size,), (1.0,)), max_level=5, depth=0)
    for head in (model.classification_head, model.regression_head):
        head.output.weight.data.zero_()
    model.classification_head.output.bias.data[:] = torch.logit(torch.tensor([0.9, 0.7, 0.5]))
    model.spec = replace(model.spec, overlapping_classes=overlapping_classes)
    return retina.Detector(model, "cpu", "fp32")


def list_detected_classes(detections):
    assert set(detections.count_by_class().values()) <= {0, LOCATION_COUNT}
    return "".join(sorted(set(detections.class_names)))


def test_agnostic_nms_equals_torchvision_nms():
    torch.manual_seed(0)
    boxes = generate_random_boxes(300, (200, 200))
    scores = torch.rand(300)
    detections = retina.Detections(boxes.numpy(), scores.numpy(), np.arange(300) % 3)
    expected = boxes[nms(boxes, scores, 0.4)]
    assert 0 < len(expected) < 300
    np.testing.assert_array_equal(apply_nms(detections, 0.4, np.ones((3, 3), bool)).boxes, expected)


@pytest.mark.parametrize(
    ("overlapping_classes", "controls", "expected"),
    [
        ((), {}, "a"),
        ((("c", "a"),), {}, "ac"),
        (None, {}, "abc"),
        (None, {"agnostic_nms": True}, "a"),
        ((), {"agnostic_nms": False}, "abc"),
        ((), {"threshold": 0.02}, "abc"),
        ((), {"threshold": {"a": 0.95}}, "b"),
        ((), {"classes": ["b"]}, ""),
        (None, {"classes": ["c", "b"]}, "bc"),
        (None, {"classes": "b"}, "b"),
        (None, {"threshold": {"b": np.float32(0.8)}}, "ac"),
    ],
)
def test_controls_select_classes(overlapping_classes, controls, expected):
    detector = build_detector(overlapping_classes)
    assert list_detected_classes(detector.predict(IMAGE, **controls)) == expected
    assert list_detected_classes(next(detector.stream([IMAGE], **controls))) == expected


def test_evaluation_path_keeps_every_class():
    detector = build_detector(())
    assert len(detector.detect([detector.preprocess(IMAGE)], 0.3)[0]) == 3 * LOCATION_COUNT


def test_max_detections_counts_selected_classes_and_marks_result(capsys):
    detections = build_detector().predict(IMAGE, classes=["c"], max_detections=5)
    assert (detections.class_names, detections.truncated) == (5 * ["c"], True)
    assert not capsys.readouterr().err


def test_nms_iou_applies_to_one_call():
    detector = build_detector(anchor_size=2)
    counts = [len(detector.predict(IMAGE, nms_iou=nms_iou)) for nms_iou in (None, 0.1, 1, None)]
    assert counts[1] < counts[0] == counts[3] <= counts[2] == 3 * LOCATION_COUNT


@pytest.mark.parametrize(
    ("controls", "message"),
    [
        ({"classes": ["A"]}, "Did you mean 'a'"),
        ({"classes": [0]}, "no class named 0"),
        ({"classes": []}, "empty"),
        ({"threshold": {"d": 0.5}}, "no class named 'd'"),
        ({"threshold": {"a": 50}}, "threshold of a must be from 0 to 1"),
        ({"nms_iou": float("nan")}, "nms_iou"),
        ({"max_detections": 0}, "max_detections"),
        ({"frame_stride": 0}, "frame_stride"),
    ],
)
def test_stream_rejects_invalid_control_before_iteration(controls, message):
    with pytest.raises(retina.InputError, match=message):
        build_detector().stream([IMAGE], **controls)


def test_training_records_exclusive_classes_until_recall_is_required(trained, shapes, tmp_path):
    assert retina.info(trained.model).spec.overlapping_classes == ()
    retina.fit_thresholds(trained.model, data=shapes / "val.json", min_recall=0.5, out=tmp_path / "new.safetensors")
    assert retina.info(tmp_path / "new.safetensors").spec.overlapping_classes is None
