"""Benchmarks of exported models, tiled prediction, video and the evaluation report."""

import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

import retina
from retina.data.media.video_writer import open_video_writer
from retina.runtime.files import create_directory
from scripts.benchmarks.annotations import write_evaluation_set
from scripts.benchmarks.default_recipe import train_briefly
from scripts.benchmarks.harness import (
    Timing,
    Workload,
    WorkloadFactory,
    check_result,
    print_row,
    print_speedup,
    time_interleaved,
)
from scripts.benchmarks.inference import (
    prepare_predict_command,
    prepare_retina_prediction,
    prepare_torchvision_prediction,
)
from scripts.benchmarks.inputs import write_models, write_photo
from scripts.peer import compute_match_fraction

_FRAME_RATE = 25
_SHORT_CLIP_FRAMES = 10
_LONG_CLIP_FRAMES = 210
_DETECTION_ONLY_FRAMES = 20
_REPORT_IMAGE_COUNT = 5000


def benchmark_exported_models(directory: Path, round_count: int) -> None:
    """Times ONNX Runtime in fp32 and OpenVINO in int8 against torchvision."""
    image_path = write_photo(directory / "photo.jpg", 1066, 800)
    model_path = write_models(image_path, 1000)
    calibration_path = _write_calibration_set(directory / "calibration", retina.load(model_path).classes[0])
    exported_paths = {
        "ONNX": retina.export(model_path, directory / "model.onnx").path,
        "int8": retina.export(model_path, directory / "int8.xml", int8=True, data=calibration_path).path,
    }
    setups: dict[str, WorkloadFactory] = {
        name: partial(prepare_retina_prediction, path, [image_path], "cpu") for name, path in exported_paths.items()
    }
    setups["torchvision"] = partial(prepare_torchvision_prediction, model_path, [image_path], "cpu")
    timings = time_interleaved(setups, round_count)
    expected = timings["torchvision"].result[0]
    check_result(compute_match_fraction(expected, timings["ONNX"].result[0]) > 0.98, "ONNX")
    check_result(compute_match_fraction(expected[:50], timings["int8"].result[0], 16, 0.1) > 0.7, "int8")
    for name in exported_paths:
        print_speedup("An exported file to detections, 800x1066", timings, name, "torchvision")


def benchmark_exported_startup(directory: Path, round_count: int) -> None:
    """Times a new process that predicts one photo with an exported `nano` model, until it exits."""
    model_path = train_briefly(directory, "nano")
    image_path = write_photo(directory / "photo.jpg", 1066, 800)
    for suffix in (".onnx", ".xml"):
        path = retina.export(model_path, directory / f"nano{suffix}").path
        script = f"import retina; retina.load({str(path)!r}).predict({str(image_path)!r})"
        predict_arguments = ["predict", str(path), str(image_path), "--out", f"{path}-out"]
        setups: dict[str, WorkloadFactory] = {
            "`retina predict`": partial(_prepare_process, "-m", "retina", *predict_arguments),
            "`retina.load` and `predict`": partial(_prepare_process, "-c", script),
        }
        for name, timing in time_interleaved(setups, round_count, warmup_count=1).items():
            print_row(f"{name}, one photo, nano{suffix}", f"{timing.seconds:.2f} s", "", "")


def _prepare_process(*arguments: str) -> Workload:
    return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True).returncode


def benchmark_tiled_prediction(directory: Path, round_count: int) -> None:
    """Measures the time and the peak memory of one command on an image of 20,000 x 20,000 pixels."""
    model_path = train_briefly(directory, "default")
    patch = np.asarray(Image.open(write_photo(directory / "patch.jpg", 2000, 2000)))
    image_path = directory / "huge.jpg"
    cv2.imwrite(str(image_path), np.tile(cv2.cvtColor(patch, cv2.COLOR_RGB2BGR), (10, 10, 1)))
    timing = _time_once(partial(prepare_predict_command, model_path, image_path, "--tile", "1280", "--size", "640"))
    print_row(
        "`retina predict --tile 1280 --size 640`, 20,000 px", f"{timing.seconds:.0f} s, {timing.result:.0f} MB", "", ""
    )


