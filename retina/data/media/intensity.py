"""Mapping samples of more than 8 bits to the range 0 to 255."""

import math

import numpy as np

from retina.structures.model_spec import IntensityMapping

_MAX_PERCENTILE_SAMPLES = 4_000_000
_STRIP_PIXELS = 1 << 22


def map_to_uint8(samples: np.ndarray, mapping: IntensityMapping, no_data_value: float | None = None) -> np.ndarray:
    """Maps `mapping.value_range`, or without one the image's percentiles, linearly to 0 to 255.

    Args:
        samples: (height, width, 1 or 3), of any numeric type.
        mapping: The model's rule.
        no_data_value: The value of samples that hold no measurement. They become 0, as NaN does.

    Returns:
        (height, width, 3) uint8.
    """
    value_range = mapping.value_range or compute_percentile_range(samples, mapping.clip_percentiles, no_data_value)
    low, high = value_range or (0, 0)
    scale = np.float32(255 / ((high - low) or 1))
    height, width = samples.shape[:2]
    image = np.empty((height, width, 3), np.uint8)
    # Strips bound the size of the floating-point copies.
    strip_height = max(_STRIP_PIXELS // width, 1)
    for top in range(0, height, strip_height):
        strip = samples[top : top + strip_height]
        with np.errstate(over="ignore"):  # no-data values are often the extremes of float32
            scaled = (strip.astype(np.result_type(strip, np.float32)) - float(low)) * scale
        if no_data_value is not None:
            scaled[strip == no_data_value] = 0
        image[top : top + strip_height] = np.nan_to_num(scaled, copy=False).clip(0, 255).round()
    return image


def compute_percentile_range(
    samples: np.ndarray, percentiles: tuple[float, float], no_data_value: float | None = None
) -> tuple[float, float] | None:
    """The two `percentiles` of the valid `samples` (height, width, bands), or None if no sample is valid."""
    stride = max(math.isqrt(samples.size // _MAX_PERCENTILE_SAMPLES), 1)
    subsample = samples[::stride, ::stride]
    valid_samples = subsample[np.isfinite(subsample) & (subsample != no_data_value)]
    if not valid_samples.size:
        return None
    low, high = np.percentile(valid_samples, percentiles)
    if high <= low:  # a few bright pixels on a constant background
        return float(valid_samples.min()), float(valid_samples.max())
    return float(low), float(high)
