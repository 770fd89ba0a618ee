import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from retina.model.box_coder import BoxCoder
from retina.model.head import HeadOutputs
from retina.model.optimization.batched_postprocess import postprocess_batch, unpack_detections
from retina.model.postprocess import Postprocessor, convert_softmax_logits
from retina.ops.anchors import generate_anchor_grid
from retina.structures.detections import Detections
from retina.structures.model_spec import AnchorSpec, PostprocessConfig
from scripts.peer import compute_match_fraction

ANCHORS = generate_anchor_grid(AnchorSpec((4,), (0.5, 1, 2)), range(3, 8, 2), (128, 160))


@given(st.integers(0, 99), st.sampled_from([1, 3, 80]), st.sampled_from([0.0, 0.05, 0.9, 1.0]), st.integers(1, 40))
def test_candidates_equal_plain_threshold_and_sort(seed, num_classes, threshold, limit):
    torch.manual_seed(seed)
    logits = 2 * torch.randn(2, len(ANCHORS.boxes), num_classes) - 6
    postprocessor = Postprocessor(PostprocessConfig(0, 0.5, 100, candidates_per_level=limit), BoxCoder())
    candidates = postprocessor.select_candidates(logits, ANCHORS, threshold)
    for image_index, image_logits in enumerate(logits):
        expected = []
        for start, end in zip(ANCHORS.level_starts, ANCHORS.level_starts[1:], strict=False):
            scores = image_logits[start:end].flatten().sigmoid()
            indices = scores.argsort(descending=True)[:limit]
            expected += (start * num_classes + indices[scores[indices] > threshold]).tolist()
        anchor_indices, labels, scores = (tensor[image_index] for tensor in candidates[:3])
        assert sorted((anchor_indices * num_classes + labels)[scores > 0].tolist()) == sorted(expected)


@pytest.mark.parametrize("softmax", [False, True])
def test_static_shapes_give_same_detections(softmax):
    torch.manual_seed(0)
    outputs = HeadOutputs(2 * torch.randn(2, len(ANCHORS.boxes), 3) - 6, 0.1 * torch.randn(2, len(ANCHORS.boxes), 4))
    postprocessor = Postprocessor(PostprocessConfig(0.02, 0.6, 100, 200, vote=True, softmax=softmax), BoxCoder())
    image_sizes = torch.tensor([[128, 160], [100, 130]])
    dynamic = postprocessor(outputs, ANCHORS, image_sizes, 0.1)
    static = postprocessor(outputs, ANCHORS, image_sizes)
    assert static.boxes.shape == (2, 100, 4)
    assert (dynamic.scores > 0).sum() > 20
    assert dynamic.boxes[1, :, 2].max() <= 130.001
    for name in ("boxes", "scores", "labels"):
        torch.testing.assert_close(
            getattr(static, name)[static.scores > 0.1], getattr(dynamic, name)[dynamic.scores > 0]
        )


class Float16Rounding(TorchFunctionMode):
    """Rounds every result as a runtime does that computes a whole graph in fp16."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return result.half().float() if isinstance(result, torch.Tensor) and result.is_floating_point() else result


def test_static_shapes_survive_fp16():
    torch.manual_seed(0)
    anchors = generate_anchor_grid(AnchorSpec((4,), (1,)), range(5, 8), (1024, 1024))  # of 128 to 512 px
    logits = (2 * torch.randn(1, len(anchors.boxes), 7) - 6).half().float()
    outputs = HeadOutputs(logits, 0.1 * torch.randn(1, len(anchors.boxes), 4))
    postprocessor = Postprocessor(PostprocessConfig(0.02, 0.6, 100, vote=True), BoxCoder())
    image_sizes = torch.tensor([[900.0, 1024.0]])
    expected = postprocessor(outputs, anchors, image_sizes)
    with Float16Rounding():
        actual = postprocessor(outputs, anchors, image_sizes)
    assert (expected.boxes[..., 2:] - expected.boxes[..., :2]).prod(2).max() > 2**16
    assert actual.boxes.isfinite().all()
    expected_detections, actual_detections = (
        Detections(*(tensor[0].numpy() for tensor in detections[:3])) for detections in (expected, actual)
    )
    assert compute_match_fraction(expected_detections, actual_detections, 2, 1e-3) >= 0.95


def test_softmax_scores_include_background_logit():
    logits = torch.tensor([[[0.0, 1, 2]]])
    torch.testing.assert_close(convert_softmax_logits(logits).sigmoid(), logits.exp() / (1 + logits.exp().sum()))


@given(
    st.integers(0, 99),
    st.sampled_from([1, 3, 20]),
    st.sampled_from([0.0, 0.05, 0.3]),
    st.sampled_from([10, 1000]),
    st.booleans(),
    st.booleans(),
)
def test_postprocess_batch_equals_postprocessor(seed, num_classes, threshold, max_detections, vote, softmax):
    torch.manual_seed(seed)
    anchor_count = len(ANCHORS.boxes)
    outputs = HeadOutputs(2 * torch.randn(2, anchor_count, num_classes) - 4, 0.1 * torch.randn(2, anchor_count, 4))
    postprocessor = Postprocessor(PostprocessConfig(0.02, 0.5, max_detections, 100, vote, softmax), BoxCoder())
    image_sizes = torch.tensor([[128, 160], [100, 130]])
    logits_by_level = outputs.class_logits.tensor_split(ANCHORS.level_starts[1:-1], 1)
    inputs = (image_sizes, ANCHORS.boxes, outputs.box_regression, *logits_by_level)
    expected = postprocessor(outputs, ANCHORS, image_sizes, threshold)
    assert expected.scores.count_nonzero(1).min() >= 10
    for capacity in (20, 300):
        actual, _, is_complete = unpack_detections(*postprocess_batch(postprocessor, threshold, capacity, *inputs))
        assert is_complete.all() or capacity == 20
        for index in is_complete.nonzero()[:, 0]:
            for actual_values, expected_values in zip(actual[:3], expected[:3], strict=True):
                torch.testing.assert_close(
                    actual_values[index][actual.scores[index] > 0], expected_values[index][expected.scores[index] > 0]
                )
            cutoff_scores = [detections.cutoff_scores[index].clamp(min=threshold) for detections in (actual, expected)]
            torch.testing.assert_close(*cutoff_scores)
