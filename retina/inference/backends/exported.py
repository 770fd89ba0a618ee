"""Runs an exported file, whose graph includes normalization, box decoding and, by default, NMS."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from retina.inference.backends.dense_outputs import postprocess_dense_outputs
from retina.inference.backends.fixed_shape import FixedShapeBackend
from retina.inference.backends.limits import postprocess_completely
from retina.inference.backends.onnxruntime import OnnxRuntimeSession
from retina.inference.backends.openvino import OpenVinoSession
from retina.inference.backends.protocol import Backend
from retina.inference.backends.sessions import SessionFactory, SharedSession
from retina.inference.resizing import resize_image
from retina.model.metadata import ExportSettings, deserialize_export_settings, deserialize_spec
from retina.runtime.console import log_warning
from retina.runtime.errors import InputError, RunError, summarize_error
from retina.runtime.forking import block_forks
from retina.structures.detections import Detections
from retina.structures.image_sizes import ImageSize, ResizeConvention, ResizeSpec
from retina.structures.model_spec import ModelSpec, PostprocessConfig

EXTRA_BY_SUFFIX = {".onnx": "onnx", ".xml": "openvino"}  # the package extra that runs each file type


@dataclass(frozen=True)
class ExportedModel:
    spec: ModelSpec
    session: SharedSession
    settings: ExportSettings


def open_exported_model(path: Path, device: str = "auto") -> ExportedModel:
    """Loads an `.onnx` file, or an OpenVINO `.xml` file with its `.bin` file, on `device`."""
    if not path.is_file():
        raise InputError(f"{path}: no such model file. Check the path.")
    runtime = EXTRA_BY_SUFFIX[path.suffix.lower()]
    weights_path = path.with_suffix(".bin")
    if runtime == "openvino" and not weights_path.is_file():
        raise InputError(f"{path}: its weights, {weights_path.name}, must be in the same directory.")
    try:
        create_session: SessionFactory
        if runtime == "onnx":
            create_session = partial(OnnxRuntimeSession, path.read_bytes())
        else:
            create_session = partial(OpenVinoSession, path.read_bytes(), weights_path.read_bytes())
        session = SharedSession(runtime, create_session, device)
    except (InputError, RunError):
        raise
    except OSError as error:
        raise InputError(f"{error.filename or path}: cannot be read ({error.strerror}).") from None
    except Exception as error:  # the runtimes raise many exception types
        raise InputError(f"{path}: not an exported model, or a damaged one ({summarize_error(error)}).") from None
    spec = deserialize_spec(session.metadata, path, "Create it with `retina export`.")
    return ExportedModel(spec, session, deserialize_export_settings(session.metadata, path))


def create_exported_backend(model: ExportedModel, device: str, precision: str, resize: ResizeSpec) -> Backend:
    """Returns the backend that runs `model` on images that are resized by the rule `resize`."""
    backend = ExportedBackend(model, device, precision)
    if model.settings.input_size is None:
        return backend
    return FixedShapeBackend(backend, model.settings.input_size, model.spec.preprocessing.mean, resize)


class ExportedBackend:
    """A `Backend` for ONNX Runtime and OpenVINO."""

    def __init__(self, model: ExportedModel, device: str, precision: str) -> None:
        self.precision: str = model.settings.precision
        if precision not in ("auto", "fp32", self.precision):
            raise InputError(f"an exported file runs as it was exported, in {self.precision}. Leave out precision.")
        self._spec = model.spec
        self._session = model.session.move_to_device(device)
        self._has_warned = False
        self.device = self._session.device
        self.has_fixed_nms = model.settings.has_nms

    @block_forks()
    def resize_image(self, image: np.ndarray, image_size: ImageSize, convention: ResizeConvention) -> np.ndarray:
        return resize_image(image, image_size, convention)

    def get_batch_key(self, image_size: ImageSize) -> ImageSize:
        return image_size  # the graph pads

    @block_forks()
    def detect(
        self, images: Sequence[np.ndarray], config: PostprocessConfig, min_score: float, required_score: float | None
    ) -> list[Detections]:
        batch = np.stack(images, dtype=np.float32)
        outputs = self._session.run(batch)
        if not np.isfinite(outputs[0].sum() + outputs[1].sum()):
            raise RunError("the exported model gives non-finite outputs.")
        if self.has_fixed_nms:
            return self._split_batch(outputs, config, min_score, required_score)

        def postprocess(config: PostprocessConfig) -> list[Detections]:
            input_size = (batch.shape[1], batch.shape[2])
            return [
                postprocess_dense_outputs(boxes, scores, self._spec, input_size, config, min_score, required_score)
                for boxes, scores in zip(*outputs, strict=True)
            ]

        return postprocess_completely(postprocess, self._spec, config, min_score, required_score)

    def _split_batch(
        self, outputs: Sequence[np.ndarray], config: PostprocessConfig, min_score: float, required_score: float | None
    ) -> list[Detections]:
        boxes, scores, labels = outputs[:3]
        cutoff_scores = scores[:, -1]  # 0 unless the file's limit on detections was reached
        if len(outputs) > 3:  # the candidates' scores, which files before format version 4 do not name
            scores_by_level = outputs[3].reshape(len(scores), len(self._spec.architecture.levels), -1)
            cutoff_scores = np.maximum(cutoff_scores, scores_by_level.min(2).max(1))
        limit = scores.shape[1]
        needs_more_detections = required_score is None and config.max_detections > limit
        if needs_more_detections and (cutoff_scores > min_score).any() and not self._has_warned:
            log_warning(f"the exported file keeps {limit} detections in an image or tile, which may be too few here.")
            self._has_warned = True
        is_truncated = cutoff_scores > (1 if required_score is None else required_score)
        padded_detections = map(Detections, boxes, scores, labels.astype(np.int64), is_truncated.tolist())
        return [detections[detections.scores > min_score] for detections in padded_detections]
