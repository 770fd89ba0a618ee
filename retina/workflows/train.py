"""`retina train`."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from retina.config import Config, load_config
from retina.runtime.errors import InputError
from retina.runtime.files import PathLike
from retina.runtime.launcher import is_launched_process, launch_processes, send_to_launcher
from retina.training.run_directory import BEST_MODEL_NAME, check_output_directory

if TYPE_CHECKING:
    from retina.evaluation.provenance import Provenance
    from retina.training.events import EventHandler


@dataclass(frozen=True)
class TrainResult:
    out: Path
    model: Path  # the best one
    metrics: dict[str, Any]
    failures: dict[str, str]  # the images that were skipped, each with its reason
    report: Path
    history: list[tuple[float, float]]  # the seconds and the AP of each validation
    provenance: "Provenance"  # what the metrics were measured on


def train(
    config: PathLike | Mapping[str, Any] | None = None,
    *overrides: str,
    resume: bool = False,
    overwrite: bool = False,
    callback: "EventHandler | None" = None,
) -> TrainResult:
    """Trains a detector.

    Args:
        config: A YAML file, a preset's name, or a mapping of settings.
        overrides: Settings as `KEY=VALUE` strings, which take precedence over `config`.
        resume: Whether to continue the run in `out`, if there is one.
        overwrite: Whether an earlier run, or other files at the output paths, may be replaced.
        callback: Called in this process with each event of `retina.training.events`; under torchrun, on rank 0.
            An exception that it raises stops the run, with a checkpoint.
    """
    start_time = time.monotonic()
    if isinstance(config, str) and "=" in config and not os.path.isfile(config):
        overrides = (config, *overrides)
        config = None
    request = load_config(config, overrides)
    _check_data_paths(request)
    if callback is not None and not callable(callback):
        raise InputError(f"callback={callback!r} is not callable. Pass a function that takes one event.")
    if not is_launched_process():
        check_output_directory(request.out, resume, overwrite)

    # torch is imported only now, so that an error above is reported at once.
    from retina.evaluation.outputs import REPORT_NAME
    from retina.training.run import count_processes, run_training

    run = partial(run_training, request, resume, overwrite, start_time)
    process_count = 1 if is_launched_process() else count_processes(request)
    if process_count == 1:
        outcome = run(callback)
    else:
        forward_event = None if callback is None else send_to_launcher
        outcome = launch_processes(partial(run, forward_event), process_count, callback)
    return TrainResult(
        out=request.out,
        model=request.out / BEST_MODEL_NAME,
        metrics=outcome.state.best_metrics or {},
        failures=outcome.state.failures,
        report=request.out / REPORT_NAME,
        history=outcome.state.history,
        provenance=outcome.provenance,
    )


def _check_data_paths(request: Config) -> None:
    if request.data.train is None:
        raise InputError("data.train is not set. Name the annotations, as in: retina train data.train=labels.json")
    for key in ("train", "val", "train_images", "val_images"):
        path = getattr(request.data, key)
        if path and not os.path.exists(path):
            raise InputError(f"data.{key}: {path} doesn't exist. Check the path.")
