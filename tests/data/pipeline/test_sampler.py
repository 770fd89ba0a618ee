import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from retina.data.pipeline.sampler import StepSampler


def gather_step(sampler, step, world_size):
    shards = [next(sampler.iterate_micro_batches(step, rank, world_size, 1)) for rank in range(world_size)]
    return sorted(index for shard in shards for index in shard)


@given(st.integers(1, 40), st.integers(0, 40), st.integers(3, 9))
def test_epoch_samples_every_image_and_processes_share_each_step(wide_count, tall_count, batch_size):
    padded_sizes = np.array([(32, 64)] * wide_count + [(64, 32)] * tall_count)
    sampler = StepSampler(padded_sizes, batch_size, seed=1)
    indices = [index for step in range(sampler.steps_per_epoch) for index in sampler.get_step_indices(step)]
    assert {index.image_index for index in indices} == set(range(wide_count + tall_count))
    assert all((padded_sizes[index.image_index] <= index.padded_size).all() for index in indices)
    assert gather_step(sampler, 5, world_size=3) == sorted(sampler.get_step_indices(5))


def test_images_are_sampled_as_often_as_their_repeat_factors():
    repeat_factors = np.array([3.5, 1, 1, 0.25, 0.25, 2])
    sampler = StepSampler(np.full((6, 2), 64), 4, 0, repeat_factors)
    image_indices = [index.image_index for step in range(800) for index in sampler.get_step_indices(step)]
    counts = np.array([np.bincount(epoch, minlength=6) for epoch in np.reshape(image_indices, (400, 8))])
    assert (abs(counts - repeat_factors) < 1).all()
    assert counts.mean(0) == pytest.approx(repeat_factors, abs=0.08)
    assert gather_step(sampler, 7, world_size=3) == sorted(sampler.get_step_indices(7))
