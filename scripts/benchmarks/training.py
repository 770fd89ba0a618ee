"""The time of a training step, and of its loss alone."""

from collections.abc import Callable
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from retina.config import ResolvedConfig, load_config
from retina.data.annotations.dataset import DetectionDataset
from retina.data.annotations.discovery import read_dataset
from retina.data.pipeline.batch import Sample, collate_samples
from retina.data.synthetic import write_shapes
from retina.model.head import HeadOutputs
from retina.model.serialization import load_model
from retina.recipe.hardware import Hardware
from retina.recipe.objective import derive_loss_config, derive_matching_config
from retina.recipe.resolution import resolve_config
from retina.runtime.devices import cpu_has_bf16
from retina.runtime.distributed import DistributedContext
from retina.runtime.heap import HeapReserve
from retina.structures.image_sizes import ImageSize
from retina.training.assigners import GroundTruth, build_assigner
from retina.training.criterion import DetectionCriterion
from retina.training.memory import estimate_micro_batch_size
from retina.training.step import TrainStep
from scripts.benchmarks.harness import (
    Workload,
    WorkloadFactory,
    check_result,
    print_row,
    print_speedup,
    time_interleaved,
)
from scripts.benchmarks.inputs import NUM_CLASSES, load_peer, write_models, write_photo
from scripts.peer import generate_random_boxes, to_torchvision_input

_LEARNING_RATE = 1e-5  # small enough that the seeded weights stay in range
_LOSS_IMAGE_SIZE = (800, 1088)
_LOSS_BATCH_SIZE = 2
PeerTarget = dict[str, Tensor]


def benchmark_training_step(directory: Path, round_count: int) -> None:
    model_path = write_models(write_photo(directory / "photo.jpg", 1066, 800), 1000)
    annotation_path = write_shapes(directory, "placeholder", 2, 0, (480, 640))
    for image_size, batch_size, box_count in (((800, 1088), 2, 7), ((480, 352), 3, 60)):
        title = f"Training step, {batch_size} images of {image_size[0]}x{image_size[1]}, {box_count} boxes each"
        arguments = (model_path, image_size, batch_size, box_count)
        setups: dict[str, WorkloadFactory] = {
            "retina": partial(_prepare_retina_step, *arguments, annotation_path, "fp32"),
            "torchvision": partial(_prepare_peer_step, *arguments),
        }
        if cpu_has_bf16():
            setups["retina bf16"] = partial(_prepare_retina_step, *arguments, annotation_path, "bf16")
        timings = time_interleaved(setups, max(round_count - 2, 1), warmup_count=1)
        actual = timings["retina"]
        reference = timings["torchvision"]
        check_result(
            np.allclose(actual.result, reference.result, rtol=1e-3), f"{title}: {actual.result}, {reference.result}"
        )
        print_speedup(title, timings, "retina", "torchvision")
        print_row(
            "Its peak memory",
            f"retina {actual.peak_mb:.0f} MB",
            f"torchvision {reference.peak_mb:.0f} MB",
            f"{actual.peak_mb / reference.peak_mb:.2f} of it",
        )
        if cpu_has_bf16():
            check_result(np.allclose(timings["retina bf16"].result, actual.result, rtol=0.05), "bf16")
            print_speedup("The same step", timings, "retina bf16", "retina")


def benchmark_loss(directory: Path, round_count: int) -> None:
    model_path = write_models(write_photo(directory / "photo.jpg", 1066, 800), 1000)
    for box_count in (7, 100):
        setups: dict[str, WorkloadFactory] = {
            "retina": partial(_prepare_retina_loss, model_path, box_count),
            "torchvision": partial(_prepare_peer_loss, model_path, box_count),
        }
        timings = time_interleaved(setups, round_count, warmup_count=1)
        check_result(np.allclose(timings["retina"].result, timings["torchvision"].result, rtol=1e-4), "the loss")
        title = f"Assignment and loss with gradients, {_LOSS_BATCH_SIZE} images, {box_count} boxes each"
        print_speedup(title, timings, "retina", "torchvision")


def resolve_paper_config(
    dataset: DetectionDataset, batch_size: int, hardware: Hardware, *overrides: str
) -> ResolvedConfig:
    """The paper's preset, with torchvision's box loss so that the losses can be compared."""
    settings = ["loss.box=l1", f"train.batch_size={batch_size}", f"train.lr={_LEARNING_RATE}", *overrides]
    return resolve_config(load_config("paper-r50", settings), dataset, hardware)


def _generate_images(image_size: ImageSize, batch_size: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, (batch_size, *image_size, 3), np.uint8)


