"""Training samples, and batches of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from retina.data.media.images import ImageError

IGNORE_LABEL = -1  # of a box inside which anchors are neither positive nor background
_MIN_BUCKET_SIZE = 4


class Sample(NamedTuple):
    image: np.ndarray  # (height, width, 3) uint8
    boxes: np.ndarray  # (N, 5) float32: x1, y1, x2, y2 and the label
    image_indices: list[int]  # the dataset's images that it shows
    failures: list[ImageError]  # the images that were replaced, since they could not be read


class Batch(NamedTuple):
    images: Tensor  # (images, height, width, 3) uint8
    boxes: Tensor  # (images, boxes, 4) as x1, y1, x2, y2, padded with zeros
    labels: Tensor  # (images, boxes)
    ignore_boxes: Tensor  # (images, ignore boxes, 4), padded with zeros
    image_indices: list[int]
    failures: list[ImageError]


def collate_samples(samples: Sequence[Sample]) -> Batch:
    return build_batch(
        images=torch.from_numpy(np.stack([sample.image for sample in samples])),
        boxes=np.concatenate([sample.boxes for sample in samples]),
        sample_indices=np.arange(len(samples)).repeat([len(sample.boxes) for sample in samples]),
        image_indices=[index for sample in samples for index in sample.image_indices],
        failures=[failure for sample in samples for failure in sample.failures],
    )


def build_batch(
    images: Tensor, boxes: np.ndarray, sample_indices: np.ndarray, image_indices: list[int], failures: list[ImageError]
) -> Batch:
    """`boxes` are those of all samples, as in a `Sample`, with their ascending `sample_indices`."""
    is_ignored = boxes[:, 4] == IGNORE_LABEL
    objects = _pad_boxes(boxes[~is_ignored], sample_indices[~is_ignored], len(images), min_count=1)
    ignored = _pad_boxes(boxes[is_ignored], sample_indices[is_ignored], len(images), min_count=0)
    return Batch(
        images=images,
        boxes=torch.from_numpy(objects[..., :4].copy()),
        labels=torch.from_numpy(objects[..., 4].astype(np.int64)),
        ignore_boxes=torch.from_numpy(ignored[..., :4].copy()),
        image_indices=image_indices,
        failures=failures,
    )


def pad_to_bucket(tensor: Tensor) -> Tensor:
    """Pads the boxes or labels of a `Batch` with zeros to a power of 4 for each image, so that few shapes occur."""
    count = tensor.shape[1]
    bucket_size = _MIN_BUCKET_SIZE
    while bucket_size < count:
        bucket_size *= 4
    padded_tensor = tensor.new_zeros(len(tensor), bucket_size, *tensor.shape[2:])
    padded_tensor[:, :count] = tensor
    return padded_tensor


def _pad_boxes(boxes: np.ndarray, sample_indices: np.ndarray, sample_count: int, min_count: int) -> np.ndarray:
    columns = np.arange(len(boxes)) - sample_indices.searchsorted(sample_indices)
    padded_boxes = np.zeros((sample_count, max(columns.max(initial=-1) + 1, min_count), 5), np.float32)
    padded_boxes[sample_indices, columns] = boxes
    return padded_boxes
