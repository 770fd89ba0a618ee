"""The fast paths for CUDA, run on the CPU with emulated graphs and stand-ins for cuDNN's operators."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import conv2d

import retina
from retina.model.optimization import batched_postprocess, cuda_graphs, cudnn, device_input, runner
from retina.model.optimization.convolution import convert_convs
from retina.structures.model_spec import TtaView
from scripts.peer import compute_match_fraction
from tests.graph_emulation import emulate_graphs
from tests.helpers import build_tiny_model
from tests.inference.test_detection_limits import IMAGE, LOCATION_COUNT, build_detector

IMAGES = list(np.random.default_rng(0).integers(0, 256, (8, 90, 150, 3), np.uint8))


def convolve_relu(x, weight, bias, *geometry):
    return conv2d(x, weight, bias, *geometry).relu()


def convolve_add_relu(x, weight, residual, alpha, bias, *geometry):
    return (conv2d(x, weight, bias, *geometry) + alpha * residual).relu()


@pytest.fixture
def emulate_cuda(monkeypatch):
    def start_emulation():
        emulate_graphs(monkeypatch)
        monkeypatch.setattr(cuda_graphs, "EAGER_CALLS", 1)
        monkeypatch.setattr(runner, "is_cudnn_available", lambda device: True)
        monkeypatch.setattr(torch, "cudnn_convolution_relu", convolve_relu)
        monkeypatch.setattr(torch, "cudnn_convolution_add_relu", convolve_add_relu)
        monkeypatch.setattr(cudnn, "_verified_layers", set())
        monkeypatch.setattr(cudnn.CUDNN_FUSION, "failure", None)

    return start_emulation


@pytest.fixture
def model():
    model = build_tiny_model(head_norm="none", max_level=5, depth=1)
    for head in (model.classification_head, model.regression_head):
        torch.nn.init.kaiming_normal_(head.convs[0].weight)
    torch.nn.init.normal_(model.classification_head.output.weight, std=0.2)
    decoding = replace(model.spec.decoding, vote=True, candidates_per_level=60, views=(TtaView(1, True),))
    model.spec = replace(model.spec, decoding=decoding)
    return model


def predict_pairs(model):
    detector = retina.Detector(model, "cpu", "fp32", batch_size=2)
    detector.apply_evaluation_limits(0)
    return detector, detector.predict(IMAGES, 0.005)


def assert_same_detections(all_expected, all_actual):
    for expected, actual in zip(all_expected, all_actual, strict=True):
        assert len(expected) > 10
        assert compute_match_fraction(expected[:10], actual, 0.5, 0.005) >= 0.9  # a few pixels differ by a gray level


def test_fast_paths_give_plain_detections(model, emulate_cuda):
    _, expected = predict_pairs(model)
    emulate_cuda()
    detector, actual = predict_pairs(model)
    assert_same_detections(expected, actual)
    detector.predict(IMAGES, 0.005)
    statuses = [(path.failure, path.is_verified, path.call_count > 0) for path in detector.backend.list_fast_paths()]
    assert statuses == [(None, True, True)] * 5


@pytest.mark.parametrize(
    ("module", "name", "corrupt"),
    [
        (torch, "cudnn_convolution_relu", lambda output: 1.1 * output),
        (device_input, "resize_in_float32", lambda image: image.flip(0)),
        (batched_postprocess, "apply_box_voting", lambda boxes: boxes + 1),
    ],
)
def test_wrong_fast_path_is_turned_off_with_one_warning(
    model, emulate_cuda, monkeypatch, capsys, module, name, corrupt
):
    _, expected = predict_pairs(model)
    emulate_cuda()
    function = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: corrupt(function(*arguments)))
    detector, actual = predict_pairs(model)
    assert_same_detections(expected, actual)
    assert sum(not path.enabled for path in detector.backend.list_fast_paths()) == 1
    assert capsys.readouterr().err.count("Warning") == 1


def test_cudnn_convolution_adds_residual(emulate_cuda):
    emulate_cuda()
    conv = torch.nn.Conv2d(8, 16, 3, stride=2, padding=1)
    x = torch.randn(2, 8, 6, 6)
    residual = torch.randn(2, 16, 3, 3)
    expected = (conv(x) + residual).relu()
    convert_convs(conv, cudnn.CudnnConv2d)
    torch.testing.assert_close(conv(x, relu=True, residual=residual), expected)
    assert cudnn.CUDNN_FUSION.enabled


def test_fast_paths_follow_changed_weights(model, emulate_cuda):
    emulate_cuda()
    detector, initial = predict_pairs(model)
    model.classification_head.output.bias.data += 1
    expected_score = torch.tensor(initial[0].scores[0]).logit().add(1).sigmoid().item()
    assert detector.predict(IMAGES[:2], 0.005)[0].scores[0] == pytest.approx(expected_score, abs=1e-4)
    model.classification_head.output.bias.data.fill_(torch.nan)
    for _ in range(2):
        with pytest.raises(retina.RunError, match="non-finite"):
            detector.predict(IMAGES[:2], 0.005)


def test_capacity_cuts_no_count_short(emulate_cuda):
    emulate_cuda()
    detector = build_detector(size=256)
    for _ in range(2):  # above the initial capacity, and then within the increased one
        assert len(detector.predict(IMAGE)) == LOCATION_COUNT * 256**2 // 320**2
    assert detector.backend.list_fast_paths()[3].call_count == 1
