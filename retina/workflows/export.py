"""`retina export`."""

import copy
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from retina.evaluation.inputs import select_evaluation_images
from retina.evaluation.provenance import Provenance
from retina.exporting.calibration import FULL_SCOPE, REDUCED_SCOPE, sample_calibration_inputs
from retina.exporting.onnx_graph import write_onnx
from retina.exporting.onnx_quantization import write_int8_onnx
from retina.exporting.openvino_model import write_int8_openvino, write_openvino
from retina.exporting.settings import Shape, adapt_spec, resolve_export_settings
from retina.exporting.sidecar import build_sidecar, get_sidecar_path
from retina.exporting.verification import TOP_DETECTION_COUNT, ExportVerifier, VerificationResult, check_fp16_range
from retina.inference.backends.exported import EXTRA_BY_SUFFIX
from retina.inference.backends.fixed_shape import FixedShapeBackend
from retina.inference.backends.optional import import_optional
from retina.inference.detector import Detector
from retina.inference.loading import load, load_trainable_model
from retina.model.metadata import ExportSettings
from retina.model.retinanet import RetinaNet
from retina.runtime.console import log_info, log_warning
from retina.runtime.errors import InputError, RunError
from retina.runtime.files import PathLike
from retina.runtime.output_writer import open_output_file
from retina.structures.agreement import Tolerance

DEFAULT_MAX_DROP = 0.002
DEFAULT_MAX_INT8_DROP = 0.01
_MODULES_BY_EXTRA = {"onnx": ("onnxscript", "onnxruntime"), "openvino": ("onnxscript", "openvino")}


@dataclass(frozen=True)
class ExportResult:
    path: Path
    check: VerificationResult
    failures: dict[str, str]  # the reason for each unreadable image
    provenance: Provenance | None  # of the AP in `check`; None without `data`
    paths: tuple[Path, ...]  # `path`, and the files that belong beside it


def export(
    model: PathLike,
    out: PathLike,
    *,
    shape: Shape | None = None,
    nms: bool = True,
    fp16: bool = False,
    int8: bool = False,
    data: PathLike | None = None,
    images: PathLike | None = None,
    split: str | None = None,
    max_drop: float | None = None,
    overwrite: bool = False,
) -> ExportResult:
    """Exports a model with its postprocessing, and writes the file only if it passes verification.

    Args:
        model: A model file.
        out: FILE.onnx for ONNX, or FILE.xml for OpenVINO, which also writes FILE.bin. A JSON file with the
            classes and the preprocessing is written beside it.
        shape: A fixed input of one image, as "WxH" or (width, height). By default the batch and image sizes are free.
        nms: Whether the graph includes NMS. Otherwise it returns the box and the scores of every anchor.
        fp16: Whether the network is in fp16. Its input, box decoding and outputs stay in fp32.
        int8: Whether to quantize, calibrated on the train split of `data`, or on its images if it has no such split.
        data: Annotations on which both APs are measured, without the images that the model was trained on.
        images: The image directory, if it is not found from `data`.
        split: The split for that AP: "train", "val" or "test". The default is "val", then "test".
        max_drop: The AP that may be lost. The default, 0.002 or 0.01 for int8, applies only to a significant loss.
        overwrite: Whether the user's files at `out` may be replaced.

    Raises:
        RunError: The verification failed.
    """
    output_path = Path(out)
    settings = resolve_export_settings(shape, nms, fp16, int8)
    extra = _check_arguments(output_path, int8, data, split, max_drop)
    drop_limit = max_drop
    if drop_limit is None:
        drop_limit = DEFAULT_MAX_INT8_DROP if int8 else DEFAULT_MAX_DROP
    weights_paths = [output_path.with_suffix(".bin")] if extra == "openvino" else []
    sidecar_path = get_sidecar_path(output_path)
    sibling_names = [path.name for path in (*weights_paths, sidecar_path)]

    with (
        open_output_file(output_path, "export", overwrite=overwrite, sibling_names=sibling_names) as writer,
        tempfile.TemporaryDirectory(prefix="export", dir=writer.metadata_directory) as draft_directory,
    ):
        native_model = load_trainable_model(model)
        selection = None
        if data is not None:
            selection = select_evaluation_images(data, images, split, [(model, native_model.spec)])
        if fp16:
            check_fp16_range(native_model)
        adapted_model = copy.copy(native_model)  # shares the weights
        adapted_model.spec = adapt_spec(native_model.spec, settings)
        original = _create_original(native_model, adapted_model, settings)
        verifier = ExportVerifier(original, None if selection is None else selection.dataset, settings.precision)
        if max_drop is not None and not verifier.measures_ap:
            raise InputError(f"--max-drop needs ground truth, but the evaluated images of {data} have no boxes.")

        log_info("Building the graph.")
        onnx_path = Path(draft_directory, "graph.onnx")
        write_onnx(adapted_model, onnx_path, settings)
        draft_path = Path(draft_directory, f"model{output_path.suffix.lower()}")
        if int8 and selection is not None:
            log_info("Calibrating.")
            calibration_dataset = selection.splits.get("train", selection.split_dataset)
            inputs = sample_calibration_inputs(original, calibration_dataset, settings.input_size)
            result = _quantize(onnx_path, draft_path, inputs, verifier, drop_limit)
        else:
            if extra == "openvino":
                write_openvino(onnx_path, draft_path, fp16)
            else:
                onnx_path.replace(draft_path)
            result = verifier.verify(load(draft_path, "cpu"))
        if settings.input_size is not None and verifier.measures_ap:
            result = replace(result, native_ap=verifier.measure_ap(Detector(native_model, "cpu", "fp32")))
        _check_result(output_path, result, verifier.tolerance, drop_limit, is_limit_explicit=max_drop is not None)

        writer.write_json(sidecar_path.name, build_sidecar(adapted_model.spec, settings), indent=2)
        for final_path in (*weights_paths, output_path):
            with writer.create_path(final_path.name) as path:
                draft_path.with_suffix(path.suffix.lower()).replace(path)
    provenance = None if selection is None else selection.provenance
    return ExportResult(output_path, result, verifier.failures, provenance, (output_path, *weights_paths, sidecar_path))


