"""From images to detections: the path that validation, `eval`, `predict` and exported files all share."""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched
from typing import TYPE_CHECKING

import numpy as np

from retina.data.media.images import DecodedImage, ImageError, ImageSource, read_image
from retina.inference.backends.exported import ExportedModel, create_exported_backend
from retina.inference.backends.protocol import Backend
from retina.inference.preprocessing import (
    PreprocessedImage,
    rescale_detections,
    resolve_context_resize_spec,
    resolve_resize_spec,
)
from retina.inference.selection import Threshold, resolve_thresholds
from retina.inference.tiling import compute_tile_grid, merge_tiles
from retina.inference.tta import flip_detections, merge_views
from retina.runtime.console import track_progress
from retina.runtime.errors import InputError
from retina.runtime.threads import count_cores, prefetch_map
from retina.structures.detections import Detections
from retina.structures.image_sizes import ImageSize, ResizeSpec
from retina.structures.model_spec import TtaView
from retina.visualization.boxes import MAX_VISUALIZATION_SIDE, downscale_to_limit

if TYPE_CHECKING:
    import torch

    from retina.model.retinanet import RetinaNet

_GPU_BATCH_SIZE = 16
_BATCHES_PER_WINDOW = 4  # images are grouped by size within a window of at most this many batches
_MAX_THREADS = 16
_MAX_CPU_THREADS = 8
_MIN_TILES_FOR_PROGRESS_BAR = 100

Outcome = tuple[DecodedImage, Detections] | ImageError


