"""Each fast path against the plain module."""

import copy
import platform
import subprocess
import sys

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

from retina.config.resolved import ResolvedLoss, ResolvedMatching
from retina.model.optimization import onednn
from retina.model.optimization.apply import optimize_for_export, optimize_for_inference, optimize_for_training
from retina.model.optimization.convolution import FusedConv2d, convert_convs
from retina.model.optimization.mobilenet import FusedMobileNet
from retina.model.optimization.resnet import FusedResNet
from retina.runtime.devices import cpu_has_bf16
from retina.training.assigners import GroundTruth, build_assigner
from retina.training.criterion import DetectionCriterion
from scripts.peer import generate_random_boxes
from tests.helpers import build_tiny_model
from tests.model.architectures import NANO_ARCHITECTURE


def compute_relative_error(actual, expected):
    return ((actual.float() - expected).norm() / expected.norm().clamp(min=1e-9)).item()


def append_gradients(output, inputs):
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return [output, *torch.autograd.grad((output.float() * direction).sum(), inputs, materialize_grads=True)]


def concatenate_flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def assert_all_close(actual_tensors, expected_tensors, tolerance):
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert compute_relative_error(actual, expected) < tolerance


@torch.no_grad()
def randomize_batch_norm(norm):
    norm.weight.uniform_(0.3, 1)
    norm.bias.normal_(0, 0.1)
    norm.running_mean.normal_(0, 0.1)
    norm.running_var.uniform_(0.5, 2)


def build_resnet_model(backbone="resnet18", **architecture):
    model = build_tiny_model(backbone=backbone, **architecture)
    for norm in model.backbone.list_batch_norms():
        randomize_batch_norm(norm)
    return model


def build_nano_model(**architecture):
    model = build_tiny_model(**(NANO_ARCHITECTURE | architecture))
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            randomize_batch_norm(module)
    for head in (model.classification_head, model.regression_head):
        for parameter in head.parameters():
            parameter.data.normal_(0, 0.3)
    return model


def flatten_outputs(outputs):
    """Also evaluates a sparse head, at all anchors."""
    batch_size, anchor_count, _ = outputs.class_logits.shape
    deltas = outputs.box_regression[torch.arange(batch_size)[:, None], torch.arange(anchor_count)]
    return torch.cat([outputs.class_logits - outputs.class_logits.detach().mean(), deltas], 2)