def _create_original(native_model: RetinaNet, adapted_model: RetinaNet, settings: ExportSettings) -> Detector:
    """The detector that the file must match. It receives the same padded input as a file with a fixed shape."""
    if settings.input_size is None:
        return Detector(native_model, "cpu", "fp32")
    detector = Detector(adapted_model, "cpu", "fp32")
    mean = detector.spec.preprocessing.mean
    detector.backend = FixedShapeBackend(detector.backend, settings.input_size, mean, detector.resize)
    return detector


def _check_arguments(
    output_path: Path, int8: bool, data: PathLike | None, split: str | None, max_drop: float | None
) -> str:
    """Returns the name of the package extra for the format, whose libraries it has imported."""
    extra = EXTRA_BY_SUFFIX.get(output_path.suffix.lower())
    if extra is None:
        raise InputError(f"{output_path}: --out names the file to write: .onnx for ONNX, or .xml for OpenVINO.")
    if int8 and data is None:
        raise InputError("--int8 needs --data, with images to calibrate on.")
    if data is None and (max_drop is not None or split is not None):
        raise InputError("--max-drop and --split need --data, the annotations on which the AP is measured.")
    if max_drop is not None and not max_drop >= 0:
        raise InputError(f"--max-drop must be at least 0, not {max_drop}.")
    for module_name in _MODULES_BY_EXTRA[extra]:
        import_optional(module_name, extra)
    if int8 and extra == "openvino":
        import_optional("nncf", extra)
    return extra


def _quantize(
    onnx_path: Path,
    output_path: Path,
    calibration_inputs: list[np.ndarray],
    verifier: ExportVerifier,
    max_drop: float,
) -> VerificationResult:
    """Quantizes `FULL_SCOPE`, or `REDUCED_SCOPE` if that loses more than `max_drop`."""
    write_int8 = write_int8_onnx if output_path.suffix == ".onnx" else write_int8_openvino
    write_int8(onnx_path, output_path, calibration_inputs, FULL_SCOPE)
    result = verifier.verify(load(output_path, "cpu"))
    if result.drop <= max_drop:
        return result
    log_info(f"That loses {result.drop:.4f} AP. Trying again with the heads and the first stages in fp32.")
    write_int8(onnx_path, output_path, calibration_inputs, REDUCED_SCOPE)
    return verifier.verify(load(output_path, "cpu"))


def _check_result(
    output_path: Path, result: VerificationResult, tolerance: Tolerance, max_drop: float, is_limit_explicit: bool
) -> None:
    prefix = f"{output_path} was not written, because export verification failed"
    if not result.agrees:
        raise RunError(
            f"{prefix}: {result.agreement:.0%} of the top {TOP_DETECTION_COUNT} detections match "
            f"(required: {tolerance.min_agreement:.0%} at IoU {tolerance.min_iou})."
        )
    drop = result.drop
    if is_limit_explicit and result.native_ap is not None and result.exported_ap is not None:
        drop = result.native_ap - result.exported_ap  # includes the cost of the shape
    if drop <= max_drop:
        return
    if is_limit_explicit or result.is_significant:
        raise RunError(f"{prefix}: it loses {drop:.4f} AP, over {max_drop:g}. To accept that, raise --max-drop.")
    log_warning(
        f"the export loses {drop:.4f} AP, which is within the sampling variance of these images. "
        "Verify it on more images, or set --max-drop to enforce a limit."
    )
