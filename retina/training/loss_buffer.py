"""The losses of recent steps, which stay on the device until several can be read at once."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from retina.runtime.distributed import DistributedContext
from retina.runtime.errors import RunError, format_list
from retina.training.events import StepCompleted

_STEPS_PER_TRANSFER = 10


class DivergenceError(RunError):
    """A loss or a weight is not finite."""


class PendingStep(NamedTuple):
    step: int
    epoch: int
    progress: float
    seconds: float
    lr: float
    losses: dict[str, Tensor]  # this process's part
    image_indices: list[int]


class _Transfer(NamedTuple):
    steps: list[PendingStep]
    losses: Tensor  # (steps, losses) on the host, valid after `completion`
    completion: torch.Event | None


class LossBuffer:
    def __init__(self, file_names: np.ndarray, context: DistributedContext, device: torch.device) -> None:
        self._file_names = file_names
        self._context = context
        self._is_deferred = device.type != "cpu"
        self._pending_steps: list[PendingStep] = []
        self._transfers: deque[_Transfer] = deque()
        self._last_image_indices: list[int] = []

    def append(self, pending_step: PendingStep) -> list[StepCompleted]:
        """Returns this step's event on a CPU. On a GPU, returns at times those of earlier steps, as `flush` does."""
        self._pending_steps.append(pending_step)
        if not self._is_deferred:
            return self.flush()
        if len(self._pending_steps) < _STEPS_PER_TRANSFER:
            return []
        # Waiting for the previous transfer leaves the newer steps queued, so the GPU stays busy.
        self._start_transfer()
        return self._finish_transfers(keep_count=1)

    def flush(self) -> list[StepCompleted]:
        """Sums the pending losses over the processes. Each of them raises a `DivergenceError` if one is not finite."""
        if self._pending_steps:
            self._start_transfer()
        return self._finish_transfers(keep_count=0)

    def _start_transfer(self) -> None:
        steps = self._pending_steps
        self._pending_steps = []
        losses = torch.stack([loss for step in steps for loss in step.losses.values()]).view(len(steps), -1)
        host_losses = losses.to("cpu", non_blocking=losses.is_cuda)
        completion = torch.cuda.current_stream(losses.device).record_event() if losses.is_cuda else None
        self._transfers.append(_Transfer(steps, host_losses, completion))

    def _finish_transfers(self, keep_count: int) -> list[StepCompleted]:
        events = []
        while len(self._transfers) > keep_count:
            steps, local_losses, completion = self._transfers.popleft()
            if completion:
                completion.synchronize()
            shards = self._context.all_gather((local_losses.numpy(), [step.image_indices for step in steps]))
            for index, pending in enumerate(steps):
                losses_by_rank = np.stack([losses[index] for losses, _ in shards])
                images_by_rank = [image_indices[index] for _, image_indices in shards]
                events.append(self._create_event(pending, losses_by_rank, images_by_rank))
        return events

    def create_divergence_error(self, cause: str) -> DivergenceError:
        """Names the images of the last step that was read."""
        file_names = format_list(self._file_names[list(dict.fromkeys(self._last_image_indices))].tolist())
        return DivergenceError(
            f"{cause}, on these images:{file_names}\nThe last good model stays. Try a lower train.lr."
        )

    def _create_event(
        self, pending: PendingStep, losses_by_rank: np.ndarray, images_by_rank: list[list[int]]
    ) -> StepCompleted:
        class_loss_terms = dict(zip(pending.losses, losses_by_rank.sum(0).tolist(), strict=True))
        other_names: list[str] = [name for name in ("box", "distillation") if name in pending.losses]
        other_losses = {name: class_loss_terms.pop(name) for name in other_names}
        losses = {"class": sum(class_loss_terms.values()), **other_losses}
        non_finite_names = [name for name, loss in losses.items() if not math.isfinite(loss)]
        diverged_ranks = np.flatnonzero(~np.isfinite(losses_by_rank).all(1)).tolist()
        ranks = diverged_ranks or range(len(images_by_rank))
        self._last_image_indices = [image_index for rank in ranks for image_index in images_by_rank[rank]]
        if non_finite_names:
            cause = f"the {' and '.join(non_finite_names)} loss is not finite at step {pending.step}"
            raise self.create_divergence_error(cause)
        return StepCompleted(
            pending.step, pending.epoch, pending.progress, pending.seconds, pending.lr, losses, class_loss_terms
        )
