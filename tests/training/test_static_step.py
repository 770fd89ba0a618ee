"""The step that a CUDA graph captures: emulated on the CPU, and real on a GPU."""

import copy
from collections import defaultdict
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch._dynamo.exc import TorchDynamoException
from torch.utils._python_dispatch import TorchDispatchMode

from retina.config.resolved import ResolvedAugment
from retina.data.annotations.discovery import read_dataset
from retina.data.pipeline.batch import pad_to_bucket
from retina.data.pipeline.default_transforms import DEFAULT_TRANSFORMS
from retina.data.pipeline.image_cache import ImageCache
from retina.data.pipeline.loader import DataPipeline
from retina.data.pipeline.sampler import StepSampler
from retina.data.pipeline.training_dataset import TrainingDataset
from retina.inference.detector import Detector
from retina.structures.image_sizes import ResizeSpec
from tests.graph_emulation import is_read_back
from tests.helpers import build_tiny_model
from tests.processes import run_ranks
from tests.training import steps
from tests.training.steps import generate_batch, train_two_steps

STEP_COUNT = 50
SETTINGS = ["train.optimizer=muon", "train.lr=0.002", "train.clip_norm=10", "loss.gamma_end=1", "train.batch_size=2"]
ARCHITECTURE = {"depth": 1, "max_level": 5}  # few operators, since each one passes through Python
build_train_step = partial(steps.build_train_step, **ARCHITECTURE)


@pytest.fixture(scope="module")
def batches(shapes):
    """Augmented crops and mosaics of the synthetic shapes."""
    annotations = read_dataset(shapes / "train.json")
    annotations = annotations.select_annotations(annotations.labels < 2)  # the tiny model's classes
    augment = ResolvedAugment(crop=64, scale=(0.3, 1), transforms=DEFAULT_TRANSFORMS)
    dataset = TrainingDataset(ImageCache(annotations, ResizeSpec(128)), augment, (0.5, 0.5, 0.5), seed=0)
    pipeline = DataPipeline(dataset, StepSampler(dataset.compute_padded_sizes(), 2, seed=0))
    return [pipeline.load_batch(pipeline.sampler.get_step_indices(step)) for step in range(STEP_COUNT)]


def take_step(train_step, micro_batches, step):
    """The learning rate, gamma and the EMA's decay all change with `step`."""
    return train_step(micro_batches, step, 1 - step / STEP_COUNT, step / STEP_COUNT)


def skip_half_precision_on_cpu(device, monkeypatch):
    """Its convolutions are very slow there. The gradient scaler stays enabled."""
    if device.type == "cpu":
        monkeypatch.setattr("retina.training.accumulation.autocast", lambda *_: nullcontext())


def flatten_weights(model):
    return torch.cat([tensor.flatten().float().cpu() for tensor in model.state_dict().values()])


def assert_trained_alike(actual, expected, tolerance):
    """Compares the weights and their EMA, relative to how far they have moved."""
    initial_weights = flatten_weights(build_tiny_model(**ARCHITECTURE))
    for actual_model, expected_model in ((actual.model, expected.model), (actual.ema.model, expected.ema.model)):
        expected_weights = flatten_weights(expected_model)
        error = (flatten_weights(actual_model) - expected_weights).norm()
        assert error < tolerance * (expected_weights - initial_weights).norm()


def describe_argument(value):
    if isinstance(value, list | tuple):
        return [describe_argument(item) for item in value]
    return (value.shape, value.dtype) if isinstance(value, torch.Tensor) else value


