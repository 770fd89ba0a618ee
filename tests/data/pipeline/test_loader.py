import multiprocessing
from contextlib import closing
from itertools import islice

import psutil
import pytest
import torch

from retina import InputError
from retina.config.resolved import ResolvedAugment
from retina.data.pipeline import workers
from retina.data.pipeline.loader import DataPipeline
from retina.data.pipeline.sampler import StepSampler
from retina.data.pipeline.training_dataset import TrainingDataset
from retina.runtime.distributed import DistributedContext

NOISE = {"name": "GaussNoise", "p": 1}


def open_loader(image_cache, worker_count, first_step=0, transform=NOISE):
    dataset = TrainingDataset(image_cache, ResolvedAugment(crop=64, transforms=[transform]), (0, 0, 0), seed=0)
    sampler = StepSampler(dataset.compute_padded_sizes(), 3, 0)
    options = {"first_step": first_step, "micro_batch_size": 2, "worker_count": worker_count}
    return closing(DataPipeline(dataset, sampler).load_steps(DistributedContext(), **options))


def load_first_steps(image_cache, worker_count, first_step=0):
    with open_loader(image_cache, worker_count, first_step) as steps:
        return [batch[:4] for step in islice(steps, 6 - first_step) for batch in step]


@pytest.mark.parametrize(("start_method", "worker_count"), [("fork", 3), ("spawn", 1)])
def test_batches_depend_on_the_step_and_not_on_the_workers(image_cache, monkeypatch, start_method, worker_count):
    expected = load_first_steps(image_cache, 0)
    assert len(torch.cat([images for images, *_ in expected]).flatten(1).unique(dim=0)) == 18
    torch.testing.assert_close(load_first_steps(image_cache, 0, first_step=4), expected[8:], rtol=0, atol=0)
    monkeypatch.setattr(workers, "START_METHOD", start_method)
    torch.testing.assert_close(load_first_steps(image_cache, worker_count), expected, rtol=0, atol=0)
    assert not multiprocessing.active_children()


def test_workers_use_no_dev_shm(image_cache):
    image_cache.preload()
    with open_loader(image_cache, 2) as steps:
        next(steps)
        processes = [psutil.Process(child.pid) for child in multiprocessing.active_children()]
        paths = [mapping.path for process in processes for mapping in process.memory_maps()]
    assert len(processes) == 2 and not [path for path in paths if path.startswith("/dev/shm/torch")]


def test_error_in_a_worker_keeps_its_type_and_message(image_cache):
    oversized_crop = {"name": "CenterCrop", "height": 999, "width": 999}
    with (
        open_loader(image_cache, 1, transform=oversized_crop) as steps,
        pytest.raises(InputError, match="fail on a.png"),
    ):
        next(steps)
