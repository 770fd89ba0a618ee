"""Running a detector over a dataset: the one path of validation, `eval`, `compare`, `thresholds` and `export`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from retina.data.annotations.dataset import DetectionDataset
from retina.data.media.images import ImageError
from retina.evaluation.class_mapping import ClassMapping, map_model_classes
from retina.evaluation.matches import Matches, get_max_detections, is_federated, match_predictions
from retina.evaluation.metrics import Metrics, compute_metrics
from retina.evaluation.predictions import DatasetPredictions
from retina.evaluation.thresholds import ClassThreshold, ThresholdTarget, fit_thresholds
from retina.runtime.console import track_progress
from retina.runtime.errors import Interrupted
from retina.structures.detections import to_coco_columns
from retina.structures.model_spec import ModelSpec

if TYPE_CHECKING:  # a results file is evaluated without importing torch
    from retina.inference.detector import Detector, PreprocessedImage
    from retina.runtime.distributed import DistributedContext


@dataclass(frozen=True)
class Evaluation:
    """Predictions with their ground truth. They are matched once, on first use."""

    class_mapping: ClassMapping
    predictions: DatasetPredictions
    failures: tuple[ImageError, ...] = ()  # the unreadable images, whose boxes are false negatives
    spec: ModelSpec | None = None  # None for a results file

    @property
    def dataset(self) -> DetectionDataset:
        """The ground truth under the model's class names."""
        return self.class_mapping.dataset

    @property
    def failure_reasons(self) -> dict[str, str]:
        return {failure.file: failure.reason for failure in self.failures}

    @cached_property
    def matches(self) -> Matches:
        return match_predictions(self.dataset, self.predictions)

    @cached_property
    def metrics(self) -> Metrics:
        return compute_metrics(self.matches, self.class_mapping.training_boxes)

    def fit_thresholds(self, target: ThresholdTarget, min_score: float = 0.0) -> dict[str, ClassThreshold]:
        """Like `thresholds.fit_thresholds`, for the model's classes and by their names."""
        class_thresholds = fit_thresholds(self.matches, target, min_score)
        return {model_name: class_thresholds[name] for model_name, name in self.class_mapping.dataset_names.items()}


def evaluate_detector(
    detector: "Detector",
    dataset: DetectionDataset,
    context: "DistributedContext | None" = None,
    should_stop: Callable[[], bool] | None = None,
) -> Evaluation:
    """Predicts on each image exactly once, down to the model's lowest score.

    Args:
        detector: The model. Its detection limit is raised to fit the image with the most boxes.
        dataset: The images and their ground truth. The caller has removed the model's training images.
        context: The processes that share the images. All must call this function, and get an equal result.
        should_stop: Called after each image.

    Raises:
        Interrupted: On every process, if `should_stop` returned True on any.
    """
    class_mapping = map_model_classes(dataset, detector.spec)
    image_indices = range(len(dataset))
    if context is not None:
        image_indices = image_indices[context.rank :: context.world_size]
    shard = _predict_images(detector, class_mapping, image_indices, should_stop)
    shards = [shard] if context is None else context.all_gather(shard)
    finished_shards = [shard for shard in shards if shard is not None]
    if len(finished_shards) < len(shards):
        raise Interrupted("the evaluation was interrupted.")
    predictions = DatasetPredictions.concatenate(shard_predictions for shard_predictions, _ in finished_shards)
    failures = tuple(failure for _, shard_failures in finished_shards for failure in shard_failures)
    return Evaluation(class_mapping, predictions, failures, detector.spec)


def _predict_images(
    detector: "Detector", class_mapping: ClassMapping, image_indices: range, should_stop: Callable[[], bool] | None
) -> tuple[DatasetPredictions, list[ImageError]] | None:
    """Returns None if it was stopped."""
    dataset = class_mapping.dataset
    detector.apply_evaluation_limits(dataset.count_max_boxes(detector.resize.tile))
    if is_federated(dataset):
        detector.apply_evaluation_limits(get_max_detections(dataset))

    def preprocess(image_index: int) -> "PreprocessedImage":
        return detector.preprocess(dataset.paths[image_index], dataset.get_image_size(image_index))

    parts = []
    failures = []
    outcomes = detector.detect_items(image_indices, preprocess, detector.decoding.min_score)
    with track_progress("Evaluating") as report_progress:
        for finished_count, (image_index, outcome) in enumerate(outcomes, 1):
            if isinstance(outcome, ImageError):
                failures.append(outcome)
            else:
                _, detections = outcome
                boxes, scores = to_coco_columns(detections)
                labels = class_mapping.dataset_labels[detections.labels]
                parts.append(DatasetPredictions(np.full(len(scores), image_index), boxes, scores, labels))
            report_progress(finished_count / len(image_indices), "")
            if should_stop is not None and should_stop():
                return None
    return DatasetPredictions.concatenate(parts), failures
