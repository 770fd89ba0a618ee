"""The check of inference."""

import copy
import time

import numpy as np
import torch

from retina.data.media.images import read_image
from retina.diagnostics.trial_run import TrialRun
from retina.inference.backends.pytorch import TorchBackend
from retina.inference.detector import Detector
from retina.model.postprocess import Postprocessor
from retina.model.retinanet import RetinaNet
from retina.ops.resizing import resize_image
from retina.runtime.errors import RunError
from retina.structures.agreement import Tolerance, match_detections
from retina.structures.detections import Detections

_TOP_DETECTION_COUNT = 5  # compared in each image
# Half precision can reorder the similar scores of a barely trained model, and so change what NMS keeps.
_TOLERANCE = Tolerance(min_iou=0.7, max_score_difference=0.03, min_agreement=0.7)
_WARMUP_PASS_COUNT_BY_DEVICE = {"cpu": 1, "mps": 2, "cuda": 12}  # lets the CUDA graphs be captured and verified


def check_inference(run: TrialRun) -> str:
    """Compares a `Detector` on the device with the plain module and postprocessor. Returns what it measured."""
    plain_model = copy.deepcopy(run.train_step.get_ema_model()).cpu()
    images = [read_image(path).image for path in run.plan.data.val.paths.tolist()]
    detector = Detector(copy.deepcopy(plain_model), run.device)
    min_score = plain_model.spec.decoding.min_score
    for image in images * _WARMUP_PASS_COUNT_BY_DEVICE[run.device.type]:
        detector.predict(image, min_score)
    start_time = time.perf_counter()
    results = [detector.predict(image, min_score) for image in images]
    milliseconds = 1000 * (time.perf_counter() - start_time) / len(images)

    matches = [
        match_detections(_detect_plainly(plain_model, image), actual, _TOLERANCE)
        for image, actual in zip(images, results, strict=True)
    ]
    has_match = np.concatenate(matches)
    summary = f"{has_match.sum()} of the top {len(has_match)} detections match"
    if has_match.sum() < max(_TOLERANCE.min_agreement * len(has_match), 1):
        raise RunError(f"{summary} (required: {_TOLERANCE.min_agreement:.0%})")
    _check_fast_paths(detector)
    return f"{milliseconds:.1f} ms an image in {detector.precision}; {summary}"


def _check_fast_paths(detector: Detector) -> None:
    """A path that failed has been replaced by the plain computation, so the detections do not show it."""
    assert isinstance(detector.backend, TorchBackend)
    failures = [f"{path.description}: {path.failure}" for path in detector.backend.list_fast_paths() if path.failure]
    if failures:
        raise RunError("; ".join(failures))


@torch.no_grad()
def _detect_plainly(model: RetinaNet, image: np.ndarray) -> Detections:
    """The top detections in an (H, W, 3) uint8 `image`."""
    config = model.spec.decoding
    original_size = (image.shape[0], image.shape[1])
    input_size = model.spec.preprocessing.resize.compute_size(original_size)
    batch = model.normalize_and_pad(resize_image(image, input_size)[None])
    anchors = model.get_anchors((batch.shape[2], batch.shape[3]))
    padded = Postprocessor(config, model.box_coder)(model(batch), anchors, torch.tensor([input_size]), config.min_score)
    boxes = padded.boxes[0].numpy() * np.tile(np.divide(original_size, input_size)[::-1], 2)
    detections = Detections(boxes, padded.scores[0].numpy(), padded.labels[0].numpy())
    return detections[detections.scores > 0][:_TOP_DETECTION_COUNT]
