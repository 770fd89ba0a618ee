import pytest
import torch

import retina
from retina.config import load_config
from retina.config.schema import Train
from retina.data.annotations.discovery import read_dataset
from retina.training.class_weights import compute_class_weights
from retina.training.muon import Muon, orthogonalize
from retina.training.schedule import Schedule
from tests.training.steps import build_train_step


@pytest.mark.parametrize("is_tall", [False, True])
def test_orthogonalize_keeps_the_singular_vectors_and_equalizes_the_values(is_tall):
    torch.manual_seed(0)
    matrices = torch.randn(2, 8, 40) * torch.logspace(0, -1.5, 8)[:, None]
    if is_tall:
        matrices = matrices.mT
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    singular_values = left.mT @ orthogonalize(matrices) @ right.mT
    torch.testing.assert_close(singular_values, torch.eye(8).expand(2, 8, 8), atol=0.35, rtol=0)
    assert (singular_values * (1 - torch.eye(8))).abs().max() < 1e-3


def test_muon_matches_torch_on_flattened_filters():
    torch.manual_seed(0)
    initial = torch.randn(8, 4, 3, 3)
    actual = initial.clone().requires_grad_()
    expected = initial.flatten(1).clone().requires_grad_()
    optimizer = Muon([{"params": [actual], "lr": 0.1, "weight_decay": 0.1}], momentum=0.9)
    reference = torch.optim.Muon([expected], 0.1, 0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    for gradient in torch.randn(3, 8, 4, 3, 3):
        actual.grad = gradient.clone()
        expected.grad = gradient.flatten(1).clone()
        optimizer.step()
        reference.step()
    assert (actual.flatten(1) - expected).norm() < 0.03 * (actual - initial).norm()  # torch computes in bf16


@pytest.mark.parametrize("backbone_muon", [False, True])
def test_backbone_muon_trains_the_filters_that_mix_channels(backbone_muon):
    settings = ["train.optimizer=muon", f"train.backbone_muon={backbone_muon}", "train.backbone_lr_factor=0.5"]
    train_step = build_train_step(*settings, backbone="mobilenetv4_conv_small_050")
    _, muon = train_step.optimizer.optimizers
    lr_by_parameter = {parameter: group["peak_lr"] for group in muon.param_groups for parameter in group["params"]}
    body = train_step.model.backbone.body
    block = body.blocks[2][0]
    assert lr_by_parameter.get(block.pw_exp.conv.weight) == (0.05 if backbone_muon else None)
    assert block.dw_mid.conv.weight not in lr_by_parameter
    assert body.conv_stem.weight not in lr_by_parameter
    assert lr_by_parameter[train_step.model.fpn.output_convs[0].weight] == 0.1


def test_schedule_of_the_paper():
    schedule = Schedule(load_config("paper-r50").train, 7330)
    steps = (249, 500, 59_999, 60_000, 79_999, 80_000)
    multipliers = [schedule.compute_lr_multiplier(step, schedule.compute_progress(step, 0)) for step in steps]
    assert multipliers == pytest.approx([0.5, 1, 1, 0.1, 0.1, 0.01])
    assert Schedule(Train(minutes=2), 10).compute_progress(5, 90) == 0.75


def test_class_weights_come_from_the_training_counts_and_average_one(trained, shapes):
    box_counts = read_dataset(shapes / "train.json").count_boxes_by_class()
    balance = load_config(None, ["balance.weights=inverse"]).balance
    weights = compute_class_weights(balance, retina.load(trained.model).spec)
    assert weights.numpy() * box_counts == pytest.approx([box_counts.mean()] * 3, rel=1e-5)
