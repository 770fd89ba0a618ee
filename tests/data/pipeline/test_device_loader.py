from pathlib import Path

import numpy as np
import pytest
import torch

from retina.config.resolved import ResolvedAugment
from retina.data.annotations.discovery import read_dataset
from retina.data.pipeline.batch import collate_samples
from retina.data.pipeline.default_transforms import DEFAULT_TRANSFORMS
from retina.data.pipeline.device_loader import DeviceLoader, can_load_on_device
from retina.data.pipeline.image_cache import ImageCache
from retina.data.pipeline.sampler import StepSampler
from retina.data.pipeline.training_dataset import TrainingDataset
from retina.data.synthetic import write_shapes
from retina.structures.image_sizes import ResizeSpec


@pytest.fixture(scope="module")
def annotations(tmp_path_factory):
    """The third image is truncated."""
    directory = tmp_path_factory.mktemp("shapes")
    dataset = read_dataset(write_shapes(directory, "train", 6, seed=3, shape=(96, 128)))
    damaged_path = Path(dataset.paths[2])
    damaged_path.write_bytes(damaged_path.read_bytes()[:900])
    return dataset


def build_dataset(annotations, **settings):
    augment = ResolvedAugment(**{"transforms": DEFAULT_TRANSFORMS, **settings})
    return TrainingDataset(ImageCache(annotations, ResizeSpec(100)), augment, (0.4, 0.5, 0.6), seed=1)


@pytest.mark.parametrize(
    ("settings", "max_mean_error", "max_error"),
    [
        ({"crop": 64}, 1.0, None),
        ({"crop": 128, "mosaic": 1, "transforms": DEFAULT_TRANSFORMS[:1]}, 0.2, 5),
        ({"crop": 0}, 1.0, None),
        ({"crop": 0, "scale": (1, 1), "transforms": DEFAULT_TRANSFORMS[:1]}, 0, 0),
    ],
)
def test_batches_equal_the_samples_of_the_host(annotations, graph_device, settings, max_mean_error, max_error):
    dataset = build_dataset(annotations, **settings)
    sampler = StepSampler(dataset.compute_padded_sizes(), 6, seed=0)
    loader = DeviceLoader(build_dataset(annotations, **settings), graph_device)
    for step in range(6):
        indices = sampler.get_step_indices(step)
        expected = collate_samples([dataset[index] for index in indices])
        actual = loader.load_batch(indices)
        torch.testing.assert_close(actual[1:5], expected[1:5], rtol=0, atol=1e-4)
        assert expected.boxes.any() and 2 not in actual.image_indices
        assert list(map(str, actual.failures)) == list(map(str, expected.failures)) != []
        errors = (actual.images.cpu().float() - expected.images).abs()
        assert errors.mean((1, 2, 3)).max() <= max_mean_error
        # A saturation shift amplifies the rounding of nearly gray pixels.
        assert np.quantile(errors, 0.995) <= 5 if max_error is None else errors.max() <= max_error
    assert [runner.replay_count for runner in loader.runners.values()] == [4]


def test_custom_transforms_and_large_datasets_stay_on_the_host(annotations, monkeypatch):
    cuda = torch.device("cuda", 0)
    dataset = build_dataset(annotations, crop=64)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1 << 30, 1 << 30))
    assert can_load_on_device(dataset, cuda)
    assert not can_load_on_device(build_dataset(annotations, crop=64, transforms=[{"name": "Blur"}]), cuda)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2 * dataset.image_cache.byte_count, 1 << 30))
    assert not can_load_on_device(dataset, cuda)
