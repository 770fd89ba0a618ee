"""Trains torchvision's RetinaNet for a fixed time, with its v2 head and optimizer on an ImageNet ResNet-18."""

import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
from torch import Tensor, nn
from torchvision.models import resnet18
from torchvision.models.detection.backbone_utils import _resnet_fpn_extractor
from torchvision.models.detection.retinanet import RetinaNet, RetinaNetHead
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from retina.data.annotations.checks import sanitize_boxes
from retina.data.annotations.dataset import DetectionDataset
from retina.data.annotations.discovery import read_dataset
from retina.data.annotations.image_hashes import compute_image_hashes
from retina.data.media.images import read_image
from retina.evaluation.metrics import evaluate_coco
from retina.evaluation.predictions import DatasetPredictions
from retina.runtime.devices import autocast, choose_precision
from retina.structures.detections import to_coco_columns
from scripts.peer import to_detections, to_torchvision_input
from scripts.studies.records import APCurve

BACKBONE_NAME = "resnet18.tv_in1k"
_BATCH_SIZE = 2  # as on each GPU in torchvision's recipe
_WARMUP_FRACTION = 0.05
_MILESTONE_FRACTIONS = (16 / 26, 22 / 26)
_DEVICE = torch.device("cpu")

Target = dict[str, Tensor]


def train_torchvision(data_directory: Path, minutes: float, lr: float, validation_count: int) -> APCurve:
    """Trains in the precision that retina chooses for this CPU. Validation time is not counted.

    Args:
        data_directory: A directory with train.json and val.json.
        minutes: The training time.
        lr: The peak learning rate.
        validation_count: The number of evenly spaced validations.
    """
    torch.manual_seed(0)
    train_dataset, _ = sanitize_boxes(read_dataset(data_directory / "train.json"))
    val_dataset = read_dataset(data_directory / "val.json").remap_classes(train_dataset.ids_by_name)
    # retina leaves training images out of validation, and both must be evaluated on the same images.
    train_hashes = compute_image_hashes(train_dataset.paths.tolist())
    val_dataset = val_dataset.select_images(~np.isin(compute_image_hashes(val_dataset.paths.tolist()), train_hashes))

    model = _build_model(train_dataset)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, weight_decay=0.05, fused=True)
    precision = choose_precision("auto", _DEVICE)
    batches = _generate_batches(train_dataset)
    elapsed_minutes = 0.0
    curve: APCurve = []
    while len(curve) < validation_count:
        start_time = time.monotonic()
        optimizer.param_groups[0]["lr"] = lr * _compute_lr_multiplier(elapsed_minutes / minutes)
        images, targets = next(batches)
        with autocast(_DEVICE, precision):
            losses = model.train()(images, targets)
        (losses["classification"] + losses["bbox_regression"]).backward()
        optimizer.step()
        optimizer.zero_grad()
        elapsed_minutes += (time.monotonic() - start_time) / 60
        if elapsed_minutes >= minutes * (len(curve) + 1) / validation_count:
            curve.append((elapsed_minutes, _evaluate_ap(model, val_dataset)))
    return curve


def _build_model(dataset: DetectionDataset) -> RetinaNet:
    """The input size is the dataset's median image size."""
    class_count = len(dataset.class_names)
    body = resnet18()
    body.load_state_dict(timm.create_model(BACKBONE_NAME, pretrained=True).state_dict())
    head = RetinaNetHead(in_channels=256, num_anchors=9, num_classes=class_count, norm_layer=partial(nn.GroupNorm, 32))
    head.regression_head._loss_type = "giou"
    backbone = _resnet_fpn_extractor(
        body, trainable_layers=3, returned_layers=[2, 3, 4], extra_blocks=LastLevelP6P7(512, 256)
    )
    short_side, long_side = np.median(np.sort(dataset.image_sizes), axis=0).astype(int).tolist()
    model = RetinaNet(backbone, class_count, min_size=short_side, max_size=long_side, head=head)
    return model.to(memory_format=torch.channels_last)


def _compute_lr_multiplier(progress: float) -> float:
    warmup_multiplier = min(0.01 + progress / _WARMUP_FRACTION, 1)
    decay_count = sum(progress > milestone for milestone in _MILESTONE_FRACTIONS)
    return warmup_multiplier * 0.1**decay_count


def _generate_batches(dataset: DetectionDataset) -> Iterator[tuple[list[Tensor], list[Target]]]:
    """Yields batches endlessly, grouped by orientation and randomly flipped as in torchvision's recipe."""
    rng = np.random.default_rng(0)
    decoded_images = [read_image(path).image for path in dataset.paths]
    pending_by_orientation: dict[bool, list[tuple[Tensor, Target]]] = defaultdict(list)
    while True:
        for image_index in rng.permutation(len(dataset)):
            image = to_torchvision_input(decoded_images[image_index])
            _, height, width = image.shape
            annotation_slice = dataset.get_annotation_slice(image_index)
            boxes = torch.tensor(dataset.get_boxes_xyxy(annotation_slice), dtype=torch.float32)
            labels = torch.tensor(dataset.labels[annotation_slice]).long()
            if rng.random() < 0.5:
                image = image.flip(2)
                boxes[:, [2, 0]] = width - boxes[:, [0, 2]]
            samples = pending_by_orientation[height > width]
            samples.append((image, {"boxes": boxes, "labels": labels}))
            if len(samples) == _BATCH_SIZE:
                yield [image for image, _ in samples], [target for _, target in samples]
                samples.clear()


@torch.no_grad()
def _evaluate_ap(model: RetinaNet, dataset: DetectionDataset) -> float:
    model.eval()
    predictions_by_image = []
    for image_index, path in enumerate(dataset.paths):
        [output] = model([to_torchvision_input(read_image(path).image)])
        detections = to_detections(output)
        boxes, scores = to_coco_columns(detections)
        image_indices = np.full(len(detections), image_index)
        predictions_by_image.append(DatasetPredictions(image_indices, boxes, scores, detections.labels))
    return evaluate_coco(dataset, DatasetPredictions.concatenate(predictions_by_image))["AP"]
