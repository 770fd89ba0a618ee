import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops.boxes import _batched_nms_vanilla

from retina.ops.nms import apply_matrix_nms
from scripts.peer import generate_random_boxes


@given(st.integers(0, 99), st.sampled_from([0.3, 0.6]))
def test_matrix_nms_equals_torchvision(seed, iou_threshold):
    torch.manual_seed(seed)
    boxes = generate_random_boxes(600, (200, 200), seed).view(2, 300, 4)
    labels = torch.randint(2, (2, 300))
    counts = (300, 170)
    is_kept, has_converged = apply_matrix_nms(
        boxes, labels, torch.arange(300) < torch.tensor(counts)[:, None], iou_threshold
    )
    assert has_converged.all()
    for index, count in enumerate(counts):
        scores = torch.linspace(1, 0.1, count)
        expected = _batched_nms_vanilla(boxes[index, :count], scores, labels[index, :count], iou_threshold)
        assert is_kept[index].nonzero()[:, 0].tolist() == expected.tolist()


def test_matrix_nms_reports_chain_that_needs_more_iterations():
    boxes = torch.tensor([0.0, 0, 10, 10]) + torch.arange(40)[:, None] * torch.tensor([2, 0, 2, 0])
    is_candidate = torch.arange(40) < torch.tensor([[40], [6]])
    is_kept, has_converged = apply_matrix_nms(boxes.expand(2, -1, -1), torch.zeros(2, 40), is_candidate, 0.6)
    assert has_converged.tolist() == [False, True]
    assert is_kept[1].nonzero()[:, 0].tolist() == [0, 2, 4]
