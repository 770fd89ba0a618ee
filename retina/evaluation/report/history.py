"""The losses and validation APs of a training run, and their curves."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

LossPoint = tuple[int, int, float, float]  # the last step, the step count, and their mean class and box loss
ValidationPoint = tuple[int, float, float]  # the step, AP and AP50

_MAX_LOSS_POINTS = 200
# AP is still rising if the last `_RECENT_FRACTION` of the run gained this much, absolutely and relatively.
_MIN_RECENT_GAIN = 0.01
_MIN_RECENT_GAIN_FRACTION = 0.03
_RECENT_FRACTION = 0.3
_AP_NOISE = 0.005  # the last AP may be this far below the best


class Chart(NamedTuple):
    title: str
    max_step: int
    max_value: float
    lines: dict[str, list[list[float]]]  # by name: points in percent of the axes, from the top left as in SVG


@dataclass(frozen=True)
class TrainingHistory:
    """Plain tuples, which a checkpoint can hold. `record_losses` builds `losses`."""

    losses: Sequence[LossPoint] = ()
    validations: Sequence[ValidationPoint] = ()

    def find_rising_ap(self) -> tuple[ValidationPoint, ValidationPoint] | None:
        """Returns an earlier validation and the last one, if AP was still rising between them."""
        if not self.validations:
            return None
        last = self.validations[-1]
        last_step, last_ap, _ = last
        # At step 0 is the initial model, which says nothing about the end of the run.
        earlier_points = [point for point in self.validations if 0 < point[0] <= (1 - _RECENT_FRACTION) * last_step]
        if not earlier_points or last_ap < max(ap for _, ap, _ in self.validations) - _AP_NOISE:
            return None
        earlier = max(earlier_points, key=lambda point: point[1])
        is_rising = last_ap - earlier[1] >= max(_MIN_RECENT_GAIN, _MIN_RECENT_GAIN_FRACTION * last_ap)
        return (earlier, last) if is_rising else None

    def build_charts(self) -> list[Chart]:
        max_step = max([1, *(step for step, _, _, _ in self.losses), *(step for step, _, _ in self.validations)])
        charts = []
        if self.losses:
            steps, _, class_losses, box_losses = np.array(self.losses).T
            for title, values in (("Class loss", class_losses), ("Box loss", box_losses)):
                # The losses of the first steps would flatten the rest of the curve.
                max_value = min(values.max(), 3 * np.median(values))
                charts.append(_build_chart(title, max_step, max_value, steps, {title: values}))
        if self.validations:
            steps, ap, ap50 = np.array(self.validations).T
            charts.append(_build_chart("Validation AP", max_step, ap50.max(), steps, {"AP": ap, "AP50": ap50}))
        return charts


def record_losses(points: list[LossPoint], step: int, losses: Mapping[str, float]) -> None:
    """Adds the "class" and "box" loss of `step` to `points`, whose resolution halves whenever they get too many."""
    point = (step, 1, losses["class"], losses["box"])
    if points and points[-1][1] < points[0][1]:
        point = _merge_points(points.pop(), point)
    elif len(points) == _MAX_LOSS_POINTS:
        points[:] = map(_merge_points, points[::2], points[1::2])
    points.append(point)


def _merge_points(first: LossPoint, second: LossPoint) -> LossPoint:
    class_loss, box_loss = np.average([first[2:], second[2:]], axis=0, weights=[first[1], second[1]]).tolist()
    return second[0], first[1] + second[1], class_loss, box_loss


def _build_chart(
    title: str, max_step: int, max_value: float, steps: np.ndarray, values_by_name: Mapping[str, np.ndarray]
) -> Chart:
    tick = 10 ** math.floor(math.log10(max(max_value, 0.001))) / 5  # so that the axis ends at a round number
    max_value = tick * max(math.ceil(max_value / tick), 1)
    lines = {
        name: (100 * np.column_stack([steps / max_step, 1 - values / max_value])).clip(0, 100).round(1).tolist()
        for name, values in values_by_name.items()
    }
    return Chart(title, max_step, max_value, lines)
