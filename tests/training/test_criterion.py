import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, one_hot, pad
from torchvision.ops import generalized_box_iou_loss

from retina.config.resolved import ResolvedLoss, ResolvedMatching
from retina.model.box_coder import BoxCoder, DistributionBoxCoder
from retina.model.head import HeadOutputs
from retina.ops.anchors import generate_anchor_grid
from retina.structures.model_spec import AnchorSpec
from retina.training.assigners import BACKGROUND, IGNORED, GroundTruth, build_assigner
from retina.training.criterion import LOSS_NAMES, DetectionCriterion
from scripts.peer import generate_random_boxes

ANCHORS = generate_anchor_grid(AnchorSpec((4, 5.04, 6.35), (0.5, 1, 2)), range(3, 8), (160, 192))


def build_loss_config(**settings):
    return ResolvedLoss(**{"gamma": 2, "box_weight": 2, **settings})


def generate_outputs(num_classes=3, batch_size=1):
    torch.manual_seed(0)
    logits = 2 * torch.randn(batch_size, len(ANCHORS.boxes), num_classes) - 3
    deltas = 0.3 * torch.randn(batch_size, len(ANCHORS.boxes), 4)
    return HeadOutputs(logits.requires_grad_(), deltas.requires_grad_())


def assign_random_boxes(num_classes=3, batch_size=1, matching_kind="iou"):
    boxes = generate_random_boxes(9 * batch_size, (160, 192)).view(batch_size, 9, 4)
    labels = (torch.arange(9) * 10 % num_classes).expand(batch_size, -1)
    return build_assigner(ResolvedMatching(kind=matching_kind))(None, ANCHORS, GroundTruth(boxes, labels, boxes[:, :0]))


def compute_losses(outputs, assignment, config, class_weights=None, static_shapes=False):
    """The normalized classification and box losses."""
    class_names = [str(index) for index in range(outputs.class_logits.shape[2])]
    losses = DetectionCriterion(config, BoxCoder(), class_names, class_weights, static_shapes)(outputs, assignment)
    assert tuple(losses) == LOSS_NAMES
    box_loss = losses.pop("box")
    return torch.stack([sum(losses.values()), box_loss]) / assignment.num_positives


