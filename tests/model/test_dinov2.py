from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from torch.nn.functional import interpolate, pad

import retina
from retina.exporting.calibration import FULL_SCOPE
from retina.exporting.onnx_graph import write_onnx
from retina.exporting.openvino_model import write_int8_openvino
from retina.inference.backends.optional import import_optional
from retina.model import dinov2
from retina.model.dinov2 import Dinov2
from retina.model.metadata import ExportSettings
from retina.model.optimization.apply import optimize_for_inference
from retina.model.pretrained.backbones import get_dinov2_name
from scripts.peer import compute_match_fraction
from tests.helpers import build_tiny_model


@pytest.fixture
def tiny_dinov2(monkeypatch):
    """Makes DINOv2 narrow, shallow and random, with a LayerScale of 1 so that every block affects the output."""
    create_model = timm.create_model

    def create_tiny_model(name, *args, **kwargs):
        if "dinov2" in name:
            kwargs |= {"embed_dim": 16, "num_heads": 2, "depth": 4, "init_values": 1.0}
        return create_model(name, *args, **kwargs)

    monkeypatch.setattr(timm, "create_model", create_tiny_model)


def build_architecture():
    return replace(build_tiny_model().spec.architecture, backbone="resnet18.tv_in1k", dinov2="small")


def normalize_for(images, timm_name):
    config = timm.get_pretrained_cfg(timm_name)
    return (images - torch.tensor(config.mean)[:, None, None]) / torch.tensor(config.std)[:, None, None]


@torch.no_grad()
@pytest.mark.parametrize("backbone", ["resnet18.tv_in1k", "test_resnet"])
def test_plain_and_fused_features_equal_timm_under_any_normalization(tiny_dinov2, backbone):
    model = build_tiny_model(backbone=backbone, dinov2="small")
    plain_module = model.backbone.dinov2
    for block in plain_module.body.blocks:
        torch.nn.init.normal_(block.attn.qkv.weight, std=0.3)
        torch.nn.init.normal_(block.attn.proj.weight, std=0.3)
    fused_module = optimize_for_inference(model).backbone.dinov2
    images = torch.rand(2, 3, 592, 592)
    stages = plain_module.body.forward_intermediates(normalize_for(images, get_dinov2_name("small")), 3, norm=True)[1]
    expected = torch.cat(stages, 1)
    for module in (plain_module, fused_module):
        torch.testing.assert_close(module(normalize_for(images, backbone)), expected, atol=1e-4, rtol=1e-4)
    with torch.autocast("cpu", torch.bfloat16):
        assert (fused_module(normalize_for(images, backbone)) - expected).abs().mean() < 0.02


@torch.no_grad()
def test_pretrained_features_survive_larger_patches():
    torch.manual_seed(0)
    images = normalize_for(interpolate(torch.rand(1, 3, 6, 8), (96, 128), mode="bilinear"), get_dinov2_name("small"))
    reference = timm.create_model(get_dinov2_name("small"), True, dynamic_img_size=True).eval()
    stages = reference.forward_intermediates(interpolate(images, (84, 112), mode="bilinear"), [5, 8, 11], norm=True)[1]
    features = Dinov2(build_architecture(), True).eval()(images)
    assert torch.cosine_similarity(features, torch.cat(stages, 1)).mean() > 0.95


@torch.no_grad()
def test_large_image_is_partitioned_into_equal_windows(tiny_dinov2, monkeypatch):
    monkeypatch.setattr(dinov2, "_MAX_WINDOW_SIZE", 4)
    module = Dinov2(build_architecture(), False).eval()
    module.body.patch_embed.proj.bias.zero_()
    images = torch.randn(2, 3, 96, 160)
    window_rows = [row.split(64, 3) for row in pad(images, (0, 32)).split(48, 2)]
    expected = torch.cat([torch.cat([module(window) for window in row], 3) for row in window_rows], 2)
    torch.testing.assert_close(module(images), expected[..., :10])


@pytest.mark.parametrize(
    ("backbone", "min_level", "frozen_stride", "trainable_block_count"),
    [("test_resnet", 2, 0, 4), ("resnet18", 3, 8, 2), ("test_convnext", 5, 4, 2), ("test_efficientnet", 4, 16, 0)],
)
def test_every_unfrozen_parameter_gets_gradient(tiny_dinov2, backbone, min_level, frozen_stride, trainable_block_count):
    model = build_tiny_model(backbone=backbone, min_level=min_level, dinov2="small", pyramid="two_way").train()
    model.freeze_backbone(frozen_stride, train_norm=False)
    logits, deltas = model(torch.randn(1, 3, 96, 160))
    assert logits.shape[1] == len(model.get_anchors((96, 160)).boxes)
    (logits.sum() + deltas.sum()).backward()
    assert sum(block.ls1.gamma.requires_grad for block in model.backbone.dinov2.body.blocks) == trainable_block_count
    assert all(parameter.grad is not None for parameter in model.parameters() if parameter.requires_grad)


def test_plain_model_compiles_as_one_graph(tiny_dinov2):
    model = build_tiny_model(dinov2="small", pyramid="two_way", max_level=5)
    images = torch.randn(1, 3, 64, 96)
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(images), model(images))


def test_export_uses_same_windows_and_int8_skips_transformer(tiny_dinov2, tmp_path):
    model = build_tiny_model(dinov2="small", pyramid="two_way", depth=0, max_level=5)
    torch.nn.init.normal_(model.classification_head.output.weight, std=0.5)
    write_onnx(model, tmp_path / "model.onnx", ExportSettings())
    image = np.random.default_rng(0).integers(0, 256, (800, 1600, 3), np.uint8)
    detector = retina.Detector(model, "cpu", "fp32", size=1600)
    detector.apply_evaluation_limits(100)
    expected = detector.predict(image, 0.02)[:20]
    assert len(expected) == 20
    assert compute_match_fraction(expected, retina.load(tmp_path / "model.onnx", size=1600).predict(image, 0.02)) == 1

    write_int8_openvino(tmp_path / "model.onnx", tmp_path / "int8.xml", [image[None, :64, :64]], FULL_SCOPE)
    nodes = import_optional("openvino", "openvino").Core().read_model(tmp_path / "int8.xml").get_ordered_ops()
    quantized_outputs = [node.output(0) for node in nodes if node.get_type_name() == "FakeQuantize"]
    consumers = {port.get_node().get_type_name() for output in quantized_outputs for port in output.get_target_inputs()}
    assert "Convolution" in consumers
    assert "MatMul" not in consumers


def test_dinov2_reports_failed_download(monkeypatch):
    def fail_download(*args, **kwargs):
        raise OSError("no route")

    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", fail_download)
    with pytest.raises(retina.InputError, match="no route.*cache"):
        Dinov2(build_architecture(), True)
