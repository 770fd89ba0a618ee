"""The micro-batches of each step: from the device, from loader workers or from the training process."""

import math
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import batched

from retina.data.pipeline.batch import Batch, collate_samples
from retina.data.pipeline.device_loader import DeviceLoader
from retina.data.pipeline.sampler import SampleIndex, StepSampler
from retina.data.pipeline.training_dataset import TrainingDataset
from retina.data.pipeline.workers import start_workers
from retina.runtime.distributed import DistributedContext
from retina.runtime.threads import prefetch_map


@dataclass(frozen=True)
class DataPipeline:
    dataset: TrainingDataset
    sampler: StepSampler
    device_loader: DeviceLoader | None = None  # if it is set, no worker is started

    def load_batch(self, indices: Sequence[SampleIndex]) -> Batch:
        """Loads one batch in this process."""
        if self.device_loader:
            return self.device_loader.load_batch(indices)
        return collate_samples([self.dataset[index] for index in indices])

    def load_steps(
        self,
        context: DistributedContext,
        *,
        first_step: int,
        micro_batch_size: int,
        worker_count: int,
        pin_memory: bool = False,
    ) -> Generator[tuple[Batch, ...], None, None]:
        """This process's micro-batches for each step, without end. Closing the generator stops the workers."""
        sampler = self.sampler
        min_shard_size = sampler.batch_size // context.world_size
        max_shard_size = math.ceil(sampler.batch_size / context.world_size)
        # Every process has the same number of micro-batches, since SyncBatchNorm communicates in each.
        micro_batch_count = min(math.ceil(max_shard_size / micro_batch_size), min_shard_size)
        micro_batches = sampler.iterate_micro_batches(first_step, context.rank, context.world_size, micro_batch_count)
        if self.device_loader or not worker_count:
            yield from batched(map(self.load_batch, micro_batches), micro_batch_count)
            return
        max_batch_bytes = math.ceil(max_shard_size / micro_batch_count) * math.prod(sampler.max_padded_size) * 3
        with (
            start_workers(self.dataset, worker_count, max_batch_bytes, pin_memory) as load_batch,
            closing(prefetch_map(load_batch, micro_batches, worker_count)) as prefetched_batches,
        ):
            yield from batched(prefetched_batches, micro_batch_count)
