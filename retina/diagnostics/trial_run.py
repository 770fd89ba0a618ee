"""A small training run on synthetic images, built as `train` builds one. It needs no download."""

import time
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from retina.config import load_config
from retina.data.pipeline.batch import Batch
from retina.data.pipeline.sampler import SampleIndex
from retina.data.synthetic import write_shapes
from retina.runtime.distributed import DistributedContext
from retina.training.initialization import build_data_pipeline, build_train_step, plan_run

_TRAIN_IMAGE_COUNT = 16
_VAL_IMAGE_COUNT = 4
_SETTINGS = [
    "model.backbone=resnet18",
    "model.pretrained=false",
    "model.backbone_norm=frozen",  # as in a run from pretrained weights
    "model.width=32",
    "input.size=128",
    "augment.crop=64",
    "train.batch_size=4",
    "train.lr=0.001",
    "train.compile=false",
]


class TrialRun:
    """Writes its images into `directory`, and trains on `device` with that device's defaults."""

    def __init__(self, directory: Path, device: torch.device) -> None:
        train_path = write_shapes(directory, "train", _TRAIN_IMAGE_COUNT, seed=1)
        val_path = write_shapes(directory, "val", _VAL_IMAGE_COUNT, seed=2)
        data = {"data": {"train": train_path, "val": val_path}}
        self.device = device
        self.plan = plan_run(load_config(data, _SETTINGS), None, device, world_size=1)
        self.pipeline = build_data_pipeline(self.plan, device)
        self.train_step = build_train_step(self.plan, None, self.pipeline, device, DistributedContext())
        self.step = 0

    def get_next_indices(self) -> Sequence[SampleIndex]:
        return self.pipeline.sampler.get_step_indices(self.step)

    def load_next_batch(self) -> Batch:
        return self.pipeline.load_batch(self.get_next_indices())

    def take_steps(self, step_count: int) -> tuple[list[float], float]:
        """Returns the loss of each step, and the seconds of all."""
        start_time = time.perf_counter()
        losses: list[Tensor] = []
        for _ in range(step_count):
            step_losses = self.train_step([self.load_next_batch()], self.step, 1.0)
            losses.append(torch.stack(list(step_losses.values())).sum())
            self.step += 1
        return torch.stack(losses).tolist(), time.perf_counter() - start_time
