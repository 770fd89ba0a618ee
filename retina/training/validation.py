"""Validation during training: metrics, thresholds, sample detections and the report."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch

from retina.config.schema import Detect
from retina.data.media.images import ImageError
from retina.evaluation.evaluator import Evaluation, evaluate_detector
from retina.evaluation.provenance import Provenance
from retina.evaluation.thresholds import ThresholdTarget, format_unmet_targets
from retina.inference.detector import Detector
from retina.model.retinanet import RetinaNet
from retina.recipe.training_data import TrainingData
from retina.runtime.console import log_warning
from retina.runtime.distributed import DistributedContext
from retina.runtime.errors import RunError, format_list
from retina.visualization.boxes import draw_boxes

_VISUALIZATION_COUNT = 4
_VISUALIZATION_SIDE = 512


@dataclass(frozen=True)
class Validator:
    config: Detect
    data: TrainingData
    provenance: Provenance
    device: torch.device
    context: DistributedContext

    def evaluate(self, model: RetinaNet, should_stop: Callable[[], bool] | None = None) -> Evaluation:
        """Every process must call this, and gets the same result."""
        evaluation = evaluate_detector(Detector(model, self.device), self.data.val, self.context, should_stop)
        self.context.run_on_main_process(lambda: self._check_images(evaluation.failure_reasons))
        return evaluation

    def fit_thresholds(self, evaluation: Evaluation, is_final: bool) -> dict[str, float]:
        """By class name. Empty if the threshold is fixed, or if the images are the training images."""
        if self.config.threshold is not None or self.data.is_training_set:
            return {}
        target = ThresholdTarget(self.config.min_precision, self.config.min_recall)
        fitted_thresholds = evaluation.fit_thresholds(target, self.config.min_score)
        if is_final and (message := format_unmet_targets(fitted_thresholds)):
            log_warning(message)
        return {name: fitted.threshold for name, fitted in fitted_thresholds.items()}

    def visualize_detections(self, model: RetinaNet) -> list[np.ndarray]:
        """The detections on a few evenly spaced validation images, as (height, width, 3) uint8."""
        detector = Detector(model, self.device)
        visualizations = []
        for image_index in np.unique(np.linspace(0, len(self.data.val) - 1, _VISUALIZATION_COUNT).astype(int)):
            with suppress(ImageError):
                visualizations.append(self._visualize_image(detector, image_index))
        return visualizations

    def _visualize_image(self, detector: Detector, image_index: int) -> np.ndarray:
        dataset = self.data.val
        preprocessed = detector.preprocess(dataset.paths[image_index], dataset.get_image_size(image_index))
        if tile := detector.resize.tile:  # one tile, around the first object
            first_corner = dataset.boxes[dataset.get_annotation_slice(image_index), :2][:1].sum(0)
            left, top = (first_corner - tile / 2).clip(0).astype(int)
            preprocessed = detector.preprocess(preprocessed.decoded.image[top : top + tile, left : left + tile])
        [detections] = detector.detect([preprocessed], None)
        image, original_size = preprocessed.decoded
        columns = detections.boxes, detections.labels, detector.classes, detections.scores
        return np.asarray(draw_boxes(image, *columns, original_size, _VISUALIZATION_SIDE))

    def _check_images(self, failures: dict[str, str]) -> None:
        """A damaged image counts as false negatives, but an AP without the images would stop or finish the run."""
        unavailable = [path for path in failures if not os.access(path, os.R_OK)]
        if unavailable or len(failures) >= len(self.data.val):
            reasons = [f"{path}: {failures[path]}" for path in unavailable or failures]
            raise RunError(
                f"{len(reasons)} validation images cannot be read:{format_list(reasons, 5)}\n"
                "Restore them, and continue with --resume."
            )
