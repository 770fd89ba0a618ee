import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torchvision.models.detection import _utils as torchvision_detection
from torchvision.ops.boxes import _batched_nms_vanilla

from retina.model.box_coder import BoxCoder
from retina.ops import voting
from retina.ops.boxes import compute_iou_and_giou
from retina.ops.nms import batched_nms
from retina.ops.voting import apply_box_voting
from retina.structures.boxes import box_iou
from scripts.peer import generate_random_boxes


@given(st.integers(0, 1000))
def test_box_coder_equals_torchvision(seed):
    boxes = generate_random_boxes(20, (300, 400), seed)
    anchors = generate_random_boxes(20, (300, 400), seed + 1, 16)
    deltas = BoxCoder().encode(boxes, anchors)
    torch.testing.assert_close(deltas, torchvision_detection.BoxCoder((1.0,) * 4).encode_single(boxes, anchors))
    torch.testing.assert_close(BoxCoder().decode(deltas, anchors), boxes, atol=1e-3, rtol=0)


@given(st.integers(0, 1000))
def test_iou_and_giou_equal_torchvision(seed):
    boxes1 = generate_random_boxes(20, (300, 400), seed)
    boxes2 = generate_random_boxes(30, (300, 400), seed + 1)
    expected_iou = torchvision.ops.box_iou(boxes1, boxes2)
    expected_giou = torchvision.ops.generalized_box_iou(boxes1, boxes2)
    torch.testing.assert_close(compute_iou_and_giou(boxes1[:, None], boxes2), (expected_iou, expected_giou))
    torch.testing.assert_close(box_iou(boxes1[:, None], boxes2), expected_iou)
    np.testing.assert_allclose(box_iou(boxes1.numpy()[:, None], boxes2.numpy()), expected_iou, atol=1e-6)


@given(st.integers(0, 99), st.sampled_from([0, 40, 900]))
def test_batched_nms_equals_torchvision(seed, box_count):
    torch.manual_seed(seed)
    boxes = generate_random_boxes(box_count, (200, 200), seed)
    scores = (torch.randperm(box_count) + 1) / 900
    labels = torch.randint(5, (box_count,))
    kept_scores = batched_nms(boxes[None], scores[None], labels[None], 5, 0.5, 900)[0]
    assert kept_scores.nonzero()[:, 0].tolist() == sorted(_batched_nms_vanilla(boxes, scores, labels, 0.5).tolist())


@pytest.mark.parametrize("convert", [torch.tensor, np.array])
def test_box_voting_averages_candidates_of_same_class(convert):
    boxes = convert([[[0, 0, 10, 10], [0, 0, 10, 12], [0, 0, 10, 11], [50, 50, 60, 60.0]]])
    scores = convert([[0.7, 0.3, 0.6, 0.1]])
    labels = convert([[0, 0, 1, 0]])
    voted_boxes = apply_box_voting(boxes[:, [0, 2, 3]], labels[:, [0, 2, 3]], boxes, scores, labels, 0.1)
    np.testing.assert_allclose(voted_boxes[0], [[0, 0, 10, 10.5], [0, 0, 10, 11], [50, 50, 60, 60]], atol=1e-4)


@pytest.mark.parametrize("convert", [torch.as_tensor, np.asarray])
def test_box_voting_in_chunks_equals_one_pass(monkeypatch, convert):
    torch.manual_seed(0)
    boxes = convert(generate_random_boxes(1200, (200, 200)).view(2, 600, 4))
    scores = convert(torch.rand(2, 600))
    labels = convert(torch.randint(3, (2, 600)))
    arguments = (boxes[:, :200], labels[:, :200], boxes, scores, labels, 0.2)
    expected = apply_box_voting(*arguments)
    assert abs(expected - boxes[:, :200]).max() > 1
    monkeypatch.setattr(voting, "_MAX_PAIRS", 5000)
    np.testing.assert_allclose(apply_box_voting(*arguments), expected, atol=1e-3)
