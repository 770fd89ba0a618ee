"""The `Detector`: the Python API for images, streams and the frames of the `predict` command."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from retina.data.media.errors import ImageError
from retina.data.media.frames import Frame
from retina.data.media.image_loaders import create_image_loader
from retina.data.media.images import ImageSource, read_image
from retina.data.media.streams import StreamItem, StreamSource, check_frame_stride, is_single_image, open_stream
from retina.inference.backends.exported import ExportedModel
from retina.inference.engine import DetectionEngine, Outcome
from retina.inference.preprocessing import PreprocessedImage
from retina.inference.selection import Controls, Selector, Threshold
from retina.runtime.console import log_warning
from retina.runtime.errors import InputError
from retina.runtime.files import PathLike
from retina.structures.detections import Detections, ImageLoader

if TYPE_CHECKING:
    import torch

    from retina.model.retinanet import RetinaNet


@dataclass
class _FrameTask[Item]:
    item: Item
    stream_item: StreamItem
    image_loader: ImageLoader | None = None  # set by preprocessing


class Detector(DetectionEngine):
    """Detects objects in images. `retina.load` creates one from a file.

    Args:
        model: A `RetinaNet`, which is moved to `device`, or an exported model.
        device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.
        precision: `auto`, `fp32`, `bf16` or `fp16`.
        size: The long side of the input in pixels, in place of the model's.
        batch_size: The number of images in one forward pass; by default 1 on a CPU and 16 elsewhere.
        tile: The side in pixels of the overlapping tiles into which images are sliced.
        name: The model's name in metrics and reports.
    """

    def __init__(
        self,
        model: "RetinaNet | ExportedModel",
        device: "str | torch.device" = "auto",
        precision: str = "auto",
        size: int | None = None,
        batch_size: int | None = None,
        tile: int | None = None,
        name: str = "detector",
    ) -> None:
        super().__init__(model, device, precision, size, batch_size, tile)
        self.name = name
        self._model = model
        self._has_warned = False

    def __repr__(self) -> str:
        return f"<Detector {self.name}: {len(self.classes)} classes, {self.resize.size} px, on {self.device}>"

    @property
    def model(self) -> "RetinaNet | ExportedModel":
        """The plain `nn.Module`, unless an exported file was loaded. `predict` uses its current weights and hooks."""
        return self._model

    @property
    def torch_device(self) -> str:
        """The device on which torch works: the CPU if another runtime executes the model."""
        return "cpu" if isinstance(self._model, ExportedModel) else self.device

    @property
    def classes(self) -> list[str]:
        """The class names, which `Detections.labels` indexes."""
        return self.spec.class_names

    @property
    def thresholds(self) -> dict[str, float]:
        """The lowest score that `predict` reports for each class, unless it is given a threshold."""
        return {class_info.name: class_info.threshold for class_info in self.spec.classes}

    @overload
    def predict(
        self,
        images: ImageSource,
        threshold: Threshold = None,
        *,
        classes: Sequence[str] | None = None,
        nms_iou: float | None = None,
        agnostic_nms: bool | None = None,
        max_detections: int | None = None,
    ) -> Detections: ...
    @overload
    def predict(
        self,
        images: list[ImageSource],
        threshold: Threshold = None,
        *,
        classes: Sequence[str] | None = None,
        nms_iou: float | None = None,
        agnostic_nms: bool | None = None,
        max_detections: int | None = None,
    ) -> list[Detections]: ...
    def predict(
        self,
        images: ImageSource | list[ImageSource],
        threshold: Threshold = None,
        *,
        classes: Sequence[str] | None = None,
        nms_iou: float | None = None,
        agnostic_nms: bool | None = None,
        max_detections: int | None = None,
    ) -> Detections | list[Detections]:
        """Detects the objects in one image, or in each of a list.

        Args:
            images: A path, the bytes of an image file, a PIL image, an (H, W, 3) RGB uint8 array, or a (3, H, W) RGB
                tensor that is uint8 or from 0 to 1. Or a list of them, or an array or tensor with a batch dimension.
            threshold: The lowest score to report: one for all classes, or a dict by class name. Any other class has
                the one in `thresholds`.
            classes: The names of the classes to report; by default all.
            nms_iou: The IoU above which NMS drops the weaker of two boxes, in place of the model's.
            agnostic_nms: Whether NMS also acts between classes. By default it does between those whose training
                boxes don't overlap, unless `threshold` is at most the model's `detect.min_score`.
            max_detections: The most detections to report in an image; by default there is no limit.

        Returns:
            The detections, with xyxy boxes in the original pixels; a list of results for several images.
            `Detections.truncated` marks a result that reached a limit.
        """
        selector = self.create_selector(Controls(threshold, classes, nms_iou, agnostic_nms, max_detections))
        is_single = is_single_image(images)
        sources: Any = [images] if is_single else images
        if not is_single and not hasattr(images, "__len__"):
            raise InputError(f"predict takes an image or a list, not a {type(images).__name__}. Use `stream` for that.")
        items = (StreamItem(_get_path(source), Frame(source)) for source in sources)
        detections_by_image = list(self._yield_detections(items, selector, None, prefetch=not is_single))
        return detections_by_image[0] if is_single else detections_by_image

    def stream(
        self,
        source: StreamSource,
        threshold: Threshold = None,
        *,
        classes: Sequence[str] | None = None,
        nms_iou: float | None = None,
        agnostic_nms: bool | None = None,
        max_detections: int | None = None,
        frame_stride: int = 1,
        on_error: Callable[[InputError], object] | None = None,
    ) -> Iterator[Detections]:
        """Yields the detections of each image or frame in order, in constant memory.

        Threads decode ahead of the model, which runs on batches of `batch_size`. A camera is read frame by frame.

        Args:
            source: A directory, a glob pattern, an image or video file, a camera's index, or any iterable of paths
                and of the images that `predict` takes.
            threshold: As for `predict`, like `classes`, `nms_iou`, `agnostic_nms` and `max_detections`.
            frame_stride: Only the frames whose index is a multiple of this are used. Image files are not frames.
            on_error: Called with the error of each file that cannot be read, or not wholly. The stream then continues.
                By default that error is raised, after the results that precede it.
        """
        selector = self.create_selector(Controls(threshold, classes, nms_iou, agnostic_nms, max_detections))
        check_frame_stride(frame_stride)
        items = open_stream(source, self.spec.preprocessing.intensity_mapping, frame_stride)
        return self._yield_detections(items, selector, on_error, prefetch=not isinstance(source, int))

    def save(self, path: PathLike, trained_on: Iterable[PathLike] = (), overwrite: bool = False) -> None:
        """Writes a model file with the current weights of `model`.

        Args:
            path: The `.safetensors` file.
            trained_on: The image files on which you trained `model` further, which evaluation then leaves out.
            overwrite: Whether a file that this method didn't write may be replaced.
        """
        if isinstance(self._model, ExportedModel):
            raise InputError(f"{self.name}: an exported file has no weights to save. Copy the file itself.")
        from retina.inference.saving import save_model  # imports torch

        save_model(self._model, Path(path), trained_on, overwrite)
        self.spec = self._model.spec

    def create_selector(self, controls: Controls) -> Selector:
        """Validates `controls`, and refuses those that an exported file cannot honor."""
        selector = Selector(self.spec, controls)
        if self.backend.has_fixed_nms:
            built_in = self.spec.decoding
            advice = "Use the .safetensors file, or export it with --no-nms."
            if selector.nms_iou != built_in.nms_iou:
                raise InputError(f"{self.name}: has NMS at an IoU of {built_in.nms_iou} built in. {advice}")
            if (selector.max_detections or 0) > built_in.max_detections and not self.resize.tile:
                raise InputError(f"{self.name}: has a limit of {built_in.max_detections} detections built in. {advice}")
        return selector

    def detect_frames[Item](
        self, items: Iterable[Item], describe: Callable[[Item], StreamItem], selector: Selector, prefetch: bool = True
    ) -> Iterator[tuple[Item, Outcome]]:
        """The pipeline of `predict`, `stream` and the command. Yields each item in order, with its outcome.

        Args:
            items: Any objects, which are consumed lazily.
            describe: Maps an item to its source and its frame.
            selector: The result of `create_selector`.
            prefetch: Whether to read ahead of the model. Otherwise each result precedes the next read.
        """
        intensity_mapping = self.spec.preprocessing.intensity_mapping
        class_names = tuple(self.classes)
        engine = copy.copy(self)  # other threads may use this detector with other controls
        engine.decoding = replace(self.decoding, nms_iou=selector.nms_iou)
        # torch resizes with OpenMP, and a second thread's team would compete with the model's for the cores.
        is_resizing_deferred = self.device == "cpu" and not isinstance(self._model, ExportedModel)

        def preprocess_task(task: _FrameTask[Item]) -> PreprocessedImage:
            frame = task.stream_item.frame
            if isinstance(frame, ImageError):
                raise frame
            image_source = frame.to_image_source(intensity_mapping)
            if is_resizing_deferred:
                image = PreprocessedImage(None, read_image(image_source, intensity_mapping))
            else:
                image = self.preprocess(image_source)
            task.image_loader = create_image_loader(image_source, intensity_mapping, image.decoded.image)
            return image

        tasks = (_FrameTask(item, describe(item)) for item in items)
        for task, outcome in engine.detect_items(tasks, preprocess_task, selector.controls.threshold, prefetch):
            source, frame = task.stream_item
            if isinstance(outcome, ImageError) or isinstance(frame, ImageError):
                yield task.item, outcome
                continue
            decoded, detections = outcome
            detections = replace(
                selector.select_detections(detections),
                classes=class_names,
                source=source,
                frame_index=frame.frame_index,
                seconds=frame.seconds,
                image_size=decoded.original_size,
                image_loader=task.image_loader,
            )
            yield task.item, (decoded, detections)

    def _yield_detections(
        self,
        items: Iterable[StreamItem],
        selector: Selector,
        on_error: Callable[[InputError], object] | None,
        prefetch: bool,
    ) -> Iterator[Detections]:
        for _, outcome in self.detect_frames(items, lambda item: item, selector, prefetch):
            if not isinstance(outcome, ImageError):
                yield self._warn_if_truncated(outcome[1], selector)
            elif on_error:
                on_error(outcome)
            else:
                raise outcome

    def _warn_if_truncated(self, detections: Detections, selector: Selector) -> Detections:
        if detections.truncated and len(detections) != selector.max_detections and not self._has_warned:
            log_warning(
                "an image reached the limit on detections, so some may be missing. "
                "`Detections.truncated` marks each such result. Raise the threshold, or use tiles."
            )
            self._has_warned = True
        return detections


def _get_path(image: ImageSource) -> str | None:
    if isinstance(image, str | os.PathLike):
        return os.fspath(image)
    return os.fsdecode(getattr(image, "filename", "")) or None  # of a PIL image
