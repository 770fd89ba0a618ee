"""Records short seeded runs of each preset, or compares today's code with a recording.

A refactor must reproduce the recorded losses, weights and detections:

    python -m scripts.record_runs record DIRECTORY
    python -m scripts.record_runs compare DIRECTORY [RUN ...]
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import retina
from retina.data.synthetic import write_shapes
from retina.model.serialization import load_model

_COMMON_SETTINGS = "device=cpu train.precision=fp32 train.steps=3 train.batch_size=2 train.validations=1"
# At this size the 256-wide heads are large enough for the Winograd convolution.
_COCO_SETTINGS = "input.size=320 input.short_side=256 model.pretrained=false train.warmup_steps=0"
_TINY_SETTINGS = "model.backbone=test_resnet model.pretrained=false model.width=16 input.size=128 augment.crop=96"
RUNS = {
    "default": "extends=default input.size=192 augment.crop=128",
    "fast": "extends=fast input.size=192 augment.crop=128",
    "accurate": "extends=accurate input.size=192 augment.crop=128",
    "paper-r50": f"extends=paper-r50 {_COCO_SETTINGS} model.backbone_norm=frozen",
    "paper-r101": f"extends=paper-r101 {_COCO_SETTINGS}",
    "torchvision-v2": f"extends=torchvision-v2 {_COCO_SETTINGS}",
    "coco-r50": f"extends=coco-r50 {_COCO_SETTINGS}",
    "softmax": f"{_TINY_SETTINGS} loss.kind=softmax loss.hard_negatives=3 balance.weights=inverse matching.kind=iou",
    "tta": f"{_TINY_SETTINGS} detect.zooms=[1,1,1.25] loss.gamma_end=1 model.head_norm=none train.micro_batch=1",
}


def train_run(name: str, data_directory: Path, output_directory: Path) -> None:
    """Trains one run, and saves its losses and detections beside its model files."""
    settings = {"out": output_directory, "data": {"train": data_directory}}
    retina.train(settings, *_COMMON_SETTINGS.split(), *RUNS[name].split())
    events = EventAccumulator(str(output_directory / "tensorboard")).Reload()
    losses = [[event.value for event in events.Scalars(tag)] for tag in ("loss/class", "loss/box")]
    detector = retina.load(output_directory / "last.safetensors", "cpu", "fp32")
    detections = detector.predict(data_directory / "val" / "0001.jpg", 0)[:20]
    np.savez(output_directory / "outputs.npz", losses=losses, boxes=detections.boxes, scores=detections.scores)


def load_outputs(run_directory: Path) -> dict[str, np.ndarray]:
    state_dict = load_model(run_directory / "last.safetensors").state_dict()
    weights = torch.cat([tensor.flatten().float() for tensor in state_dict.values()])
    return {**np.load(run_directory / "outputs.npz"), "weights": weights.numpy()}


def compare_run(name: str, recording_directory: Path) -> bool:
    """Prints the largest absolute difference of each output. Returns whether all are identical."""
    with tempfile.TemporaryDirectory() as directory:
        train_run(name, recording_directory / "data", Path(directory))
        actual = load_outputs(Path(directory))
    expected = load_outputs(recording_directory / name)
    differences = {key: float(np.abs(actual[key] - expected[key]).max()) for key in expected}
    print(f"{name}: " + ", ".join(f"{key} {difference:.2g}" for key, difference in differences.items()))
    return not any(differences.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("directory", type=Path)
    parser.add_argument("runs", nargs="*", help=f"any of {', '.join(RUNS)}; by default all")
    arguments = parser.parse_args()
    names = arguments.runs or list(RUNS)
    torch.set_num_threads(1)  # the order of floating-point sums depends on the thread count
    if arguments.action == "compare":
        matches = [compare_run(name, arguments.directory) for name in names]
        sys.exit(not all(matches))
    data_directory = arguments.directory / "data"
    write_shapes(data_directory, "train", 8, seed=1, shape=(192, 256))
    write_shapes(data_directory, "val", 2, seed=2, shape=(192, 256))
    for name in names:
        train_run(name, data_directory, arguments.directory / name)


if __name__ == "__main__":
    main()
