"""Kills a small run at random times, many during a save, and compares its weights with an uninterrupted run (POSIX)."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

from retina.data.synthetic import write_shapes
from retina.training.checkpoint import load_checkpoint
from retina.training.run_directory import BEST_MODEL_NAME, LAST_MODEL_NAME

_SETTINGS = [
    "device=cpu",
    "model.backbone=test_resnet",
    "model.pretrained=false",
    "model.width=16",
    "input.size=128",
    "augment.crop=96",
    "train.batch_size=4",
    "train.validations=8",
    "train.save_minutes=0",
]
_PARTIAL_FILE_PATTERN = ".*.partial*"  # the output writer's temporary files
_PARTIAL_MODEL_PATTERN = ".*.partial.safetensors"  # first written after a training step
_POLL_INTERVAL_SECONDS = 0.0002
_MAX_KILL_DELAY_SECONDS = 0.4
_EPOCHS_PER_KILL = 4


def start_and_kill(command: list[str], output_directory: Path, rng: random.Random) -> bool:
    """Runs `command`, sends it SIGKILL after a random delay, and returns whether a save was in progress."""
    for stale_path in output_directory.glob(_PARTIAL_FILE_PATTERN):
        stale_path.unlink()
    with tempfile.TemporaryFile("w+") as log_file:
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=log_file)
        _wait_for_file(process, output_directory, _PARTIAL_MODEL_PATTERN)
        time.sleep(rng.uniform(0, _MAX_KILL_DELAY_SECONDS))
        if rng.random() < 0.5:
            _wait_for_file(process, output_directory, _PARTIAL_FILE_PATTERN)
        if process.poll() is not None:
            log_file.seek(0)
            sys.exit(f"The run exited with status {process.returncode} before it was killed.\n{log_file.read()}")
        process.kill()
        process.wait()
    time.sleep(0.1)  # its subprocesses exit slightly later
    return any(output_directory.glob(_PARTIAL_FILE_PATTERN))


def _wait_for_file(process: subprocess.Popen[bytes], directory: Path, pattern: str) -> None:
    while process.poll() is None and not any(directory.glob(pattern)):
        time.sleep(_POLL_INTERVAL_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20, help="the number of times that the run is killed")
    parser.add_argument("--processes", type=int, default=1, help="the number of training processes")
    arguments = parser.parse_args()

    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        command = [sys.executable, "-m", "retina", "train", "--resume", *_SETTINGS]
        for seed, split in enumerate(("train", "val")):
            annotation_path = write_shapes(directory, split, image_count=16, seed=seed, shape=(96, 128))
            command.append(f"data.{split}={annotation_path}")
        command += [f"train.epochs={_EPOCHS_PER_KILL * arguments.kills}", f"train.processes={arguments.processes}"]

        killed_directory = directory / "killed"
        reference_directory = directory / "reference"
        interrupted_save_count = 0
        for _ in range(arguments.kills):
            interrupted_save_count += start_and_kill([*command, f"out={killed_directory}"], killed_directory, rng)
        checkpoint = load_checkpoint(killed_directory)
        step = checkpoint["train_state"]["step"] if checkpoint else 0
        if step == 0:
            sys.exit("The checkpoint is at step 0, so resuming would test nothing. Increase --kills.")

        for output_directory in (killed_directory, reference_directory):
            subprocess.run([*command, f"out={output_directory}"], check=True, capture_output=True)
        for name in (BEST_MODEL_NAME, LAST_MODEL_NAME):
            actual = load_file(killed_directory / name)
            expected = load_file(reference_directory / name)
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    print(
        f"{arguments.kills} kills up to step {step}, "
        f"{interrupted_save_count} of them during a save: the weights are identical."
    )


if __name__ == "__main__":
    main()
