"""The events that the trainer emits on the main process. They hold plain values, so that they can be pickled."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class StepCompleted:
    """On a GPU, these come in bursts, since the losses of several steps are read at once."""

    step: int
    epoch: int  # from 1
    progress: float  # the fraction of the run that has passed
    seconds: float  # since the start of the run
    lr: float
    losses: dict[str, float]  # "class", "box" and, with a teacher, "distillation"
    class_loss_terms: dict[str, float]  # the positives, hard negatives and easy negatives, which sum to "class"


@dataclass(frozen=True)
class ValidationCompleted:
    step: int
    seconds: float
    metrics: dict[str, Any]
    is_best: bool
    # (height, width, 3) uint8: the detections on a few validation images
    visualizations: list[np.ndarray] = field(repr=False)


@dataclass(frozen=True)
class StoppedEarly:
    validations_since_best: int


TrainEvent = StepCompleted | ValidationCompleted | StoppedEarly
EventHandler = Callable[[TrainEvent], None]
