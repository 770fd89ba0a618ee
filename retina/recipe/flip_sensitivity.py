"""Detecting from the training data whether a horizontal flip would turn one class into another."""

import re
from collections import defaultdict
from functools import partial
from itertools import chain

import cv2
import numpy as np

from retina.data.annotations.dataset import DetectionDataset
from retina.data.media.images import ImageError, read_image
from retina.runtime.threads import prefetch_map

_DIRECTION_WORD = re.compile(r"(?<![a-z])(left|right)(?![a-z])", re.IGNORECASE)
_CAMEL_CASE_BOUNDARY = re.compile("(?<=[a-z])(?=[A-Z])")
_PATCH_SIZE = 12
_MAX_IMAGES = 300
_MAX_BOXES_PER_CLASS = 40
_MAX_BOXES_PER_IMAGE = 40
_MIN_BOXES_PER_CLASS = 5
_DECODED_BOX_SIZE = 16  # pixels on the short side of an image's median box, after reduced decoding
_MIN_CROP_SIZE = 4
_MIN_ASYMMETRY_RATIO = 4  # of the squared mean asymmetry of a class to its sampling variance
_MAX_MIRRORED_COSINE = -0.7  # between the mean asymmetries of two classes that mirror each other


def find_flip_sensitive_classes(dataset: DetectionDataset) -> list[str]:
    """Returns the classes with "left" or "right" in their names, or else a pair of classes that mirror each other."""
    directional_names = [
        name for name in dataset.class_names if _DIRECTION_WORD.search(_CAMEL_CASE_BOUNDARY.sub(" ", name))
    ]
    if directional_names or len(dataset.class_names) < 2:
        return directional_names

    directions = _compute_asymmetry_directions(dataset)
    if len(directions) < 2:
        return []
    class_names = list(directions)
    vectors = np.array(list(directions.values()))
    cosines = vectors @ vectors.T
    if cosines.min() >= _MAX_MIRRORED_COSINE:
        return []
    return sorted(class_names[index] for index in np.unravel_index(cosines.argmin(), cosines.shape))


def _compute_asymmetry_directions(dataset: DetectionDataset) -> dict[str, np.ndarray]:
    """Returns the unit vector of the mean asymmetry, for each class in which that is significant."""
    asymmetries_by_label = defaultdict(list)
    image_results = prefetch_map(partial(_compute_box_asymmetries, dataset), _sample_images(dataset))
    for label, asymmetry in chain.from_iterable(image_results):
        asymmetries_by_label[label].append(asymmetry)

    directions = {}
    for label, asymmetries in asymmetries_by_label.items():
        if len(asymmetries) < _MIN_BOXES_PER_CLASS:
            continue
        mean = np.mean(asymmetries, axis=0)
        total_variance = np.var(asymmetries, axis=0, ddof=1).sum()
        if len(asymmetries) * (mean @ mean) > _MIN_ASYMMETRY_RATIO * total_variance + 1e-6:
            directions[dataset.class_names[label]] = mean / np.linalg.norm(mean)
    return directions


def _sample_images(dataset: DetectionDataset) -> list[int]:
    """Returns the indices of the images that hold a random sample of equally many boxes of each class."""
    boxes_per_class = np.clip(_MAX_IMAGES // len(dataset.class_names), _MIN_BOXES_PER_CLASS, _MAX_BOXES_PER_CLASS)
    order = np.random.default_rng(0).permutation(len(dataset.labels))
    order = order[np.argsort(dataset.labels[order], kind="stable")]
    sorted_labels = dataset.labels[order]
    rank_in_class = np.arange(len(order)) - np.searchsorted(sorted_labels, sorted_labels)
    return np.unique(dataset.image_indices[order[rank_in_class < boxes_per_class]]).tolist()


def _compute_box_asymmetries(dataset: DetectionDataset, image_index: int) -> list[tuple[int, np.ndarray]]:
    """Returns the label and the asymmetry vector of each box of one image; none if the image is unreadable."""
    annotation_slice = dataset.get_annotation_slice(image_index)
    scale = min(_DECODED_BOX_SIZE / np.median(dataset.boxes[annotation_slice, 2:].min(1)), 1)
    try:
        image, original_size = read_image(
            dataset.paths[image_index],
            annotated_size=dataset.get_image_size(image_index),
            min_decode_size=lambda size: (int(size[0] * scale) + 1, int(size[1] * scale) + 1),
        )
    except ImageError:
        return []
    boxes = (dataset.get_boxes_xyxy(annotation_slice) * len(image) / original_size[0]).round().astype(int)
    crops = [image[y1:y2, x1:x2] for x1, y1, x2, y2 in boxes[:_MAX_BOXES_PER_IMAGE]]
    return [
        (label, _compute_asymmetry(crop))
        for label, crop in zip(dataset.labels[annotation_slice].tolist(), crops, strict=False)
        if min(crop.shape[:2]) >= _MIN_CROP_SIZE
    ]


def _compute_asymmetry(crop: np.ndarray) -> np.ndarray:
    """Returns the gradient magnitude minus its mirror image. Unlike intensity, it is independent of the background."""
    patch = cv2.resize(crop, (_PATCH_SIZE, _PATCH_SIZE), interpolation=cv2.INTER_AREA).astype(np.float32)
    magnitude = np.linalg.norm(np.concatenate(np.gradient(patch, axis=(0, 1)), axis=2), axis=2)
    return (magnitude - magnitude[:, ::-1]).ravel() / (np.linalg.norm(magnitude) + 1)
