from functools import partial

import pytest
import torch

from retina.training.accumulation import choose_assignment_device
from retina.training.memory import estimate_micro_batch_size
from tests.helpers import build_tiny_model
from tests.processes import run_ranks
from tests.training.steps import (
    CPU,
    assert_overflow_skips_the_step,
    build_train_step,
    generate_batch,
    train_two_steps,
)


@pytest.mark.parametrize("head_norm", ["group", "none"])
def test_accumulation_and_two_processes_train_like_one_batch(head_norm):
    expected = train_two_steps(4, head_norm)
    initial_weights = build_tiny_model(head_norm=head_norm).state_dict()
    assert (expected["regression_head.output.bias"] - initial_weights["regression_head.output.bias"]).abs().max() > 1e-3
    for actual in (train_two_steps(1, head_norm), *run_ranks(partial(train_two_steps, 1, head_norm), 2)):
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


def test_sgd_step_follows_the_gradient_of_the_normalized_loss():
    train_step = build_train_step("train.weight_decay=0", "loss.kind=focal")
    bias = train_step.model.classification_head.output.bias
    batches = [generate_batch(9, 9, 9, 9)]

    def compute_loss(shift):
        bias.data += shift
        loss = sum(train_step(batches, 0, lr_multiplier=0).values()).item()
        bias.data -= shift
        return loss

    slope = (compute_loss(0.05) - compute_loss(-0.05)) / 0.1
    fresh_step = build_train_step("train.weight_decay=0", "loss.kind=focal")
    fresh_step(batches, 0, 1.0)
    bias_change = (fresh_step.model.classification_head.output.bias - bias).sum().item()
    assert bias_change == pytest.approx(-0.1 * slope, rel=0.01) and abs(slope) > 0.01


def test_batch_without_boxes_trains_as_background():
    ordinary_loss = sum(build_train_step()([generate_batch(3, 3, 3, 3)], 0, 1.0).values())
    train_step = build_train_step()
    bias = train_step.model.classification_head.output.bias
    initial_bias = bias.clone()
    losses = train_step([generate_batch(0, 0, 0, 0)], 0, 1.0)
    assert 0 < sum(losses.values()) < ordinary_loss and losses["box"] == 0
    assert (bias < initial_bias).all()


def test_classification_bias_gets_no_weight_decay():
    train_step = build_train_step()
    groups = train_step.optimizer.param_groups
    decay_by_parameter = {parameter: group["weight_decay"] for group in groups for parameter in group["params"]}
    output = train_step.model.classification_head.output
    assert decay_by_parameter[output.bias] == 0 < decay_by_parameter[output.weight]


def test_ema_follows_its_formula():
    train_step = build_train_step("train.ema_decay=0.9")
    ema_bias = train_step.ema.model.regression_head.output.bias
    initial_bias = ema_bias.clone()
    train_step([generate_batch(3)], 1000, 1.0)
    assert not torch.equal(ema_bias, initial_bias)
    torch.testing.assert_close(ema_bias, 0.9 * initial_bias + 0.1 * train_step.model.regression_head.output.bias)


def test_bf16_gives_nearly_the_losses_of_fp32():
    expected = build_train_step()([generate_batch(5)], 0, 1.0)
    actual = build_train_step("train.precision=bf16")([generate_batch(5)], 0, 1.0)
    assert actual["box"].dtype == torch.float32 and actual["box"] != expected["box"]
    torch.testing.assert_close(actual, expected, rtol=0.05, atol=0)


@pytest.mark.parametrize(
    ("optimizer", "parameter"),
    [
        ("muon", "regression_head.output.weight"),  # trained by AdamW
        ("muon", "regression_head.convs.0.weight"),  # trained by Muon
        ("sgd", "regression_head.output.weight"),
    ],
)
@pytest.mark.parametrize("clip_norm", [0, 10])
def test_fp16_overflow_skips_the_step(optimizer, parameter, clip_norm):
    settings = f"train.optimizer={optimizer}", "train.precision=fp16", f"train.clip_norm={clip_norm}", "train.lr=0.001"
    assert_overflow_skips_the_step(build_train_step(*settings), parameter)


def test_failing_compiler_falls_back_to_eager_mode(monkeypatch, capsys):
    def fail_to_compile(_):
        raise RuntimeError("fatal error: Python.h: No such file or directory")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: fail_to_compile)
    losses = build_train_step("train.compile=true")([generate_batch(5)], 0, 1.0)
    assert losses == build_train_step()([generate_batch(5)], 0, 1.0)
    assert "eager mode (fatal error: Python.h" in capsys.readouterr().err


@pytest.mark.parametrize(("macos_version", "expected"), [(14, "cpu"), (15, "mps")])
def test_assignment_runs_on_the_cpu_before_macos_15(monkeypatch, macos_version, expected):
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda major, _: macos_version >= major)
    assert choose_assignment_device(torch.device("mps")).type == expected


def test_micro_batch_size_falls_with_the_image_area():
    small, large = (estimate_micro_batch_size(build_tiny_model(), (side, side), CPU, "fp32") for side in (256, 1024))
    assert small / large == pytest.approx(16, rel=0.2)
