"""Archives a tiny interrupted run in the current format versions. Run it whenever a version is incremented."""

import argparse
import json
import shutil
import signal
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

import timm
import torch
from torch import Tensor, nn

import retina
from retina.data.pipeline.batch import Batch
from retina.data.synthetic import write_shapes
from retina.model.metadata import FORMAT_VERSION
from retina.runtime.errors import Interrupted
from retina.training.migrations import STATE_VERSION
from retina.training.run_directory import LAST_MODEL_NAME, TENSORBOARD_DIRECTORY_NAME
from retina.training.step import TrainStep

_STORED_DIRECTORY = Path(__file__).parent.parent / "tests/stored"
_CONFIG = """out: run
device: cpu
data: {train: train.json, val: val.json}
model: {backbone: lcnet_035, pretrained: true, width: 8, depth: 1, min_level: 4, frozen_stride: 32, pyramid: two_way}
input: {size: 64}
train: {steps: 4, batch_size: 2, validations: 1, precision: fp32}
"""
_LAST_STEP_INDEX = 1
_EXPECTED_DETECTION_COUNT = 5


def train_until_interrupted(config_path: Path) -> None:
    """Trains two of the four steps, on a backbone that needs no download."""
    create_model = timm.create_model
    run_step = TrainStep.__call__

    def create_binary_backbone(name: str, *_: Any, **options: Any) -> nn.Module:
        """Each weight tensor has two distinct values, so that the archive compresses well."""
        backbone = create_model(name, **{**options, "pretrained": False})
        for parameter in backbone.parameters():
            if parameter.ndim > 1:
                kaiming_std = (2 / parameter[0].numel()) ** 0.5
                parameter.data.copy_(torch.randn_like(parameter).sign() * kaiming_std)
        return backbone

    def run_step_and_signal(
        train_step: TrainStep, micro_batches: Sequence[Batch], step: int, lr_multiplier: float, progress: float
    ) -> dict[str, Tensor]:
        if step == _LAST_STEP_INDEX:
            signal.raise_signal(signal.SIGTERM)
        return run_step(train_step, micro_batches, step, lr_multiplier, progress)

    with (
        mock.patch("timm.create_model", create_binary_backbone),
        mock.patch.object(TrainStep, "__call__", run_step_and_signal),
        suppress(Interrupted),
    ):
        retina.train(config_path)


def write_archive_content(directory: Path) -> None:
    """Writes a dataset, a config, the run, and the detections that its model must reproduce."""
    for seed, split in enumerate(("train", "val")):
        write_shapes(directory, split, image_count=2, seed=seed, shape=(64, 64))
    config_path = directory / "run.yaml"
    config_path.write_text(_CONFIG)
    train_until_interrupted(config_path)
    shutil.rmtree(directory / "run" / TENSORBOARD_DIRECTORY_NAME)  # its file names contain the host name

    detector = retina.load(directory / "run" / LAST_MODEL_NAME, "cpu", "fp32")
    detections = detector.predict(directory / "val/0001.jpg", threshold=0)[:_EXPECTED_DETECTION_COUNT]
    expected = {"scores": detections.scores.tolist(), "boxes": detections.boxes.tolist()}
    (directory / "expected.json").write_text(json.dumps(expected))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=_STORED_DIRECTORY, help="the directory; by default, tests/stored")
    arguments = parser.parse_args()

    archive_path = arguments.out / f"model{FORMAT_VERSION}-state{STATE_VERSION}.zip"
    if archive_path.exists():
        parser.error(f"{archive_path} exists. It represents files that users have stored, so it is never replaced.")
    with tempfile.TemporaryDirectory() as directory:
        write_archive_content(Path(directory))
        print(shutil.make_archive(str(archive_path.with_suffix("")), "zip", directory))


if __name__ == "__main__":
    main()
