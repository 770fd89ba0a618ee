"""The boxes of the training images at the input size, with queries for many images at once."""

import numpy as np

from retina.data.annotations.dataset import DetectionDataset
from retina.data.annotations.frequency import list_rare_labels
from retina.data.pipeline.batch import IGNORE_LABEL


class BoxTable:
    """Holds `boxes`, (boxes, 4) xyxy, and their `labels`, which are `IGNORE_LABEL` for crowds.

    `objects` samples any box but a crowd, and `rare_objects` those of the rare classes.

    Args:
        dataset: The annotations.
        input_sizes: (images, 2), the height and width of each image at the input size.
    """

    def __init__(self, dataset: DetectionDataset, input_sizes: np.ndarray) -> None:
        scales_xy = (input_sizes / dataset.image_sizes)[dataset.image_indices, ::-1]
        self.boxes = (dataset.get_boxes_xyxy() * np.tile(scales_xy, 2)).astype(np.float32)
        self.labels = np.where(dataset.is_crowd, IGNORE_LABEL, dataset.labels)
        self._box_offsets = np.searchsorted(dataset.image_indices, np.arange(len(dataset) + 1))

        # Each class of an image gets the same weight, so that rare classes are seen among many common objects.
        image_class_keys = dataset.image_indices * len(dataset.class_names) + dataset.labels
        self.objects = ObjectSampler(dataset, self.boxes, ~dataset.is_crowd, image_class_keys)
        is_rare = np.isin(self.labels, list_rare_labels(dataset))
        self.rare_objects = ObjectSampler(dataset, self.boxes, is_rare, dataset.labels)

    def list_boxes(self, image_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the index of every box of these images, and for each the position of its image in the argument."""
        starts = self._box_offsets[image_indices]
        counts = self._box_offsets[image_indices + 1] - starts
        positions = np.arange(len(image_indices)).repeat(counts)
        return np.arange(len(positions)) + (starts + counts - counts.cumsum())[positions], positions


class ObjectSampler:
    """Chooses among some of a dataset's boxes. Each group of them has the same total weight.

    Args:
        dataset: The annotations.
        boxes: (boxes, 4), one for each annotation.
        is_candidate: (boxes,) flags of the boxes that may be chosen.
        group_keys: (boxes,) integers, which are equal within a group.
    """

    def __init__(
        self, dataset: DetectionDataset, boxes: np.ndarray, is_candidate: np.ndarray, group_keys: np.ndarray
    ) -> None:
        self._boxes = boxes
        self._box_indices = np.flatnonzero(is_candidate)
        self._offsets = np.searchsorted(dataset.image_indices[is_candidate], np.arange(len(dataset) + 1))
        _, group_indices, group_sizes = np.unique(group_keys[is_candidate], return_inverse=True, return_counts=True)
        self._cumulative_weights = np.concatenate([[0.0], np.cumsum(1 / group_sizes[group_indices])])
        self._cumulative_image_weights = self._cumulative_weights[self._offsets[1:]]

    def has_objects(self, image_indices: np.ndarray) -> np.ndarray:
        return self._offsets[image_indices + 1] > self._offsets[image_indices]

    def choose_images(self, uniforms: np.ndarray) -> np.ndarray:
        """Maps random numbers from 0 to 1 to image indices, in proportion to the weight of each image's objects."""
        return self._cumulative_image_weights.searchsorted(uniforms * self._cumulative_weights[-1])

    def choose_objects(self, image_indices: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        """Returns the (images, 4) box of one object in each image, which must have one, by `uniforms` from 0 to 1."""
        starts = self._offsets[image_indices]
        ends = self._offsets[image_indices + 1]
        lower_weights = self._cumulative_weights[starts]
        weights = lower_weights + uniforms * (self._cumulative_weights[ends] - lower_weights)
        choices = np.minimum(self._cumulative_weights.searchsorted(weights, "right"), ends) - 1
        return self._boxes[self._box_indices[choices]]