def benchmark_video_prediction(directory: Path, round_count: int) -> None:
    """Measures the time per frame as the difference between two clips, which cancels the startup time."""
    model_path = train_briefly(directory, "default")
    image = np.asarray(Image.open(write_photo(directory / "frame.jpg", 1920, 1080)))
    short_clip_path = _write_clip(directory, image, _SHORT_CLIP_FRAMES)
    long_clip_path = _write_clip(directory, image, _LONG_CLIP_FRAMES)
    short_clip = _time_once(partial(prepare_predict_command, model_path, short_clip_path))
    long_clip = _time_once(partial(prepare_predict_command, model_path, long_clip_path))
    detection_only = _time_once(partial(prepare_retina_prediction, model_path, [image] * _DETECTION_ONLY_FRAMES, "cpu"))
    frame_ms = 1000 * (long_clip.seconds - short_clip.seconds) / (_LONG_CLIP_FRAMES - _SHORT_CLIP_FRAMES)
    detection_ms = 1000 * detection_only.seconds / _DETECTION_ONLY_FRAMES
    print_row(
        "`retina predict`, 1080p video: per frame", f"{frame_ms:.0f} ms", f"detection only {detection_ms:.0f} ms", ""
    )
    print_row(
        "Its peak memory",
        f"{_LONG_CLIP_FRAMES} frames {long_clip.result:.0f} MB",
        f"{_SHORT_CLIP_FRAMES} frames {short_clip.result:.0f} MB",
        "",
    )


def benchmark_report(directory: Path, round_count: int) -> None:
    """Times `eval` with and without a report, and `compare`, at the size of COCO's validation split."""
    directory = create_directory(directory / "report")  # other benchmarks time the same annotations with no images
    annotation_path, detection_path = write_evaluation_set(directory)
    image_bytes = write_photo(directory / "photo.jpg", 640, 480).read_bytes()
    for image_id in range(1, _REPORT_IMAGE_COUNT + 1):
        (directory / f"{image_id:012}.jpg").write_bytes(image_bytes)
    with_report = _time_once(partial(_prepare_evaluation, annotation_path, detection_path, report=True))
    without_report = _time_once(partial(_prepare_evaluation, annotation_path, detection_path, report=False))
    print_row(
        "`eval --predictions`, 5,000 images x 100 detections, with a report",
        f"{with_report.seconds:.1f} s; a page of {with_report.result:.1f} MB",
        f"without {without_report.seconds:.1f} s",
        "",
    )
    start_time = time.perf_counter()
    comparison = retina.compare(detection_path, detection_path, data=annotation_path)
    seconds = time.perf_counter() - start_time
    check_result(comparison.overall["difference"] == 0, "compare")
    print_row("`compare` of two such files", f"{seconds:.1f} s", "", "")


def _time_once(setup: WorkloadFactory) -> Timing:
    return time_interleaved({"retina": setup}, 1, warmup_count=0)["retina"]


def _write_calibration_set(directory: Path, class_name: str) -> Path:
    """Writes two images and a COCO file with no boxes, and returns the path of that file."""
    create_directory(directory)
    images = [
        {"id": seed, "file_name": write_photo(directory / f"{seed}.jpg", 1066, 800, seed).name} for seed in (1, 2)
    ]
    path = directory / "calibration.json"
    path.write_text(json.dumps({"images": images, "categories": [{"id": 0, "name": class_name}], "annotations": []}))
    return path


def _write_clip(directory: Path, image: np.ndarray, frame_count: int) -> Path:
    """Writes a video in which `image` scrolls horizontally."""
    path = directory / f"clip{frame_count}.mp4"
    with open_video_writer(path, _FRAME_RATE, (image.shape[0], image.shape[1])) as write_frame:
        for frame_index in range(frame_count):
            write_frame(np.roll(image, 4 * frame_index, axis=1), frame_index / _FRAME_RATE)
    return path


def _prepare_evaluation(annotation_path: Path, detection_path: Path, report: bool) -> Workload:
    def run_evaluation() -> float:
        """Returns the size of the report in MB."""
        with tempfile.TemporaryDirectory() as output_directory:
            result = retina.evaluate(
                predictions=detection_path, data=annotation_path, out=output_directory, report=report
            )
            return result.report.stat().st_size / 1e6 if result.report else 0

    return run_evaluation
