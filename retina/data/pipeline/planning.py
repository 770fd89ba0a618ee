"""The random parameters of training samples, and their boxes. The host draws them, whichever device makes the pixels.

A sample has five regions, each of which shows a part of one scaled image. The first four are the quadrants of a mosaic:
top left, top right, bottom left and bottom right. With no mosaic, the first is the whole sample and the others are
empty. The fifth is the patch of copy-paste, which covers a part of the others, or is empty.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from retina.config.resolved import ResolvedAugment
from retina.data.pipeline.batch import IGNORE_LABEL
from retina.data.pipeline.box_table import BoxTable
from retina.data.pipeline.copy_paste import compute_patch_geometry
from retina.data.pipeline.default_transforms import (
    BRIGHTNESS_CONTRAST,
    DEFAULT_TRANSFORMS,
    HUE_SATURATION,
    are_default_transforms,
)
from retina.data.pipeline.image_cache import ImageCache
from retina.data.pipeline.sampler import SampleIndex
from retina.structures.boxes import box_area, compute_intersection_and_union

QUADRANT_COUNT = 4
PATCH_INDEX = QUADRANT_COUNT
_REGION_COUNT = QUADRANT_COUNT + 1
_OBJECT_CROP_PROBABILITY = 0.7  # the other crops are uniform, and so show more background
_MOSAIC_CENTER_RANGE = (0.3, 0.7)
_MIN_VISIBLE_FRACTION = 0.3  # an object with less of its area in the crop becomes an ignore box
_MIN_BOX_SIDE = 0.1
# For each quadrant, where its x1, y1, x2 and y2 stand in (0, center x, center y, width, height).
_QUADRANT_CORNERS = np.array([[0, 0, 1, 2], [1, 0, 3, 2], [0, 2, 1, 4], [1, 2, 3, 4]])
# The limits of the arguments of `jitter_color`, and the index of the default transform that draws each.
_COLOR_LIMITS = np.array(
    [
        BRIGHTNESS_CONTRAST["contrast_limit"],
        BRIGHTNESS_CONTRAST["brightness_limit"] * 255,
        HUE_SATURATION["hue_shift_limit"],
        HUE_SATURATION["sat_shift_limit"],
    ]
)
_COLOR_TRANSFORM_INDICES = np.array([1, 1, 2, 2])
# The uniform random numbers of one sample.
_DRAWS = np.dtype(
    [
        ("mosaic", float),
        ("center", float, 2),
        ("image", float, QUADRANT_COUNT),
        ("scale", float, _REGION_COUNT),
        ("origin", float, (QUADRANT_COUNT, 2)),
        ("object_crop", float, QUADRANT_COUNT),
        ("object", float, QUADRANT_COUNT),
        ("patch", float),
        ("patch_image", float),
        ("patch_object", float),
        ("patch_margins", float, (2, 2)),
        ("patch_position", float, 2),
        ("transform", float, len(DEFAULT_TRANSFORMS)),
        ("color", float, len(_COLOR_LIMITS)),
    ]
)


class SamplePlans(NamedTuple):
    """Everything that determines the pixels and the boxes of N samples."""

    image_indices: np.ndarray  # (N, regions)
    regions: np.ndarray  # (N, regions, 4) integer xyxy, before the flip
    is_region_used: np.ndarray  # (N, regions)
    scales: np.ndarray  # (N, regions)
    origins: np.ndarray  # (N, regions, 2): the x and y of each region's corner in its scaled image
    is_flipped: np.ndarray  # (N,)
    color_shifts: np.ndarray  # (N, 4): the arguments of `jitter_color`

    @property
    def content_sizes(self) -> np.ndarray:
        """(N, 2): the width and height of each sample before padding, at which its last quadrant ends."""
        return self.regions[:, QUADRANT_COUNT - 1, 2:]


class SamplePlanner:
    """Draws `SamplePlans`. A sample's plan is a function of the seed and its `SampleIndex` alone.

    Args:
        image_cache: The images' sizes and annotations. No pixel is read.
        augment: The settings. Its transforms are planned only if they are the defaults.
        seed: The seed of the augmentation.
        repeat_factors: (images,), the sampling weights of a mosaic's other images. By default uniform.
    """

    def __init__(
        self, image_cache: ImageCache, augment: ResolvedAugment, seed: int, repeat_factors: np.ndarray | None = None
    ) -> None:
        self.augment = augment
        self.seed = seed
        self.plans_transforms = are_default_transforms(augment.transforms)
        self._sizes_xy = image_cache.sizes[:, ::-1]
        self._box_table = BoxTable(image_cache.dataset, image_cache.sizes)
        self._cumulative_factors = np.cumsum(np.ones(len(image_cache)) if repeat_factors is None else repeat_factors)
        planned_transforms = augment.transforms if self.plans_transforms else []
        self._transform_probabilities = np.array(
            [transform["p"] if transform in planned_transforms else 0 for transform in DEFAULT_TRANSFORMS]
        )

    def draw_plans(self, indices: Sequence[SampleIndex], image_indices: np.ndarray | None = None) -> SamplePlans:
        """Plans samples of one step. (N, regions) `image_indices` replace the images that would be drawn."""
        draws = self._draw_uniforms(indices)
        if image_indices is None:
            patch_images = self._box_table.rare_objects.choose_images(draws["patch_image"])
            image_indices = np.column_stack([self.choose_images(draws["image"]), patch_images])
            image_indices[:, 0] = [index.image_index for index in indices]
        min_scale, max_scale = self.augment.scale
        scales = min_scale * (max_scale / min_scale) ** draws["scale"]
        is_mosaic = draws["mosaic"] < self.augment.mosaic
        scaled_sizes = self._sizes_xy[image_indices] * scales[..., None]

        quadrants = np.s_[:, :QUADRANT_COUNT]
        regions = np.zeros((len(draws), _REGION_COUNT, 4), int)
        regions[quadrants] = self._draw_quadrants(draws, is_mosaic, indices[0].padded_size[0], scaled_sizes[:, 0])
        region_sizes = regions[..., 2:] - regions[..., :2]
        origins = np.zeros_like(scaled_sizes)
        if self.augment.crop:
            origins[quadrants] = self._draw_origins(
                draws, image_indices[quadrants], scales[quadrants], scaled_sizes[quadrants], region_sizes[quadrants]
            )

        is_applied = draws["transform"] < self._transform_probabilities
        color_shifts = (2 * draws["color"] - 1) * _COLOR_LIMITS * is_applied[:, _COLOR_TRANSFORM_INDICES]
        plans = SamplePlans(
            image_indices, regions, region_sizes.all(2), scales, origins, is_applied[:, 0], color_shifts
        )
        if self.augment.copy_paste:
            self._add_patches(plans, draws)
        return plans

    def choose_images(self, uniforms: np.ndarray) -> np.ndarray:
        """Maps random numbers from 0 to 1 to image indices."""
        return self._cumulative_factors.searchsorted(uniforms * self._cumulative_factors[-1])

    def compute_boxes(self, plans: SamplePlans) -> tuple[np.ndarray, np.ndarray]:
        """Returns (boxes, 5) float32 x1, y1, x2, y2 and label, and the ascending index of each box's sample."""
        used_regions = np.flatnonzero(plans.is_region_used)
        box_indices, positions = self._box_table.list_boxes(plans.image_indices.take(used_regions))
        region_indices = used_regions[positions]
        sample_indices = region_indices // _REGION_COUNT
        # Boxes and regions are pairs of corners here.
        regions = plans.regions.reshape(-1, 2, 2).take(region_indices, 0)
        shifts = regions[:, :1] - plans.origins.reshape(-1, 1, 2).take(region_indices, 0)
        scales = plans.scales.take(region_indices)[:, None, None]
        corners = self._box_table.boxes.take(box_indices, 0).reshape(-1, 2, 2) * scales + shifts
        boxes = np.minimum(np.maximum(corners, regions[:, :1]), regions[:, 1:]).reshape(-1, 4)

        visible_areas = box_area(boxes)
        full_areas = box_area(corners.reshape(-1, 4))
        max_areas = np.minimum(full_areas, box_area(regions.reshape(-1, 4)))
        if self.augment.copy_paste:
            is_in_patch = region_indices % _REGION_COUNT == PATCH_INDEX
            # A large object that fills a patch is only the background of the pasted one.
            max_areas = np.where(is_in_patch, full_areas, max_areas)
            covered_areas, _ = compute_intersection_and_union(boxes, plans.regions[sample_indices, PATCH_INDEX])
            visible_areas -= np.where(is_in_patch, 0, covered_areas)
        is_visible = visible_areas >= _MIN_VISIBLE_FRACTION * max_areas
        labels = np.where(is_visible, self._box_table.labels[box_indices], IGNORE_LABEL)

        content_widths = plans.content_sizes[sample_indices, :1]
        is_flipped = plans.is_flipped[sample_indices, None]
        boxes[:, ::2] = np.where(is_flipped, content_widths - boxes[:, 2::-2], boxes[:, ::2])
        is_kept = has_extent(boxes)
        return np.column_stack([boxes, labels])[is_kept].astype(np.float32), sample_indices[is_kept]

    def _draw_uniforms(self, indices: Sequence[SampleIndex]) -> np.ndarray:
        """(N,) records of `_DRAWS`. Each position of an epoch owns one segment of that epoch's random sequence."""
        positions = np.array([index.position for index in indices])
        first_position = int(positions.min())
        positions -= first_position
        draw_count = _DRAWS.itemsize // np.dtype(float).itemsize
        bit_generator = np.random.PCG64([self.seed, indices[0].epoch, 1])
        bit_generator.advance(first_position * draw_count)
        uniforms = np.random.Generator(bit_generator).random((positions.max() + 1, draw_count))
        return uniforms[positions].view(_DRAWS)[:, 0]

    def _draw_quadrants(
        self, draws: np.ndarray, is_mosaic: np.ndarray, crop_side: int, scaled_sizes: np.ndarray
    ) -> np.ndarray:
        """(N, quadrants, 4). Without crops, a sample holds its whole image, of (N, 2) xy `scaled_sizes`."""
        coordinates = np.zeros((len(draws), 5), int)
        if self.augment.crop:
            lower, upper = _MOSAIC_CENTER_RANGE
            centers = (lower + draws["center"] * (upper - lower)) * crop_side
            coordinates[:, 1:3] = np.where(is_mosaic[:, None], centers, crop_side)
            coordinates[:, 3:] = crop_side
        else:
            coordinates[:, 1:] = np.tile(round_sizes(scaled_sizes), 2)
        return coordinates.take(_QUADRANT_CORNERS, 1)

    def _draw_origins(
        self,
        draws: np.ndarray,
        image_indices: np.ndarray,
        scales: np.ndarray,
        scaled_sizes: np.ndarray,
        region_sizes: np.ndarray,
    ) -> np.ndarray:
        max_origins = scaled_sizes - region_sizes  # negative where the region is the larger
        origins = draws["origin"] * max_origins
        objects = self._box_table.objects
        has_target = (draws["object_crop"] < _OBJECT_CROP_PROBABILITY) & objects.has_objects(image_indices)
        target_boxes = objects.choose_objects(image_indices[has_target], draws["object"][has_target])
        target_boxes = target_boxes * scales[has_target][:, None]
        slack = target_boxes[:, 2:] - target_boxes[:, :2] - region_sizes[has_target]
        origins[has_target] = target_boxes[:, :2] + draws["origin"][has_target] * slack
        return np.minimum(np.maximum(origins, np.minimum(max_origins, 0)), np.maximum(max_origins, 0))

    def _add_patches(self, plans: SamplePlans, draws: np.ndarray) -> None:
        """Fills in the last region. An image that replaces an unreadable one may have no rare object to paste."""
        rare_objects = self._box_table.rare_objects
        is_drawn = draws["patch"] < self.augment.copy_paste
        has_patch = is_drawn & rare_objects.has_objects(plans.image_indices[:, PATCH_INDEX])
        draws = draws[has_patch]
        index = np.s_[has_patch, PATCH_INDEX]
        image_indices = plans.image_indices[index]
        plans.regions[index], plans.scales[index], plans.origins[index] = compute_patch_geometry(
            rare_objects.choose_objects(image_indices, draws["patch_object"]),
            self._sizes_xy[image_indices],
            plans.scales[index],
            plans.content_sizes[has_patch],
            draws["patch_margins"],
            draws["patch_position"],
        )
        plans.is_region_used[index] = True


def round_sizes(sizes: np.ndarray) -> np.ndarray:
    """Rounds scaled image sizes to at least one pixel."""
    return np.maximum(sizes.round(), 1).astype(int)


def has_extent(boxes: np.ndarray) -> np.ndarray:
    """(boxes,) flags for (boxes, 4 or more) xyxy `boxes`."""
    return np.minimum(boxes[:, 2] - boxes[:, 0], boxes[:, 3] - boxes[:, 1]) > _MIN_BOX_SIDE
