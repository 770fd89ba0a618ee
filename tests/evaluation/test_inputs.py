"""Which images `eval`, `compare` and `thresholds` evaluate, and how their outputs say so."""

import json
import shutil

import pytest

import retina
from retina.data.annotations.discovery import read_dataset
from retina.evaluation.evaluator import evaluate_detector
from retina.runtime.errors import Interrupted
from tests.evaluation.helpers import build_perfect_detections, copy_model, write_inputs
from tests.helpers import build_coco, generate_ground_truth, write_file, write_noise_image


@pytest.fixture(scope="module")
def data(shapes, tmp_path_factory):
    """Annotations without splits, for renamed copies of 8 images."""
    directory = tmp_path_factory.mktemp("unsplit")
    coco = json.loads((shapes / "train.json").read_text())
    coco["images"] = [{"id": image["id"], "file_name": image["file_name"]} for image in coco["images"][:8]]
    image_ids = {image["id"] for image in coco["images"]}
    coco["annotations"] = [entry for entry in coco["annotations"] if entry["image_id"] in image_ids]
    for index, image in enumerate(coco["images"]):
        image["file_name"] = shutil.copy(shapes / image["file_name"], directory / f"copy{index}.jpg").name
    return write_file(directory / "annotations.json", coco)


@pytest.fixture(scope="module")
def models(trained, shapes, tmp_path_factory):
    """One set of weights, recorded as trained on different parts of `data`."""
    directory = tmp_path_factory.mktemp("models")
    paths = sorted((shapes / "train").glob("*.jpg"))
    training_paths = {"first": paths[:5], "second": paths[4:6], "all": paths, "old": None}
    return {
        name: copy_model(trained.model, directory / f"{name}.safetensors", model_paths)
        for name, model_paths in training_paths.items()
    }


def write_export(directory, image_counts):
    for split, image_count in image_counts.items():
        file_names = [f"{split}/{index}.jpg" for index in range(image_count)]
        for file_name in file_names:
            write_noise_image(directory / file_name, seed=len(list(directory.rglob("*.jpg"))))
        coco = build_coco([(1, 1, (2, 2, 20, 20))], file_names, [(1, "disc")])
        write_file(directory / f"{split}.json", coco)
    return directory


def test_eval_excludes_training_images(cli, models, data, tmp_path):
    status, output = cli("eval", models["first"], "--data", data, "--out", tmp_path)
    assert status == 0
    assert ": 3 images, 0 background images" in output
    assert "Left out 5 training images" in output
    assert "Training-set" not in output
    assert {entry["image_id"] for entry in json.loads((tmp_path / "detections.json").read_text())} == {6, 7, 8}
    provenance = json.loads((tmp_path / "metrics.json").read_text())["provenance"]
    assert provenance["model"].endswith("/first.safetensors")
    assert (provenance["training_set"], provenance["training_images"], provenance["excluded_images"]) == (False, 0, 5)
    assert "left out: 5" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("model_name", "options", "image_count"), [("first", ["--split", "train"], 5), ("all", [], 8)])
def test_eval_marks_training_set_metrics(cli, models, data, tmp_path, model_name, options, image_count):
    status, output = cli("eval", models[model_name], "--data", data, "--out", tmp_path, *options)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert (status, metrics["images"], metrics["provenance"]["training_set"]) == (0, image_count, True)
    for text in (output, (tmp_path / "report.html").read_text()):
        assert f"Training-set metrics: {image_count} of" in text


@pytest.mark.parametrize("split", [None, "train"])
def test_detections_file_evaluates_like_its_model(models, data, tmp_path, split):
    expected = retina.evaluate(models["first"], data=data, split=split, out=tmp_path, report=False)
    actual = retina.evaluate(predictions=tmp_path / "detections.json", data=data)
    assert actual.metrics["AP"] == expected.metrics["AP"] > 0
    assert actual.provenance.training_set == expected.provenance.training_set


def test_eval_of_predictions_excludes_training_images(models, data, tmp_path):
    coco = json.loads(data.read_text())
    info = {"training_image_hashes": retina.load(models["first"]).spec.training_image_hashes}
    path = write_file(
        tmp_path / "predictions.json", coco | {"info": info, "annotations": build_perfect_detections(coco)}
    )
    result = retina.evaluate(predictions=path, data=data)
    assert (result.metrics["images"], result.provenance.excluded_images) == (3, 5)
    assert result.metrics["AP"] == pytest.approx(1)


