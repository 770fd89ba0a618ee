"""Class frequencies, and the repeat factors that sampling derives from them."""

from typing import Literal

import numpy as np

from retina.data.annotations.dataset import DetectionDataset

FREQUENCY_GROUPS = ("rare", "common", "frequent")
# The limits of the group "common", relative to the mean box count per class.
_MIN_COMMON_RATIO = 1 / 3
_MAX_COMMON_RATIO = 1.5


def assign_frequency_groups(box_counts: np.ndarray) -> list[str | None]:
    """Returns each class's entry of `FREQUENCY_GROUPS`, or None for a class without boxes.

    Args:
        box_counts: (classes,) the number of training boxes.
    """
    mean_count = float(box_counts.sum() / max(np.count_nonzero(box_counts), 1))

    def get_group(count: int) -> str:
        if count < _MIN_COMMON_RATIO * mean_count:
            return "rare"
        return "frequent" if count > _MAX_COMMON_RATIO * mean_count else "common"

    return [get_group(count) if count else None for count in box_counts.tolist()]


def list_rare_labels(dataset: DetectionDataset) -> list[int]:
    frequency_groups = assign_frequency_groups(dataset.count_boxes_by_class())
    return [label for label, group in enumerate(frequency_groups) if group == "rare"]


def compute_mean_image_fraction(dataset: DetectionDataset) -> float:
    """Returns the fraction of images that contain a class, averaged over the classes that have boxes."""
    _, labels = _list_image_class_pairs(dataset)
    return len(labels) / len(np.unique(labels)) / len(dataset)


def compute_repeat_factors(dataset: DetectionDataset, kind: Literal["over", "under"], threshold: float) -> np.ndarray:
    """Returns (images,) the expected number of samples per epoch (Gupta et al., 2019); 1 for an image without boxes.

    Args:
        dataset: The training images.
        kind: Oversampling keeps only the factors above 1, and undersampling only those below.
        threshold: A factor is the square root of `threshold` over the image fraction of the image's rarest class.
    """
    image_indices, labels = _list_image_class_pairs(dataset)
    factors = np.zeros(len(dataset))
    np.maximum.at(factors, image_indices, np.sqrt(threshold * len(dataset) / np.bincount(labels)[labels]))
    factors[factors == 0] = 1
    return np.maximum(factors, 1) if kind == "over" else np.minimum(factors, 1)


def _list_image_class_pairs(dataset: DetectionDataset) -> tuple[np.ndarray, np.ndarray]:
    """Returns the image index and the label of each distinct pair."""
    class_count = len(dataset.class_names)
    pair_keys = dataset.image_indices.astype(np.int64) * class_count + dataset.labels
    return np.divmod(np.unique(pair_keys[~dataset.is_crowd]), class_count)
