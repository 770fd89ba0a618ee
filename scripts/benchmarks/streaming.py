"""The Python API and the `predict` command on one image and on 3,000, against the model alone.

`python -m scripts.benchmarks.streaming MODEL DIRECTORY` times your own model on copies of a directory's JPEG files.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

import retina
from retina.data.media.images import read_image
from retina.inference.loading import load
from scripts.benchmarks.harness import check_result, print_row

_IMAGE_COUNT = 3000
_CHUNK_SIZE = 250  # the interfaces take turns after this many images, so that all see the same machine
_SINGLE_IMAGE_ROUNDS = 15
_MODEL_ALONE = "The model alone, on preprocessed images"

# Maps a directory and its files to the timed function, which returns the number of detections.
Interface = Callable[[Path, Sequence[Path]], Callable[[], int]]


def benchmark_streaming(directory: Path, round_count: int) -> None:
    from scripts.benchmarks.default_recipe import train_briefly
    from scripts.benchmarks.inputs import write_photo

    model_path = train_briefly(directory, "nano")
    photo_paths = [write_photo(directory / "streaming" / f"{seed}.jpg", 640, 480, seed) for seed in range(10)]
    threshold = float(load(model_path).predict(photo_paths[0], 0.001).scores[10])  # about 10 boxes in each image
    time_interfaces(model_path, photo_paths, _IMAGE_COUNT, threshold)


def time_interfaces(model_path: Path, photo_paths: Sequence[Path], image_count: int, threshold: float | None) -> None:
    """Prints each interface's time for one image, its time per image for `image_count`, and the ratio to the model."""
    detector = load(model_path)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        interfaces = _build_interfaces(detector, model_path, threshold, directory)
        single_seconds = _time_rounds(interfaces, directory / "single", photo_paths[:1], _SINGLE_IMAGE_ROUNDS)
        chunk_paths = list(islice(cycle(photo_paths), _CHUNK_SIZE))
        chunk_seconds = _time_rounds(interfaces, directory / "chunk", chunk_paths, image_count // _CHUNK_SIZE)
    for name, seconds in chunk_seconds.items():
        print_row(
            name,
            f"1 image {1000 * statistics.median(single_seconds[name]):.1f} ms",
            f"{image_count:,} images {1000 * sum(seconds) / image_count:.1f} ms each",
            f"{sum(seconds) / sum(chunk_seconds[_MODEL_ALONE]):.2f}x the model",
        )
    _time_result_methods(detector.predict(list(photo_paths), threshold), image_count)


def _build_interfaces(
    detector: retina.Detector, model_path: Path, threshold: float | None, output_directory: Path
) -> dict[str, Interface]:
    def count_detections(results: Iterable[retina.Detections]) -> int:
        return sum(map(len, results))

    def prepare_model(_: Path, paths: Sequence[Path]) -> Callable[[], int]:
        images = [detector.preprocess(path) for path in paths]
        batches = [images[start : start + detector.batch_size] for start in range(0, len(images), detector.batch_size)]
        return lambda: sum(count_detections(detector.detect(batch, threshold)) for batch in batches)

    def prepare_bytes(_: Path, paths: Sequence[Path]) -> Callable[[], int]:
        contents = [path.read_bytes() for path in paths]
        return lambda: count_detections(detector.predict(content, threshold) for content in contents)

    def prepare_tensors(_: Path, paths: Sequence[Path]) -> Callable[[], int]:
        tensors = [torch.tensor(read_image(path).image).permute(2, 0, 1).contiguous() for path in paths]
        return lambda: count_detections(detector.predict(tensor, threshold) for tensor in tensors)

    def prepare_stream(directory: Path, _: Sequence[Path]) -> Callable[[], int]:
        return lambda: count_detections(detector.stream(directory, threshold))

    def prepare_command(directory: Path, _: Sequence[Path]) -> Callable[[], int]:
        out = tempfile.mkdtemp(dir=output_directory)
        return lambda: retina.predict(model_path, directory, out=out, threshold=threshold).detections

    return {
        _MODEL_ALONE: prepare_model,
        "`stream` on a directory": prepare_stream,
        "`predict` on the bytes of each file": prepare_bytes,
        "`predict` on a uint8 tensor of each image": prepare_tensors,
        "`retina.predict` with annotated images, and loading the model": prepare_command,
    }


def _time_rounds(
    interfaces: Mapping[str, Interface], directory: Path, photo_paths: Sequence[Path], round_count: int
) -> dict[str, list[float]]:
    directory.mkdir()
    paths = [directory / f"{index:04}.jpg" for index in range(len(photo_paths))]
    for path, photo_path in zip(paths, photo_paths, strict=True):
        os.symlink(photo_path.absolute(), path)
    seconds_by_name: dict[str, list[float]] = {name: [] for name in interfaces}
    for _ in range(round_count):
        for name, prepare_workload in interfaces.items():
            run_workload = prepare_workload(directory, paths)
            start_time = time.perf_counter()
            detection_count = run_workload()
            seconds_by_name[name].append(time.perf_counter() - start_time)
            check_result(detection_count or len(paths) == 1, f"{name} has no detections")
    return seconds_by_name


def _time_result_methods(results: Sequence[retina.Detections], image_count: int) -> None:
    """Times the methods as inside a loop over `stream`, where the decoded image is in memory."""
    results = [replace(detections, image_loader=partial(np.asarray, detections.image)) for detections in results]
    methods: dict[str, Callable[[retina.Detections], Any]] = {
        "draw_boxes": retina.Detections.draw_boxes,
        "crop_boxes": retina.Detections.crop_boxes,
        "count_by_class": retina.Detections.count_by_class,
        "to_records": retina.Detections.to_records,
    }
    if find_spec("supervision"):
        methods["to_supervision"] = retina.Detections.to_supervision
    box_count = np.mean(list(map(len, results)))
    for name, method in methods.items():
        method(results[-1])  # imports
        single_seconds = _time_method(method, results[:1])
        seconds = _time_method(method, islice(cycle(results), image_count))
        print_row(
            f"`{name}`, with {box_count:.0f} boxes in an image",
            f"1 image {1000 * single_seconds:.2f} ms",
            f"{image_count:,} images {1000 * seconds / image_count:.2f} ms each",
            "",
        )


def _time_method(method: Callable[[retina.Detections], Any], results: Iterable[retina.Detections]) -> float:
    start_time = time.perf_counter()
    for detections in results:
        method(detections)
    return time.perf_counter() - start_time


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--images", type=int, default=_IMAGE_COUNT, help=f"a multiple of {_CHUNK_SIZE}")
    arguments = parser.parse_args()
    time_interfaces(arguments.model, sorted(arguments.directory.glob("*.jpg"))[:_CHUNK_SIZE], arguments.images, None)
