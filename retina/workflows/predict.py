"""`retina predict`."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from retina.data.media.sources import SourceList, find_sources, summarize_skipped
from retina.data.media.statistics import describe_band_usage
from retina.data.media.streams import check_frame_stride
from retina.inference.detector import Detector
from retina.inference.job_runner import JobRunner, PredictResult, open_job
from retina.inference.loading import load
from retina.inference.selection import Controls
from retina.inference.writers.job import JobProgress
from retina.inference.writers.output_selection import OutputSelection
from retina.inference.writers.outputs import JobOutputs
from retina.runtime.console import log_info, log_warning
from retina.runtime.distributed import join_process_group
from retina.runtime.files import PathLike
from retina.runtime.manifest import hash_file
from retina.runtime.output_writer import OutputWriter


def predict(
    model: PathLike,
    *sources: PathLike,
    out: PathLike,
    threshold: float | Mapping[str, float] | None = None,
    classes: Sequence[str] | None = None,
    nms_iou: float | None = None,
    agnostic_nms: bool | None = None,
    max_detections: int | None = None,
    frame_stride: int = 1,
    pictures: bool = True,
    captions: bool = True,
    csv: bool = False,
    yolo: bool = False,
    cvat: bool = False,
    label_studio: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    precision: str = "auto",
    size: int | None = None,
    batch_size: int | None = None,
    tile: int | None = None,
) -> PredictResult:
    """Detects objects in images and videos, and writes `predictions.json` and `counts.csv`.

    Args:
        model: A model file or an exported file.
        sources: Images, videos, directories of either, and glob patterns.
        out: The output directory.
        threshold: As for `Detector.predict`, like `classes`, `nms_iou`, `agnostic_nms` and `max_detections`.
        frame_stride: Only the frames whose index is a multiple of this are used.
        pictures: Whether to write annotated images and videos.
        captions: Whether those show class names and scores.
        csv: Whether to write `predictions.csv`.
        yolo: Whether to write pre-labels as a YOLO dataset.
        cvat: Whether to write pre-labels for CVAT.
        label_studio: Whether to write pre-labels for Label Studio.
        resume: Whether to continue the job in `out`, if there is one.
        overwrite: Whether modified outputs and other files at the output paths may be replaced.
        device: As for `load`, like `precision`, `size`, `batch_size` and `tile`.

    Raises:
        RunError: A signal or a failed write stopped the job. The outputs hold the finished images.
    """
    check_frame_stride(frame_stride)
    source_list = find_sources(sources)
    selection = OutputSelection(pictures, captions, csv, yolo, cvat, label_studio).resolve(Path(out), source_list)
    detector = load(model, device=device, precision=precision, size=size, batch_size=batch_size, tile=tile)
    selector = detector.create_selector(Controls(threshold, classes, nms_iou, agnostic_nms, max_detections))

    def open_outputs() -> tuple[OutputWriter, JobProgress]:
        settings = {
            "model": _hash_model(model),
            "threshold": selector.thresholds if isinstance(threshold, Mapping) else threshold and float(threshold),
            "controls": selector.describe_controls(),
            "frame_stride": frame_stride,
            "precision": detector.precision,
            "size": detector.resize.size,
            "tile": detector.resize.tile,
            **asdict(selection),
        }
        opened_job = open_job(Path(out), selection, settings, source_list.sources, resume, overwrite)
        writer_and_progress = exit_stack.enter_context(opened_job)
        _log_inputs(detector, source_list)
        return writer_and_progress

    with join_process_group(detector.torch_device) as context, ExitStack() as exit_stack:
        writer, progress = context.run_on_main_process(open_outputs)
        outputs = JobOutputs(writer, selection, source_list, detector.spec, detector.resize.tile)
        return JobRunner(detector, selector, frame_stride, outputs, progress, context).run(source_list.skipped)


def _log_inputs(detector: Detector, source_list: SourceList) -> None:
    image_paths = [source.path for source in source_list.sources if not source.is_video]
    video_count = len(source_list.sources) - len(image_paths)
    skipped_note = f" Skipped: {summarize_skipped(source_list.skipped)}." if source_list.skipped else ""
    log_info(f"Image files: {len(image_paths)}. Videos: {video_count}.{skipped_note}")
    for message in describe_band_usage(image_paths):
        log_warning(message)
    if detector.resize.tile:
        log_info(f"Each tile of {detector.resize.tile} px is resized to {detector.resize.size} px.")


def _hash_model(model: PathLike) -> str:
    """Identifies the model by its content, wherever it is stored. A name such as `torchvision:v1` stands for itself."""
    paths = [Path(model)]
    if paths[0].suffix.lower() == ".xml":  # OpenVINO keeps the weights in a second file
        paths.append(paths[0].with_suffix(".bin"))
    return "+".join(f"sha256:{hash_file(path)[:16]}" for path in paths if path.is_file()) or os.fspath(model)
