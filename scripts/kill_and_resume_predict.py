"""Kills one `predict` job many times with SIGKILL, and compares its resumed outputs with an unbroken job's (POSIX)."""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
import uuid
from multiprocessing.process import BaseProcess
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image

from retina.data.media.video_writer import open_video_writer
from retina.model.retinanet import RetinaNet
from retina.model.serialization import encode_model
from retina.runtime.launcher import STORE_VARIABLE
from retina.runtime.manifest import METADATA_DIRECTORY_NAME, hash_file
from retina.structures import model_spec
from retina.structures.image_sizes import ResizeSpec
from retina.workflows.predict import predict

_FRAME_RATE = 25
_THRESHOLD = 0.02  # a little above the prior, so that the untrained model has some detections
# The size of the job for each kill. A video needs more, so that it spans several segments.
_IMAGES_PER_KILL = 8
_FRAMES_PER_KILL = 55


def hash_outputs(directory: Path) -> dict[str, str]:
    """The hash of every file but the job's private state, so that a leftover temporary file counts too."""
    paths = [path for path in directory.rglob("*") if path.is_file() and METADATA_DIRECTORY_NAME not in path.parts]
    return {path.relative_to(directory).as_posix(): hash_file(path) for path in paths}


def write_tiny_model(path: Path) -> None:
    torch.manual_seed(0)
    spec = model_spec.ModelSpec(
        model_spec.Architecture("test_resnet", 3, 5, "p5", width=16, depth=1, head_norm="group"),
        model_spec.AnchorSpec((4.0,), (1.0,)),
        model_spec.PreprocessConfig(ResizeSpec(64), (0.5, 0.5, 0.5), (0.25, 0.25, 0.25)),
        model_spec.PostprocessConfig(0.01, 0.6, 100),
        (model_spec.ClassInfo("a", 1, _THRESHOLD), model_spec.ClassInfo("b", 2, _THRESHOLD)),
    )
    model = RetinaNet(spec)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    path.write_bytes(encode_model(model))


def write_sources(directory: Path, image_count: int, frame_count: int) -> None:
    directory.mkdir()
    generator = np.random.default_rng(0)

    def create_image() -> Image.Image:
        return Image.fromarray(generator.integers(0, 256, (6, 8, 3), np.uint8)).resize((64, 48))

    for index in range(image_count):
        create_image().save(directory / f"{index:04}.png")
    if frame_count:
        with open_video_writer(directory / "clip.mp4", _FRAME_RATE, (48, 64)) as write_frame:
            for index in range(frame_count):
                write_frame(np.asarray(create_image()), index / _FRAME_RATE)


def run_job(directory: Path, output_directory: Path) -> None:
    model = directory / "model.safetensors"
    predict(model, directory / "sources", out=output_directory, csv=True, yolo=True, resume=True, device="cpu")


def start_job(directory: Path, output_directory: Path, process_count: int) -> list[BaseProcess]:
    """Forks the job's processes, which saves importing torch for every attempt."""
    store_path = directory / f"store-{uuid.uuid4().hex}"

    def run_process(rank: int) -> None:
        if process_count > 1:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(process_count))
            os.environ[STORE_VARIABLE] = str(store_path)
        run_job(directory, output_directory)

    context = multiprocessing.get_context("fork")
    processes: list[BaseProcess] = [context.Process(target=run_process, args=(rank,)) for rank in range(process_count)]
    for process in processes:
        process.start()
    return processes


def finish_job(processes: list[BaseProcess]) -> None:
    for process in processes:
        process.join()
        if process.exitcode:
            sys.exit(f"The job failed with status {process.exitcode}.")


def kill_job(processes: list[BaseProcess], output_directory: Path, label_count: int, delay_seconds: float) -> None:
    """Kills the job `delay_seconds` after it has written `label_count` YOLO label files."""
    while sum(1 for _ in output_directory.glob("labels/**/[!.]*.txt")) < label_count:
        if not all(process.is_alive() for process in processes):
            break
        time.sleep(0.02)
    time.sleep(delay_seconds)
    if not all(process.is_alive() for process in processes):
        sys.exit("The job ended before it was killed.")
    for process in processes:
        process.kill()
    for process in processes:
        process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--sources", choices=["images", "video", "both"], default="images")
    arguments = parser.parse_args()
    # Thread pools don't survive a fork.
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    generator = random.Random(0)
    image_count = 0 if arguments.sources == "video" else _IMAGES_PER_KILL * (arguments.kills + 3)
    frame_count = 0 if arguments.sources == "images" else _FRAMES_PER_KILL * (arguments.kills + 1)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        write_tiny_model(directory / "model.safetensors")
        write_sources(directory / "sources", image_count, frame_count)
        run_job(directory, directory / "unbroken")
        for kill_number in range(1, arguments.kills + 1):
            label_count = int(0.8 * (image_count + frame_count) * kill_number / arguments.kills)
            processes = start_job(directory, directory / "killed", arguments.processes)
            kill_job(processes, directory / "killed", label_count, generator.uniform(0, 0.02))
        finish_job(start_job(directory, directory / "killed", arguments.processes))
        expected = hash_outputs(directory / "unbroken")
        differences = hash_outputs(directory / "killed").items() ^ expected.items()
        detection_count = (directory / "unbroken/predictions.json").read_text().count('"score"')
    if differences or not detection_count:
        sys.exit(f"{detection_count} detections; these files differ: {sorted({name for name, _ in differences})}")
    print(
        f"{arguments.kills} kills in {image_count} images and {frame_count} frames with {detection_count} detections: "
        f"all {len(expected)} files are identical."
    )


if __name__ == "__main__":
    main()
