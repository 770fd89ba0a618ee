"""The training images at the input size: on the device, in memory, on disk if tiled, or decoded on each use."""

import copy
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from shutil import disk_usage

import numpy as np
import torch
from torch import Tensor

from retina.data.annotations.dataset import DetectionDataset
from retina.data.media.images import ImageError, read_image
from retina.ops.resizing import resize_image
from retina.runtime.errors import RunError
from retina.runtime.threads import prefetch_map
from retina.structures.image_sizes import ResizeSpec
from retina.structures.model_spec import DEFAULT_INTENSITY_MAPPING, IntensityMapping

_CACHE_BYTES = 2 << 30


class ImageCache:
    def __init__(
        self,
        dataset: DetectionDataset,
        resize: ResizeSpec,
        intensity_mapping: IntensityMapping = DEFAULT_INTENSITY_MAPPING,
    ) -> None:
        self.dataset = dataset
        self.resize = resize
        self.intensity_mapping = intensity_mapping
        self.sizes = np.array([resize.compute_size(size) for size in dataset.image_sizes.tolist()]).reshape(-1, 2)
        self.offsets = np.concatenate([[0], np.cumsum(3 * self.sizes.prod(1))])  # in bytes
        self.byte_count = int(self.offsets[-1])
        self._is_preloaded = False
        self._errors: dict[int, ImageError] = {}  # of preloading, by image index
        self._memory = torch.empty(0, dtype=torch.uint8)  # as a tensor, it is shared with spawned workers, not copied
        self._spill_path: Path | None = None

    def __len__(self) -> int:
        return len(self.dataset)

    def preload(self, spill_path: Path | None = None) -> None:
        """Decodes all images if they fit. Tiled ones may go to `spill_path`, since decoding for each crop is slow."""
        if self.byte_count <= _CACHE_BYTES:
            self._memory = torch.empty(self.byte_count, dtype=torch.uint8)
        elif spill_path and self.resize.tile:
            self._create_spill_file(spill_path, self.byte_count)
        else:
            return
        for image_index, image in self._decode_images():
            self._get_slot(image_index)[:] = image
        self._is_preloaded = True

    def preload_to_device(self, device: torch.device) -> Tensor:
        """Decodes all images into one uint8 tensor, at `offsets`. The host keeps no copy."""
        memory = torch.empty(self.byte_count, dtype=torch.uint8, device=device)
        for image_index, image in self._decode_images():
            memory[self.offsets[image_index] : self.offsets[image_index + 1]] = torch.from_numpy(image).flatten()
        return memory

    def check_image(self, image_index: int) -> None:
        """Raises the image's `ImageError` if preloading could not read it."""
        if image_index in self._errors:
            raise self._errors[image_index].with_traceback(None)

    def get_image(self, image_index: int) -> np.ndarray:
        """(height, width, 3) uint8, which the caller must not modify."""
        self.check_image(image_index)
        return self._get_slot(image_index) if self._is_preloaded else self._decode_image(image_index)

    def _create_spill_file(self, path: Path, byte_count: int) -> None:
        path.unlink(missing_ok=True)  # of a run that was killed
        if disk_usage(path.parent).free < 1.1 * byte_count:
            raise RunError(f"{path.parent}: needs {byte_count / 1e9:.0f} GB free for the decoded training images.")
        with path.open("wb") as file:
            file.truncate(byte_count)
        self._spill_path = path
        weakref.finalize(self, _remove_spill_file, path, os.getpid())

    def _decode_images(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the readable images after their indices. The others are reported when they are sampled."""
        map_images = map if self.resize.tile else prefetch_map  # memory may hold only one huge image
        for image_index, image in enumerate(map_images(self._decode_or_record_error, range(len(self)))):
            if image is not None:
                yield image_index, image

    def _decode_or_record_error(self, image_index: int) -> np.ndarray | None:
        try:
            return self._decode_image(image_index)
        except ImageError as error:
            self._errors[image_index] = copy.copy(error)  # without the traceback, which holds partial pixels
            return None

    def _get_slot(self, image_index: int) -> np.ndarray:
        start, end = self.offsets[image_index : image_index + 2].tolist()
        shape = (*self.sizes[image_index].tolist(), 3)
        if self._spill_path:
            return np.memmap(self._spill_path, np.uint8, "r+", start, shape)
        return self._memory.numpy()[start:end].reshape(shape)

    def _decode_image(self, image_index: int) -> np.ndarray:
        decoded = read_image(
            self.dataset.paths[image_index],
            self.intensity_mapping,
            self.dataset.get_image_size(image_index),
            self.resize.compute_min_decode_size,
        )
        return resize_image(decoded.image, self.resize.compute_size(decoded.original_size)).numpy()


def _remove_spill_file(path: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # and not a forked worker
        path.unlink(missing_ok=True)
