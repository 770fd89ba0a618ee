"""The input size, FPN levels and anchors that suit the training boxes."""

import math
import warnings

import numpy as np
from scipy.cluster.vq import kmeans2

from retina.config import Config, ResolvedConfig
from retina.config.resolved import ResolvedAnchors, ResolvedInput
from retina.config.schema import MAX_INPUT_SIZE, MAX_TILE, MIN_INPUT_SIZE
from retina.data.annotations.dataset import DetectionDataset
from retina.model.dinov2 import MAX_SINGLE_WINDOW_INPUT_SIZE
from retina.runtime.errors import InputError
from retina.structures.image_sizes import PAD_MULTIPLE, ResizeSpec

_SMALL_OBJECT_PERCENTILE = 5
_LARGE_OBJECT_PERCENTILE = 99
_TARGET_SMALL_OBJECT_SIZE = 24  # three cells of P3
_MIN_BOX_SIDE_FOR_P3 = 6  # a thinner box often falls between P3's anchors, which are 8 px apart
_MAX_STRIDES_PER_OBJECT = 6  # the largest object that one level serves
_MAX_STRIDES_PER_DISTRIBUTION = 24  # the longest side; the bins reach 28 strides, but only from its center
_MIN_MEDIAN_OBJECT_SIZE = 8  # one cell of P3; below it, a model with a latency budget is tiled
_DEFAULT_BUDGET = 544  # the default recipe takes half of YOLO11l's time at this size
_MIN_MEDIAN_OBJECT_SIZE_BY_DEFAULT = 32  # the default budget grows for smaller objects
_MIN_DERIVED_SIZE = 320
_MAX_DERIVED_SIZE = 2048
_MAX_RESOLUTION_LOSS = 1.25  # before images are tiled
_TILE_INPUT_SIZE = 1024
_MAX_UPSCALE = 1.18  # gives small objects more feature map cells
_MAX_LOG_RATIO_DISTANCE = math.log(1.6)  # a box this far from an anchor's aspect ratio can still reach an IoU of 0.65
_MIN_RATIO_COVERAGE = 0.97


def derive_input_config(request: Config, dataset: DetectionDataset) -> ResolvedInput:
    size = request.input.size
    short_side = request.input.short_side
    tile = request.input.tile
    max_size = request.input.max_size
    uses_whole_images = short_side or request.augment.crop == 0
    if tile and uses_whole_images:
        raise InputError("input.tile trains on crops at one scale. Remove input.short_side and augment.crop=0.")
    if tile is None:
        tile = 0 if size or uses_whole_images else _derive_tile(dataset, max_size)
    if size is None and tile:
        size = int(np.clip(round_up_to_stride(tile * _compute_required_scale(dataset)), MIN_INPUT_SIZE, MAX_INPUT_SIZE))
    elif size is None and short_side:
        size = short_side * 5 // 3
    elif size is None:
        size = min(_derive_input_size(dataset), max_size or _derive_default_budget(request, dataset))
    if max_size and not request.input.size:
        size = min(size, max_size)
    return ResolvedInput(size=size, max_size=max_size, short_side=short_side, tile=tile)


def derive_levels(box_sizes: np.ndarray, box_encoding: str) -> tuple[int, int]:
    """The finest and the coarsest FPN level for (N, 2) box widths and heights at the input."""
    thin_side, median_side = np.percentile(box_sizes.min(1), [_SMALL_OBJECT_PERCENTILE, 50])
    needs_p2 = thin_side < _MIN_BOX_SIDE_FOR_P3 or median_side < 2 * _MIN_BOX_SIDE_FOR_P3
    if box_encoding == "distribution":
        required_stride = box_sizes.max() / _MAX_STRIDES_PER_DISTRIBUTION
    else:
        required_stride = _compute_object_size_range(box_sizes)[1] / _MAX_STRIDES_PER_OBJECT
    max_level = math.ceil(math.log2(max(required_stride, 1)))
    return 2 if needs_p2 else 3, min(max(max_level, 5), 7)


def derive_anchors_config(request: Config, box_sizes: np.ndarray, min_level: int) -> ResolvedAnchors:
    if request.matching.kind == "iou":
        sizes = _derive_anchor_sizes(box_sizes, min_level)
        ratios = _derive_anchor_ratios(box_sizes)
    else:
        # A box deep inside its anchor gets no gradient for its position, so tiny objects need smaller anchors.
        median_size_in_strides = float(np.median(np.sqrt(box_sizes.prod(1)))) / 2**min_level
        sizes = [round(min(max(median_size_in_strides, 2), 4), 1)]
        ratios = [1.0]
    return ResolvedAnchors(**request.anchors.with_defaults(sizes=sizes, ratios=ratios))


def describe_geometry(config: ResolvedConfig) -> str:
    tiling = f"tiles of {config.input.tile} px at " if config.input.tile else ""
    sizes = ", ".join(f"{size:.3g}" for size in config.anchors.sizes)
    ratios = ", ".join(f"{ratio:.3g}" for ratio in config.anchors.ratios)
    budget = " (the limit, input.max_size)" if config.input.size == config.input.max_size else ""
    return (
        f"{tiling}input size {config.input.size} px{budget}, "
        f"levels P{config.model.min_level} to P{config.model.max_level}, "
        f"anchors of {sizes} strides at ratios {ratios}"
    )


