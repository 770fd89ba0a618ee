"""The detections of a whole dataset, as flat arrays."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from retina.structures.boxes import xywh_to_xyxy


@dataclass(frozen=True)
class DatasetPredictions:
    """One row for each of N detections."""

    image_indices: np.ndarray  # (N,): indices into the dataset's images
    boxes: np.ndarray  # (N, 4) float64: x, y, width, height in pixels of the original image
    scores: np.ndarray  # (N,)
    labels: np.ndarray  # (N,): indices into the dataset's class names

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: np.ndarray | slice) -> "DatasetPredictions":
        return DatasetPredictions(self.image_indices[index], self.boxes[index], self.scores[index], self.labels[index])

    def get_boxes_xyxy(self) -> np.ndarray:
        return xywh_to_xyxy(self.boxes)

    def select_images(self, image_mask: np.ndarray) -> "DatasetPredictions":
        """The predictions for `dataset.select_images(image_mask)`."""
        selected = self[image_mask[self.image_indices]]
        new_indices = np.cumsum(image_mask) - 1
        return replace(selected, image_indices=new_indices[selected.image_indices])

    @staticmethod
    def concatenate(parts: Iterable["DatasetPredictions"]) -> "DatasetPredictions":
        empty = DatasetPredictions(np.empty(0, int), np.empty((0, 4)), np.empty(0), np.empty(0, int))
        columns = zip(*(vars(part).values() for part in (empty, *parts)), strict=True)
        return DatasetPredictions(*map(np.concatenate, columns))