class OperatorRecorder(TorchDispatchMode):
    """Lists each operator with its scalar arguments, and its tensors' shapes and dtypes."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self.read_backs = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if is_read_back(operator, args):
            self.read_backs.append(operator)
        if operator.namespace == "aten":
            self.calls.append((operator, describe_argument([*args, *(kwargs or {}).items()])))
        return operator(*args, **(kwargs or {}))


def test_static_step_repeats_its_operators_in_each_bucket_and_trains_like_the_plain_step(batches):
    static_step = build_train_step(*SETTINGS, "train.cuda_graph=true")
    plain_step = build_train_step(*SETTINGS)
    calls_by_bucket = defaultdict(list)
    for step, batch in enumerate(batches):
        padded_batch = batch._make([batch.images, *map(pad_to_bucket, batch[1:4]), [], []])
        with OperatorRecorder() as recorder:
            losses = take_step(static_step, [padded_batch], step)
        assert not recorder.read_backs
        gamma_upload, *calls = recorder.calls  # it precedes the graphs
        assert gamma_upload[0].overloadpacket.__name__ == "fill_"
        if step:  # the first step creates the optimizer's state
            calls_by_bucket[padded_batch.boxes.shape, padded_batch.ignore_boxes.shape].append(calls)
        expected_losses = take_step(plain_step, [batch], step)
        assert sum(losses.values()).item() == pytest.approx(sum(expected_losses.values()).item(), rel=0.02)

    assert 2 <= len(calls_by_bucket) <= 4
    for first_calls, *other_calls in calls_by_bucket.values():
        for calls in other_calls:
            assert [pair for pair in zip(calls, first_calls, strict=True) if pair[0] != pair[1]] == []
    operator_names = {operator.overloadpacket.__name__ for operator, _ in recorder.calls}
    assert {"convolution_backward", "_fused_adamw_", "baddbmm", "_foreach_lerp_"} <= operator_names
    assert_trained_alike(static_step, plain_step, 0.02)
    with OperatorRecorder() as recorder:
        take_step(plain_step, batches[:1], 0)
    assert recorder.read_backs  # so the recorder can see them


@pytest.mark.parametrize(
    "settings",
    [
        ["train.precision=bf16", "model.backbone_norm=live"],
        ["train.precision=fp16"],
        ["train.optimizer=sgd", "matching.kind=iou", "loss.kind=focal", "loss.hard_negatives=3"],
    ],
    ids=["bf16", "fp16", "sgd"],
)
def test_replay_trains_like_eager_mode_across_a_validation_and_a_resume(batches, graph_device, settings, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    skip_half_precision_on_cpu(graph_device, monkeypatch)
    build_step = partial(build_train_step, *SETTINGS, *settings, "train.cuda_graph=true", device=graph_device)
    captured_step = build_step()
    eager_step = build_step()
    eager_step.accumulator.runner.enabled = False
    eager_step.update_runner.enabled = False
    step_count = 12 if graph_device.type == "cpu" else STEP_COUNT
    for train_step in (captured_step, eager_step):  # the default scale would overflow for several steps
        train_step.scaler.load_state_dict(train_step.scaler.state_dict() | {"scale": 64.0})
    for step in range(step_count):
        if step == step_count // 2:
            saved_state = copy.deepcopy(captured_step.state_dict())
            captured_step = build_step()
            captured_step.load_state_dict(saved_state)
        if step == step_count - 2:
            Detector(captured_step.get_ema_model(), graph_device).predict(batches[0].images[0].numpy())
        micro_batches = [batches[step], batches[-step]]
        actual_losses = take_step(captured_step, micro_batches, step)
        torch.testing.assert_close(actual_losses, take_step(eager_step, micro_batches, step), rtol=0.03, atol=0.01)
    assert captured_step.accumulator.runner.replay_count >= 4 and captured_step.update_runner.replay_count >= 4
    assert_trained_alike(captured_step, eager_step, 1e-3 if graph_device.type == "cpu" else 0.05)


def test_failed_capture_of_the_update_continues_in_eager_mode(graph_device, monkeypatch, capsys):
    skip_half_precision_on_cpu(graph_device, monkeypatch)
    train_step = build_train_step("train.cuda_graph=true", "train.precision=fp16", device=graph_device)
    train_step.scaler.load_state_dict(train_step.scaler.state_dict() | {"scale": 2.0})
    [optimizer] = train_step.optimizer.optimizers
    optimizer.register_step_pre_hook(lambda *_: train_step.scaler.get_scale() and None)  # a read-back
    losses = [sum(train_step([generate_batch(3)], step, 0.01).values()).item() for step in range(4)]
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0]
    assert capsys.readouterr().err.count("the CUDA graph of the weight update failed") == 1


def test_two_processes_with_a_gradient_buffer_train_like_one():
    expected = train_two_steps(4, "group")
    for actual in run_ranks(partial(train_two_steps, 1, "group", cuda_graph=True), 2):
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_out_of_memory_halves_the_micro_batch_and_keeps_the_gradient(cuda_graph, capsys):
    batches = [generate_batch(9, 0, 2, 5)]
    expected_step = build_train_step()
    expected_losses = expected_step(batches, 0, 1.0)
    train_step = build_train_step(f"train.cuda_graph={cuda_graph}")
    remaining_failures = 2

    def fail_late_in_the_backward_pass(_):
        nonlocal remaining_failures
        remaining_failures -= 1
        if remaining_failures >= 0:
            raise torch.OutOfMemoryError

    next(train_step.model.backbone.parameters()).register_hook(fail_late_in_the_backward_pass)
    torch.testing.assert_close(train_step(batches, 0, 1.0), expected_losses, rtol=1e-4, atol=1e-6)
    assert_trained_alike(train_step, expected_step, 1e-3)
    assert "halved to 2" in (log := capsys.readouterr().err) and "halved to 1" in log
    remaining_failures = 1
    with pytest.raises(torch.OutOfMemoryError):
        train_step(batches, 1, 1.0)


def test_compiler_that_fails_on_the_model_falls_back_to_eager_mode(monkeypatch, capsys):
    def fail_to_compile(*_):
        raise TorchDynamoException("no kernel")

    monkeypatch.setattr(
        torch, "compile", lambda function, **_: fail_to_compile if hasattr(function, "forward") else abs
    )
    train_step = build_train_step("train.compile=true")
    expected = build_train_step()([generate_batch(5)], 0, 1.0)
    torch.testing.assert_close(train_step([generate_batch(5)], 0, 1.0), expected)
    train_step([generate_batch(5)], 1, 1.0)
    assert capsys.readouterr().err.count("eager mode (no kernel") == 1