def test_eval_of_model_without_hashes_says_so(models, data):
    result = retina.evaluate(models["old"], data=data)
    assert (result.metrics["images"], result.provenance.training_images) == (8, None)
    assert "does not record its training images" in result.provenance.notes[0]
    assert retina.evaluate(models["old"], data=data, split="train").provenance.training_set


def test_compare_excludes_training_images_of_either_model(models, data, tmp_path):
    retina.compare(models["first"], models["second"], data=data, out=tmp_path)
    comparison = json.loads((tmp_path / "compare.json").read_text())
    assert (comparison["images"], comparison["provenance"]["excluded_images"]) == (2, 6)


def test_compare_on_training_images_of_one_model_names_no_winner(cli, models, data, tmp_path):
    empty_path = write_file(tmp_path / "empty.json", [])
    assert retina.compare(empty_path, models["old"], data=data).overall["better"] == "b"
    status, output = cli("compare", empty_path, models["all"], "--data", data, "--out", tmp_path)
    comparison = json.loads((tmp_path / "compare.json").read_text())
    assert (status, comparison["provenance"]["training_set"], comparison["AP"]["better"]) == (0, True, None)
    assert "Training-set metrics" in output
    assert "neither is called better" in output


def test_thresholds_fit_to_training_images_only_on_request(cli, models, data, tmp_path):
    held_out_count = read_dataset(data).count_boxes_by_image()[5:].sum()
    classes = retina.fit_thresholds(models["first"], data=data).classes
    assert sum(fitted.boxes for fitted in classes.values()) == held_out_count
    arguments = ["thresholds", models["all"], "--data", data, "--out", tmp_path / "new.safetensors"]
    status, output = cli(*arguments)
    assert (status, "--split train" in output, (tmp_path / "new.safetensors").exists()) == (2, True, False)
    status, output = cli(*arguments, "--split", "train")
    assert (status, "Training-set metrics" in output) == (0, True)


@pytest.mark.parametrize(
    ("image_counts", "split", "expected_split"),
    [
        ({"train": 3, "val": 2, "test": 1}, None, "val"),
        ({"train": 3, "val": 2, "test": 1}, "test", "test"),
        ({"train": 3, "val": 2, "test": 1}, "train", "train"),
        ({"train": 3, "test": 1}, None, "test"),
    ],
)
def test_eval_selects_one_split(models, tmp_path, image_counts, split, expected_split):
    result = retina.evaluate(models["old"], data=write_export(tmp_path / "export", image_counts), split=split)
    assert (result.provenance.split, result.metrics["images"]) == (expected_split, image_counts[expected_split])
    assert result.provenance.training_set == (expected_split == "train")


@pytest.mark.parametrize(
    ("image_counts", "split", "message"),
    [
        ({"train": 3, "test": 1}, "val", r"no val split. It has: train \(3 images\), test \(1 image"),
        ({"train": 3, "other": 2}, None, "no val or test split"),
        ({"other": 2}, "test", "no test split"),
        ({"other": 2}, "train", "none of its images is a known training image"),
        ({"val": 2}, "valid", "--split must be"),
    ],
)
def test_eval_refuses_absent_split(models, tmp_path, image_counts, split, message):
    with pytest.raises(retina.InputError, match=message):
        retina.evaluate(models["first"], data=write_export(tmp_path / "export", image_counts), split=split)


def test_eval_keeps_its_input_in_output_directory(tmp_path):
    coco = generate_ground_truth(2, 0)
    paths = write_inputs(tmp_path, coco, build_perfect_detections(coco))
    retina.evaluate(**paths, out=tmp_path / "eval", report=False)
    user_path = write_file(tmp_path / "user/detections.json", paths["predictions"].read_text() + "\n\n")
    for path in (tmp_path / "eval/detections.json", user_path):
        content = path.read_bytes()
        for overwrite in (False, True):
            retina.evaluate(predictions=path, data=paths["data"], out=path.parent, report=False, overwrite=overwrite)
            assert path.read_bytes() == content


def test_eval_refuses_run_directory(trained, shapes):
    content = (trained.out / "metrics.json").read_bytes()
    with pytest.raises(retina.InputError, match="training run's directory"):
        retina.evaluate(trained.model, data=shapes / "val.json", out=trained.out)
    assert (trained.out / "metrics.json").read_bytes() == content


def test_evaluate_detector_stops_between_images(trained, data):
    stop_requests = iter([False, True])
    with pytest.raises(Interrupted):
        evaluate_detector(retina.load(trained.model), read_dataset(data), should_stop=lambda: next(stop_requests))
