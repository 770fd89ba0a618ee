"""The geometry of copy-paste (Ghiasi et al., 2021). Annotations have no masks, so an object is pasted as a patch."""

from typing import NamedTuple

import numpy as np

# Of the object's size, on each side. With no margin, the patch's edge would give the box away.
_MARGIN_RANGE = (0.1, 0.5)
_MAX_PATCH_FRACTION = 0.6  # of the sample's width and height


class Patches(NamedTuple):
    """N patches, in the terms of `SamplePlans`."""

    regions: np.ndarray  # (N, 4)
    scales: np.ndarray  # (N,)
    origins: np.ndarray  # (N, 2)


def compute_patch_geometry(
    boxes: np.ndarray,
    image_sizes: np.ndarray,
    scales: np.ndarray,
    content_sizes: np.ndarray,
    margin_uniforms: np.ndarray,
    position_uniforms: np.ndarray,
) -> Patches:
    """Cuts a patch around each of N objects, and positions it wholly inside its sample.

    Args:
        boxes: (N, 4) xyxy, each in its source image.
        image_sizes: (N, 2), the width and height of the source images.
        scales: (N,), the scale jitter. It is lowered for a patch that would cover too much of its sample.
        content_sizes: (N, 2), the width and height of the samples.
        margin_uniforms: (N, 2, 2) random numbers from 0 to 1, for the x and y of both corners.
        position_uniforms: (N, 2), the same for the patch's position.
    """
    lower, upper = _MARGIN_RANGE
    margins = (lower + margin_uniforms * (upper - lower)) * (boxes[:, None, 2:] - boxes[:, None, :2])
    starts = np.maximum(boxes[:, :2] - margins[:, 0], 0)
    sizes = np.minimum(boxes[:, 2:] + margins[:, 1], image_sizes) - starts
    scales = np.minimum(scales, (_MAX_PATCH_FRACTION * content_sizes / sizes).min(1))
    scaled_sizes = np.ceil(sizes * scales[:, None]).astype(int)
    corners = (position_uniforms * (content_sizes - scaled_sizes + 1)).astype(int)
    return Patches(np.column_stack([corners, corners + scaled_sizes]), scales, starts * scales[:, None])
