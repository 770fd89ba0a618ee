"""The time from a file to its detections."""

import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

import retina
from retina.inference.backends.openvino import COMPILE_CONFIG
from retina.inference.backends.optional import import_optional
from retina.runtime.devices import cpu_has_bf16
from retina.structures.detections import Detections
from scripts.benchmarks.harness import (
    Timing,
    Workload,
    WorkloadFactory,
    check_result,
    print_row,
    print_speedup,
    read_memory_mb,
    time_interleaved,
)
from scripts.benchmarks.inputs import load_peer, write_models, write_photo
from scripts.peer import compute_match_fraction, to_detections, to_torchvision_input

_THRESHOLD = 0.05  # torchvision's; a low threshold leaves the most work
_RUNTIME_NAMES = ("OpenVINO", "ONNX Runtime")
_SAMPLED_ANCHORS = slice(None, None, 997)  # of the logits that are compared


def prepare_retina_prediction(
    model_path: Path,
    photos: list[Any],
    device: str,
    precision: str = "auto",
    size: int | None = None,
    is_capped: bool = False,
) -> Workload:
    """`is_capped` applies torchvision's limits on candidates and detections, which `predict` otherwise lifts."""
    detector = retina.load(model_path, device, precision, size)
    if is_capped:
        detector.apply_evaluation_limits(0)
    if len(photos) == 1:
        return lambda: [detector.predict(photos[0], _THRESHOLD)]
    return lambda: detector.predict(photos, _THRESHOLD)


def prepare_torchvision_prediction(
    model_path: Path, photos: list[Any], device: str, size: int | None = None
) -> Workload:
    peer = load_peer(model_path, device)
    if device == "cuda":
        peer.to(memory_format=torch.channels_last)
        torch.backends.cudnn.benchmark = True
    if size:
        peer.transform.min_size = (round(800 * size / 1333),)
        peer.transform.max_size = size

    @torch.inference_mode()
    def predict() -> list[Detections]:
        images = [np.asarray(Image.open(photo)) if isinstance(photo, Path) else photo for photo in photos]
        with torch.autocast(device, enabled=device == "cuda"):
            outputs = peer([to_torchvision_input(image, device) for image in images])
        return [to_detections(output) for output in outputs]

    return predict


def prepare_predict_command(model_path: Path, source: Path, *options: str) -> Workload:
    """The workload returns the command's peak memory in MB."""
    command = [sys.executable, "-m", "retina", "predict", str(model_path), str(source), "--out", f"{source}-out"]
    command += ["--device", "cpu", "--threshold", str(_THRESHOLD), *options]

    def run_command() -> float:
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        peak_mb = 0.0
        while process.poll() is None:
            peak_mb = max(peak_mb, read_memory_mb("VmHWM", process.pid))
            time.sleep(0.05)
        check_result(process.returncode == 0, "retina predict failed")
        return peak_mb

    return run_command


def benchmark_inference(directory: Path, round_count: int) -> None:
    title = "File to detections, 800x1066"
    photo_path = write_photo(directory / "photo.jpg", 1066, 800)
    model_path = write_models(photo_path, 1000)
    peer = _TorchvisionForwardPass(model_path)
    onnx_path = directory / "peer.onnx"
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        images = peer.model.transform([to_torchvision_input(np.asarray(Image.open(photo_path)))])[0].tensors
        expected_logits = peer(images)[0][0, _SAMPLED_ANCHORS].numpy()
        torch.onnx.export(peer, (images,), onnx_path, input_names=["images"], dynamo=False)
    setups: dict[str, WorkloadFactory] = {
        name: partial(_prepare_runtime, name, onnx_path, images.numpy()) for name in _RUNTIME_NAMES
    }
    if cpu_has_bf16():
        setups["retina bf16"] = partial(prepare_retina_prediction, model_path, [photo_path], "cpu", "bf16")
    timings = _compare_with_torchvision(title, model_path, [photo_path], round_count, extra_setups=setups)
    for name in _RUNTIME_NAMES:
        check_result(np.allclose(timings[name].result, expected_logits, atol=2e-3), name)
        print_speedup("The same, against the forward pass alone", timings, "retina", name)
    if cpu_has_bf16():
        check_result(_agree_in_half_precision(timings["retina"], timings["retina bf16"]), "bf16")
        print_speedup(title, timings, "retina bf16", "retina")


def benchmark_inference_variants(directory: Path, round_count: int) -> None:
    photo_path = write_photo(directory / "photo.jpg", 1066, 800)
    tall_paths = [write_photo(directory / f"tall{seed}.jpg", 700, 1500, seed) for seed in range(3)]
    crowded_model_path = write_models(photo_path, 30_000)
    _compare_crowded("Crowded: 30,000 candidates", crowded_model_path, photo_path, round_count)
    _compare_with_torchvision("v2, with GroupNorm", write_models(photo_path, 1000, "v2"), [photo_path], round_count)
    _compare_with_torchvision(
        "Three tall images at size 900", write_models(photo_path, 1000), tall_paths, round_count, 900
    )
    _compare_crowded("One crowded image at size 400", crowded_model_path, photo_path, round_count, 400)


