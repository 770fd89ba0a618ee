"""The default recipe's model, which torchvision cannot build, against the same weights in plain PyTorch."""

from functools import cache, partial
from pathlib import Path

import retina
from retina.data.synthetic import write_shapes
from retina.model.serialization import load_model
from retina.runtime.devices import cpu_has_bf16
from scripts.benchmarks.harness import (
    Workload,
    WorkloadFactory,
    check_result,
    print_row,
    print_speedup,
    time_interleaved,
)
from scripts.peer import compute_match_fraction


def _prepare_prediction(model_path: Path, photo_paths: list[Path], precision: str, plain: bool = False) -> Workload:
    model = load_model(model_path)
    if plain:  # a model with a hook runs without the fast paths
        model.register_forward_pre_hook(lambda module, inputs: None)
    detector = retina.Detector(model, "cpu", precision)
    detector.apply_evaluation_limits(100)  # at this threshold, a briefly trained model gives thousands
    return lambda: [detector.predict(path, 0.02) for path in photo_paths]


@cache
def train_briefly(directory: Path, preset: str) -> Path:
    annotation_path = write_shapes(directory, "shapes", 10, 0, (384, 512))
    validation_path = write_shapes(directory, "val", 2, 1, (384, 512))
    settings = {"out": directory / preset, "device": "cpu", "data": {"train": annotation_path, "val": validation_path}}
    return retina.train(settings, f"extends={preset}", "input.size=512", "train.steps=30", "train.validations=1").model


def benchmark_default_recipe(directory: Path, round_count: int) -> None:
    model_path = train_briefly(directory, "default")
    prepare = partial(_prepare_prediction, model_path, sorted((directory / "shapes").glob("*.jpg")))
    setups: dict[str, WorkloadFactory] = {
        "retina": partial(prepare, "fp32"),
        "plain PyTorch": partial(prepare, "fp32", True),
    }
    if cpu_has_bf16():
        setups["retina bf16"] = partial(prepare, "bf16")
    timings = time_interleaved(setups, round_count)
    match_fraction = compute_match_fraction(timings["plain PyTorch"].result[0], timings["retina"].result[0])
    check_result(match_fraction > 0.98, "the default recipe")
    print_speedup("The default recipe at 512 px, 10 files", timings, "retina", "plain PyTorch")
    if cpu_has_bf16():
        print_speedup("The same", timings, "retina bf16", "retina")


def benchmark_presets(directory: Path, round_count: int) -> None:
    model_paths = {preset: train_briefly(directory, preset) for preset in ("fast", "default", "accurate")}
    photo_paths = sorted((directory / "shapes").glob("*.jpg"))
    setups = {preset: partial(_prepare_prediction, path, photo_paths, "auto") for preset, path in model_paths.items()}
    for preset, timing in time_interleaved(setups, round_count).items():
        print_row(f"`{preset}` at 512 px, each file", f"{1000 * timing.seconds / len(photo_paths):.0f} ms", "", "")
