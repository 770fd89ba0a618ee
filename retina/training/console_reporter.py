"""A run on the console: its recipe, its progress and its validations."""

import math

from retina.config import ResolvedConfig
from retina.recipe.balancing import describe_balance
from retina.recipe.geometry import describe_geometry
from retina.recipe.training_data import TrainingData
from retina.runtime.console import ProgressCallback, format_duration, log_info
from retina.training.events import StepCompleted, StoppedEarly, TrainEvent, ValidationCompleted
from retina.training.schedule import Schedule

_MAX_LISTED_CLASSES = 12
_FIRST_TIMED_STEP = 5  # of this process; earlier steps are slow
_MIN_TIMED_STEPS = 10
_MIN_TIMED_SECONDS = 5  # a GPU runs some steps behind the host's clock


class ConsoleReporter:
    def __init__(self, schedule: Schedule, first_step: int, report_progress: ProgressCallback) -> None:
        self._total_steps = math.inf if schedule.config.minutes else schedule.total_steps
        self._first_step = first_step
        self._report_progress = report_progress
        self._timing_start_seconds = 0.0
        self._is_estimate_due = math.isfinite(self._total_steps)

    def __call__(self, event: TrainEvent) -> None:
        match event:
            case StepCompleted():
                self._log_time_estimate(event)
                losses = "  ".join(f"{name} {loss:.3f}" for name, loss in event.losses.items())
                self._report_progress(event.progress, f"epoch {event.epoch}  step {event.step}  {losses}")
            case ValidationCompleted(metrics=metrics):
                suffix = "  (best)" if event.is_best else ""
                scores = f"AP {metrics['AP']:.3f}  AP50 {metrics['AP50']:.3f}{suffix}"
                log_info(f"Step {event.step}, after {format_duration(event.seconds)}: {scores}")
            case StoppedEarly():
                log_info(f"Stopped early: {event.validations_since_best} validations in a row gave no better AP.")

    def _log_time_estimate(self, event: StepCompleted) -> None:
        """Once, unless the run is set in minutes."""
        step_count = event.step - self._first_step - _FIRST_TIMED_STEP
        if step_count == 0:
            self._timing_start_seconds = event.seconds
        seconds = event.seconds - self._timing_start_seconds
        if self._is_estimate_due and step_count >= _MIN_TIMED_STEPS and seconds >= _MIN_TIMED_SECONDS:
            self._is_estimate_due = False
            remaining_seconds = seconds / step_count * (self._total_steps - event.step)
            log_info(f"The steps should take about {format_duration(remaining_seconds)} more.")


def log_recipe(config: ResolvedConfig, data: TrainingData, schedule: Schedule, devices: str) -> None:
    box_counts = sorted(zip(data.train.count_boxes_by_class().tolist(), data.train.class_names, strict=True))
    classes = [f"{name} {box_count}" for box_count, name in reversed(box_counts)]
    if len(classes) > _MAX_LISTED_CLASSES:
        classes[_MAX_LISTED_CLASSES:] = ["..."]
    log_info(f"Training boxes: {', '.join(classes)}.")
    if balance := describe_balance(config, data.train):
        log_info(balance)

    dinov2 = "" if config.model.dinov2 == "none" else f" and DINOv2 {config.model.dinov2}"
    log_info(f"Model: {config.model.backbone}{dinov2}, {describe_geometry(config)}.")

    limits = []
    if math.isfinite(schedule.total_steps):
        limits.append(f"{schedule.total_steps} steps")
    if config.train.minutes:
        limits.append(f"{config.train.minutes} minutes")
    samples = f"crops of {config.augment.crop} px" if config.augment.crop else "whole images"
    log_info(
        f"Training for {' or '.join(limits)} on {devices} in {config.train.precision}: "
        f"batches of {config.train.batch_size} {samples}, learning rate {config.train.lr:.2g}."
    )
