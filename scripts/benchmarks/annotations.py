"""Benchmarks of reading annotations, evaluating detections, and starting the command."""

import contextlib
import gc
import io
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from retina.data.annotations.discovery import read_dataset
from retina.data.inventory import scan_directory
from retina.evaluation.metrics import SUMMARY_METRICS
from retina.workflows.evaluate import evaluate
from scripts.benchmarks.harness import (
    Workload,
    check_result,
    print_row,
    print_speedup,
    read_memory_mb,
    time_interleaved,
)

_BOXES_PER_IMAGE = 860_000 / 118_000  # as in COCO
_CLASS_COUNT = 80
_POLYGON_COORDINATE_COUNT = 56


def _write_annotations(path: Path, image_count: int, with_polygons: bool) -> np.ndarray:
    """Writes a random COCO file, and returns its rows of image id, category id, x, y, width, height."""
    rng = np.random.default_rng(0)
    box_count = round(image_count * _BOXES_PER_IMAGE)
    ids = rng.integers(1, [image_count + 1, _CLASS_COUNT + 1], (box_count, 2))
    rows = np.column_stack([ids, rng.uniform(0, 280, (box_count, 2)), 4 + 190 * rng.random((box_count, 2)) ** 2])
    rows = rows.round(2)
    coordinates = rng.uniform(0, 480, (99, _POLYGON_COORDINATE_COUNT if with_polygons else 0)).round(2)
    polygons = [json.dumps([polygon], separators=(",", ":")) for polygon in coordinates.tolist()]
    header = {
        "info": {},
        "images": [
            {"id": image_id, "file_name": f"{image_id:012}.jpg", "width": 640, "height": 480}
            for image_id in range(1, image_count + 1)
        ],
        "categories": [{"id": class_id, "name": f"class {class_id}"} for class_id in range(1, _CLASS_COUNT + 1)],
    }
    with path.open("w") as file:
        file.write(json.dumps(header)[:-1] + ', "annotations": [')
        for annotation_id, (image_id, category_id, *box) in enumerate(map(np.ndarray.tolist, rows), 1):
            if annotation_id > 1:
                file.write(",")
            file.write(
                f'{{"segmentation":{polygons[annotation_id % len(polygons)]},"area":{box[2] * box[3]:.2f},"iscrowd":0,'
                f'"image_id":{image_id:.0f},"bbox":{box},"category_id":{category_id:.0f},"id":{annotation_id}}}'
            )
        file.write("]}")
        file.flush()
        os.fsync(file.fileno())  # so that the write-back does not overlap the timing
    return rows


def _create_read_workload(path: Path, library: str) -> Workload:
    def read_annotations() -> tuple[int, float]:
        """Returns the box count, and the resident megabytes that the result occupies."""
        initial_mb = read_memory_mb("VmRSS")
        if library == "retina":
            dataset = read_dataset(path)
            gc.collect()
            return len(dataset.boxes), read_memory_mb("VmRSS") - initial_mb
        with contextlib.redirect_stdout(io.StringIO()):
            reference = COCO(path)
        return len(reference.anns), read_memory_mb("VmRSS") - initial_mb

    return read_annotations


