import json
import os
import runpy
import subprocess
import sys

import pytest
import torch

import retina
from retina.data.synthetic import write_shapes
from retina.model.serialization import encode_model, load_model
from tests.helpers import ROOT, build_coco, run_command, write_edited_copy, write_file, write_noise_image


@pytest.mark.parametrize("arguments", [["--help"], ["train", "train.epocs=3"], ["train", "data.train=none.json"]])
def test_help_and_config_errors_import_no_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "retina", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == (0 if arguments == ["--help"] else 2)
    assert " typer\n" in result.stderr and " torch\n" not in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(("script", "command"), [("train", "train"), ("eval", "eval"), ("infer", "predict")])
def test_tool_runs_its_command(cli, capsys, monkeypatch, script, command):
    _, expected_help = cli(command, "--help")
    monkeypatch.setattr(sys, "argv", [script, "--help"])
    with pytest.raises(SystemExit):
        runpy.run_path(str(ROOT / f"tools/{script}.py"), run_name="__main__")
    assert capsys.readouterr().out == expected_help and f"retina {command}" in expected_help


def test_exit_statuses(cli, trained, shapes, tmp_path):
    broken = write_file(tmp_path / "broken.jpg", "no image")
    annotations = write_edited_copy(
        shapes / "val.json", tmp_path / "val.json", lambda coco: coco["images"][0].update(file_name="broken.jpg")
    )
    predict = ["predict", trained.model, "--out", tmp_path / "predict"]
    evaluate = ["eval", "--out", tmp_path / "eval"]
    for arguments, expected_status, expected_text in [
        ([*predict, shapes / "val"], 0, "in 3 images"),
        ([*predict, shapes / "val", broken], 1, "broken.jpg"),
        ([*predict, "none"], 2, "none: no such file"),
        ([*predict, shapes / "val", "--threshold", 30], 2, "from 0 to 1"),
        ([*predict, shapes / "val", "--device", "gpu"], 2, "Use auto"),
        (["predict", trained.model, shapes / "val", "--out", broken], 2, "cannot be used as a directory"),
        (["predict", broken, shapes / "val", "--out", tmp_path / "predict"], 2, "not a model file"),
        ([*evaluate, trained.model, "--data", shapes, "--size", 96, "--batch-size", 2, "--reference"], 0, "triangle"),
        ([*evaluate, trained.model, "--data", annotations], 1, "broken.jpg"),
        ([*evaluate, "--data", annotations], 2, "either a model or --predictions"),
        (["import", broken, "--out", tmp_path / "model.safetensors"], 2, "broken.jpg"),
        (["check", shapes], 0, "Problems: none"),
        (["check", annotations], 1, "broken.jpg"),
        (["split", shapes, "--out", tmp_path / "split"], 0, "val.json"),
        (["merge", shapes / "train.json", shapes / "val.json", "--out", tmp_path / "merge"], 0, "merged.json"),
        (["train"], 2, "data.train is not set"),
    ]:
        status, output = cli(*arguments)
        assert status == expected_status and expected_text in output, (arguments, output)


def test_korean_names_under_an_ascii_locale(tmp_path):
    write_noise_image(tmp_path / "사진.jpg")
    path = write_file(tmp_path / "a.json", build_coco([(1, 1, (8, 8, 30, 30))], ["사진.jpg"], [(1, "고양이 [red]")]))
    environment = os.environ | {"LC_ALL": "C", "PYTHONIOENCODING": "ascii"}
    result = run_command("check", path, "--out", tmp_path / "out", env=environment)
    assert result.returncode == 0 and "[red]" in result.stdout, result.stderr
    assert json.loads((tmp_path / "out/check.json").read_text())["classes"] == {"고양이 [red]": 1}


def write_coco_2017(directory, split_name, image_count, seed):
    """Drawn images in the layout and with the category ids of COCO 2017."""
    names_by_id = {1: "person", 13: "stop sign", 90: "toothbrush"}

    def convert(content):
        content["categories"] = [{"id": class_id, "name": name} for class_id, name in names_by_id.items()]
        for annotation in content["annotations"]:
            annotation["category_id"] = list(names_by_id)[annotation["category_id"] - 1]
        for image in content["images"]:
            image["file_name"] = os.path.basename(image["file_name"])

    path = write_shapes(directory, split_name, image_count, seed, (480, 640))
    coco_path = write_edited_copy(path, directory / f"annotations/instances_{split_name}.json", convert)
    path.unlink()
    return coco_path


def test_paper_preset_trains_on_the_coco_layout_in_two_processes(tmp_path):
    write_coco_2017(tmp_path / "coco", "train2017", 2, seed=0)
    write_coco_2017(tmp_path / "coco", "val2017", 1, seed=1)
    settings = ["train.steps=1", "train.batch_size=2", "train.processes=2", "train.validations=1", "device=cpu"]
    settings += ["model.pretrained=false", "input.short_side=160", f"data.train={tmp_path / 'coco'}"]
    events = []  # the callback runs in this process, and need not be picklable
    result = retina.train(
        "paper-r50", *settings, f"out={tmp_path / 'run'}", callback=lambda event: events.append(event)
    )
    assert [type(event).__name__ for event in events] == ["StepCompleted", "ValidationCompleted"]
    assert result.metrics["images"] == 1
    assert len(load_model(result.model).get_anchors((800, 1088)).boxes) > 100_000


def test_imported_model_is_evaluated_in_the_ids_of_coco(coco_v1, tmp_path):
    val_path = write_coco_2017(tmp_path, "val2017", 1, seed=1)
    model_path = tmp_path / "coco.safetensors"
    torch.save(coco_v1.state_dict(), tmp_path / "coco.pth")
    retina.import_weights(tmp_path / "coco.pth", model_path)
    model = load_model(model_path)
    model.classification_head.output.bias.data.view(9, 80)[:, model.spec.class_names.index("stop sign")] = 9
    model_path.write_bytes(encode_model(model))
    retina.evaluate(model_path, data=val_path, out=tmp_path / "eval", size=320, report=False)
    detections = json.loads((tmp_path / "eval/detections.json").read_text())
    assert {detection["category_id"] for detection in detections} == {13}
