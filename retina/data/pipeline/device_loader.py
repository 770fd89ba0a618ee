"""Augmented batches from training images that stay on the device. The host only plans them."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from retina.data.pipeline.batch import Batch, build_batch
from retina.data.pipeline.batched_rendering import compute_output_positions, jitter_colors, mask_regions, render_regions
from retina.data.pipeline.default_transforms import HORIZONTAL_FLIP
from retina.data.pipeline.planning import PATCH_INDEX, QUADRANT_COUNT, SamplePlans
from retina.data.pipeline.sampler import SampleIndex
from retina.data.pipeline.training_dataset import TrainingDataset
from retina.runtime.cuda_graphs import GraphRunner
from retina.structures.image_sizes import ImageSize

_MAX_MEMORY_FRACTION = 0.3  # of the device's free memory


def can_load_on_device(dataset: TrainingDataset, device: torch.device) -> bool:
    """Whether the augmentation is the default one, and the images fit on a CUDA device."""
    if device.type != "cuda" or not dataset.planner.plans_transforms:
        return False
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return dataset.image_cache.byte_count <= _MAX_MEMORY_FRACTION * free_bytes


class DeviceLoader:
    """Gives the batches of `dataset`, within interpolation error, with their images on `device`.

    Args:
        dataset: Its transforms must be the defaults. Its images are decoded to `device`.
        device: Any device.
        use_graphs: Whether the augmentation is captured in CUDA graphs.
    """

    def __init__(self, dataset: TrainingDataset, device: torch.device, use_graphs: bool = True) -> None:
        self.dataset = dataset
        self.runners: dict[ImageSize, GraphRunner] = {}  # by padded size
        self._device = device
        self._use_graphs = use_graphs
        image_cache = dataset.image_cache
        self._pixels = image_cache.preload_to_device(device).view(-1, 3)
        self._sources = np.column_stack([image_cache.offsets[:-1] // 3, image_cache.sizes])
        self._fill_color = torch.tensor(dataset.fill_color, dtype=torch.float32, device=device)
        augment = dataset.augment
        self._tap_count = 2 if augment.crop or augment.copy_paste or augment.scale != (1, 1) else 1
        self._jitters_color = any(transform != HORIZONTAL_FLIP for transform in augment.transforms)

    def load_batch(self, indices: Sequence[SampleIndex]) -> Batch:
        plans, failures = self.dataset.plan_readable_samples(indices, self.dataset.image_cache.check_image)
        [images] = self._get_runner(indices[0].padded_size)(*self._pack_plans(plans))
        boxes, sample_indices = self.dataset.planner.compute_boxes(plans)
        image_indices = plans.image_indices[plans.is_region_used].tolist()
        return build_batch(images, boxes, sample_indices, image_indices, failures)

    def _get_runner(self, padded_size: ImageSize) -> GraphRunner:
        if padded_size not in self.runners:
            render_images = partial(self._render_images, padded_size)
            self.runners[padded_size] = GraphRunner(render_images, self._device, "the augmentation", self._use_graphs)
        return self.runners[padded_size]

    def _pack_plans(self, plans: SamplePlans) -> tuple[Tensor, Tensor, Tensor]:
        """The arguments of `_render_images`. Each costs one upload."""
        placements = np.concatenate([plans.regions, plans.origins, plans.scales[..., None]], 2, dtype="f4")
        appearances = np.column_stack([plans.content_sizes, plans.is_flipped, plans.color_shifts]).astype("f4")
        sources = self._sources[plans.image_indices]
        return torch.from_numpy(sources), torch.from_numpy(placements), torch.from_numpy(appearances)

    def _render_images(
        self, padded_size: ImageSize, sources: Tensor, placements: Tensor, appearances: Tensor
    ) -> list[Tensor]:
        content_sizes, flips, color_shifts = appearances.split([2, 1, 4], 1)
        x, y, is_content = compute_output_positions(content_sizes, flips[:, 0] > 0, padded_size)
        images = self._render_quadrants(sources[:, :QUADRANT_COUNT], placements[:, :QUADRANT_COUNT], x, y)
        if self.dataset.augment.copy_paste:
            # Four copies of the patch's placement continue its image over the whole sample.
            patch_sources = sources[:, PATCH_INDEX, None].expand(-1, QUADRANT_COUNT, -1)
            patch_placements = placements[:, PATCH_INDEX, None].expand(-1, QUADRANT_COUNT, -1)
            patches = self._render_quadrants(patch_sources, patch_placements, x, y)
            images = torch.where(mask_regions(placements[:, PATCH_INDEX, :4], x, y), patches, images)
        if self._jitters_color:
            images = jitter_colors(images, color_shifts)
        return [torch.where(is_content, images, self._fill_color).to(torch.uint8)]

    def _render_quadrants(self, sources: Tensor, placements: Tensor, x: Tensor, y: Tensor) -> Tensor:
        sources = sources.unflatten(1, (2, 2))
        placements = placements.unflatten(1, (2, 2))
        return render_regions(self._pixels, sources, placements, x, y, self._fill_color, self._tap_count)