def _generate_target(image_size: ImageSize, box_count: int) -> PeerTarget:
    """Every image gets these boxes, so that torchvision's normalizer for each image equals ours for the step."""
    boxes = generate_random_boxes(box_count, image_size, min_size=16)
    return {"boxes": boxes, "labels": torch.arange(box_count) % NUM_CLASSES}


def stack_losses(losses: dict[str, Tensor]) -> Tensor:
    """The classification and box losses, as torchvision reports them."""
    class_loss = losses["positives"] + losses["hard_negatives"] + losses["easy_negatives"]
    return torch.stack([class_loss, losses["box"]])


def _prepare_retina_step(
    model_path: Path, image_size: ImageSize, batch_size: int, box_count: int, annotation_path: Path, precision: str
) -> Workload:
    device = torch.device("cpu")
    config = resolve_paper_config(read_dataset(annotation_path), batch_size, Hardware(precision=precision))
    train_step = TrainStep(load_model(model_path), config, device, DistributedContext())
    micro_batch_size = estimate_micro_batch_size(train_step.model, image_size, device, precision)
    target = _generate_target(image_size, box_count)
    boxes = np.column_stack([target["boxes"], target["labels"]])
    samples = [Sample(image, boxes, [], []) for image in _generate_images(image_size, batch_size)]

    def run_step() -> list[float]:
        micro_batches = [collate_samples(chunk) for chunk in batched(samples, micro_batch_size)]
        return stack_losses(train_step(micro_batches, 0, 1.0)).tolist()

    return run_step


def build_peer_step(peer: torch.nn.Module, device: str) -> Callable[[list[Tensor], list[PeerTarget]], Tensor]:
    parameters = [parameter for parameter in peer.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(parameters, _LEARNING_RATE, momentum=0.9, weight_decay=1e-4)

    def run_step(images: list[Tensor], targets: list[PeerTarget]) -> Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            losses = torch.stack(list(peer(images, targets).values()))
        optimizer.zero_grad()
        losses.sum().backward()
        optimizer.step()
        return losses.detach()

    return run_step


def _prepare_peer_step(model_path: Path, image_size: ImageSize, batch_size: int, box_count: int) -> Workload:
    peer = load_peer(model_path)
    peer.transform.min_size = (min(image_size),)
    run_step = build_peer_step(peer, "cpu")
    images = _generate_images(image_size, batch_size)
    targets = [_generate_target(image_size, box_count)] * batch_size
    return lambda: run_step([to_torchvision_input(image) for image in images], targets).tolist()


def _generate_outputs(anchor_count: int) -> HeadOutputs:
    torch.manual_seed(0)
    logits = torch.randn(_LOSS_BATCH_SIZE, anchor_count, NUM_CLASSES) - 5
    return HeadOutputs(logits.requires_grad_(), torch.randn(_LOSS_BATCH_SIZE, anchor_count, 4).requires_grad_())


def _prepare_retina_loss(model_path: Path, box_count: int) -> Workload:
    model = load_model(model_path)
    config = load_config("paper-r50", ["loss.box=l1"])
    matching = derive_matching_config(config)
    assigner = build_assigner(matching)
    criterion = DetectionCriterion(derive_loss_config(config.loss, matching), model.box_coder, model.spec.class_names)
    anchors = model.get_anchors(_LOSS_IMAGE_SIZE)
    outputs = _generate_outputs(len(anchors.boxes))
    target = _generate_target(_LOSS_IMAGE_SIZE, box_count)
    boxes = target["boxes"].expand(_LOSS_BATCH_SIZE, -1, -1)
    ground_truth = GroundTruth(boxes, target["labels"].expand(_LOSS_BATCH_SIZE, -1), boxes[:, :0])
    heap_reserve = HeapReserve()

    def compute_losses() -> list[float]:
        heap_reserve.grow_to(1 << 30)  # as the training step does
        assignment = assigner(outputs, anchors, ground_truth)
        losses = stack_losses(criterion(outputs, assignment)) / assignment.num_positives
        torch.autograd.grad(losses.sum(), outputs)
        return losses.tolist()

    return compute_losses


def _prepare_peer_loss(model_path: Path, box_count: int) -> Workload:
    peer = load_peer(model_path)
    anchor_boxes = load_model(model_path).get_anchors(_LOSS_IMAGE_SIZE).boxes
    outputs = _generate_outputs(len(anchor_boxes))
    head_outputs = {"cls_logits": outputs.class_logits, "bbox_regression": outputs.box_regression}
    targets = [_generate_target(_LOSS_IMAGE_SIZE, box_count)] * _LOSS_BATCH_SIZE

    def compute_losses() -> list[float]:
        losses = torch.stack(list(peer.compute_loss(targets, head_outputs, [anchor_boxes] * len(targets)).values()))
        torch.autograd.grad(losses.sum(), outputs)
        return losses.tolist()

    return compute_losses
