"""Augmented training samples, one at a time on the host."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np

from retina.config.resolved import ResolvedAugment
from retina.data.media.images import ImageError
from retina.data.pipeline.batch import Sample
from retina.data.pipeline.default_transforms import jitter_color
from retina.data.pipeline.image_cache import ImageCache
from retina.data.pipeline.planning import SamplePlanner, SamplePlans, has_extent, round_sizes
from retina.data.pipeline.sampler import SampleIndex
from retina.ops.resizing import resize_image
from retina.runtime.errors import InputError, RunError, summarize_error
from retina.structures.image_sizes import ImageSize, compute_padded_size

_MAX_REPLACEMENTS = 100
_MAX_WARP_SOURCE_SIDE = 8192  # OpenCV warps no image with a side past 32,767
# These keep the random streams of one sample apart.
_TRANSFORM_STREAM = 2
_REPLACEMENT_STREAM = 3

_ImageWithBoxes = tuple[np.ndarray, np.ndarray]


class TrainingDataset:
    """Maps a `SampleIndex` to an augmented `Sample`.

    Args:
        image_cache: The images at the input size, with their annotations.
        augment: The crop, scale jitter, mosaic, copy-paste and transforms.
        fill_color: The RGB color of the padding, from 0 to 1; the one that normalizes to zero.
        seed: The seed of the augmentation.
        repeat_factors: (images,), the sampling weights of a mosaic's other images. By default uniform.
    """

    def __init__(
        self,
        image_cache: ImageCache,
        augment: ResolvedAugment,
        fill_color: Sequence[float],
        seed: int,
        repeat_factors: np.ndarray | None = None,
    ) -> None:
        self.image_cache = image_cache
        self.augment = augment
        self.fill_color = tuple(round(255 * channel) for channel in fill_color)
        self.planner = SamplePlanner(image_cache, augment, seed, repeat_factors)
        self._custom_transforms = None
        if not self.planner.plans_transforms:
            from retina.data.pipeline.augmentation import AugmentationPipeline  # albumentations is slow to import

            self._custom_transforms = AugmentationPipeline(augment.transforms)

    def compute_padded_sizes(self) -> np.ndarray:
        """(images, 2): the padded height and width that hold any sample of each image."""
        if self.augment.crop:
            return np.tile(compute_padded_size((self.augment.crop, self.augment.crop)), (len(self.image_cache), 1))
        max_sizes = round_sizes(self.image_cache.sizes * self.augment.scale[1])
        return np.array([compute_padded_size(size) for size in max_sizes.tolist()])

    def __getitem__(self, index: SampleIndex) -> Sample:
        images: dict[int, np.ndarray] = {}

        def load_image(image_index: int) -> None:
            images[image_index] = self.image_cache.get_image(image_index)

        plans, failures = self.plan_readable_samples([index], load_image)
        image_indices = plans.image_indices[plans.is_region_used].tolist()
        image = self._render_image(plans, images)
        boxes, _ = self.planner.compute_boxes(plans)
        image, boxes = self._apply_custom_transforms(image, boxes, index, image_indices[0])
        return Sample(self._pad_image(image, index.padded_size), boxes, image_indices, failures)

    def plan_readable_samples(
        self, indices: Sequence[SampleIndex], load_image: Callable[[int], None]
    ) -> tuple[SamplePlans, list[ImageError]]:
        """Plans samples, in which a random image replaces each one for which `load_image` raises an `ImageError`."""
        plans = self.planner.draw_plans(indices)
        image_indices = plans.image_indices.tolist()
        failures = []
        for sample_index, region_index in np.argwhere(plans.is_region_used).tolist():
            for attempt in range(_MAX_REPLACEMENTS):
                try:
                    load_image(image_indices[sample_index][region_index])
                    break
                except ImageError as error:
                    failures.append(error)
                rng = self._create_rng(indices[sample_index], _REPLACEMENT_STREAM, region_index, attempt)
                image_indices[sample_index][region_index] = self.planner.choose_images(rng.random(1)).item()
            else:
                raise RunError(f"the training images cannot be read, such as {failures[-1]}")
        if failures:
            plans = self.planner.draw_plans(indices, np.array(image_indices))
        return plans, failures

    def _create_rng(self, index: SampleIndex, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self.planner.seed, index.epoch, index.position, *stream])

    def _render_image(self, plans: SamplePlans, images: dict[int, np.ndarray]) -> np.ndarray:
        """The unpadded pixels of the one sample in `plans`."""
        width, height = plans.content_sizes[0]
        image: np.ndarray = np.empty((height, width, 3), np.uint8)
        for region_index in np.flatnonzero(plans.is_region_used[0]):
            left, top, right, bottom = plans.regions[0, region_index]
            image[top:bottom, left:right] = self._warp_image(
                images[plans.image_indices[0, region_index]],
                plans.scales[0, region_index],
                plans.origins[0, region_index],
                np.array([right - left, bottom - top]),
            )
        if plans.is_flipped[0]:
            image = cv2.flip(image, 1)
        return jitter_color(image, *plans.color_shifts[0])

    def _warp_image(self, image: np.ndarray, scale: float, origin: np.ndarray, crop_size: np.ndarray) -> np.ndarray:
        """Scales `image`, and cuts `crop_size` (width, height) at `origin` (x, y)."""
        if scale == 1 and not origin.any() and image.shape[:2] == tuple(crop_size[::-1]):
            return image
        start = np.zeros(2, int)
        if max(image.shape) > _MAX_WARP_SOURCE_SIDE:
            start = (origin / scale - 2).clip(0).astype(int)
            end = ((origin + crop_size) / scale + 3).astype(int)
            image = image[start[1] : end[1], start[0] : end[0]]
        # OpenCV maps pixel centers, which lie half a pixel from the corners that boxes are measured by.
        shift = (scale - 1) / 2 - origin + scale * start
        matrix = np.array([[scale, 0, shift[0]], [0, scale, shift[1]]])
        return cv2.warpAffine(image, matrix, crop_size.tolist(), borderValue=self.fill_color)

    def _apply_custom_transforms(
        self, image: np.ndarray, boxes: np.ndarray, index: SampleIndex, image_index: int
    ) -> _ImageWithBoxes:
        if self._custom_transforms is None:
            return image, boxes
        seed = int(self._create_rng(index, _TRANSFORM_STREAM).integers(2**31))
        try:
            image, boxes = self._custom_transforms(image, boxes, seed)
        except MemoryError:
            raise
        except Exception as error:  # albumentations has no error type of its own
            file_name = self.image_cache.dataset.file_names[image_index]
            raise InputError(f"augment.transforms fail on {file_name}: {summarize_error(error)}") from None
        scale_to_fit = np.divide(index.padded_size, image.shape[:2]).min()
        if scale_to_fit < 1:  # a transform has rotated or enlarged the image
            image, boxes = _scale_image(image, boxes, scale_to_fit)
        return image, boxes[has_extent(boxes)]

    def _pad_image(self, image: np.ndarray, padded_size: ImageSize) -> np.ndarray:
        bottom, right = np.subtract(padded_size, image.shape[:2]).tolist()
        return cv2.copyMakeBorder(image, 0, bottom, 0, right, cv2.BORDER_CONSTANT, value=self.fill_color)


def _scale_image(image: np.ndarray, boxes: np.ndarray, scale: float) -> _ImageWithBoxes:
    height, width = round_sizes(np.multiply(image.shape[:2], scale)).tolist()
    scale_x = width / image.shape[1]
    scale_y = height / image.shape[0]
    scaled_boxes = boxes * np.array([scale_x, scale_y, scale_x, scale_y, 1], np.float32)
    return resize_image(image, (height, width)).numpy(), scaled_boxes
