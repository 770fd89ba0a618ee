"""The checks of training. Each returns what it measured, or raises an error that names the cause."""

import copy
import math
import statistics
from collections.abc import Iterable

import torch
from torch import Tensor

from retina.data.pipeline.batch import collate_samples
from retina.diagnostics.trial_run import TrialRun
from retina.model.retinanet import RetinaNet
from retina.runtime.distributed import DistributedContext
from retina.runtime.errors import RunError
from retina.training.assigners import GroundTruth
from retina.training.step import TrainStep

_CPU = torch.device("cpu")
_WARMUP_STEP_COUNT = 10
_TIMED_STEP_COUNT_BY_DEVICE = {"cpu": 20, "mps": 60, "cuda": 200}
_MAX_MEAN_PIXEL_ERROR = 1.5  # in levels of 0 to 255
# Relative errors. Half precision, and TF32 on a GPU, round each of about 30 layers.
_MAX_EXACT_ERROR = 0.01
_MAX_ROUNDED_ERROR = 0.3
_MAX_LOSS_ERROR = 0.05


def check_training(run: TrialRun) -> str:
    first_losses, _ = run.take_steps(_WARMUP_STEP_COUNT)
    losses, seconds = run.take_steps(_TIMED_STEP_COUNT_BY_DEVICE[run.device.type])
    initial_loss = statistics.fmean(first_losses)
    final_loss = statistics.fmean(losses[-_WARMUP_STEP_COUNT:])
    summary = f"the loss goes from {initial_loss:.2f} to {final_loss:.2f} in {run.step} steps"
    if not final_loss < initial_loss:
        raise RunError(summary)
    return f"{len(losses) / seconds:.0f} steps a second in {run.plan.config.train.precision}; {summary}"


def check_graphs(run: TrialRun) -> str:
    """Each runner has compared its replays with eager mode."""
    runners = [run.train_step.accumulator.runner, run.train_step.update_runner]
    if run.pipeline.device_loader:
        runners += run.pipeline.device_loader.runners.values()
    for runner in runners:
        if runner.failure or not runner.replay_count:
            raise RunError(f"{runner.description}: {runner.failure or 'no graph was replayed'}")
    return f"{sum(runner.replay_count for runner in runners)} replays"


def check_augmentation(run: TrialRun) -> str:
    expected = collate_samples([run.pipeline.dataset[index] for index in run.get_next_indices()])
    error = (run.load_next_batch().images.cpu().float() - expected.images).abs().mean().item()
    return _check_error("the mean pixel", error, _MAX_MEAN_PIXEL_ERROR, "{:.2f} levels")


def check_gradients(run: TrialRun) -> str:
    """Compares the optimized forward and backward pass with autograd on the plain module."""
    accumulator = run.train_step.accumulator
    batch = run.load_next_batch()
    loss_sums, _ = accumulator([batch])
    gradient_factor = accumulator.gradient_factor * run.train_step.scaler.get_scale()
    gradients = _flatten(parameter.grad for parameter in accumulator.parameters) / gradient_factor
    accumulator.reset_gradients()

    reference = _copy_step_to_cpu(run).accumulator
    model = reference.model
    outputs = model(model.normalize(batch.images.cpu()))
    anchors = model.get_anchors((batch.images.shape[1], batch.images.shape[2]))
    assignment = reference.assigner(outputs, anchors, GroundTruth(batch.boxes, batch.labels, batch.ignore_boxes))
    expected_loss = torch.stack(list(reference.criterion(outputs, assignment).values())).sum()
    expected_gradients = _flatten(torch.autograd.grad(expected_loss, reference.parameters))

    loss_error = _compute_relative_error(loss_sums.sum().cpu(), expected_loss.detach())
    gradient_error = _compute_relative_error(gradients, expected_gradients)
    loss_summary = _check_error("the loss", loss_error, min(_get_tolerance(run), _MAX_LOSS_ERROR))
    return f"{loss_summary}; {_check_error('the gradient', gradient_error, _get_tolerance(run))}"


def check_update(run: TrialRun) -> str:
    """Compares one whole step, with the optimizers and the EMA, with the same step on the CPU."""
    reference = _copy_step_to_cpu(run)
    initial_weights = _flatten_weights(reference)
    batch = run.load_next_batch()
    reference([batch._replace(images=batch.images.cpu())], run.step, 1.0)
    run.take_steps(1)
    expected_change = _flatten_weights(reference) - initial_weights
    error = _compute_relative_error(_flatten_weights(run.train_step) - initial_weights, expected_change)
    return _check_error("the change of the weights", error, _get_tolerance(run))


def _copy_step_to_cpu(run: TrialRun) -> TrainStep:
    config = run.plan.config
    train_config = config.train.model_copy(update={"precision": "fp32", "cuda_graph": False})
    cpu_config = config.model_copy(update={"train": train_config})
    train_step = TrainStep(RetinaNet(run.plan.spec), cpu_config, _CPU, DistributedContext())
    train_step.load_state_dict(copy.deepcopy(run.train_step.state_dict()))
    return train_step


def _get_tolerance(run: TrialRun) -> float:
    is_exact = run.device == _CPU and run.plan.config.train.precision == "fp32"
    return _MAX_EXACT_ERROR if is_exact else _MAX_ROUNDED_ERROR


def _flatten_weights(train_step: TrainStep) -> Tensor:
    return _flatten([*train_step.accumulator.parameters, *train_step.ema.tensors])


def _flatten(tensors: Iterable[Tensor | None]) -> Tensor:
    return torch.cat([tensor.detach().cpu().flatten() for tensor in tensors if tensor is not None])


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    return ((actual - expected).norm() / expected.norm()).item()


def _check_error(quantity: str, error: float, max_error: float, template: str = "{:.2%}") -> str:
    summary = f"{quantity} differs by {template.format(error)}"
    if math.isnan(error) or error > max_error:
        raise RunError(f"{summary} (allowed: {template.format(max_error)})")
    return summary