def benchmark_reading(directory: Path, round_count: int) -> None:
    path = directory / "coco.json"
    _write_annotations(path, 118_000, with_polygons=True)
    setups = {library: partial(_create_read_workload, path, library) for library in ("retina", "pycocotools")}
    timings = time_interleaved(setups, max(round_count // 2, 1), warmup_count=0)
    check_result(all(timing.result[0] == 860_000 for timing in timings.values()), "the box count")
    print_speedup(f"Reading 118,000 images and 860,000 boxes, {path.stat().st_size >> 20} MB", timings, *setups)
    cells = [f"{library} {timing.result[1]:.0f} MB, {timing.peak_mb:.0f} MB" for library, timing in timings.items()]
    print_row("Memory afterwards, and at the peak", *cells, "")


def benchmark_tenfold_reading(directory: Path, round_count: int) -> None:
    path = directory / "coco.json"
    _write_annotations(path, 1_180_000, with_polygons=True)
    timing = time_interleaved({"retina": partial(_create_read_workload, path, "retina")}, 1, warmup_count=0)["retina"]
    check_result(timing.result[0] == 8_600_000, "the box count")
    print_row(
        "Reading ten times that", f"{timing.seconds:.1f} s; {timing.result[1]:.0f} MB, {timing.peak_mb:.0f} MB", "", ""
    )


def _create_scan_workload(directory: Path) -> Workload:
    return lambda: len(scan_directory(directory).files)


def benchmark_scan(directory: Path, round_count: int) -> None:
    root = directory / "scanned"
    for directory_index in range(200):
        subdirectory = root / str(directory_index)
        subdirectory.mkdir(parents=True)
        for file_index in range(500):
            (subdirectory / f"{file_index}.jpg").touch()
    timing = time_interleaved({"retina": partial(_create_scan_workload, root)}, round_count)["retina"]
    check_result(timing.result == 100_000, "the file count")
    print_row("Scanning 100,000 files", f"{1000 * timing.seconds:.0f} ms", "", "")


def _create_evaluation_workload(annotation_path: Path, detection_path: Path, library: str) -> Workload:
    def compute_metrics() -> list[float]:
        if library == "retina":
            metrics = evaluate(data=annotation_path, predictions=detection_path).metrics
            return [metrics[name] for name in SUMMARY_METRICS]
        with contextlib.redirect_stdout(io.StringIO()):
            ground_truth = COCO(annotation_path)
            evaluator = COCOeval(ground_truth, ground_truth.loadRes(str(detection_path)), "bbox")
            evaluator.evaluate()
            evaluator.accumulate()
            evaluator.summarize()
        return list(evaluator.stats)

    return compute_metrics


def write_evaluation_set(directory: Path) -> tuple[Path, Path]:
    """Writes as many annotations and detections as COCO's validation split has, and returns their paths."""
    annotation_path = directory / "val.json"
    detection_path = directory / "detections.json"
    ground_truth = _write_annotations(annotation_path, 5000, with_polygons=False)
    rng = np.random.default_rng(1)
    detections = []
    for image_id in range(1, 5001):
        image_rows = ground_truth[ground_truth[:, 0] == image_id]
        rows = rng.choice(image_rows if len(image_rows) else ground_truth[:50], 100)
        is_correct_class = rng.random(100) < 0.7
        category_ids = np.where(is_correct_class, rows[:, 1], rng.integers(1, _CLASS_COUNT + 1, 100)).astype(int)
        boxes = (rows[:, 2:] + rng.normal(0, 0.15, (100, 4)) * np.tile(rows[:, 4:], 2)).round(2)
        scores = rng.random(100).round(4)
        detections += [
            {"image_id": image_id, "category_id": category_id, "bbox": box, "score": score}
            for category_id, box, score in zip(category_ids.tolist(), boxes.tolist(), scores.tolist(), strict=True)
        ]
    detection_path.write_text(json.dumps(detections))
    return annotation_path, detection_path


def benchmark_evaluation(directory: Path, round_count: int) -> None:
    paths = write_evaluation_set(directory)
    setups = {library: partial(_create_evaluation_workload, *paths, library) for library in ("retina", "pycocotools")}
    timings = time_interleaved(setups, 1, warmup_count=0)
    check_result(
        np.allclose(timings["retina"].result, timings["pycocotools"].result, rtol=0, atol=1e-6), "the 12 metrics"
    )
    print_speedup("Evaluating 5,000 images x 100 detections, from files", timings, *setups)


def _create_command_workload(arguments: str, expected_status: int) -> Workload:
    command = [sys.executable, "-m", "retina", *arguments.split()]
    return lambda: check_result(subprocess.run(command, capture_output=True).returncode == expected_status, arguments)


def benchmark_startup(directory: Path, round_count: int) -> None:
    statuses = {"--help": 0, "train extends=paper-r50 train.epochs=-1": 2}
    setups = {arguments: partial(_create_command_workload, arguments, status) for arguments, status in statuses.items()}
    for arguments, timing in time_interleaved(setups, round_count).items():
        print_row(f"`retina {arguments}`", f"{1000 * timing.seconds:.0f} ms", "", "")
