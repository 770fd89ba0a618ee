"""Inference on a CUDA device, against the plain computation. Run with `pytest -m gpu`."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torchvision.ops import batched_nms

import retina
from retina.model.optimization.cuda_graphs import EAGER_CALLS
from retina.model.optimization.cudnn import CUDNN_FUSION
from retina.model.optimization.runner import InferenceRunner
from retina.ops.nms import apply_matrix_nms
from retina.ops.resizing import resize_for_model, resize_in_float32
from retina.runtime.devices import autocast
from scripts.peer import compute_match_fraction, generate_random_boxes
from tests.helpers import build_tiny_model
from tests.inference.test_detection_limits import IMAGE, LOCATION_COUNT, build_detector

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)
CALL_COUNT = EAGER_CALLS + 5  # enough for every graph to be captured, verified and replayed
THRESHOLD = 0.002  # nearly every output passes, so that the capacity of NMS is the same for every batch


def build_model(head_norm="none"):
    """Its scores depend on the image, and are spread widely enough that rounding does not reorder them."""
    model = build_tiny_model(head_norm=head_norm, backbone="resnet18", max_level=5, depth=1)
    for name, parameter in model.backbone.named_parameters():
        if name.endswith("bn2.weight"):  # timm starts these at 0, which would hide the blocks' convolutions
            torch.nn.init.constant_(parameter, 0.5)
    for head in (model.classification_head, model.regression_head):
        torch.nn.init.kaiming_normal_(head.convs[0].weight)
    with torch.no_grad():
        logits = model(model.normalize(torch.tensor(generate_images(1)[0][:96, :128])[None])).class_logits
        model.classification_head.output.weight /= logits.std()
    model.spec = replace(model.spec, decoding=replace(model.spec.decoding, vote=True))
    return model


def generate_images(count):
    coarse_noise = np.random.default_rng(0).integers(0, 256, (count, 19, 30, 3), np.uint8)
    return list(coarse_noise.repeat(5, 1).repeat(5, 2))


@pytest.mark.parametrize(("convention", "tolerance"), [("antialiased", 2), ("torchvision", 0.1)])
@pytest.mark.parametrize("image_size", [(40, 53), (333, 444), (900, 1200)])
def test_resizing_equals_cpu(convention, tolerance, image_size):
    image = np.random.default_rng(0).integers(0, 256, (600, 800, 3), np.uint8)
    actual = resize_in_float32(torch.tensor(image, device=CUDA), image_size, convention).cpu()
    differences = (actual - resize_for_model(image, image_size, convention)).abs()
    assert differences.max() <= tolerance
    assert differences.mean() < 0.15


def test_matrix_nms_equals_torchvision():
    boxes = generate_random_boxes(4000, (400, 400)).view(2, 2000, 4).to(CUDA)
    labels = (torch.arange(4000, device=CUDA) % 2).view(2, 2000)
    is_kept, has_converged = apply_matrix_nms(boxes, labels, torch.ones_like(labels, dtype=torch.bool), 0.5)
    assert has_converged.all()
    for index in range(2):
        expected = batched_nms(boxes[index].double(), torch.linspace(1, 0, 2000).double().to(CUDA), labels[index], 0.5)
        assert is_kept[index].nonzero()[:, 0].tolist() == expected.tolist()


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0.01), ("fp16", 0.01), ("bf16", 0.06)])
@torch.no_grad()
def test_fused_and_captured_forward_pass_equals_cpu(precision, tolerance):
    model = build_model()
    runner = InferenceRunner(copy.deepcopy(model).to(CUDA))
    for image in generate_images(CALL_COUNT):  # they differ, so a replay that kept its captured input would fail
        inputs = model.normalize_and_pad(torch.tensor(image)[None])
        with autocast(CUDA, precision):
            actual = runner(inputs.to(CUDA)).box_regression.float().cpu()
        expected = model(inputs).box_regression
        assert (actual - expected).norm() < tolerance * expected.norm()
    assert (CUDNN_FUSION.failure, runner.graph_fast_path.failure) == (None, None)
    assert CUDNN_FUSION.call_count and runner.graph_fast_path.call_count


@pytest.mark.parametrize(("head_norm", "batch_size"), [("none", 1), ("group", 3)])
def test_every_fast_path_runs_and_gives_detections_of_cpu(head_norm, batch_size):
    reference = retina.Detector(build_model(head_norm), "cpu", "fp32")
    detector = retina.Detector(build_model(head_norm), "cuda", "fp32", batch_size=batch_size)
    images = generate_images(CALL_COUNT * batch_size)
    match_fractions = [
        compute_match_fraction(expected[:10], actual, 1, 0.01)
        for expected, actual in zip(
            reference.predict(images, THRESHOLD), detector.predict(images, THRESHOLD), strict=True
        )
    ]
    assert np.mean(match_fractions) > 0.9
    for fast_path in detector.backend.list_fast_paths():
        assert fast_path.enabled and fast_path.is_verified and fast_path.call_count, fast_path


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_batch_is_read_back_once(precision):
    detector = retina.Detector(build_model(), "cuda", precision)
    images = generate_images(4)
    for _ in range(CALL_COUNT):
        expected = detector.predict(images, THRESHOLD)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="called a synchronizing") as records:
            actual = detector.predict(images, THRESHOLD)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(record.message) for record in records) == 1
    assert compute_match_fraction(expected[3], actual[3]) == 1
    assert [path.failure for path in detector.backend.list_fast_paths()] == [None] * 5


def test_graph_follows_changed_weights():
    detector = retina.Detector(build_model(), "cuda", "fp32")
    [image] = generate_images(1)
    for _ in range(CALL_COUNT):
        score = detector.predict(image, THRESHOLD).scores[0]
    detector.model.classification_head.output.bias.data += 1
    expected_score = torch.tensor(score).logit().add(1).sigmoid().item()
    assert detector.predict(image, THRESHOLD).scores[0] == pytest.approx(expected_score, abs=0.005)


def test_no_count_is_cut_short():
    detector = retina.Detector(build_detector(vote=True).model, "cuda", size=320)
    assert [len(detector.predict(IMAGE)) for _ in range(3)] == [LOCATION_COUNT] * 3
