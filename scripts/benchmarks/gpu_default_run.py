"""`retina train` with the default recipe, from its start to its report.

RETINA_BENCHMARK_DATA names a dataset, which is trained on from the pretrained backbone. Without it, the images are
synthetic and the weights random, so that nothing is downloaded. RETINA_BENCHMARK_BASELINE names a checkout of another
version, whose steps a second are compared.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import timm
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from retina.data.synthetic import write_shapes
from scripts.benchmarks.harness import print_row

_ROOT = Path(__file__).parents[2]
_SPLIT_SIZES = {"train": 448, "val": 127}  # as in the aquarium dataset
_BASELINE_SETTINGS = ["train.steps=240", "train.validations=1"]
_STEPS_PER_INTERVAL = 20  # on a GPU, 0.3.0 logs this many steps at once, and later versions half as many


class _Run(NamedTuple):
    seconds: float
    step_count: int
    seconds_per_step: float  # the median over intervals, which leaves out start-up and validations
    pause_seconds: float  # the time between the first interval and the last step that steps do not explain
    average_precision: float


def benchmark_default_run(directory: Path, round_count: int, device: str) -> None:
    settings = [*_prepare_data(directory / "default_run"), f"device={device}"]
    run = _time_run(_ROOT, settings, directory / "default_run/run")
    print_row(f"The default run of {run.step_count} steps, to AP {run.average_precision:.3f}", f"{run.seconds:.0f} s")
    print_row("Its pauses for validation, checkpoints and captures, before the last step", f"{run.pause_seconds:.1f} s")
    cells = [f"retina {1 / run.seconds_per_step:.1f}"]
    if baseline_root := os.environ.get("RETINA_BENCHMARK_BASELINE"):
        baseline = _time_run(Path(baseline_root), settings + _BASELINE_SETTINGS, directory / "default_run/baseline")
        cells += [f"baseline {1 / baseline.seconds_per_step:.1f}"]
        cells += [f"{baseline.seconds_per_step / run.seconds_per_step:.2f}x"]
    print_row("Its steps a second", *cells)


def _prepare_data(directory: Path) -> list[str]:
    if data_path := os.environ.get("RETINA_BENCHMARK_DATA"):
        return [f"data.train={Path(data_path).resolve()}"]
    settings = []
    for seed, (name, image_count) in enumerate(_SPLIT_SIZES.items()):
        settings.append(f"data.{name}={write_shapes(directory, name, image_count, seed, (768, 1024))}")
    weights_path = directory / "resnet50.safetensors"
    save_file(timm.create_model("resnet50").state_dict(), weights_path)
    return [*settings, "model.backbone=resnet50", f"model.pretrained={weights_path}", "augment.crop=512"]


def _time_run(root: Path, settings: list[str], output_directory: Path) -> _Run:
    command = [sys.executable, "-m", "retina", "train", *settings, f"out={output_directory}"]
    start_time = time.perf_counter()
    subprocess.run(command, cwd=root, stdout=subprocess.DEVNULL, check=True)
    seconds = time.perf_counter() - start_time

    event_path = next(output_directory.rglob("events.out.*"))
    events = EventAccumulator(str(event_path)).Reload().Scalars("loss/box")
    intervals = np.diff([event.wall_time for event in events if event.step % _STEPS_PER_INTERVAL == 0])
    median_interval = float(np.median(intervals))
    pause_seconds = float(intervals.sum()) - median_interval * len(intervals)
    average_precision = json.loads((output_directory / "metrics.json").read_text())["AP"]
    return _Run(seconds, events[-1].step, median_interval / _STEPS_PER_INTERVAL, pause_seconds, average_precision)