def compute_box_sizes(dataset: DetectionDataset, resize: ResizeSpec) -> np.ndarray:
    """(N, 2) widths and heights at the model's input, without crowds and images of unknown size."""
    scales = np.array([resize.compute_scale(size) if min(size) else np.nan for size in dataset.image_sizes.tolist()])
    box_sizes = (dataset.boxes[:, 2:] * scales[dataset.image_indices, None])[~dataset.is_crowd]
    return box_sizes[np.isfinite(box_sizes).all(1)]


def round_up_to_stride(pixels: float) -> int:
    return PAD_MULTIPLE * math.ceil(pixels / PAD_MULTIPLE)


def _compute_object_size_range(box_sizes: np.ndarray) -> tuple[float, float]:
    """The square roots of the areas of small and of large objects, without outliers."""
    percentiles = [_SMALL_OBJECT_PERCENTILE, _LARGE_OBJECT_PERCENTILE]
    small_size, large_size = np.percentile(np.sqrt(box_sizes.prod(1)), percentiles)
    return float(small_size), float(large_size)


def _derive_input_size(dataset: DetectionDataset) -> int:
    """The smallest size at which small objects reach their target size, but not much more than the images have."""
    relative_small_size, _ = _compute_object_size_range(compute_box_sizes(dataset, ResizeSpec(1)))
    required_size = _TARGET_SMALL_OBJECT_SIZE / relative_small_size
    long_sides = dataset.image_sizes.max(1)[dataset.image_sizes.all(1)]
    # Tiny images are upscaled further, as far as their objects require, up to the minimum derived size.
    max_size = max(_MAX_UPSCALE * float(np.median(long_sides)), min(required_size, _MIN_DERIVED_SIZE), MIN_INPUT_SIZE)
    return round_up_to_stride(min(max(required_size, _MIN_DERIVED_SIZE), max_size, _MAX_DERIVED_SIZE))


def _derive_default_budget(request: Config, dataset: DetectionDataset) -> int:
    """The upper bound of the input size if `input.max_size` is unset. It grows for a small median object."""
    # The boundaries between DINOv2's attention windows lower the AP.
    budget = _DEFAULT_BUDGET if request.model.dinov2 == "none" else MAX_SINGLE_WINDOW_INPUT_SIZE
    required_size = _MIN_MEDIAN_OBJECT_SIZE_BY_DEFAULT / _compute_median_object_size(dataset, 1)
    return max(budget, round_up_to_stride(required_size))


def _compute_median_object_size(dataset: DetectionDataset, input_size: int) -> float:
    return float(np.median(np.sqrt(compute_box_sizes(dataset, ResizeSpec(input_size)).prod(1))))


def _compute_required_scale(dataset: DetectionDataset) -> float:
    """The scale at which small objects reach their target size, but at most 1."""
    small_size, _ = _compute_object_size_range(dataset.boxes[~dataset.is_crowd, 2:])
    return min(_TARGET_SMALL_OBJECT_SIZE / small_size, 1)


def _derive_tile(dataset: DetectionDataset, max_size: int | None) -> int:
    """0, unless even the largest input would make small objects too small.

    Under the latency budget `max_size`, small objects may lose resolution, as long as the median one stays detectable.
    """
    scale = _compute_required_scale(dataset)
    required_size = scale * np.median(dataset.image_sizes.max(1))
    needs_tiles = required_size > _MAX_RESOLUTION_LOSS * _MAX_DERIVED_SIZE
    if max_size and max_size < _MAX_DERIVED_SIZE and required_size > _MAX_RESOLUTION_LOSS * max_size:
        needs_tiles = _compute_median_object_size(dataset, max_size) < _MIN_MEDIAN_OBJECT_SIZE
    if not needs_tiles:
        return 0
    return min(round(min(_TILE_INPUT_SIZE, max_size or _TILE_INPUT_SIZE) / scale), MAX_TILE)


def _derive_anchor_sizes(box_sizes: np.ndarray, min_level: int) -> list[float]:
    """Thirds of an octave, as in the paper, starting at the size of the small objects."""
    small_size, _ = _compute_object_size_range(box_sizes)
    base_size = min(max(small_size / 2**min_level, 1.5), 4)
    return [round(base_size * 2 ** (index / 3), 2) for index in range(3)]


def _derive_anchor_ratios(box_sizes: np.ndarray) -> list[float]:
    """The fewest aspect ratios, from three to six, that cover almost every box: k-means of the log ratios."""
    log_ratios = np.quantile(np.log(box_sizes[:, 1] / box_sizes[:, 0]), np.linspace(0.005, 0.995, 400))
    for cluster_count in range(3, 7):
        initial_centers = np.linspace(log_ratios[0], log_ratios[-1], 2 * cluster_count + 1)[1::2]
        with warnings.catch_warnings(action="ignore"):  # an empty cluster keeps its center, as intended
            centers, _ = kmeans2(log_ratios, initial_centers, iter=20, minit="matrix")
        distances = np.abs(log_ratios[:, None] - centers).min(1)
        if (distances < _MAX_LOG_RATIO_DISTANCE).mean() >= _MIN_RATIO_COVERAGE:
            break
    return sorted({float(f"{ratio:.2g}") for ratio in np.exp(centers)})
