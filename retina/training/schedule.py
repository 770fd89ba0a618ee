"""The length of a run, and the learning rate along it."""

import math
from dataclasses import dataclass

from retina.config.schema import Train

_MAX_WARMUP_FRACTION = 0.1
_MIN_TIMED_WARMUP_STEPS = 30  # start-up alone can be a tenth of a short run that is set in minutes
_FINAL_LR_MULTIPLIER = 0.02  # of the cosine schedule


@dataclass(frozen=True)
class Schedule:
    config: Train
    steps_per_epoch: int

    @property
    def total_steps(self) -> float:
        """Infinite for a run that is set in minutes alone."""
        return min(self.config.steps or math.inf, (self.config.epochs or math.inf) * self.steps_per_epoch)

    def compute_progress(self, step: int, seconds: float) -> float:
        """The fraction of the run that has passed, by whichever of its limits is nearer."""
        total_seconds = 60 * (self.config.minutes or math.inf)
        return min(max(step / self.total_steps, seconds / total_seconds), 1.0)

    def compute_lr_multiplier(self, step: int, progress: float) -> float:
        """The learning rate after `step` finished steps, relative to its peak."""
        warmup_steps = min(self.config.warmup_steps, _MAX_WARMUP_FRACTION * self.total_steps)
        warmup_by_steps = (step + 1) / max(warmup_steps, 1)
        warmup_by_time = min(progress / _MAX_WARMUP_FRACTION, (step + 1) / _MIN_TIMED_WARMUP_STEPS)
        warmup = min(max(warmup_by_steps, warmup_by_time), 1.0)
        if self.config.schedule == "steps":
            return warmup * 0.1 ** sum(progress >= milestone for milestone in self.config.milestones)
        return warmup * (_FINAL_LR_MULTIPLIER + (1 - _FINAL_LR_MULTIPLIER) * (1 + math.cos(math.pi * progress)) / 2)

    def count_due_validations(self, progress: float) -> int:
        return int(progress * self.config.validations + 1e-9)