def benchmark_photo_directory(directory: Path, round_count: int) -> None:
    small_count = 4
    large_count = 34
    photo_path = write_photo(directory / "camera.jpg", 4000, 3000)
    model_path = write_models(photo_path, 1000)
    setups: dict[str, WorkloadFactory] = {"model": partial(_prepare_detection, model_path, photo_path)}
    for name, count in (("small", small_count), ("large", large_count)):
        (directory / name).mkdir()
        for index in range(count):
            (directory / name / f"{index}.jpg").hardlink_to(photo_path)
        setups[name] = partial(prepare_predict_command, model_path, directory / name)
    timings = time_interleaved(setups, max(round_count // 2, 1), warmup_count=1)

    model_seconds = timings["model"].seconds
    photo_seconds = (timings["large"].seconds - timings["small"].seconds) / (large_count - small_count)
    title = "`retina predict`, 12-megapixel photos with visualizations"
    print_row(
        f"{title}: each further one",
        f"{1000 * photo_seconds:.0f} ms",
        f"model alone {1000 * model_seconds:.0f} ms",
        f"{photo_seconds / model_seconds:.2f} of it",
    )
    print_row(f"{title}: start-up", f"{timings['small'].seconds - small_count * photo_seconds:.1f} s", "", "")
    print_row(
        f"{title}: peak memory",
        f"{large_count} photos {timings['large'].result:.0f} MB",
        f"{small_count} photos {timings['small'].result:.0f} MB",
        "",
    )


def benchmark_gpu_inference(directory: Path, round_count: int, device: str) -> None:
    photo_path = write_photo(directory / "photo.jpg", 1066, 800)
    model_path = write_models(photo_path, 1000)
    image = np.array(Image.open(photo_path))
    # A round has many calls, since a GPU lowers its clock between rounds.
    batch_size, latency_calls, throughput_calls = (16, 20, 3) if device == "cuda" else (2, 1, 1)
    workloads = {
        f"Latency: {latency_calls} decoded images, one at a time": (1, latency_calls),
        f"Throughput: {throughput_calls} batches of {batch_size} decoded images": (batch_size, throughput_calls),
    }
    prepare_by_name: dict[str, Callable[..., Workload]] = {
        "retina": prepare_retina_prediction,
        "torchvision": prepare_torchvision_prediction,
    }
    setups: dict[str, WorkloadFactory] = {
        f"{title} {name}": partial(_prepare_repeated, partial(prepare, model_path, [image] * count, device), call_count)
        for title, (count, call_count) in workloads.items()
        for name, prepare in prepare_by_name.items()
    }
    all_timings = time_interleaved(setups, round_count, warmup_count=1)
    for title in workloads:
        timings = {name: all_timings[f"{title} {name}"] for name in prepare_by_name}
        check_result(_agree_in_half_precision(timings["torchvision"], timings["retina"]), title)
        print_speedup(f"{title}, {device}", timings, "retina", "torchvision")


def _prepare_repeated(setup: WorkloadFactory, call_count: int) -> Workload:
    run_workload = setup()
    return lambda: [run_workload() for _ in range(call_count)][-1]


class _TorchvisionForwardPass(nn.Module):
    """torchvision's model with no resizing, decoding or NMS."""

    def __init__(self, model_path: Path) -> None:
        super().__init__()
        self.model = load_peer(model_path)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.model.head(list(self.model.backbone(images).values())).values())


def _prepare_detection(model_path: Path, photo_path: Path) -> Workload:
    detector = retina.load(model_path, "cpu")
    images = [detector.preprocess(photo_path)]
    return lambda: len(detector.detect(images, _THRESHOLD)[0])


def _prepare_runtime(name: str, onnx_path: Path, images: np.ndarray) -> Workload:
    if name == "OpenVINO":
        compiled_model = import_optional("openvino", "openvino").Core().compile_model(onnx_path, "CPU", COMPILE_CONFIG)
        request = compiled_model.create_infer_request()
        return lambda: request.infer([images], share_outputs=True)[0][0, _SAMPLED_ANCHORS].copy()
    session = import_optional("onnxruntime", "onnx").InferenceSession(onnx_path, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {"images": images})[0][0, _SAMPLED_ANCHORS].copy()


def _compare_with_torchvision(
    title: str,
    model_path: Path,
    photos: list[Any],
    round_count: int,
    size: int | None = None,
    extra_setups: dict[str, WorkloadFactory] | None = None,
) -> dict[str, Timing]:
    setups: dict[str, WorkloadFactory] = {
        "retina": partial(prepare_retina_prediction, model_path, photos, "cpu", size=size),
        "torchvision": partial(prepare_torchvision_prediction, model_path, photos, "cpu", size),
    }
    timings = time_interleaved(setups | (extra_setups or {}), round_count)
    for expected, actual in zip(timings["torchvision"].result, timings["retina"].result, strict=True):
        # Two scores within rounding of each other may swap ranks at a limit.
        check_result(len(expected) and compute_match_fraction(expected, actual) > 0.98, title)
    print_speedup(title, timings, "retina", "torchvision")
    return timings


def _compare_crowded(title: str, model_path: Path, photo_path: Path, round_count: int, size: int | None = None) -> None:
    """By default retina returns thousands of detections here, so it is also timed with torchvision's 300."""
    name = "retina with torchvision's limits"
    capped_setup = partial(prepare_retina_prediction, model_path, [photo_path], "cpu", size=size, is_capped=True)
    timings = _compare_with_torchvision(title, model_path, [photo_path], round_count, size, {name: capped_setup})
    print_speedup("The same", timings, name, "torchvision")


def _agree_in_half_precision(expected: Timing, actual: Timing) -> bool:
    return compute_match_fraction(expected.result[0][:50], actual.result[0], 8, 0.05) > 0.7
