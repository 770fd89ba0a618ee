"""No command changes a file of the user's at any of its output paths, unless it is given --overwrite."""

import pytest
import torch

from tests.helpers import TINY_SETTINGS, write_file

TRAIN_OUTPUTS = "best.safetensors last.safetensors state.pt config.yaml metrics.json report.html split/val.json"
# For each command: its arguments, and every path that it writes under `{out}`.
COMMANDS = {
    "train": ("train {tiny} data.train={data}/train.json out={out}", f"{TRAIN_OUTPUTS} split/train.json"),
    "eval": ("eval {model} --data {data}/val.json --out {out}", "metrics.json detections.json report.html"),
    "predict": (
        "predict {model} {data}/val/0001.jpg --out {out} --csv --yolo",
        "predictions.json predictions.csv classes.txt counts.csv data.yaml "
        "images/0001.jpg labels/0001.txt pictures/0001.jpg",
    ),
    "compare": ("compare {model} {model} --data {data}/val.json --out {out}", "compare.json"),
    "thresholds": ("thresholds {model} --data {data}/val.json --out {out}/a.safetensors", "a.safetensors"),
    "check": ("check {data}/val.json --out {out}", "check.json class_counts.png box_sizes.png augmented.jpg"),
    "split": ("split {data}/train.json --out {out} --test-fraction 0.2", "train.json val.json test.json"),
    "merge": ("merge {data}/train.json {data}/val.json --out {out}", "merged.json"),
    "import": ("import {checkpoint} --out {out}/a.safetensors", "a.safetensors"),
}
# These take too long to run to their end here; their own tests do.
SLOW_COMMANDS = {
    "export-onnx": ("export {model} --out {out}/a.onnx", "a.onnx"),
    "export-openvino": ("export {model} --out {out}/a.xml", "a.xml a.bin"),
    "demo": (
        "demo --out {out}",
        f"{TRAIN_OUTPUTS} data/train.json data/val/0001.jpg eval/metrics.json predict/predictions.json",
    ),
}


@pytest.fixture(scope="module")
def format_arguments(trained, shapes, coco_v1, tmp_path_factory):
    checkpoint = tmp_path_factory.mktemp("checkpoint") / "coco.pth"
    torch.save(coco_v1.state_dict(), checkpoint)
    values = {"model": trained.model, "data": shapes, "checkpoint": checkpoint, "tiny": " ".join(TINY_SETTINGS)}
    return lambda template, output_directory: template.format(**values, out=output_directory).split()


def list_files(directory):
    paths = [path.relative_to(directory) for path in directory.rglob("*") if path.is_file()]
    return {path.as_posix() for path in paths if path.parts[0] not in (".retina", "tensorboard")}


@pytest.mark.parametrize("command", COMMANDS | SLOW_COMMANDS)
def test_file_of_the_user_is_never_changed(cli, format_arguments, tmp_path, monkeypatch, command):
    monkeypatch.setattr("retina.workflows.demo._TRAIN_IMAGE_COUNT", 2)
    monkeypatch.setattr("retina.workflows.demo._VAL_IMAGE_COUNT", 2)
    template, output_names = (COMMANDS | SLOW_COMMANDS)[command]
    for index, name in enumerate(output_names.split()):
        path = write_file(tmp_path / str(index) / name, "the user's")
        status, output = cli(*format_arguments(template, tmp_path / str(index)))
        assert (status, path.read_text()) == (2, "the user's") and "--overwrite" in output, (name, output)


@pytest.mark.parametrize("command", COMMANDS)
def test_overwrite_replaces_every_output_and_a_repeat_needs_no_flag(cli, format_arguments, tmp_path, command):
    template, output_names = COMMANDS[command]
    paths = [write_file(tmp_path / name, "the user's") for name in output_names.split()]
    status, output = cli(*format_arguments(template, tmp_path), "--overwrite")
    assert status == 0, output
    assert list_files(tmp_path) == set(output_names.split())  # so the list above is complete
    assert all(path.read_bytes() != b"the user's" for path in paths)
    resume_flags = ["--resume"] if command == "train" else []
    assert cli(*format_arguments(template, tmp_path), *resume_flags)[0] == 0
