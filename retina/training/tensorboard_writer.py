"""A run in TensorBoard: losses, metrics and sample detections."""

from contextlib import suppress
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from retina.evaluation.metrics import FREQUENCY_METRICS, SUMMARY_METRICS
from retina.runtime.errors import convert_write_errors
from retina.training.events import StepCompleted, TrainEvent, ValidationCompleted


class TensorBoardWriter:
    def __init__(self, directory: Path, first_step: int) -> None:
        self._directory = directory
        # Earlier points past the first step are hidden, since those steps are taken again.
        purge_step = first_step + 1 if first_step else 0
        with convert_write_errors(self._directory):
            self._writer = SummaryWriter(str(directory), purge_step=purge_step, flush_secs=20)

    def __call__(self, event: TrainEvent) -> None:
        with convert_write_errors(self._directory):
            if isinstance(event, StepCompleted):
                self._log_step(event)
            elif isinstance(event, ValidationCompleted):
                self._log_validation(event)

    def close(self) -> None:
        with suppress(OSError):  # must not mask the error that ends the run
            self._writer.close()

    def _log_step(self, event: StepCompleted) -> None:
        class_loss = event.losses["class"] or 1
        self._log_scalars("loss", event.losses, event.step)
        fractions = {name: loss / class_loss for name, loss in event.class_loss_terms.items()}
        self._log_scalars("class_loss_share", fractions, event.step)
        self._log_scalars("train", {"lr": event.lr}, event.step)

    def _log_validation(self, event: ValidationCompleted) -> None:
        summary = {name: event.metrics[name] for name in (*SUMMARY_METRICS, *FREQUENCY_METRICS.values())}
        self._log_scalars("val", summary, event.step)
        ap_by_class = {name: class_metrics["AP"] for name, class_metrics in event.metrics["per_class"].items()}
        self._log_scalars("val_class_AP", ap_by_class, event.step)
        for index, image in enumerate(event.visualizations):
            self._writer.add_image(f"detections/{index}", image, event.step, dataformats="HWC")

    def _log_scalars(self, prefix: str, values: dict[str, float], step: int) -> None:
        for name, value in values.items():
            if value is not None:
                self._writer.add_scalar(f"{prefix}/{name}", value, step)
