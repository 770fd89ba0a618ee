"""The training loop."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from threading import Event

from retina.data.pipeline.batch import Batch
from retina.evaluation.evaluator import Evaluation
from retina.evaluation.report.history import record_losses
from retina.runtime.console import log_info
from retina.runtime.errors import Interrupted, RetinaError
from retina.runtime.signals import handle_stop_signals
from retina.training.checkpoint import Checkpointer
from retina.training.events import EventHandler, StepCompleted, StoppedEarly, TrainEvent, ValidationCompleted
from retina.training.loss_buffer import DivergenceError, LossBuffer, PendingStep
from retina.training.run_directory import BEST_MODEL_NAME, LAST_MODEL_NAME
from retina.training.schedule import Schedule
from retina.training.state import TrainState
from retina.training.step import TrainStep
from retina.training.validation import Validator

# On a GPU, an epoch of a small dataset can take less time than writing the model.
_MIN_SECONDS_BETWEEN_EPOCH_SAVES = 10
# A run that is set in minutes postpones a validation until it has trained this many times as long as the last took.
_MIN_TRAINING_TO_VALIDATION_RATIO = 4


@dataclass
class Trainer:
    """Every decision rests on values that the processes share, so all of them take the same branches."""

    train_step: TrainStep
    validator: Validator
    checkpointer: Checkpointer
    schedule: Schedule
    state: TrainState
    validate_initial_model: bool
    event_handlers: list[EventHandler] = field(default_factory=list)
    best_evaluation: Evaluation | None = None  # unless the best model is from before a resume

    def __post_init__(self) -> None:
        self._context = self.train_step.context
        self._loss_buffer = LossBuffer(self.validator.data.train.file_names, self._context, self.train_step.device)
        self._stop_signal = Event()
        self._should_stop = False
        self._progress = 0.0
        self._checkpoint_seconds = self.state.seconds
        self._model_save_seconds = -math.inf

    def run(self, step_batches: Iterator[Sequence[Batch]], start_time: float) -> None:
        """Trains to the end of the schedule. `start_time` is when the command began, on the monotonic clock."""
        state = self.state
        self._clock_origin = start_time - state.seconds
        with handle_stop_signals(self._stop_signal.set), self._checkpoint_on_error():
            self._synchronize()
            if not state.step:
                self._save_checkpoint()
            while not state.finished:
                if self._should_stop:
                    self._save_last_model()
                    raise Interrupted("stopped by a signal. Continue with --resume.")
                if self._is_validation_due():
                    self._validate()
                    self._save_checkpoint()
                else:
                    self._train_one_step(next(step_batches))
                    self._save_if_due()
            self.checkpointer.wait_for_writes()
        if self._progress < 1:
            self._emit(StoppedEarly(state.validations_since_best))

    def _train_one_step(self, micro_batches: Sequence[Batch]) -> None:
        state = self.state
        lr_multiplier = self.schedule.compute_lr_multiplier(state.step, self._progress)
        losses = self.train_step(micro_batches, state.step, lr_multiplier, self._progress)
        state.step += 1
        state.failures |= {error.file: error.reason for batch in micro_batches for error in batch.failures}
        self._synchronize()

        epoch = math.ceil(state.step / self.schedule.steps_per_epoch)
        lr = lr_multiplier * self.train_step.config.lr
        image_indices = [index for batch in micro_batches for index in batch.image_indices]
        pending_step = PendingStep(state.step, epoch, self._progress, state.seconds, lr, losses, image_indices)
        self._emit(*self._loss_buffer.append(pending_step))

    def _synchronize(self) -> None:
        """Agrees on the time and on whether to stop."""
        state = self.state
        elapsed_seconds = time.monotonic() - self._clock_origin
        state.seconds, stop_flag = self._context.all_reduce_max(elapsed_seconds, self._stop_signal.is_set())
        self._should_stop = bool(stop_flag)
        # A run that is set in minutes keeps time for its last validation.
        progress = self.schedule.compute_progress(state.step, state.seconds + state.validation_seconds)
        self._progress = max(self._progress, progress)

    def _is_validation_due(self) -> bool:
        state = self.state
        if not state.step:
            return self.validate_initial_model and state.best_metrics is None
        if self.schedule.count_due_validations(self._progress) <= state.validation_count:
            return False
        if self._progress >= 1 or not self.train_step.config.minutes or not state.history:
            return True
        last_validation_end, _ = state.history[-1]
        return state.seconds - last_validation_end >= _MIN_TRAINING_TO_VALIDATION_RATIO * state.validation_seconds

    def _validate(self) -> None:
        state = self.state
        start_time = time.monotonic()
        self._check_weights()
        model = self.train_step.get_ema_model()
        evaluation = self.validator.evaluate(model, self._stop_signal.is_set)
        is_final = state.step > 0 and self._progress >= 1
        state.thresholds = self.validator.fit_thresholds(evaluation, is_final)
        is_best = state.is_best(evaluation.metrics)
        self._save_last_model(is_best)
        if is_best:
            self.checkpointer.save_metrics(evaluation.metrics, self.validator.provenance)
        visualizations = self.validator.visualize_detections(model) if self._context.is_main_process else []
        [seconds] = self._context.all_reduce_max(time.monotonic() - start_time)

        # The state changes only now, so that a validation that fails or is interrupted is repeated on resume.
        if is_best:
            self.best_evaluation = evaluation
        state.record_validation(evaluation.metrics, seconds)
        state.failures |= evaluation.failure_reasons
        if state.step:
            state.validation_count = self.schedule.count_due_validations(self._progress)
        state.finished = is_final or state.validations_since_best >= (self.train_step.config.patience or math.inf)
        self._emit(ValidationCompleted(state.step, state.seconds, evaluation.metrics, is_best, visualizations))

    def _save_if_due(self) -> None:
        if self._is_validation_due() or self._should_stop:
            return  # either of them saves
        state = self.state
        is_epoch_end = state.step % self.schedule.steps_per_epoch == 0
        if state.seconds - self._checkpoint_seconds >= 60 * self.train_step.config.save_minutes:
            self._save_last_model()
            self._save_checkpoint()
        elif is_epoch_end and state.seconds - self._model_save_seconds >= _MIN_SECONDS_BETWEEN_EPOCH_SAVES:
            self._save_last_model()

    def _check_weights(self) -> None:
        self._emit(*self._loss_buffer.flush())
        if not self.train_step.ema.is_finite():
            raise self._loss_buffer.create_divergence_error(f"the gradient is not finite at step {self.state.step}")

    def _save_last_model(self, is_best: bool = False) -> None:
        self._check_weights()
        model = self.train_step.get_ema_model()
        model.spec = model.spec.with_thresholds(self.state.thresholds)
        names = [LAST_MODEL_NAME, BEST_MODEL_NAME] if is_best else [LAST_MODEL_NAME]
        self.checkpointer.save_model(model, *names)
        self._model_save_seconds = self.state.seconds

    def _save_checkpoint(self) -> None:
        for failures in self._context.all_gather(self.state.failures):
            self.state.failures |= failures
        self.checkpointer.save_checkpoint(self.state, self.train_step)
        self._checkpoint_seconds = self.state.seconds

    @contextmanager
    def _checkpoint_on_error(self) -> Iterator[None]:
        """Saves a checkpoint when a signal, a dead worker, lost images or a failed allocation ends the run."""
        try:
            yield
        except Interrupted:
            self._save_checkpoint()  # every process raises it, and a failure to save must be reported
            self._confirm_checkpoint()
            raise
        except Exception as error:
            # If a peer has died, this GPU may wait forever in a collective.
            may_hang = self._context.world_size > 1 and self.train_step.device.type == "cuda"
            is_recoverable = not isinstance(error, DivergenceError) and not self.train_step.is_updating
            if is_recoverable and (isinstance(error, RetinaError) or not may_hang):
                with suppress(Exception):  # the first error is the one to report
                    self._save_checkpoint_alone()
            with suppress(Exception):
                self.checkpointer.wait_for_writes()  # the directory's lock must outlast them
            raise

    def _save_checkpoint_alone(self) -> None:
        if self.train_step.ema.is_finite():
            self.checkpointer.save_checkpoint(self.state, self.train_step)
            self._confirm_checkpoint()

    def _confirm_checkpoint(self) -> None:
        self.checkpointer.wait_for_writes()
        log_info(f"Saved a checkpoint at step {self.state.step}.")

    def _emit(self, *events: TrainEvent) -> None:
        for event in events:
            if isinstance(event, StepCompleted):
                record_losses(self.state.loss_curve, event.step, event.losses)
            for handle_event in self.event_handlers:
                handle_event(event)
