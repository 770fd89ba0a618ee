from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.profiler import ProfilerActivity, profile
from torchvision.models.detection._utils import Matcher
from torchvision.ops import box_iou

from retina.model.box_coder import BoxCoder
from retina.model.head import HeadOutputs
from retina.ops.anchors import generate_anchor_grid
from retina.structures.model_spec import AnchorSpec
from retina.training.assigners import (
    BACKGROUND,
    IGNORED,
    ATSSAssigner,
    GroundTruth,
    MaxIoUAssigner,
    TaskAlignedAssigner,
)
from scripts.peer import generate_random_boxes

NINE_ANCHORS = AnchorSpec((4, 5.04, 6.35), (0.5, 1, 2))
SINGLE_ANCHOR = AnchorSpec((4,), (1,))
MAX_IOU_ASSIGNER = MaxIoUAssigner(0.5, 0.4)
ATSS_ASSIGNER = ATSSAssigner(9)
TASK_ALIGNED_ASSIGNER = TaskAlignedAssigner(9, BoxCoder())


def match_with_torchvision(gt_boxes, anchors):
    return Matcher(0.5, 0.4, allow_low_quality_matches=True)(box_iou(gt_boxes, anchors.boxes))


def match_with_reference_atss(gt_boxes, anchors):
    """The paper's algorithm, on the full IoU matrix."""
    iou = box_iou(gt_boxes, anchors.boxes)
    centers = (anchors.boxes[:, :2] + anchors.boxes[:, 2:]) / 2
    positive_iou = torch.full_like(iou, -1)
    for gt_index, box in enumerate(gt_boxes):
        distances = (centers - (box[:2] + box[2:]) / 2).norm(dim=1)
        levels = pairwise(anchors.level_starts)
        candidates = torch.cat([start + distances[start:end].argsort()[:9] for start, end in levels])
        candidate_iou = iou[gt_index, candidates]
        is_inside = ((centers[candidates] > box[:2]) & (centers[candidates] < box[2:])).all(1)
        positives = candidates[is_inside & (candidate_iou >= candidate_iou.mean() + candidate_iou.std())]
        if not len(positives):
            positives = candidates[candidate_iou >= 0.9999 * candidate_iou.max()][:1]
        positive_iou[gt_index, positives] = iou[gt_index, positives]
    max_iou, matches = positive_iou.max(0)
    return torch.where(max_iou > 0, matches, BACKGROUND)


@given(st.integers(0, 1000), st.integers(1, 30), st.sampled_from(["centered", "torchvision"]))
def test_max_iou_assigner_equals_torchvision_in_padded_batch(seed, box_count, convention):
    anchor_spec = AnchorSpec(NINE_ANCHORS.sizes, NINE_ANCHORS.ratios, convention)
    anchors = generate_anchor_grid(anchor_spec, range(3, 8), (160, 224))
    gt_boxes = generate_random_boxes(60, (160, 224), seed).view(2, 30, 4)
    gt_boxes[0, box_count:] = 0
    matches = MAX_IOU_ASSIGNER.match(gt_boxes, anchors)
    assert torch.equal(matches[0], match_with_torchvision(gt_boxes[0, :box_count], anchors))
    assert torch.equal(matches[1], match_with_torchvision(gt_boxes[1], anchors))


@given(st.integers(0, 1000), st.integers(1, 12))
def test_atss_assigner_equals_reference(seed, box_count):
    anchors = generate_anchor_grid(SINGLE_ANCHOR, range(3, 6), (192, 256))
    gt_boxes = generate_random_boxes(box_count, (192, 256), seed)
    assert torch.equal(ATSS_ASSIGNER.match(gt_boxes[None], anchors)[0], match_with_reference_atss(gt_boxes, anchors))


@pytest.mark.parametrize("assigner", [MAX_IOU_ASSIGNER, ATSS_ASSIGNER])
def test_box_outside_image_or_without_area_matches_nothing(assigner):
    gt_boxes = torch.tensor([[[5000.0, 5000, 5050, 5050], [0, 0, 0, 0]]])
    assert (assigner.match(gt_boxes, generate_anchor_grid(NINE_ANCHORS, range(3, 8), (128, 128))) == BACKGROUND).all()


@pytest.mark.parametrize("assigner", [MAX_IOU_ASSIGNER, ATSS_ASSIGNER])
def test_box_between_anchor_centers_gets_anchor(assigner):
    anchors = generate_anchor_grid(SINGLE_ANCHOR, range(3, 6), (128, 128))
    assert (assigner.match(torch.tensor([[[39.0, 39, 41, 41]]]), anchors) == 0).any()


def test_max_iou_assigner_bounds_memory_with_2000_boxes():
    anchors = generate_anchor_grid(NINE_ANCHORS, range(3, 8), (256, 256))
    gt_boxes = generate_random_boxes(2000, (256, 256))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        matches = MAX_IOU_ASSIGNER.match(gt_boxes[None], anchors)[0]
    iou_matrix_bytes = 4 * len(gt_boxes) * len(anchors.boxes)
    assert 0 < max(event.self_cpu_memory_usage for event in profiler.events()) < iou_matrix_bytes / 10
    assert torch.equal(matches, match_with_torchvision(gt_boxes, anchors))


