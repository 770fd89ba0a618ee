"""One process's part in a training run: building the components, and running the trainer."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from retina.config import Config, ResolvedConfig
from retina.config.loading import flatten_config, format_config
from retina.data.annotations.coco_writer import write_coco
from retina.evaluation.evaluator import Evaluation
from retina.evaluation.outputs import METRICS_NAME, REPORT_NAME, write_report
from retina.evaluation.provenance import Provenance, shorten_path
from retina.evaluation.report.history import TrainingHistory
from retina.model.metadata import dump_spec
from retina.model.serialization import load_model
from retina.recipe.training_data import TrainingData
from retina.recipe.training_splits import SPLIT_DIRECTORY_NAME
from retina.runtime.console import log_info, track_progress
from retina.runtime.devices import choose_device
from retina.runtime.distributed import DistributedContext, join_process_group
from retina.runtime.output_writer import OutputWriter, check_replaceable, open_output_directory, remove_stale_files
from retina.training import run_directory
from retina.training.checkpoint import Checkpointer, load_checkpoint
from retina.training.console_reporter import ConsoleReporter, log_recipe
from retina.training.events import EventHandler
from retina.training.initialization import RunPlan, build_data_pipeline, build_train_step, plan_run
from retina.training.memory import estimate_micro_batch_size
from retina.training.schedule import Schedule
from retina.training.state import TrainState
from retina.training.tensorboard_writer import TensorBoardWriter
from retina.training.trainer import Trainer
from retina.training.validation import Validator

_OUTPUT_NAMES = (
    run_directory.BEST_MODEL_NAME,
    run_directory.LAST_MODEL_NAME,
    run_directory.STATE_NAME,
    run_directory.CONFIG_NAME,
    f"{SPLIT_DIRECTORY_NAME}/train.json",
    f"{SPLIT_DIRECTORY_NAME}/val.json",
    METRICS_NAME,
    REPORT_NAME,
)
_CONFIG_HEADER = "# The settings of this run, with every derived value filled in.\n"
_MAX_PROCESSES = 64


@dataclass(frozen=True)
class RunOutcome:
    state: TrainState
    provenance: Provenance


def count_processes(request: Config) -> int:
    """One for each GPU, unless one device or a count was requested."""
    if request.train.processes:
        return request.train.processes
    if choose_device(request.device).type != "cuda" or ":" in request.device:
        return 1
    return min(torch.cuda.device_count(), request.train.batch_size or _MAX_PROCESSES)


def run_training(
    request: Config, resume: bool, overwrite: bool, start_time: float, callback: EventHandler | None
) -> RunOutcome:
    device = choose_device(request.device)
    with join_process_group(device) as context, ExitStack() as stack:
        writer, checkpoint = context.run_on_main_process(
            lambda: stack.enter_context(_open_run_directory(request, resume, overwrite))
        )
        plan = context.run_on_main_process(lambda: plan_run(request, checkpoint, device, context.world_size))
        validator = Validator(plan.config.detect, plan.data, _get_provenance(plan), device, context)
        state = TrainState(**checkpoint["train_state"]) if checkpoint else TrainState(failures=dict(plan.data.failures))
        if state.finished:
            log_info(f"{request.out} holds a finished run.")
            if not context.run_on_main_process((request.out / REPORT_NAME).exists):
                _write_report(writer, validator, state, None)
        else:
            saved_step_state = checkpoint.pop("train_step") if checkpoint else None
            best_evaluation = _train(request, plan, state, saved_step_state, validator, writer, start_time, callback)
            _write_report(writer, validator, state, best_evaluation)
    return RunOutcome(state, validator.provenance)


@contextmanager
def _open_run_directory(
    request: Config, resume: bool, overwrite: bool
) -> Iterator[tuple[OutputWriter, dict[str, Any] | None]]:
    """Locks and checks the directory. Yields its writer and, when resuming, its checkpoint."""
    model_paths = (request.model.init, request.model.teacher)
    input_paths = [path for path in (request.data.train, request.data.val, *model_paths) if path]
    # The writer's check is deferred, since a finished run writes nothing, and its files may have been edited.
    with open_output_directory(
        request.out, "train", _OUTPUT_NAMES, overwrite=True, resume=resume, input_paths=input_paths
    ) as writer:
        run_directory.check_output_directory(request.out, resume, overwrite)
        checkpoint = load_checkpoint(request.out) if resume else None
        if checkpoint and not writer.manifest_path.exists():
            writer.adopt_existing_files()
        if not overwrite and not (checkpoint and checkpoint["train_state"]["finished"]):
            check_replaceable(writer)
        yield writer, checkpoint


def _train(
    request: Config,
    plan: RunPlan,
    state: TrainState,
    saved_step_state: dict[str, Any] | None,
    validator: Validator,
    writer: OutputWriter,
    start_time: float,
    callback: EventHandler | None,
) -> Evaluation | None:
    """Returns the evaluation of the best model, unless that is from before a resume."""
    device = validator.device
    context = validator.context
    if saved_step_state:
        log_info(f"Resuming at step {state.step}.")
    pipeline = build_data_pipeline(plan, device, writer.metadata_directory / f"image-cache-{context.rank}")
    train_step = build_train_step(plan, saved_step_state, pipeline, device, context)
    sampler = pipeline.sampler
    micro_batch_size = plan.config.train.micro_batch or estimate_micro_batch_size(
        train_step.model, sampler.max_padded_size, device, plan.config.train.precision
    )
    micro_batch_size = min(*context.all_gather(micro_batch_size), sampler.batch_size)
    train_config = plan.config.train.model_copy(update={"micro_batch": micro_batch_size})
    config = plan.config.model_copy(update={"train": train_config})
    schedule = Schedule(config.train, sampler.steps_per_epoch)
    log_recipe(config, plan.data, schedule, f"{context.world_size} x {device.type}")
    context.run_on_main_process(lambda: _write_recipe(writer, config, plan.data))

    run_metadata = {
        "requested": flatten_config(request),
        "config": config.model_dump_json(),
        "spec": dump_spec(train_step.model.spec),
        "data_fingerprint": plan.data.record.fingerprint,
        "skipped_images": list(plan.data.record.skipped_images),
    }
    checkpointer = Checkpointer(writer, context, run_metadata, in_background=device.type == "cuda")
    trainer = Trainer(train_step, validator, checkpointer, schedule, state, bool(config.model.init))
    step_batches = pipeline.load_steps(
        context,
        first_step=state.step,
        micro_batch_size=micro_batch_size,
        worker_count=config.data.workers,
        pin_memory=device.type == "cuda",
    )
    with closing(step_batches), _attach_event_handlers(trainer, config.out, context, callback):
        trainer.run(step_batches, start_time)
    return trainer.best_evaluation


@contextmanager
def _attach_event_handlers(
    trainer: Trainer, directory: Path, context: DistributedContext, callback: EventHandler | None
) -> Iterator[None]:
    if not context.is_main_process:
        yield
        return
    state = trainer.state
    with (
        closing(TensorBoardWriter(directory / run_directory.TENSORBOARD_DIRECTORY_NAME, state.step)) as tensorboard,
        track_progress("Training", trainer.schedule.compute_progress(state.step, state.seconds)) as report_progress,
    ):
        trainer.event_handlers += [tensorboard, ConsoleReporter(trainer.schedule, state.step, report_progress)]
        if callback is not None:
            trainer.event_handlers.append(callback)
        yield


def _write_recipe(writer: OutputWriter, config: ResolvedConfig, data: TrainingData) -> None:
    writer.write_bytes(run_directory.CONFIG_NAME, (_CONFIG_HEADER + format_config(config)).encode())
    for name, dataset in data.generated_splits.items():
        write_coco({name: dataset}, writer, f"{SPLIT_DIRECTORY_NAME}/{name}.json")
    remove_stale_files(writer)  # of a run that this one overwrites


def _get_provenance(plan: RunPlan) -> Provenance:
    return Provenance(
        model=shorten_path(plan.config.out / run_directory.BEST_MODEL_NAME),
        data=shorten_path(plan.data.val.source),
        split="val",
        training_set=plan.data.is_training_set,
        excluded_images=plan.data.excluded_image_count,
        leaks=plan.data.leaks,
    )


def _write_report(writer: OutputWriter, validator: Validator, state: TrainState, evaluation: Evaluation | None) -> None:
    """On the best model, which is evaluated again if `evaluation` is None."""
    context = validator.context
    best_model = context.run_on_main_process(lambda: load_model(writer.directory / run_directory.BEST_MODEL_NAME))
    best_evaluation = evaluation or validator.evaluate(best_model)
    thresholds = {info.name: info.threshold for info in best_model.spec.classes}
    history = TrainingHistory(state.loss_curve, state.ap_curve)
    context.run_on_main_process(
        lambda: write_report(writer, best_evaluation, validator.provenance, thresholds, history)
    )
