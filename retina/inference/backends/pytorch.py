"""Runs a `RetinaNet` in PyTorch."""

import threading
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from retina.inference.backends.limits import postprocess_completely
from retina.inference.backends.protocol import ResizedImage
from retina.inference.resizing import DeferredImage
from retina.model.head import HeadOutputs
from retina.model.optimization.batched_postprocess import BatchedPostprocessor
from retina.model.optimization.cudnn import CUDNN_FUSION
from retina.model.optimization.device_input import DeviceResizer, upload_array
from retina.model.optimization.fast_path import FastPath
from retina.model.optimization.runner import InferenceRunner
from retina.model.postprocess import BatchedDetections, Postprocessor
from retina.model.retinanet import RetinaNet
from retina.ops.resizing import resize_for_model
from retina.runtime import cuda_graphs
from retina.runtime.devices import autocast, choose_device, choose_precision
from retina.runtime.errors import RunError
from retina.runtime.forking import block_forks, is_library_inherited
from retina.runtime.heap import HeapReserve
from retina.structures.detections import Detections
from retina.structures.image_sizes import ImageSize, ResizeConvention, compute_padded_size
from retina.structures.model_spec import PostprocessConfig

_HEAP_BYTES_PER_INPUT_VALUE = 250  # about twice what ResNet-50 needs


class TorchBackend:
    """A `Backend` that runs an optimized view of `model`, which it moves to `device`."""

    has_fixed_nms = False

    @block_forks()
    def __init__(self, model: RetinaNet, device: str, precision: str) -> None:
        self._device = choose_device(device)
        _adapt_to_fork(self._device)
        if precision == "auto" and model.spec.origin == "torchvision" and self._device.type == "cpu":
            precision = "fp32"  # an imported model reproduces torchvision's detections by default
        self.model = model.to(self._device)
        self.device = str(self._device)
        self.precision = choose_precision(precision, self._device)
        self._uses_cuda_paths = cuda_graphs.supports_graphs(self._device)
        self._resizer = DeviceResizer(self._device)
        self._runner = InferenceRunner(self.model)
        self._batched_postprocessor = BatchedPostprocessor()
        self._heap_reserve = HeapReserve()
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[object, ...]:
        """A copy builds its own lock, packed weights and CUDA graphs."""
        return TorchBackend, (self.model, self.device, self.precision)

    def list_fast_paths(self) -> list[FastPath]:
        """The optimizations for CUDA, with their use so far and the cause of any failure. Other devices have none."""
        if not self._uses_cuda_paths:
            return []
        postprocessing_paths = self._batched_postprocessor.fast_path, self._batched_postprocessor.graph_fast_path
        return [self._resizer.fast_path, CUDNN_FUSION, self._runner.graph_fast_path, *postprocessing_paths]

    @block_forks()
    def resize_image(self, image: np.ndarray, image_size: ImageSize, convention: ResizeConvention) -> ResizedImage:
        _adapt_to_fork(self._device)
        if self._uses_cuda_paths and self._resizer.is_supported((image.shape[0], image.shape[1]), image_size):
            return DeferredImage(image, image_size, convention)
        return resize_for_model(image, image_size, convention).numpy()

    def get_batch_key(self, image_size: ImageSize) -> ImageSize:
        return compute_padded_size(image_size)  # GroupNorm's statistics include the padding

    @block_forks()
    def detect(
        self, images: Sequence[ResizedImage], config: PostprocessConfig, min_score: float, required_score: float | None
    ) -> list[Detections]:
        _adapt_to_fork(self._device)
        # A capture in inference mode would make the CUDA generator's state unusable for a training step's graph.
        with self._lock, torch.inference_mode(not self._uses_cuda_paths), torch.no_grad():
            batch = self._build_batch(images)
            image_sizes = upload_array(np.array([image.shape[:2] for image in images]), self._device)
            anchors = self.model.get_anchors((batch.shape[2], batch.shape[3]))
            outputs: HeadOutputs | None = None

            def run_postprocessor(config: PostprocessConfig) -> BatchedDetections:
                nonlocal outputs
                if outputs is None and self._uses_cuda_paths:
                    outputs, detections = self._detect_with_one_read_back(batch, image_sizes, config, min_score)
                    if detections is not None:
                        return detections
                if outputs is None:
                    outputs = self._run_model(batch, check_values=True)
                return Postprocessor(config, self.model.box_coder)(outputs, anchors, image_sizes, min_score)

            def postprocess(config: PostprocessConfig) -> list[Detections]:
                return _split_batch(run_postprocessor(config), required_score)

            try:
                return postprocess_completely(postprocess, self.model.spec, config, min_score, required_score)
            except FloatingPointError:
                message = f"the model gives non-finite outputs in {self.precision}. Its weights may have diverged."
                raise RunError(message) from None

    def _detect_with_one_read_back(
        self, batch: Tensor, image_sizes: Tensor, config: PostprocessConfig, min_score: float
    ) -> tuple[HeadOutputs | None, BatchedDetections | None]:
        """The outputs are None if the weights have changed, and the detections if they need the per-image code."""
        outputs = self._run_model(batch, check_values=False)
        anchors = self.model.get_anchors((batch.shape[2], batch.shape[3]))
        postprocessor = self._batched_postprocessor
        packed = postprocessor.launch_batch(config, self.model.box_coder, outputs, anchors, image_sizes, min_score)
        is_stale = self._runner.detect_stale_view()
        if packed is None:
            return None if is_stale else outputs, None
        values = torch.cat([is_stale[None].float(), packed.flatten()]).cpu()
        if values[0]:
            return None, None
        return outputs, postprocessor.collect_detections(values[1:].view(packed.shape))

    def _run_model(self, batch: Tensor, check_values: bool) -> HeadOutputs:
        if batch.is_cpu:
            self._heap_reserve.grow_to(_HEAP_BYTES_PER_INPUT_VALUE * batch.numel())
        with autocast(batch.device, self.precision):
            return self._runner(batch, check_values)

    def _build_batch(self, images: Sequence[ResizedImage]) -> Tensor:
        inputs = [self.model.normalize_and_pad(self._upload_image(image)[None]) for image in images]
        batch = inputs[0] if len(inputs) == 1 else torch.cat(inputs)
        return batch.contiguous(memory_format=torch.channels_last)

    def _upload_image(self, image: ResizedImage) -> Tensor:
        if not isinstance(image, DeferredImage):
            return upload_array(image, self._device)
        resized = self._resizer.resize_image(image.original, image.image_size, image.convention)
        return resized.flip(1) if image.hflip else resized


def _split_batch(batched_detections: BatchedDetections, required_score: float | None) -> list[Detections]:
    boxes, scores, labels, cutoff_scores = (tensor.cpu().numpy() for tensor in batched_detections)
    is_truncated = cutoff_scores > (1 if required_score is None else required_score)
    padded_detections = map(Detections, boxes, scores, labels, is_truncated.tolist())
    return [detections[detections.scores > 0] for detections in padded_detections]


def _adapt_to_fork(device: torch.device) -> None:
    if device.type == "cuda" and is_library_inherited("cuda"):
        raise RunError(
            "CUDA cannot be used in a process that was forked after its parent used it. "
            'Start the process with the "spawn" method, or load the model only after the fork.'
        )
    # A child process would wait forever for its parent's OpenMP threads. PyTorch's loader workers do the same.
    if is_library_inherited("torch") and torch.get_num_threads() > 1:
        torch.set_num_threads(1)