@pytest.mark.parametrize("box_loss", ["l1", "smooth_l1", "giou"])
def test_losses_and_gradients_equal_torchvision(coco_v1, monkeypatch, box_loss):
    monkeypatch.setattr(coco_v1.head.regression_head, "_loss_type", box_loss)
    outputs = generate_outputs(91)
    assignment = assign_random_boxes(91)
    targets = [{"boxes": assignment.gt_boxes[0], "labels": torch.arange(9) * 10}]
    head_outputs = {"cls_logits": outputs.class_logits, "bbox_regression": outputs.box_regression}
    reference_losses = coco_v1.compute_loss(targets, head_outputs, [ANCHORS.boxes])
    expected = torch.stack([reference_losses["classification"], reference_losses["bbox_regression"]])
    actual = compute_losses(
        outputs, assignment, build_loss_config(kind="focal", box=box_loss, box_weight=1, smooth_l1_beta=1)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)
    expected_gradients = torch.autograd.grad(expected.sum(), outputs)
    torch.testing.assert_close(torch.autograd.grad(actual.sum(), outputs), expected_gradients, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize(
    "config",
    [
        build_loss_config(),
        build_loss_config(kind="focal", box="smooth_l1"),
        build_loss_config(kind="softmax", hard_negatives=3),
    ],
)
def test_static_shapes_give_same_losses_and_gradients(config):
    outputs = generate_outputs(batch_size=2)
    assignment = assign_random_boxes(batch_size=2, matching_kind="atss")
    results = []
    for static_shapes in (False, True):
        losses = compute_losses(outputs, assignment, config, static_shapes=static_shapes)
        results.append((losses, torch.autograd.grad(losses.sum(), outputs)))
    torch.testing.assert_close(*results)


def test_class_alphas_and_weights_give_weighted_cross_entropy():
    outputs = generate_outputs()
    assignment = assign_random_boxes()
    labels = assignment.labels[0]
    alphas = torch.tensor([0.6, 0.25, 0.9])
    weights = torch.tensor([1, 2, 5.0])
    targets = one_hot(labels + 2, 5)[:, 2:]
    losses = binary_cross_entropy_with_logits(outputs.class_logits[0], targets.float(), reduction="none")
    expected = (losses * weights * torch.where(targets > 0, alphas, 1 - alphas))[labels != IGNORED].sum()
    config = build_loss_config(kind="focal", gamma=0, alpha={"0": 0.6, "2": 0.9})
    torch.testing.assert_close(compute_losses(outputs, assignment, config, weights)[0], expected / targets.sum())


def test_softmax_with_ohem_is_cross_entropy_of_positives_and_hard_negatives():
    outputs = generate_outputs()
    assignment = assign_random_boxes()
    logits = outputs.class_logits[0]
    labels = assignment.labels[0]
    positive_count = int(assignment.num_positives)
    hard_negatives = logits.amax(1).masked_fill(labels != BACKGROUND, -99).topk(3 * positive_count).indices
    indices = torch.cat([(labels >= 0).nonzero()[:, 0], hard_negatives])
    expected = cross_entropy(pad(logits, (1, 0))[indices], labels[indices] + 1, reduction="sum") / positive_count
    config = build_loss_config(kind="softmax", gamma=0, alpha="none", hard_negatives=3)
    torch.testing.assert_close(compute_losses(outputs, assignment, config)[0], expected)


@pytest.mark.parametrize("static_shapes", [False, True])
def test_task_aligned_distribution_losses_equal_their_definitions(static_shapes):
    torch.manual_seed(0)
    anchors = generate_anchor_grid(AnchorSpec((4,), (1,)), range(3, 6), (160, 192))
    box_coder = DistributionBoxCoder(4)
    outputs = HeadOutputs(*(torch.randn(1, len(anchors.boxes), size, requires_grad=True) for size in (3, 64)))
    gt_boxes = torch.tensor([[[10.0, 20, 90, 70], [100, 60, 131, 150], [0, 0, 0, 0]]])
    ground_truth = GroundTruth(gt_boxes, torch.tensor([[2, 1, 0]]), gt_boxes[:, :0])
    assignment = build_assigner(ResolvedMatching(kind="task_aligned"), box_coder)(outputs, anchors, ground_truth)
    config = build_loss_config(gamma=0, box_weight=3, distribution_weight=0.7)
    losses = DetectionCriterion(config, box_coder, "abc", static_shapes=static_shapes)(outputs, assignment)

    is_positive = assignment.labels[0] >= 0
    target_scores = assignment.target_scores[0]
    class_targets = one_hot(assignment.labels[0].clamp(min=0), 3) * target_scores[:, None]
    class_loss = binary_cross_entropy_with_logits(outputs.class_logits[0], class_targets, reduction="sum")
    target_boxes = gt_boxes[0, assignment.matched_gt_indices[0, is_positive]]
    regression = outputs.box_regression[0, is_positive]
    giou_losses = generalized_box_iou_loss(box_coder.decode(regression, anchors.boxes[is_positive]), target_boxes)
    bins = box_coder.encode(target_boxes, anchors.boxes[is_positive]).flatten()
    lower_losses = cross_entropy(regression.view(-1, 16), bins.floor().long(), reduction="none")
    upper_losses = cross_entropy(regression.view(-1, 16), bins.ceil().long(), reduction="none")
    distribution_losses = torch.lerp(lower_losses, upper_losses, bins.frac()).view(-1, 4).mean(1)
    box_loss = ((3 * giou_losses + 0.7 * distribution_losses) * target_scores[is_positive]).sum()

    assert is_positive.sum() == 18
    torch.testing.assert_close(losses["box"], box_loss)
    torch.testing.assert_close(sum(losses.values()), class_loss + box_loss)
    expected_gradients = torch.autograd.grad(class_loss + box_loss, outputs)
    torch.testing.assert_close(torch.autograd.grad(sum(losses.values()), outputs), expected_gradients)