def test_anchors_inside_ignore_box_are_ignored_unless_positive():
    anchors = generate_anchor_grid(SINGLE_ANCHOR, range(3, 6), (256, 256))
    gt_boxes = torch.tensor([[[40.0, 40, 72, 72]]])
    ground_truth = GroundTruth(gt_boxes, torch.tensor([[7]]), torch.tensor([[[0.0, 0, 128, 256]]]))
    assignment = ATSS_ASSIGNER(None, anchors, ground_truth)
    labels = assignment.labels[0]
    is_positive = ATSS_ASSIGNER.match(gt_boxes, anchors)[0] >= 0
    is_inside = (anchors.boxes >= 0).all(1) & (anchors.boxes[:, 2] <= 128) & (anchors.boxes[:, 3] <= 256)
    assert assignment.num_positives == is_positive.sum() > 0
    assert torch.equal(labels == 7, is_positive)
    assert (labels[is_inside & ~is_positive] == IGNORED).all()
    assert (labels[anchors.boxes[:, 0] >= 128] == BACKGROUND).all()


def assign_with_reference_tood(gt_boxes, gt_labels, anchors, scores, predicted_boxes):
    """The paper's algorithm, one box at a time. Returns the matches and the target scores."""
    iou = box_iou(gt_boxes, predicted_boxes).clamp(min=1e-4)
    alignment = scores.T[gt_labels] ** 0.5 * iou**6
    centers = (anchors.boxes[:, :2] + anchors.boxes[:, 2:]) / 2
    positive_iou = torch.zeros_like(iou)
    for gt_index, box in enumerate(gt_boxes):
        candidates = ((centers > box[:2]) & (centers < box[2:])).all(1).nonzero()[:, 0]
        positives = candidates[alignment[gt_index, candidates].argsort(descending=True)[:9]]
        positive_iou[gt_index, positives] = iou[gt_index, positives]
    max_iou, matches = positive_iou.max(0)
    matches[max_iou == 0] = BACKGROUND
    target_scores = torch.zeros(len(matches))
    for gt_index in matches[matches >= 0].unique():
        is_positive = matches == gt_index
        box_alignment = alignment[gt_index, is_positive]
        target_scores[is_positive] = box_alignment / box_alignment.max() * iou[gt_index, is_positive].max()
    return matches, target_scores


@pytest.mark.parametrize("max_pairs", [1 << 20, 2000])
@pytest.mark.parametrize("seed", range(3))
def test_task_aligned_assigner_equals_reference_in_padded_batch(monkeypatch, seed, max_pairs):
    monkeypatch.setattr("retina.training.assigners._MAX_CPU_PAIRS", max_pairs)
    torch.manual_seed(seed)
    anchors = generate_anchor_grid(SINGLE_ANCHOR, range(3, 6), (160, 224))
    top_left = 100 * torch.rand(2, 20, 2)
    gt_boxes = torch.cat([top_left, top_left + 16 + 60 * torch.rand(2, 20, 2)], 2)
    box_counts = (7, 20)
    gt_boxes[0, box_counts[0] :] = 0
    gt_labels = torch.randint(3, (2, 20))
    outputs = HeadOutputs(torch.randn(2, len(anchors.boxes), 3), 0.2 * torch.randn(2, len(anchors.boxes), 4))
    assignment = TASK_ALIGNED_ASSIGNER(outputs, anchors, GroundTruth(gt_boxes, gt_labels, gt_boxes[:, :0]))
    predicted_boxes = BoxCoder().decode(outputs.box_regression, anchors.boxes)
    for index, box_count in enumerate(box_counts):
        scores = outputs.class_logits[index].sigmoid()
        matches, target_scores = assign_with_reference_tood(
            gt_boxes[index, :box_count], gt_labels[index, :box_count], anchors, scores, predicted_boxes[index]
        )
        assert (matches >= 0).sum() > 4 * box_count
        assert torch.equal(assignment.labels[index], torch.where(matches >= 0, gt_labels[index, matches], BACKGROUND))
        assert torch.equal(assignment.matched_gt_indices[index], matches.clamp(min=0))
        torch.testing.assert_close(assignment.target_scores[index], target_scores)


def test_task_aligned_assigner_matches_tiny_box_whatever_the_predictions_and_no_padding():
    anchors = generate_anchor_grid(SINGLE_ANCHOR, range(3, 6), (128, 128))
    gt_boxes = torch.tensor([[[39.0, 39, 41, 41]], [[0, 0, 0, 0]]])  # between the anchors' centers
    outputs = HeadOutputs(torch.full((2, len(anchors.boxes), 1), -200.0), torch.full((2, len(anchors.boxes), 4), -9.0))
    ground_truth = GroundTruth(gt_boxes, torch.zeros(2, 1, dtype=torch.int64), gt_boxes[:, :0])
    assignment = TASK_ALIGNED_ASSIGNER(outputs, anchors, ground_truth)
    assert (assignment.target_scores[0] > 0).sum() == assignment.num_positives >= 4
    assert (assignment.labels[1] == BACKGROUND).all() and not assignment.target_scores[1].any()