@pytest.mark.skipif(not onednn.is_onednn_available(), reason="needs oneDNN on x86")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@example(shape=(2, 3, 1), kernel_and_stride=(3, 2), relu=False, has_residual=False)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 13), st.integers(1, 13)),
    kernel_and_stride=st.sampled_from([(3, 1), (3, 1), (3, 2), (1, 1)]),
    relu=st.booleans(),
    has_residual=st.booleans(),
)
def test_onednn_and_winograd_equal_plain_layers(monkeypatch, dtype, shape, kernel_and_stride, relu, has_residual):
    is_bf16 = dtype == torch.bfloat16
    if is_bf16 and not cpu_has_bf16():
        pytest.skip("this CPU has no bf16")
    monkeypatch.setattr(onednn, "_should_use_winograd", lambda *_: kernel_and_stride == (3, 1))
    torch.manual_seed(0)
    conv = nn.Conv2d(16, 24, *kernel_and_stride, padding=kernel_and_stride[0] // 2)
    norm = nn.BatchNorm2d(24).eval()
    randomize_batch_norm(norm)
    x = torch.randn(shape[0], 16, *shape[1:], requires_grad=True)
    inputs = [x, conv.weight, conv.bias]
    expected = norm(conv(x))
    residual = None
    if has_residual:
        inputs.append(torch.randn_like(expected).requires_grad_())
        expected = expected + inputs[-1]
        residual = inputs[-1].to(dtype)

    convert_convs(conv, onednn.OneDnnConv2d)
    conv.attach_norm(norm)
    with torch.autocast("cpu", torch.bfloat16, enabled=is_bf16):
        training_output = conv(x, relu, residual)
        with torch.inference_mode():
            inference_output = conv(x, relu, residual)
    tolerance = 0.03 if is_bf16 else 2e-5
    assert compute_relative_error(inference_output, expected.relu() if relu else expected) < tolerance
    if relu:
        expected = expected * (training_output > 0)  # rounding may flip a unit that is nearly 0
    assert_all_close(append_gradients(training_output, inputs), append_gradients(expected, inputs), tolerance)


@pytest.mark.parametrize(
    ("backbone", "train_norm"), [("resnet18", False), ("resnet18", True), ("resnet26", False), ("test_resnet", False)]
)
def test_training_view_equals_plain_model_across_weight_updates(backbone, train_norm):
    model = build_resnet_model(backbone, pyramid="two_way", head_norm="none").train()
    model.freeze_backbone(4, train_norm)
    view = optimize_for_training(model)
    assert isinstance(view.backbone.body, FusedResNet) == (backbone != "test_resnet")
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    images = torch.randn(2, 3, 64, 96)
    for _ in range(2):
        actual, expected = (append_gradients(flatten_outputs(module(images)), parameters) for module in (view, model))
        assert compute_relative_error(actual[0], expected[0]) < 1e-3
        assert compute_relative_error(concatenate_flat(actual[1:]), concatenate_flat(expected[1:])) < 1e-2
        for parameter in parameters:
            parameter.data.mul_(1.1)


@pytest.mark.parametrize("train_norm", [False, True])
def test_nano_training_view_equals_plain_model_in_gradients_and_statistics(train_norm):
    model = build_nano_model(backbone="mobilenetv4_conv_small").train()
    model.freeze_backbone(4, train_norm)
    reference = copy.deepcopy(model)
    view = optimize_for_training(model)
    assert isinstance(view.backbone.body, FusedMobileNet)
    images = torch.randn(2, 3, 96, 128)
    actual, expected = (
        append_gradients(flatten_outputs(module(images)), [p for p in module.parameters() if p.requires_grad])
        for module in (view, reference)
    )
    assert compute_relative_error(actual[0], expected[0]) < 1e-3
    assert compute_relative_error(concatenate_flat(actual[1:]), concatenate_flat(expected[1:])) < 3e-2
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-3, atol=1e-4)


def test_export_view_of_nano_runs_no_batch_norm():
    view = optimize_for_export(build_nano_model(backbone="mobilenetv4_conv_small"))
    with torch.profiler.profile() as profiler:
        view(torch.randn(1, 3, 64, 64))
    operator_names = {event.key for event in profiler.key_averages()}
    assert "aten::conv2d" in operator_names and "aten::batch_norm" not in operator_names


