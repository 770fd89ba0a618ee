"""Run with `pytest -m gpu`. Each test is skipped where there is no CUDA device, and none needs the network."""

import json
import signal
from functools import partial

import pytest
import torch

import retina
from retina.data.synthetic import write_shapes
from retina.runtime.errors import Interrupted
from retina.runtime.launcher import launch_processes
from retina.training.step import TrainStep
from tests.training.steps import assert_overflow_skips_the_step, build_train_step, generate_batch, train_two_steps

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize(("precision", "should_compile"), [("bf16", False), ("fp16", False), ("bf16", True)])
def test_mixed_precision_gives_the_losses_of_the_cpu(precision, should_compile, capsys):
    batches = [generate_batch(5, 0)]
    settings = f"train.precision={precision}", f"train.compile={should_compile}", "train.cuda_graph=true"
    train_step = build_train_step(*settings, device=CUDA)
    train_step.scaler.load_state_dict(train_step.scaler.state_dict() | {"scale": 64.0})
    reference = build_train_step()
    for step in range(4):
        expected = reference(batches, step, 0.01)
        torch.testing.assert_close(train_step(batches, step, 0.01), expected, rtol=0.05, atol=0, check_device=False)
    assert train_step.accumulator.runner.replay_count == 2 and "eager mode" not in capsys.readouterr().err


@pytest.mark.parametrize("cuda_graph", [False, True])
@pytest.mark.parametrize(("matching", "optimizer"), [("atss", "muon"), ("iou", "sgd")])
def test_step_never_waits_for_the_device(matching, optimizer, cuda_graph):
    settings = ["train.precision=fp16", "train.clip_norm=10", "loss.gamma_end=1", "train.lr=0.001"]
    settings.append(f"train.cuda_graph={cuda_graph}")
    train_step = build_train_step(*settings, f"matching.kind={matching}", f"train.optimizer={optimizer}", device=CUDA)
    batches = [generate_batch(5, 0)]
    for step in range(12):  # until the scale has stopped overflowing, and the graphs are verified
        train_step(batches, step, 1.0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = train_step(batches, 1, 1.0, 0.5)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert 0 < sum(losses.values()) < 100


@pytest.mark.parametrize("optimizer", ["muon", "sgd"])
def test_fp16_overflow_skips_the_step(optimizer):
    train_step = build_train_step(f"train.optimizer={optimizer}", "train.precision=fp16", "train.lr=0.001", device=CUDA)
    assert_overflow_skips_the_step(train_step, "regression_head.output.weight")


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_nccl_trains_like_one_process(cuda_graph):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    actual = launch_processes(partial(train_two_steps, 2, "group", "cuda", cuda_graph), 2)
    torch.testing.assert_close(actual, train_two_steps(4, "group", "cuda"), atol=1e-3, rtol=1e-2)


def test_doctor_passes():
    checks = retina.doctor("cuda").checks
    assert len(checks) >= 6 and [check for check in checks if not check.passed] == []


def test_out_of_memory_halves_the_micro_batch():
    train_step = build_train_step("train.cuda_graph=true", "train.batch_size=512", device=CUDA)
    batch = generate_batch(*[3] * 512)
    torch.cuda.empty_cache()
    total_bytes = torch.cuda.get_device_properties(CUDA).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (400 << 20)) / total_bytes)
    try:
        losses = [sum(train_step([batch], step, 0.01).values()).item() for step in range(3)]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert train_step.accumulator.max_micro_batch_size < 512 and losses[-1] < losses[0]


def test_accurate_preset_learns_across_a_resume(tmp_path, monkeypatch, capsys):
    """From random weights, with a transform that needs the workers."""
    write_shapes(tmp_path, "train", 100, seed=1)
    write_shapes(tmp_path, "val", 20, seed=2)
    settings = [f"data.train={tmp_path}", f"out={tmp_path / 'run'}", "device=cuda", "data.workers=4"]
    settings += ["model.backbone=resnet18", "model.pretrained=false", "augment.crop=224", "train.steps=500"]
    settings.append("augment.transforms=[VerticalFlip]")
    take_step = TrainStep.__call__

    def take_step_and_stop(train_step, micro_batches, step, *arguments):
        if step == 300:
            signal.raise_signal(signal.SIGTERM)
        return take_step(train_step, micro_batches, step, *arguments)

    monkeypatch.setattr(TrainStep, "__call__", take_step_and_stop)
    with pytest.raises(Interrupted):
        retina.train("accurate", *settings)
    result = retina.train("accurate", *settings, resume=True)
    assert result.history[-1][1] > 0.5 and result.metrics["AP50"] > 0.8
    cpu_metrics = retina.evaluate(result.model, data=tmp_path / "val.json", device="cpu").metrics
    assert cpu_metrics["AP"] == pytest.approx(result.metrics["AP"], abs=0.03)
    assert "failed" not in capsys.readouterr().err


@pytest.mark.parametrize("preset", ["fast", "nano"])
def test_demo_learns_from_random_weights(tmp_path, capsys, preset):
    retina.demo(tmp_path, f"extends={preset}", "model.pretrained=false", "train.steps=800")
    assert "failed" not in capsys.readouterr().err
    assert json.loads((tmp_path / "eval/metrics.json").read_text())["AP50"] > 0.8
    assert "precision: fp32" not in (tmp_path / "config.yaml").read_text()
