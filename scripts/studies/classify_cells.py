"""Trains a plain PyTorch classifier on object crops with each loss of `retina.losses`, and prints per-class recall."""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import one_hot

from retina.data.annotations.dataset import DetectionDataset
from retina.data.annotations.discovery import read_dataset
from retina.data.media.images import read_image
from retina.losses import (
    SigmoidFocalLoss,
    SoftmaxFocalLoss,
    class_balanced_weights,
    hard_example_loss,
    inverse_frequency_weights,
)
from scripts.studies.tables import format_mean_std, print_table

Criterion = Callable[[Tensor, Tensor], Tensor]  # (N, classes) logits and (N,) labels to a scalar loss

_CROP_SIDE = 16
_BATCH_SIZE = 64
_DEGENERATE_BOX_SIDE = 2
_PIXEL_STD = 32


def extract_crops(dataset: DetectionDataset) -> tuple[Tensor, Tensor]:
    """Returns (N, 1, 16, 16) normalized crops of the boxes, and their (N,) labels.

    Resizing and grayscale conversion remove the two easiest cues: the size and the stain of a cell.
    """
    dataset = dataset.select_annotations(dataset.boxes[:, 2:].min(axis=1) > _DEGENERATE_BOX_SIDE)
    crops = []
    for image_index, path in enumerate(dataset.paths):
        image = Image.fromarray(read_image(path).image).convert("L")
        boxes = dataset.get_boxes_xyxy(dataset.get_annotation_slice(image_index)).tolist()
        crops += [np.asarray(image.crop(box).resize((_CROP_SIDE, _CROP_SIDE))) for box in boxes]
    images = torch.tensor(np.stack(crops)).float()[:, None]
    images = (images - images.mean((2, 3), keepdim=True)) / _PIXEL_STD
    return images, torch.tensor(dataset.labels).long()


def build_criteria(class_counts: Tensor) -> dict[str, Criterion]:
    """Returns each loss by name, for the number of training samples of each class."""
    sigmoid_focal = SigmoidFocalLoss(reduction="mean")
    unreduced_cross_entropy = SoftmaxFocalLoss(gamma=0, reduction="none")

    def compute_sigmoid_focal_loss(logits: Tensor, labels: Tensor) -> Tensor:
        return sigmoid_focal(logits, one_hot(labels, len(class_counts)))

    def compute_ohem_loss(logits: Tensor, labels: Tensor) -> Tensor:
        is_positive = labels != class_counts.argmax()  # the most frequent class is treated as background
        return hard_example_loss(unreduced_cross_entropy(logits, labels), is_positive, ratio=1)

    return {
        "Cross-entropy": SoftmaxFocalLoss(gamma=0),
        "Softmax focal, γ 2": SoftmaxFocalLoss(gamma=2),
        "Sigmoid focal, γ 2, α 0.25": compute_sigmoid_focal_loss,
        "Inverse-frequency weights": SoftmaxFocalLoss(gamma=0, weight=inverse_frequency_weights(class_counts)),
        "Class-balanced, β 0.999": SoftmaxFocalLoss(gamma=0, weight=class_balanced_weights(class_counts)),
        "Class-balanced focal, γ 2": SoftmaxFocalLoss(gamma=2, weight=class_balanced_weights(class_counts)),
        "OHEM, 1 to 1": compute_ohem_loss,
    }


def train_classifier(
    images: Tensor, labels: Tensor, class_count: int, criterion: Criterion, step_count: int, seed: int
) -> nn.Module:
    """Trains two convolutions and a linear layer on the results of `extract_crops`."""
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Conv2d(1, 16, kernel_size=3, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, kernel_size=3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * (_CROP_SIDE // 4) ** 2, class_count),
    )
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.005, total_steps=step_count)
    for batch_indices in torch.randint(len(images), (step_count, _BATCH_SIZE)):
        criterion(model(images[batch_indices]), labels[batch_indices]).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return model


@torch.no_grad()
def compute_recalls(model: nn.Module, images: Tensor, labels: Tensor, class_count: int) -> list[float]:
    """Returns the recall of each class, followed by their mean."""
    is_correct = model(images).argmax(dim=1) == labels
    recalls = labels[is_correct].bincount(minlength=class_count) / labels.bincount(minlength=class_count)
    return [*recalls.tolist(), recalls.mean().item()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with train.json and val.json")
    parser.add_argument("--steps", type=int, default=300, help="the steps of each run")
    parser.add_argument("--seeds", type=int, default=3, help="the number of runs with each loss")
    arguments = parser.parse_args()

    train_dataset = read_dataset(arguments.data / "train.json")
    val_dataset = read_dataset(arguments.data / "val.json").remap_classes(train_dataset.ids_by_name)
    train_images, train_labels = extract_crops(train_dataset)
    val_images, val_labels = extract_crops(val_dataset)
    class_count = len(train_dataset.class_names)
    if len(val_labels.unique()) < class_count:
        parser.error("val.json must have a box of each class of train.json, or its recall is undefined")
    class_counts = train_labels.bincount(minlength=class_count)

    rows = []
    for name, criterion in build_criteria(class_counts).items():
        recalls_by_seed = []
        for seed in range(arguments.seeds):
            model = train_classifier(train_images, train_labels, class_count, criterion, arguments.steps, seed)
            recalls_by_seed.append(compute_recalls(model, val_images, val_labels, class_count))
        rows.append((name, *map(format_mean_std, zip(*recalls_by_seed, strict=True))))
    class_headers = [f"{name} ({count})" for name, count in zip(train_dataset.class_names, class_counts, strict=True)]
    print_table(("Loss", *class_headers, "Mean"), rows)


if __name__ == "__main__":
    main()
