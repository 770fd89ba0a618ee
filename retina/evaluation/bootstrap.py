"""The sampling variance of AP, by the bootstrap over images. A resample reweights the matches; none is repeated."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from retina.data.annotations.dataset import DetectionDataset
from retina.evaluation.average_precision import integrate_precision
from retina.evaluation.matches import Matches

Interval = tuple[float, float] | None
MIN_INTERVAL_IMAGES = 5  # resamples of fewer images say nothing about new ones
_FALSE_DISCOVERY_RATE = 0.05
_MAX_CHUNK_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class BootstrapSamples:
    """One AP for each resample."""

    ap: np.ndarray  # (1 + resamples,): the original sample first; NaN where a resample has no ground truth
    image_count: int  # of images with ground truth

    def compute_interval(self) -> Interval:
        """The 95% percentile interval, or None for too few images."""
        if self.image_count < MIN_INTERVAL_IMAGES:
            return None
        lower, upper = np.nanpercentile(self.ap[1:], [2.5, 97.5])
        return float(lower), float(upper)


@dataclass(frozen=True)
class BootstrapResult:
    overall: BootstrapSamples
    per_class: dict[str, BootstrapSamples]  # only the classes with ground truth


def sample_bootstrap_counts(dataset: DetectionDataset, seed: int = 0) -> np.ndarray:
    """How often each resample contains each image, as (images, 1 + resamples). Column 0 is the original sample."""
    image_count = len(dataset)
    if image_count < MIN_INTERVAL_IMAGES:
        resample_count = 0
    elif image_count <= 1000 and len(dataset.labels) <= 10_000:
        resample_count = 1000
    else:
        resample_count = 200
    rng = np.random.default_rng(seed)
    counts = np.ones((image_count, 1 + resample_count), np.int16)
    for column in range(1, 1 + resample_count):
        counts[:, column] = np.bincount(rng.integers(image_count, size=image_count), minlength=image_count)
    return counts


def bootstrap_average_precision(matches: Matches, resample_counts: np.ndarray) -> BootstrapResult:
    """Computes COCO's AP on each resample.

    Args:
        matches: The matches on a dataset with at least one ground-truth box.
        resample_counts: (images, samples), from `sample_bootstrap_counts`.
    """
    dataset = matches.dataset
    is_counted_gt = matches.is_counted_gt[0]
    per_class = {}
    for label in np.unique(dataset.labels[is_counted_gt]).tolist():
        gt_image_indices = dataset.image_indices[is_counted_gt & (dataset.labels == label)]
        class_slice = matches.get_class_slice(label)
        row_count = max(class_slice.stop - class_slice.start, len(gt_image_indices))
        chunk_size = max(_MAX_CHUNK_ELEMENTS // row_count, 1)
        chunks = np.split(resample_counts, range(chunk_size, resample_counts.shape[1], chunk_size), axis=1)
        ap = [_compute_weighted_ap(matches, class_slice, chunk, chunk[gt_image_indices].sum(0)) for chunk in chunks]
        per_class[dataset.class_names[label]] = BootstrapSamples(np.concatenate(ap), len(np.unique(gt_image_indices)))

    class_ap = np.ma.masked_invalid([samples.ap for samples in per_class.values()])
    image_count = len(np.unique(dataset.image_indices[is_counted_gt]))
    return BootstrapResult(BootstrapSamples(class_ap.mean(0).filled(np.nan), image_count), per_class)


def compare_paired_bootstrap(first: BootstrapResult, second: BootstrapResult) -> dict[str, Any]:
    """Compares two models on the same resamples, and returns `AP` and `per_class` of `compare.json`.

    One class in twenty would differ by chance, so the per-class verdicts also control the false discovery rate
    (Benjamini and Hochberg, 1995).
    """
    from scipy.stats import false_discovery_control, norm  # slow to import

    differences = np.array([second.per_class[name].ap - samples.ap for name, samples in first.per_class.items()])
    z_scores = np.abs(differences[:, 0]) / (np.nanstd(differences, axis=1) + 1e-12)
    adjusted_p_values = np.atleast_1d(false_discovery_control(2 * norm.sf(z_scores)))
    per_class = {
        name: _compare_samples(samples, second.per_class[name], p_value < _FALSE_DISCOVERY_RATE)
        for (name, samples), p_value in zip(first.per_class.items(), adjusted_p_values, strict=True)
    }
    return {"AP": _compare_samples(first.overall, second.overall), "per_class": per_class}


def _compare_samples(first: BootstrapSamples, second: BootstrapSamples, is_discovery: bool = True) -> dict[str, Any]:
    differences = second.ap - first.ap
    interval = BootstrapSamples(differences, first.image_count).compute_interval()
    is_significant = is_discovery and interval is not None and (interval[0] > 0 or interval[1] < 0)
    better = None
    if is_significant:
        better = "b" if differences[0] > 0 else "a"
    return {
        "a": first.ap[0].item(),
        "b": second.ap[0].item(),
        "difference": differences[0].item(),
        "interval": interval,
        "better": better,
    }


def _compute_weighted_ap(
    matches: Matches, class_slice: slice, resample_counts: np.ndarray, gt_counts: np.ndarray
) -> np.ndarray:
    """One class's AP, averaged over the IoU thresholds, with each detection weighted by its image's count."""
    weights = resample_counts[matches.predictions.image_indices[class_slice]]
    cumulative_weights = weights.cumsum(0, dtype=np.int32)
    ap_by_threshold = []
    for is_true_positive, is_ignored in zip(
        matches.is_true_positive[0, :, class_slice], matches.is_ignored[0, :, class_slice], strict=True
    ):
        true_positive_indices = np.flatnonzero(is_true_positive)
        ignored_indices = np.flatnonzero(is_ignored)
        detection_counts = cumulative_weights[true_positive_indices]
        if len(ignored_indices):
            cumulative_ignored = np.pad(weights[ignored_indices].cumsum(0, dtype=np.int32), ((1, 0), (0, 0)))
            detection_counts -= cumulative_ignored[np.searchsorted(ignored_indices, true_positive_indices)]
        true_positive_counts = weights[true_positive_indices].cumsum(0, dtype=np.int32)
        ap_by_threshold.append(integrate_precision(true_positive_counts, detection_counts, gt_counts))
    return np.mean(ap_by_threshold, axis=0)
