import copy

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import batched_nms

import retina
from retina.inference.tta import merge_views
from retina.structures.detections import Detections
from retina.structures.model_spec import PostprocessConfig
from scripts.peer import compute_match_fraction, generate_random_boxes
from tests.helpers import build_tiny_model


def test_path_pil_image_and_array_give_same_detections(trained, shapes):
    detector = retina.load(trained.model)
    path = shapes / "val/0001.jpg"
    expected = detector.predict(path, threshold=0.05)
    assert len(expected) > 0
    assert (np.diff(expected.scores) <= 0).all()
    assert expected.boxes.shape == (len(expected), 4)
    assert (expected.boxes.dtype, expected.labels.dtype) == (np.float32, np.int64)
    for detections in detector.predict([str(path), Image.open(path), np.asarray(Image.open(path))], threshold=0.05):
        assert compute_match_fraction(expected, detections, 0, 0) == 1
    assert detector.predict([]) == []
    assert detector.predict(path, threshold=1).boxes.shape == (0, 4)


def test_detections_do_not_depend_on_batch(trained, shapes):
    detector = retina.load(trained.model, precision="fp32", batch_size=4)
    image = np.asarray(Image.open(shapes / "val/0001.jpg"))
    images = [image, image[:70], image[:90, ::-1], image.swapaxes(0, 1), image[::-1]]
    for image, batched_detections in zip(images, detector.predict(images, 0.03), strict=True):
        expected = detector.predict(image, 0.03)
        assert len(batched_detections) == len(expected) > 0
        assert compute_match_fraction(expected, batched_detections, 0.01, 1e-5) == 1


def test_boxes_are_in_original_pixels(trained, shapes, tmp_path):
    detector = retina.load(trained.model, precision="fp32")
    image = Image.open(shapes / "val/0001.jpg")
    image.resize((128 * 9, 96 * 9), Image.Resampling.NEAREST).save(tmp_path / "large.jpg", quality=98)
    expected_box = detector.predict(image, 0.05).boxes[0]
    large_boxes = detector.predict(tmp_path / "large.jpg", 0.05).boxes
    assert np.abs(large_boxes / 9 - expected_box).max(1).min() < 2


@pytest.mark.parametrize(
    "image",
    [
        np.zeros((9, 9, 3)),
        np.zeros((3, 9, 9), np.uint8),
        torch.zeros(9, 9, 3),
        torch.full((3, 9, 9), -2.0),
        b"text",
        7,
        "missing.jpg",
    ],
)
def test_predict_rejects_unusable_image(image):
    with pytest.raises(retina.InputError):
        retina.Detector(build_tiny_model()).predict(image)


def test_predict_rejects_diverged_weights():
    model = build_tiny_model()
    model.classification_head.output.bias.data.fill_(torch.nan)
    with pytest.raises(retina.RunError, match="non-finite"):
        retina.Detector(model).predict(np.zeros((64, 64, 3), np.uint8))


@pytest.mark.parametrize("box_count", [0, 300])
def test_merge_views_equals_torchvision_nms(box_count):
    torch.manual_seed(0)
    boxes = generate_random_boxes(box_count, (200, 200))
    scores = torch.rand(box_count)
    labels = torch.randint(3, (box_count,))
    detections = Detections(boxes.numpy(), scores.numpy(), labels.numpy())
    merged = merge_views([detections[:100], detections[100:]], PostprocessConfig(0.02, 0.5, 100), 0.2)
    expected_indices = batched_nms(boxes, scores, labels, 0.5)
    np.testing.assert_array_equal(merged.boxes, boxes[expected_indices[scores[expected_indices] >= 0.2]])


@pytest.mark.parametrize("fused", [False, True])
def test_predict_uses_weights_that_user_trained(fused):
    detector = retina.Detector(build_tiny_model(backbone="resnet18", max_level=5), "cpu", "fp32")
    image = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    initial_score = detector.predict(image, 0).scores[0]
    model = detector.model
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=fused)
    model(model.normalize(torch.tensor(image)[None])).class_logits.sum().neg().backward()
    optimizer.step()
    expected = retina.Detector(copy.deepcopy(model), "cpu", "fp32").predict(image, 0)
    assert expected.scores[0] > 1.1 * initial_score
    np.testing.assert_array_equal(detector.predict(image, 0).scores, expected.scores)


def test_forward_hooks_fire_during_predict():
    detector = retina.Detector(build_tiny_model(backbone="resnet18"), "cpu", "fp32")
    image = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    expected = detector.predict(image, 0)[:20]
    shapes = []
    norm = detector.model.train().backbone.body.layer2[0].bn1
    with norm.register_forward_hook(lambda module, inputs, output: shapes.append(output.shape)):
        assert compute_match_fraction(expected, detector.predict(image, 0)) == 1
    detector.predict(image, 0)
    assert shapes == [(1, 128, 16, 16)]
    assert detector.model.training
