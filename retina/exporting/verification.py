"""Verifying an exported file against the original model."""

from dataclasses import dataclass, replace

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from retina.data.annotations.dataset import DetectionDataset
from retina.evaluation.bootstrap import (
    BootstrapResult,
    bootstrap_average_precision,
    compare_paired_bootstrap,
    sample_bootstrap_counts,
)
from retina.evaluation.evaluator import evaluate_detector
from retina.evaluation.predictions import DatasetPredictions
from retina.inference.detector import Detector
from retina.model.optimization.apply import optimize_for_export
from retina.model.retinanet import RetinaNet
from retina.runtime.errors import RunError
from retina.structures.agreement import Tolerance, match_detections
from retina.structures.detections import Detections, to_coco_columns

TOP_DETECTION_COUNT = 10  # compared in each image; the order of low-scoring ones changes with rounding
_MAX_IMAGES = 300
_MAX_FP16_MAGNITUDE = 16_000  # leaves a factor of 4 for other images
_RANGE_CHECK_SIZE = 320
TOLERANCE_BY_PRECISION = {
    "fp32": Tolerance(min_iou=0.98, max_score_difference=0.002, min_agreement=0.9),
    "fp16": Tolerance(min_iou=0.9, max_score_difference=0.02, min_agreement=0.8),
    "int8": Tolerance(min_iou=0.5, max_score_difference=0.15, min_agreement=0.5),
}


@dataclass(frozen=True)
class VerificationResult:
    images: int
    agreement: float  # the fraction of the original's top detections that the exported file matches
    agrees: bool  # whether that meets the tolerance
    original_ap: float | None = None  # None without ground truth
    exported_ap: float | None = None
    is_significant: bool = False  # whether the paired bootstrap finds the exported file worse
    native_ap: float | None = None  # with --shape: the original's AP at its own size; `original_ap` is at that shape

    @property
    def drop(self) -> float:
        """The AP that the export loses."""
        return (self.original_ap or 0) - (self.exported_ap or 0)


class ExportVerifier:
    """Runs the original model once, and compares any number of exported files with its detections.

    Args:
        original: The model, in fp32.
        dataset: The user's images, if any, of which a seeded sample is used.
        precision: That of the files. Unless it is int8, they also run on synthetic images, in two shapes and a batch.
    """

    def __init__(self, original: Detector, dataset: DetectionDataset | None, precision: str) -> None:
        int8 = precision == "int8"
        if dataset is not None and len(dataset) > _MAX_IMAGES:
            dataset = dataset.select_images(np.random.default_rng(0).permutation(len(dataset)) < _MAX_IMAGES)
        self.tolerance = TOLERANCE_BY_PRECISION[precision]
        self.failures: dict[str, str] = {}  # the reason for each unreadable image
        self._dataset = dataset
        self._batch_size = 1 if int8 else 2
        self._synthetic_images = [] if int8 else _generate_images(original.resize.tile or original.resize.size)
        self._expected, self._original_bootstrap = self._run_detector(original)

    @property
    def measures_ap(self) -> bool:
        return self._original_bootstrap is not None

    def verify(self, exported: Detector) -> VerificationResult:
        exported.batch_size = self._batch_size
        actual, bootstrap = self._run_detector(exported)
        agreement = _compute_agreement(self._expected, actual, self.tolerance)
        image_count = len(self._dataset or ()) - len(self.failures) + len(self._synthetic_images)
        result = VerificationResult(image_count, agreement, agreement >= self.tolerance.min_agreement)
        if bootstrap is None or self._original_bootstrap is None:
            return result
        comparison = compare_paired_bootstrap(self._original_bootstrap, bootstrap)["AP"]
        return replace(
            result, original_ap=comparison["a"], exported_ap=comparison["b"], is_significant=comparison["better"] == "a"
        )

    def measure_ap(self, detector: Detector) -> float | None:
        """Returns the AP of `detector` on the same images, or None without ground truth."""
        _, bootstrap = self._run_detector(detector)
        return None if bootstrap is None else bootstrap.overall.ap[0].item()

    def _run_detector(self, detector: Detector) -> tuple[DatasetPredictions, BootstrapResult | None]:
        """The synthetic images get negative indices."""
        detector.apply_evaluation_limits(0)  # applies the model's own limit, which an exported file has built in
        parts = []
        for number, detections in enumerate(detector.predict(list(self._synthetic_images), 0), 1):
            boxes, scores = to_coco_columns(detections)
            parts.append(DatasetPredictions(np.full(len(scores), -number), boxes, scores, detections.labels))
        bootstrap = None
        if self._dataset is not None:
            evaluation = evaluate_detector(detector, self._dataset)
            self.failures |= evaluation.failure_reasons
            parts.append(evaluation.predictions)
            if evaluation.matches.is_counted_gt.any():
                bootstrap = bootstrap_average_precision(evaluation.matches, sample_bootstrap_counts(self._dataset))
        return DatasetPredictions.concatenate(parts), bootstrap


@torch.no_grad()
def check_fp16_range(model: RetinaNet) -> None:
    """Refuses a model whose activations come near fp16's limit. A CPU runtime computes in fp32, and would hide that."""
    view = optimize_for_export(model)
    magnitudes = []

    def record_magnitude(module: nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, Tensor):
            magnitudes.append(float(output.abs().max()))

    for module in view.modules():
        module.register_forward_hook(record_magnitude)
    view(view.normalize_and_pad(torch.from_numpy(_generate_images(_RANGE_CHECK_SIZE)[0])[None]))
    if max(magnitudes) > _MAX_FP16_MAGNITUDE:
        raise RunError(
            f"the model's activations reach {max(magnitudes):.3g}, and fp16 overflows at 65,504. Leave out --fp16."
        )


def _compute_agreement(expected: DatasetPredictions, actual: DatasetPredictions, tolerance: Tolerance) -> float:
    if not len(expected):
        return float(not len(actual))
    has_match = []
    for image_index in np.unique(expected.image_indices):
        references = _select_image(expected, image_index)[:TOP_DETECTION_COUNT]
        has_match.append(match_detections(references, _select_image(actual, image_index), tolerance))
    return float(np.concatenate(has_match).mean())


def _select_image(predictions: DatasetPredictions, image_index: int) -> Detections:
    selected = predictions[predictions.image_indices == image_index]
    return Detections(selected.get_boxes_xyxy(), selected.scores, selected.labels)


def _generate_images(long_side: int) -> list[np.ndarray]:
    """Low-frequency color noise, since a uniform image would tie every score."""
    rng = np.random.default_rng(0)
    landscape_size = (long_side, long_side * 3 // 5)  # width and height, as OpenCV takes them
    portrait_size = (long_side * 3 // 7, long_side)
    sizes = (landscape_size, landscape_size, portrait_size)
    return [cv2.resize(rng.integers(0, 256, (19, 23, 3), np.uint8), size) for size in sizes]
