"""No limit cuts a count short, and a limit that cannot be lifted is reported."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import retina
from retina.inference.backends import limits
from retina.structures.model_spec import TtaView
from tests.helpers import build_tiny_model

IMAGE = np.zeros((320, 320, 3), np.uint8)
LOCATION_COUNT = 40**2 + 20**2 + 10**2  # of P3 to P5; P3 alone exceeds the model's 1,000 candidates


def build_detector(origin="trained", size=320, tile=None, **decoding):
    """Its first class has a score of 0.9 at every location, with boxes that are too small to overlap."""
    model = build_tiny_model(anchors=((0.3,), (1.0,)), max_level=5, depth=0)
    for head in (model.classification_head, model.regression_head):
        head.output.weight.data.zero_()
    model.classification_head.output.bias.data[0] = torch.logit(torch.tensor(0.9))
    model.spec = replace(model.spec, origin=origin, decoding=replace(model.spec.decoding, **decoding))
    return retina.Detector(model, "cpu", "fp32", size=size, tile=tile)


@pytest.mark.parametrize(
    "settings",
    [{}, {"vote": True}, {"max_detections": 5000}, {"views": (TtaView(), TtaView(1, True))}, {"origin": "torchvision"}],
    ids=str,
)
def test_predict_returns_every_detection_above_threshold(settings):
    detections = build_detector(**settings).predict(IMAGE)
    assert len(detections) == LOCATION_COUNT
    assert not detections.truncated


def test_tiles_return_every_detection_above_threshold():
    detections = build_detector(size=160, tile=160).predict(np.zeros((160, 288, 3), np.uint8))
    assert len(detections) == 20 * 36 + 10 * 18 + 5 * 9


def test_evaluation_limits_cap_the_detections():
    detector = build_detector()
    detector.apply_evaluation_limits(7)
    assert len(detector.predict(IMAGE)) == 100
    detector.apply_evaluation_limits(150)
    assert len(detector.predict(IMAGE)) == 150


def test_imported_model_keeps_torchvision_candidate_limit_below_its_cap():
    detector = build_detector("torchvision", max_detections=5000)
    detections = detector.predict(IMAGE, threshold=detector.decoding.min_score)
    assert len(detections) == 1000 + 20**2 + 10**2
    assert detections.truncated


def test_safety_limit_bounds_result_and_is_reported(monkeypatch, capsys):
    monkeypatch.setattr(limits, "MAX_CANDIDATES_PER_LEVEL", 1200)
    detections = build_detector().predict(IMAGE, threshold=0)
    assert len(detections) == 1200 + 2 * (20**2 + 10**2)
    assert detections.truncated
    assert "reached the limit" in capsys.readouterr().err
