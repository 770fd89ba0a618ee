"""Tiny training steps, for the tests on the CPU and on a GPU."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import torch

from retina.config import load_config
from retina.data.annotations.discovery import read_dataset
from retina.data.pipeline.batch import Sample, collate_samples
from retina.recipe.hardware import Hardware
from retina.recipe.resolution import resolve_config
from retina.runtime.devices import choose_device
from retina.runtime.distributed import DistributedContext, join_process_group
from retina.training.step import TrainStep
from scripts.peer import generate_random_boxes
from tests.helpers import build_coco, build_tiny_model, write_file

CPU = torch.device("cpu")
_SETTINGS = [
    "train.optimizer=sgd",
    "train.lr=0.1",
    "train.batch_size=4",
    "train.precision=fp32",
    "train.clip_norm=0",
    "model.frozen_stride=0",
    "augment.transforms=[]",
]


@cache
def _read_placeholder_dataset():
    with tempfile.TemporaryDirectory() as directory:
        return read_dataset(write_file(Path(directory, "a.json"), build_coco([(1, 1, (8, 8, 30, 30))])))


def build_train_step(*settings, context=None, device=CPU, **architecture):
    model = build_tiny_model(**architecture)
    request = load_config(None, [*_SETTINGS, f"model.box_encoding={model.spec.architecture.box_encoding}", *settings])
    config = resolve_config(request, _read_placeholder_dataset(), Hardware())
    return TrainStep(model, config, device, context or DistributedContext())


def generate_sample(seed, box_count):
    image = np.random.default_rng(seed).integers(0, 256, (128, 128, 3), np.uint8)
    boxes = np.column_stack([generate_random_boxes(box_count, (128, 128), seed), np.arange(box_count) % 2])
    return Sample(image, boxes, [seed], [])


def generate_batch(*box_counts):
    return collate_samples([generate_sample(seed, box_count) for seed, box_count in enumerate(box_counts)])


def train_two_steps(micro_batch_size, head_norm, device_name="cpu", cuda_graph=False):
    """Returns the weights. With two processes, the second one's images have no boxes."""
    device = choose_device(device_name)
    settings = ["loss.hard_negatives=3", "loss.gamma_end=0.5"] if head_norm == "none" else []
    settings.append(f"train.cuda_graph={cuda_graph}")
    with join_process_group(device) as context:
        train_step = build_train_step(*settings, context=context, device=device, head_norm=head_norm)
        samples = [generate_sample(seed, box_count) for seed, box_count in enumerate((9, 0, 2, 0))]
        shard = samples[context.rank :: context.world_size]
        starts = range(0, len(shard), micro_batch_size)
        for step in range(2):
            train_step(
                [collate_samples(shard[start : start + micro_batch_size]) for start in starts], step, 1, step / 2
            )
        return {key: tensor.cpu() for key, tensor in train_step.model.state_dict().items()}


def assert_overflow_skips_the_step(train_step, overflowing_parameter):
    """An overflow in one gradient must change no weight and no optimizer state, and the next step must train."""
    batches = [generate_batch(3)]
    train_step.scaler.load_state_dict(train_step.scaler.state_dict() | {"scale": 2.0})
    initial_weights = {key: tensor.clone() for key, tensor in train_step.model.state_dict().items()}
    hook = train_step.model.get_parameter(overflowing_parameter).register_hook(lambda gradient: gradient * torch.inf)
    train_step(batches, 0, 1.0)
    hook.remove()
    assert train_step.scaler.get_scale() == 1
    torch.testing.assert_close(train_step.model.state_dict(), initial_weights, rtol=0, atol=0)
    optimizer_state = train_step.optimizer.list_state_tensors()
    assert optimizer_state and not any(tensor.any() for tensor in optimizer_state)

    train_step(batches, 1, 1.0)
    weight = train_step.model.get_parameter(overflowing_parameter)
    assert train_step.ema.is_finite() and not torch.equal(weight, initial_weights[overflowing_parameter])