def test_sparse_head_with_folded_batch_norm_equals_dense_head():
    model = build_nano_model(depth=2)
    features = [torch.randn(2, 16, 24 // step, 32 // step) for step in (1, 2, 4)]
    dense_regression = model.regression_head(features)
    index = (torch.randint(2, (9,)), torch.randint(dense_regression.shape[1], (9,)))
    sparse_head = optimize_for_inference(model).regression_head
    sparse_head.forward_level = None  # the dense fallback
    assert compute_relative_error(sparse_head(features)[index], dense_regression[index]) < 1e-4


@pytest.mark.parametrize("build_model", [build_resnet_model, build_nano_model])
@pytest.mark.parametrize("optimize", [optimize_for_training, optimize_for_inference, optimize_for_export])
def test_view_equals_plain_model_and_leaves_it_unchanged(optimize, build_model):
    model = build_model(backbone="resnet18" if build_model is build_resnet_model else "mobilenetv4_conv_small")
    state_dict = copy.deepcopy(model.state_dict())
    images = torch.randn(1, 3, 64, 96)
    view = optimize(model)
    with torch.no_grad():
        assert compute_relative_error(flatten_outputs(view(images)), flatten_outputs(model(images))) < 1e-4
    assert not any(isinstance(module, FusedConv2d) for module in model.modules())
    torch.testing.assert_close(model.state_dict(), state_dict, rtol=0, atol=0)
    if optimize is not optimize_for_export:
        assert list(view.state_dict()) == list(state_dict)
        torch.testing.assert_close(view.state_dict(), state_dict, rtol=0, atol=0)


@pytest.mark.parametrize("head_norm", ["none", "group"])
@pytest.mark.parametrize("anchor_count", [0, 1, 5, 60, 2000])
def test_sparse_head_equals_dense_head(monkeypatch, anchor_count, head_norm):
    # Both matrix products then occur.
    monkeypatch.setattr("retina.model.optimization.sparse_head._MIN_ONEDNN_MULTIPLICATIONS", 50_000)
    model = build_tiny_model(head_norm=head_norm, anchors=((4,), (0.5, 1, 2)), depth=3, max_level=5)
    parameters = list(model.regression_head.parameters())
    for parameter in parameters:
        parameter.data.normal_(0, 0.1)
    features = [torch.randn(2, 16, 24 // step, 32 // step, requires_grad=True) for step in (1, 2, 4)]
    dense_deltas = model.regression_head(features)
    index = (torch.randint(2, (anchor_count,)), torch.randint(dense_deltas.shape[1], (anchor_count,)))
    sparse_deltas = optimize_for_training(model).regression_head(features)[index]
    inputs = parameters + features
    assert_all_close(append_gradients(sparse_deltas, inputs), append_gradients(dense_deltas[index], inputs), 1e-4)


@pytest.mark.parametrize(("loss_kind", "matching_kind"), [("focal", "iou"), ("quality", "atss")])
def test_step_compiles_as_one_graph_with_equal_gradients(loss_kind, matching_kind):
    # The fused ResNet is the slowest part to compile, so only one case has it.
    backbone, head_norm = ("resnet18", "none") if loss_kind == "focal" else ("test_resnet", "group")
    model = build_tiny_model(head_norm=head_norm, backbone=backbone, max_level=5, depth=1).train()
    model.freeze_backbone(16, train_norm=False)
    view = optimize_for_training(model)
    assigner = build_assigner(ResolvedMatching(kind=matching_kind))
    config = ResolvedLoss(kind=loss_kind, gamma=2, box_weight=2, gamma_end=1, alpha={"b": 0.4})
    criterion = DetectionCriterion(config, model.box_coder, model.spec.class_names, torch.tensor([0.5, 2]))
    anchors = model.get_anchors((64, 64))
    ignore_boxes = torch.tensor([[[0.0, 0, 20, 64]]])
    ground_truth = GroundTruth(generate_random_boxes(3, (64, 64))[None], torch.tensor([[0, 1, 1]]), ignore_boxes)

    def compute_losses(images):
        outputs = view(model.normalize(images))
        return torch.stack(list(criterion(outputs, assigner(outputs, anchors, ground_truth)).values()))

    compiled = torch.compile(compute_losses, fullgraph=True, backend="aot_eager")
    images = torch.randint(256, (1, 64, 64, 3)).byte()
    parameters = list(model.fpn.parameters())
    for progress, stance in [(0.0, "default"), (0.5, "fail_on_recompile")]:
        criterion.update_gamma(progress)
        with torch.compiler.set_stance(stance):
            actual = append_gradients(compiled(images), parameters)
        assert_all_close(actual, append_gradients(compute_losses(images), parameters), 1e-3)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_heap_reserve_retains_freed_memory_until_deleted():
    script = """
import resource
import numpy as np
from retina.runtime.heap import HeapReserve

def get_resident_mb():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() >> 20

initial_mb = get_resident_mb()
reserve = HeapReserve()
reserve.grow_to(400 << 20)
np.ones(200 << 20, np.uint8)
print(get_resident_mb() - initial_mb)
del reserve
print(get_resident_mb() - initial_mb)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    retained_mb, remaining_mb = map(int, output.split())
    assert retained_mb > 190
    assert remaining_mb < 60
