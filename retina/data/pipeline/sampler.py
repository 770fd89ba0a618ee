"""Which images each step trains on: a function of the seed and the step alone, for any number of processes."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np

from retina.structures.image_sizes import ImageSize


class SampleIndex(NamedTuple):
    """Everything that determines one training sample, besides the seed."""

    image_index: int
    epoch: int
    position: int  # in the epoch
    padded_size: ImageSize


class _ImageGroup(NamedTuple):
    image_indices: np.ndarray
    padded_size: ImageSize


class StepSampler:
    """Shuffles the images into steps. The images of a step share one padded size, so tall and wide ones don't mix.

    Args:
        padded_sizes: (images, 2), the padded height and width that each image needs.
        batch_size: The samples in a step, over all processes.
        seed: The seed of the order.
        repeat_factors: (images,), how often each image is sampled in an epoch, on average. By default once.
    """

    def __init__(
        self, padded_sizes: np.ndarray, batch_size: int, seed: int, repeat_factors: np.ndarray | None = None
    ) -> None:
        self.batch_size = batch_size
        self.seed = seed
        self.repeat_factors = repeat_factors
        is_tall = padded_sizes[:, 0] > padded_sizes[:, 1]
        index_groups = [np.flatnonzero(is_tall), np.flatnonzero(~is_tall)]
        if min(map(len, index_groups)) < batch_size:  # a group too small to fill a step would repeat its images
            index_groups = [np.arange(len(padded_sizes))]
        # One size for a whole group keeps shapes static, and the loss independent of how a step is divided.
        self._groups = [_ImageGroup(indices, tuple(padded_sizes[indices].max(0).tolist())) for indices in index_groups]
        self.steps_per_epoch = sum(map(self._count_steps, index_groups))

    @property
    def max_padded_size(self) -> ImageSize:
        return max((group.padded_size for group in self._groups), key=math.prod)

    def get_step_indices(self, step: int) -> list[SampleIndex]:
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        image_indices, padded_size = _shuffle_epoch(self, epoch)[step_in_epoch]
        return [
            SampleIndex(image_index, epoch, position, padded_size)
            for position, image_index in enumerate(image_indices.tolist(), step_in_epoch * self.batch_size)
        ]

    def iterate_micro_batches(
        self, first_step: int, rank: int, world_size: int, micro_batches_per_step: int
    ) -> Iterator[list[SampleIndex]]:
        """One process's shard of every step from `first_step` on, without end."""
        for step in count(first_step):
            shard = self.get_step_indices(step)[rank::world_size]
            yield from (shard[index::micro_batches_per_step] for index in range(micro_batches_per_step))

    def _count_steps(self, image_indices: np.ndarray) -> int:
        sample_count = len(image_indices) if self.repeat_factors is None else self.repeat_factors[image_indices].sum()
        return math.ceil(sample_count / self.batch_size)

    def _shuffle_group(self, image_indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """(steps, batch size): one epoch of these images."""
        order = rng.permutation(image_indices)
        shape = self._count_steps(image_indices), self.batch_size
        if self.repeat_factors is None:
            return np.resize(order, shape)
        # Systematic sampling rounds each image's count up or down at random, yet gives every epoch the same length.
        cumulative_factors = np.cumsum(self.repeat_factors[order])
        sample_count = math.prod(shape)
        points = (np.arange(sample_count) + rng.random()) / sample_count * cumulative_factors[-1]
        return rng.permutation(order[np.searchsorted(cumulative_factors, points)]).reshape(shape)


@lru_cache(maxsize=2)
def _shuffle_epoch(sampler: StepSampler, epoch: int) -> list[_ImageGroup]:
    """The images of each step."""
    rng = np.random.default_rng([sampler.seed, epoch])
    steps = [
        _ImageGroup(step_indices, group.padded_size)
        for group in sampler._groups
        for step_indices in sampler._shuffle_group(group.image_indices, rng)
    ]
    return [steps[index] for index in rng.permutation(len(steps))]
