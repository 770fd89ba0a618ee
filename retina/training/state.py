"""The progress of a run."""

from dataclasses import dataclass, field
from typing import Any

from retina.evaluation.report.history import LossPoint, ValidationPoint


@dataclass
class TrainState:
    """With the state of the `TrainStep`, this is all that resuming needs."""

    step: int = 0
    seconds: float = 0.0
    validation_count: int = 0  # of the scheduled ones
    validation_seconds: float = 0.0  # the duration of the latest one
    validations_since_best: int = 0
    best_metrics: dict[str, Any] | None = None
    finished: bool = False
    failures: dict[str, str] = field(default_factory=dict)  # the reason, by image file
    history: list[tuple[float, float]] = field(default_factory=list)  # the seconds and the AP of each validation
    loss_curve: list[LossPoint] = field(default_factory=list)  # for the report, like `ap_curve`
    ap_curve: list[ValidationPoint] = field(default_factory=list)
    thresholds: dict[str, float] = field(default_factory=dict)  # from the latest validation

    def is_best(self, metrics: dict[str, Any]) -> bool:
        """While the AP is 0, a later model counts as the better one."""
        return not self.best_metrics or not self.best_metrics["AP"] or metrics["AP"] > self.best_metrics["AP"]

    def record_validation(self, metrics: dict[str, Any], seconds: float) -> None:
        has_improved = self.best_metrics is None or metrics["AP"] > self.best_metrics["AP"]
        self.validations_since_best = 0 if has_improved else self.validations_since_best + 1
        if self.is_best(metrics):
            self.best_metrics = metrics
        self.validation_seconds = seconds
        self.history.append((self.seconds + seconds, metrics["AP"]))
        self.ap_curve.append((self.step, metrics["AP"], metrics["AP50"]))
