from dataclasses import replace

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

from retina import InputError
from retina.model.backbone import Backbone
from retina.model.transfer import transfer_weights
from tests.helpers import build_tiny_model


def build_architecture(backbone):
    return replace(build_tiny_model().spec.architecture, backbone=backbone)


@pytest.mark.parametrize("min_level", [2, 3])
def test_outputs_align_with_anchors_and_start_at_prior(min_level):
    model = build_tiny_model(anchors=((4, 6), (0.5, 1, 2)), min_level=min_level)
    outputs = model(torch.randn(2, 3, 96, 160))
    anchor_count = len(model.get_anchors((96, 160)).boxes)
    assert outputs.class_logits.shape == (2, anchor_count, 2)
    assert outputs.box_regression.shape == (2, anchor_count, 4)
    assert outputs.class_logits.sigmoid().median().item() == pytest.approx(0.01, rel=0.1)


def test_forward_hooks_fire_on_every_layer():
    model = build_tiny_model(backbone="resnet18", pyramid="two_way")
    modules = {model.backbone, model.fpn, model.classification_head, model.regression_head}
    modules |= {module for module in model.modules() if isinstance(module, nn.Conv2d | nn.BatchNorm2d | nn.GroupNorm)}
    called_modules = set()
    for module in modules:
        module.register_forward_hook(lambda module, inputs, output: called_modules.add(module))
    model(torch.randn(1, 3, 64, 64))
    assert called_modules == modules


@pytest.mark.parametrize("backbone", ["test_efficientnet", "test_convnext"])
def test_every_unfrozen_parameter_gets_gradient(backbone):
    model = build_tiny_model(backbone=backbone).train()
    model.freeze_backbone(4, train_norm=False)
    sum(output.sum() for output in model(torch.randn(1, 3, 128, 128))).backward()
    is_trainable = [parameter.requires_grad for parameter in model.backbone.parameters()]
    assert not is_trainable[0]
    assert any(is_trainable)
    assert all(parameter.grad is not None for parameter in model.parameters() if parameter.requires_grad)


@pytest.mark.parametrize(("train_norm", "expected_eps"), [(False, 0), (True, 1e-5)])
def test_trainable_batch_norm_replaces_zero_epsilon(train_norm, expected_eps):
    model = build_tiny_model(norm_eps=0.0).train()
    model.backbone.body.conv1[0].weight.data[0] = 0  # a dead channel, whose batch variance is 0
    model.freeze_backbone(0, train_norm)
    model(torch.randn(2, 3, 64, 64)).class_logits.sum().backward()
    assert model.backbone.body.conv1[0].weight.grad.isfinite().all()
    assert {norm.eps for norm in model.backbone.list_batch_norms()} == {expected_eps}
    assert model.spec.architecture.norm_eps == expected_eps


def test_backbone_reports_failed_download(monkeypatch):
    def fail_download(*args, **kwargs):
        raise OSError("no route")

    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", fail_download)
    with pytest.raises(InputError, match="no route.*model.pretrained"):
        Backbone(build_architecture("resnet18.tv_in1k"), pretrained=True)


def test_backbone_requires_complete_weights_file(tmp_path):
    architecture = build_architecture("test_resnet")
    state_dict = timm.create_model("test_resnet").state_dict()
    save_file(state_dict, tmp_path / "complete.safetensors")
    backbone = Backbone(architecture, tmp_path / "complete.safetensors")
    assert torch.equal(backbone.body.conv1[0].weight, state_dict["conv1.0.weight"])
    torch.save({f"encoder.{key}": tensor for key, tensor in state_dict.items()}, tmp_path / "prefixed.pth")
    with pytest.raises(InputError, match="not weights of test_resnet"):
        Backbone(architecture, tmp_path / "prefixed.pth")


@pytest.mark.parametrize(
    ("name", "message"), [("resnet81", "Did you mean"), ("test_vit", "strides"), ("hf-hub:a/b", "no model")]
)
def test_backbone_rejects_unusable_name(name, message):
    with pytest.raises(InputError, match=message):
        Backbone(build_architecture(name))


def test_transfer_weights_matches_class_outputs_by_name():
    source = build_tiny_model("abc", anchors=((4,), (0.5, 2)))
    target = build_tiny_model("cd", anchors=((4,), (0.5, 2)))
    for parameter in source.parameters():
        parameter.data.normal_(0, 0.2)
    assert transfer_weights(source, target) == ["c"]
    images = torch.randn(1, 3, 64, 64)
    source_outputs = source(images)
    target_outputs = target(images)
    torch.testing.assert_close(target_outputs.box_regression, source_outputs.box_regression)
    torch.testing.assert_close(target_outputs.class_logits[..., 0], source_outputs.class_logits[..., 2])
    new_class_scores = target_outputs.class_logits[..., 1].sigmoid()
    torch.testing.assert_close(new_class_scores, torch.full_like(new_class_scores, 0.01))
