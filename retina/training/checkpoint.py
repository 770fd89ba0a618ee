"""Writing a run's model files and checkpoint, and reading the checkpoint for `--resume`."""

import io
import zipfile
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from retina.evaluation.metrics import Metrics
from retina.evaluation.outputs import write_metrics
from retina.evaluation.provenance import Provenance
from retina.model.retinanet import RetinaNet
from retina.model.serialization import encode_state_dict
from retina.runtime.distributed import DistributedContext
from retina.runtime.errors import InputError, summarize_error
from retina.runtime.output_writer import OutputWriter
from retina.runtime.threads import TaskQueue
from retina.runtime.versions import check_version
from retina.training.migrations import STATE_VERSION, migrate_checkpoint
from retina.training.run_directory import LAST_MODEL_NAME, STATE_NAME
from retina.training.state import TrainState
from retina.training.step import TrainStep

_MAX_PENDING_WRITES = 8  # those of two validations


class Checkpointer:
    """Only the main process writes. No method communicates, so they also work after a peer has died.

    Args:
        writer: The run's output.
        context: The processes.
        run_metadata: The request, the recipe, the model's spec and the data's fingerprint.
        in_background: Whether a thread writes copies of the tensors, in order, while training continues.
    """

    def __init__(
        self, writer: OutputWriter, context: DistributedContext, run_metadata: dict[str, Any], in_background: bool
    ) -> None:
        self._writer = writer
        self._is_main_process = context.is_main_process
        self._run_metadata = run_metadata
        self._queue = TaskQueue(_MAX_PENDING_WRITES) if in_background else None

    def save_model(self, model: RetinaNet, *names: str) -> None:
        if not self._is_main_process:
            return
        spec = model.spec
        state_dict = self._take_snapshot(model.state_dict())

        def write_model() -> None:
            content = encode_state_dict(spec, state_dict)
            for name in names:
                self._writer.write_bytes(name, content)

        self._submit(write_model)

    def save_metrics(self, metrics: Metrics, provenance: Provenance) -> None:
        if self._is_main_process:
            self._submit(lambda: write_metrics(self._writer, metrics, provenance))

    def save_checkpoint(self, state: TrainState, train_step: TrainStep) -> None:
        if not self._is_main_process:
            return
        checkpoint = {
            "format_version": STATE_VERSION,
            **self._run_metadata,
            "train_state": asdict(state),
            "train_step": self._take_snapshot(train_step.state_dict()),
        }

        def write_checkpoint() -> None:
            buffer = io.BytesIO()  # writing to a file, torch would hide the cause of an OSError
            torch.save(checkpoint, buffer)
            self._writer.write_bytes(STATE_NAME, buffer.getvalue())

        self._submit(write_checkpoint)

    def wait_for_writes(self) -> None:
        """Raises the error of a write that failed."""
        if self._queue:
            self._queue.wait_for_tasks()

    def _submit(self, write: Callable[[], None]) -> None:
        if self._queue:
            self._queue.submit(write)
        else:
            write()

    def _take_snapshot(self, state: Any) -> Any:
        """`state` with its tensors copied to the host, unless it is written at once."""
        if not self._queue:
            return state
        snapshot = tree_map_only(Tensor, lambda tensor: tensor.to("cpu", non_blocking=True, copy=True), state)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return snapshot


def load_checkpoint(directory: Path) -> dict[str, Any] | None:
    """The checkpoint of the run in `directory`, migrated to today's version; None if there is none."""
    path = directory / STATE_NAME
    if not path.exists():
        return None
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not verify the archive's CRCs
            if damaged_member := archive.testzip():
                raise zipfile.BadZipFile(f"the checksum of {damaged_member} does not match")
        checkpoint = torch.load(path, "cpu", weights_only=True)
        version = checkpoint["format_version"]
    except PermissionError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from None
    except MemoryError:
        raise
    except Exception as error:  # a damaged archive fails in many ways
        advice = f"Start a new run from model.init={directory / LAST_MODEL_NAME}."
        raise InputError(f"{path}: damaged ({summarize_error(error)}). {advice}") from None
    check_version(path, version, STATE_VERSION)
    return migrate_checkpoint(checkpoint)