class DetectionEngine:
    """Preprocessing, batching, tiling and test-time augmentation around a backend. `Detector` adds the public API."""

    def __init__(
        self,
        model: "RetinaNet | ExportedModel",
        device: "str | torch.device",
        precision: str,
        size: int | None,
        batch_size: int | None,
        tile: int | None,
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise InputError(f"the batch size must be at least 1, not {batch_size}.")
        self.spec = model.spec
        self.resize = resolve_resize_spec(self.spec.preprocessing, size, tile)
        self.backend = _create_backend(model, str(device), precision, self.resize)
        self.device = self.backend.device
        self.precision = self.backend.precision
        self.decoding = self.spec.decoding
        self._is_capped = False
        if self.resize.tile:  # a tile that is larger than the model's input holds more objects
            area_ratio = (self.resize.size / self.spec.preprocessing.resize.size) ** 2
            self.decoding = self.decoding.increase_limits(round(area_ratio * self.decoding.max_detections))
        is_cpu = self.device == "cpu"
        self.batch_size = batch_size or (1 if is_cpu else _GPU_BATCH_SIZE)
        self.thread_count = min(count_cores(), _MAX_CPU_THREADS if is_cpu else _MAX_THREADS)  # to decode and to draw

    def preprocess(self, image: ImageSource, annotated_size: ImageSize | None = None) -> PreprocessedImage:
        """Decodes and resizes `image`, whose annotations may state its `annotated_size`. Thread-safe."""
        # No reduced JPEG decoding: a path, a PIL image and an array of one file must give the same detections.
        decoded = read_image(image, self.spec.preprocessing.intensity_mapping, annotated_size)
        return PreprocessedImage(None if self.resize.tile else self.resize_image(decoded), decoded)

    def resize_image(self, decoded: DecodedImage, scale: float = 1.0) -> np.ndarray:
        """Resizes an image to `scale` times its input size. Returns (H, W, 3) RGB from 0 to 255."""
        resize = self.resize.with_size(round(scale * self.resize.size))
        return self.backend.resize_image(decoded.image, resize.compute_size(decoded.original_size), resize.convention)

    def apply_evaluation_limits(self, count: int) -> None:
        """Caps the detections of an image or tile from now on, as evaluation does.

        The cap is the model's `max_detections`, or `count` if that is above both it and COCO's 100.
        """
        self._is_capped = True
        self.decoding = self.decoding.increase_limits(count)

    def detect_items[Item](
        self,
        items: Iterable[Item],
        preprocess: Callable[[Item], PreprocessedImage],
        threshold: Threshold,
        prefetch: bool = True,
    ) -> Iterator[tuple[Item, Outcome]]:
        """Yields each item in order, with its image and detections, or with the error from decoding it.

        Args:
            items: Any objects that identify images. They are consumed lazily.
            preprocess: Maps an item to its image.
            threshold: As for `Detector.predict`.
            prefetch: Whether threads call `preprocess` ahead of the model, and images are batched.
        """

        def try_preprocess(item: Item) -> tuple[Item, PreprocessedImage | ImageError]:
            try:
                return item, preprocess(item)
            except ImageError as error:
                return item, error

        def detect_item(item: Item) -> tuple[Item, Outcome]:
            _, image = try_preprocess(item)
            if isinstance(image, ImageError):
                return item, image
            decoded = image.decoded
            if self.resize.tile and prefetch:
                decoded = decoded._replace(image=downscale_to_limit(decoded.image, MAX_VISUALIZATION_SIDE))
            return item, (decoded, self.detect([image], threshold)[0])

        # Memory may hold only one image that needs tiles, so none is prefetched, and only a small copy is retained.
        if self.resize.tile or not prefetch:
            yield from map(detect_item, items)
            return
        for window in self._iterate_windows(prefetch_map(try_preprocess, items, self.thread_count)):
            images = [image for _, image in window if isinstance(image, PreprocessedImage)]
            detections_by_image = iter(self.detect(images, threshold))
            for item, image in window:
                yield item, image if isinstance(image, ImageError) else (image.decoded, next(detections_by_image))

    def detect(self, images: Sequence[PreprocessedImage], threshold: Threshold) -> list[Detections]:
        """Returns the detections above `threshold` for each of the results of `preprocess`."""
        thresholds = resolve_thresholds(self.spec, threshold)
        min_threshold = float(thresholds.min())
        if self.resize.tile:
            detections_by_image = [self._detect_tiles(image.decoded, min_threshold) for image in images]
        else:
            detections_by_image = self._detect_views(images, min_threshold, min_threshold)
        return [detections[detections.scores >= thresholds[detections.labels]] for detections in detections_by_image]

    def _iterate_windows[Item](
        self, items: Iterable[tuple[Item, PreprocessedImage | ImageError]]
    ) -> Iterator[list[tuple[Item, PreprocessedImage | ImageError]]]:
        """A window ends as soon as it consists of full batches, so that the model runs while the next is decoded."""
        # On a CPU, one busy thread stalls all of the model's. In bursts, the threads share that cost among images.
        min_size = 2 * self.thread_count if self.device == "cpu" else 1
        max_size = max(_BATCHES_PER_WINDOW * self.batch_size, min_size)
        window = []
        counts_by_batch_key: Counter[ImageSize] = Counter()
        for item, image in items:
            window.append((item, image))
            if isinstance(image, PreprocessedImage):
                input_size = self.resize.compute_size(image.decoded.original_size)
                counts_by_batch_key[self.backend.get_batch_key(input_size)] += 1
            has_partial_batch = any(count % self.batch_size for count in counts_by_batch_key.values())
            if len(window) == max_size or (len(window) >= min_size and not has_partial_batch):
                yield window
                window = []
                counts_by_batch_key.clear()
        if window:
            yield window

    def _detect_tiles(self, decoded: DecodedImage, threshold: float) -> Detections:
        grid = compute_tile_grid(decoded.original_size, self.resize.tile or 0)
        crops = (decoded.image[top:bottom, left:right] for left, top, right, bottom in grid.windows.tolist())
        tiles = (PreprocessedImage(None, DecodedImage(crop, (crop.shape[0], crop.shape[1]))) for crop in crops)
        min_score = min(threshold, self.decoding.min_score)  # a truncated box may have a low score
        detections_by_tile: list[Detections] = []
        with track_progress("Tiles", shown=len(grid.windows) >= _MIN_TILES_FOR_PROGRESS_BAR) as report_progress:
            for batch in batched(tiles, self.batch_size):
                detections_by_tile += self._detect_views(batch, min_score, threshold)
                report_progress(len(detections_by_tile) / len(grid.windows), "")
        context_detections = self._detect_context(decoded, threshold) if len(grid.windows) > 1 else None
        return merge_tiles(detections_by_tile, grid, context_detections)

    def _detect_context(self, decoded: DecodedImage, threshold: float) -> Detections | None:
        """Tiles that are smaller than a training image would truncate objects that the model can detect."""
        resize = resolve_context_resize_spec(self.spec.preprocessing, self.resize.tile or 0)
        if resize is None:
            return None
        context_engine = copy.copy(self)
        context_engine.resize = resize
        if resize.tile:
            return context_engine._detect_tiles(decoded, threshold)
        min_score = min(threshold, self.decoding.min_score)
        return context_engine._detect_views([PreprocessedImage(None, decoded)], min_score, threshold)[0]

    def _detect_views(
        self, images: Sequence[PreprocessedImage], min_score: float, threshold: float
    ) -> list[Detections]:
        """The detections from `min_score` up. Unless they are capped, no limit drops one above `threshold`."""
        config = self.decoding
        if len(config.views) == 1:
            return self._detect_view(images, config.views[0], min_score, threshold)
        min_voter_score = min(min_score, config.min_score)
        detections_by_view = [self._detect_view(images, view, min_voter_score, threshold) for view in config.views]
        merged = [merge_views(views, config, min_score) for views in zip(*detections_by_view, strict=True)]
        return [detections[: config.max_detections] for detections in merged] if self._is_capped else merged

    def _detect_view(
        self, images: Sequence[PreprocessedImage], view: TtaView, min_score: float, threshold: float
    ) -> list[Detections]:
        required_score = None if self._is_capped else threshold
        inputs = [self._create_view(image, view) for image in images]
        input_sizes = [(image.shape[0], image.shape[1]) for image in inputs]
        indices_by_batch_key = defaultdict(list)
        for index, input_size in enumerate(input_sizes):
            indices_by_batch_key[self.backend.get_batch_key(input_size)].append(index)
        detections_by_index: dict[int, Detections] = {}
        for indices in indices_by_batch_key.values():
            for batch_indices in batched(indices, self.batch_size):
                batch = [inputs[index] for index in batch_indices]
                batch_detections = self.backend.detect(batch, self.decoding, min_score, required_score)
                detections_by_index.update(zip(batch_indices, batch_detections, strict=True))

        detections_by_image = []
        for index, (image, input_size) in enumerate(zip(images, input_sizes, strict=True)):
            detections = detections_by_index[index]
            if view.hflip:
                detections = flip_detections(detections, input_size[1])
            detections_by_image.append(rescale_detections(detections, input_size, image.decoded.original_size))
        return detections_by_image

    def _create_view(self, image: PreprocessedImage, view: TtaView) -> np.ndarray:
        resized = image.resized
        if resized is None or view.scale != 1:
            resized = self.resize_image(image.decoded, view.scale)
        return resized[:, ::-1] if view.hflip else resized


def _create_backend(model: "RetinaNet | ExportedModel", device: str, precision: str, resize: ResizeSpec) -> Backend:
    if isinstance(model, ExportedModel):
        return create_exported_backend(model, device, precision, resize)
    from retina.inference.backends.pytorch import TorchBackend  # an exported file needs no torch

    return TorchBackend(model, device, precision)
