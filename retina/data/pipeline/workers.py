"""Loader worker processes.

torch's DataLoader does not fit: it passes batches through /dev/shm, which has 64 MB under Docker, and it reports a
dead worker from a signal handler, which can interrupt an optimizer update and leave nothing to checkpoint.
"""

import gc
import math
import mmap
import multiprocessing
import pickle
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

import cv2
import torch
from torch import Tensor

from retina.data.pipeline.batch import Batch, collate_samples
from retina.data.pipeline.sampler import SampleIndex
from retina.data.pipeline.training_dataset import TrainingDataset
from retina.runtime.errors import RunError
from retina.runtime.signals import ignore_stop_signals

# A forked worker starts at once, shares the image cache, and does not import the user's script again.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"

BatchLoader = Callable[[list[SampleIndex]], Batch]


@contextmanager
def start_workers(
    dataset: TrainingDataset, worker_count: int, max_batch_bytes: int, pin_memory: bool
) -> Iterator[BatchLoader]:
    """Yields a function that loads one batch on an idle worker. Several threads may call it at once."""
    idle_workers: SimpleQueue[_Worker] = SimpleQueue()

    def load_batch(indices: list[SampleIndex]) -> Batch:
        worker = idle_workers.get()
        try:
            return worker.load_batch(indices, pin_memory)
        finally:
            idle_workers.put(worker)

    with ExitStack() as stack:
        for _ in range(worker_count):
            idle_workers.put(stack.enter_context(closing(_Worker(dataset, max_batch_bytes))))
        yield load_batch


class _Worker:
    """One process. It returns images in a shared buffer, and everything else through a pipe."""

    def __init__(self, dataset: TrainingDataset, max_batch_bytes: int) -> None:
        context: Any = multiprocessing.get_context(START_METHOD)
        # Forked processes share an anonymous mapping. For spawned ones, torch moves the tensor to shared memory.
        self._buffer = torch.frombuffer(mmap.mmap(-1, max_batch_bytes), dtype=torch.uint8)
        if START_METHOD != "fork":
            self._buffer = self._buffer.clone()
        self._connection, worker_connection = context.Pipe()
        arguments = dataset, self._buffer, worker_connection, self._connection
        self._process = context.Process(target=_serve_batches, args=arguments, daemon=True)
        with warnings.catch_warnings():
            # The worker uses none of the parent's thread pools.
            warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
            self._process.start()
        worker_connection.close()

    def load_batch(self, indices: list[SampleIndex], pin_memory: bool) -> Batch:
        try:
            self._connection.send_bytes(pickle.dumps(indices))
            response = self._connection.recv()
        except (EOFError, OSError):
            self._process.join()
            raise RunError(
                f"a loader worker died with exit code {self._process.exitcode}. "
                "The system kills processes (-9) when memory runs out; if it did, lower data.workers."
            ) from None
        if isinstance(response, Exception):
            raise response
        shared_images = _view_images(self._buffer, indices)
        tensors = [shared_images, *map(torch.from_numpy, response[:3])]
        # Either copy frees the buffer for the next batch. NumPy's uses none of the model's threads.
        copies = [tensor.pin_memory() if pin_memory else torch.from_numpy(tensor.numpy().copy()) for tensor in tensors]
        return Batch._make([*copies, *response[3:]])

    def close(self) -> None:
        self._process.kill()  # it ignores SIGTERM
        self._process.join()


def _serve_batches(dataset: TrainingDataset, buffer: Tensor, connection: Connection, parent_end: Connection) -> None:
    ignore_stop_signals()  # the training process decides when to stop
    parent_end.close()  # so that the pipe breaks when the parent dies, even by kill -9
    gc.freeze()  # collecting inherited objects would copy their pages
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    with suppress(EOFError, OSError):
        while True:
            connection.send(_fill_buffer(dataset, buffer, connection.recv()))


def _fill_buffer(dataset: TrainingDataset, buffer: Tensor, indices: list[SampleIndex]) -> tuple[Any, ...] | Exception:
    """Returns the fields of a `Batch` after its images, with arrays for tensors; or the error to raise."""
    try:
        batch = collate_samples([dataset[index] for index in indices])
    except Exception as error:
        error.add_note(f"In a loader worker:\n{traceback.format_exc()}")
        return error
    _view_images(buffer, indices).copy_(batch.images)
    return batch.boxes.numpy(), batch.labels.numpy(), batch.ignore_boxes.numpy(), batch.image_indices, batch.failures


def _view_images(buffer: Tensor, indices: list[SampleIndex]) -> Tensor:
    shape = (len(indices), *indices[0].padded_size, 3)
    return buffer[: math.prod(shape)].view(shape)
