"""The paper's preset against torchvision, each through its loader, which decodes every JPEG as it must for COCO."""

from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, RandomSampler

from retina.data.annotations.dataset import DetectionDataset
from retina.data.annotations.discovery import read_dataset
from retina.data.pipeline.image_cache import ImageCache
from retina.data.pipeline.loader import DataPipeline
from retina.data.pipeline.sampler import StepSampler
from retina.data.pipeline.training_dataset import TrainingDataset
from retina.data.synthetic import write_shapes
from retina.model.serialization import load_model
from retina.recipe.hardware import detect_hardware
from retina.runtime.devices import choose_device
from retina.runtime.distributed import DistributedContext
from retina.runtime.threads import count_cores
from retina.training.memory import estimate_micro_batch_size
from retina.training.step import TrainStep
from scripts.benchmarks.harness import Workload, WorkloadFactory, check_result, print_speedup, time_interleaved
from scripts.benchmarks.inputs import load_peer, write_models, write_photo
from scripts.benchmarks.training import PeerTarget, build_peer_step, resolve_paper_config, stack_losses
from scripts.peer import to_torchvision_input

_IMAGE_COUNT = 128
_STEPS_PER_ROUND = 60  # twice what the loaders prefetch between rounds
_WARMUP_STEP_COUNT = 8


def benchmark_paper_training(directory: Path, round_count: int, device: str) -> None:
    batch_sizes = (16, 2) if device == "cuda" else (1,)
    step_count = _STEPS_PER_ROUND if device == "cuda" else 1
    model_path = write_models(write_photo(directory / "photo.jpg", 1066, 800), 1000)
    annotation_path = write_shapes(directory, "train", _IMAGE_COUNT, 0, (480, 640))
    setups: dict[str, WorkloadFactory] = {}
    for batch_size in batch_sizes:
        arguments = (model_path, annotation_path, batch_size, step_count, device)
        # A run of the paper's length is compiled by default, and a short one is not.
        setups[f"retina at {batch_size}"] = partial(_prepare_retina_training, *arguments)
        setups[f"uncompiled at {batch_size}"] = partial(_prepare_retina_training, *arguments, "train.compile=false")
        setups[f"torchvision at {batch_size}"] = partial(_prepare_peer_training, *arguments)
    timings = time_interleaved(setups, max(round_count - 2, 1), warmup_count=1)
    check_result(np.isfinite([timing.result for timing in timings.values()]).all(), "a loss is not finite")
    for batch_size in batch_sizes:
        title = f"{step_count} steps of {batch_size} JPEGs through the loader, {device}"
        for name in ("retina", "uncompiled"):
            print_speedup(title, timings, f"{name} at {batch_size}", f"torchvision at {batch_size}")


def _prepare_retina_training(
    model_path: Path, annotation_path: Path, batch_size: int, step_count: int, device_name: str, *settings: str
) -> Workload:
    device = choose_device(device_name)
    dataset = read_dataset(annotation_path)
    config = resolve_paper_config(dataset, batch_size, detect_hardware(device, 1), *settings)
    model = load_model(model_path)
    train_step = TrainStep(model, config, device, DistributedContext())
    preprocessing = model.spec.preprocessing
    samples = TrainingDataset(ImageCache(dataset, preprocessing.resize), config.augment, preprocessing.mean, 0)
    sampler = StepSampler(samples.compute_padded_sizes(), batch_size, 0)
    step_batches = DataPipeline(samples, sampler).load_steps(
        DistributedContext(),
        first_step=0,
        micro_batch_size=estimate_micro_batch_size(model, sampler.max_padded_size, device, config.train.precision),
        worker_count=count_cores() - 1,
        pin_memory=device.type == "cuda",
    )

    def run_steps(count: int = step_count) -> list[float]:
        losses = [train_step(micro_batches, 0, 1.0) for micro_batches in islice(step_batches, count)]
        return stack_losses(losses[-1]).tolist()

    run_steps(min(_WARMUP_STEP_COUNT, step_count))  # here, so that the processes compile at the same time
    return run_steps


class _PeerDataset(Dataset[Any]):
    def __init__(self, dataset: DetectionDataset) -> None:
        self.dataset = dataset

    def __getitem__(self, index: int) -> tuple[Tensor, PeerTarget]:
        annotations = self.dataset.get_annotation_slice(index)
        boxes = torch.tensor(self.dataset.get_boxes_xyxy(annotations)).float()
        labels = torch.tensor(self.dataset.labels[annotations]).long()
        image = to_torchvision_input(np.asarray(Image.open(self.dataset.paths[index])))
        return image, {"boxes": boxes, "labels": labels}


def _prepare_peer_training(
    model_path: Path, annotation_path: Path, batch_size: int, step_count: int, device: str
) -> Workload:
    """On a GPU, with autocast, channels-last and cuDNN's autotuning."""
    dataset = read_dataset(annotation_path)
    peer: Any = load_peer(model_path, device)
    if device == "cuda":
        torch.backends.cudnn.benchmark = True
        peer.to(memory_format=torch.channels_last)
    run_step = build_peer_step(peer, device)
    loader = DataLoader(
        _PeerDataset(dataset),
        batch_size,
        sampler=RandomSampler(range(len(dataset)), num_samples=10**6),
        num_workers=count_cores() - 1,
        collate_fn=list,
        pin_memory=device == "cuda",
        multiprocessing_context="fork",
    )
    batches = iter(loader)

    def train_on_batch(batch: list[tuple[Tensor, PeerTarget]]) -> Tensor:
        images = [image.to(device, non_blocking=True) for image, _ in batch]
        targets = [{key: value.to(device, non_blocking=True) for key, value in target.items()} for _, target in batch]
        return run_step(images, targets)

    def run_steps(count: int = step_count) -> list[float]:
        return [train_on_batch(batch) for batch in islice(batches, count)][-1].tolist()

    run_steps(min(_WARMUP_STEP_COUNT, step_count))
    return run_steps
