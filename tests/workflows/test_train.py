import itertools
import json
import shutil
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import retina
from retina.data.annotations.discovery import read_dataset
from retina.model.serialization import load_model, read_spec
from retina.training.criterion import DetectionCriterion
from retina.training.step import TrainStep
from retina.training.validation import Validator
from tests.helpers import TINY_SETTINGS, build_coco, have_same_weights, write_edited_copy, write_file


def read_json(path):
    return json.loads(path.read_text())


def load_tensorboard(run_directory):
    return EventAccumulator(str(run_directory / "tensorboard")).Reload()


def get_fine_tuning_settings(trained, shapes, output_directory):
    settings = [f"model.init={trained.model}", f"data.train={shapes}", f"out={output_directory}", "device=cpu"]
    return [*settings, "train.precision=fp32", "train.validations=1", "train.batch_size=2", "augment.crop=96"]


def renumber_categories(new_ids):
    def edit(content):
        for category in content["categories"]:
            category["id"] = new_ids[category["id"] - 1]
        for annotation in content["annotations"]:
            annotation["category_id"] = new_ids[annotation["category_id"] - 1]
        content["categories"].sort(key=lambda category: category["id"])

    return edit


def test_run_writes_its_files(trained):
    config = yaml.safe_load((trained.out / "config.yaml").read_text())
    assert (config["model"]["backbone_norm"], config["model"]["frozen_stride"]) == ("live", 0)  # not pretrained
    saved_metrics = read_json(trained.out / "metrics.json")
    assert saved_metrics.pop("provenance")["split"] == "val"
    assert saved_metrics == trained.metrics and trained.metrics["AP50"] > 0.1
    assert read_spec(trained.out / "last.safetensors").class_names == ["disc", "square", "triangle"]


def test_tensorboard_has_every_step_and_the_terms_of_the_class_loss(trained):
    events = load_tensorboard(trained.out)
    assert [event.step for event in events.Scalars("loss/box")] == list(range(1, 121))
    assert events.Scalars("val/AP")[-1].value == pytest.approx(trained.metrics["AP"]) and events.Tags()["images"]
    terms = ("positives", "hard_negatives", "easy_negatives")
    fractions = [events.Scalars(f"class_loss_share/{term}")[-1].value for term in terms]
    assert sum(fractions) == pytest.approx(1, abs=1e-5) and min(fractions) > 0


def test_eval_repeats_the_metrics_of_the_run_and_agrees_with_pycocotools(trained, shapes, tmp_path):
    metrics = retina.evaluate(trained.model, data=shapes / "val.json", out=tmp_path, device="cpu").metrics
    assert metrics == trained.metrics
    ground_truth = COCO(shapes / "val.json")
    evaluator = COCOeval(ground_truth, ground_truth.loadRes(str(tmp_path / "detections.json")), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    assert metrics["AP"] == pytest.approx(evaluator.stats[0], abs=1e-9) and metrics["AP"] > 0.02


def test_ap_by_frequency_is_the_mean_of_its_classes(trained):
    classes = [metrics for metrics in trained.metrics["per_class"].values() if metrics["boxes"]]
    for frequency, key in (("rare", "APr"), ("common", "APc"), ("frequent", "APf")):
        class_aps = [metrics["AP"] for metrics in classes if metrics["frequency"] == frequency]
        assert trained.metrics[key] == (pytest.approx(np.mean(class_aps)) if class_aps else None)
    assert trained.metrics["APf"] > 0


def test_validation_classes_with_swapped_ids_give_the_same_metrics(trained, shapes, tmp_path):
    swapped = write_edited_copy(shapes / "val.json", tmp_path / "val.json", renumber_categories([900, 0, 7]))
    metrics = retina.evaluate(trained.model, data=swapped, out=tmp_path, device="cpu").metrics
    assert metrics["per_class"] == trained.metrics["per_class"] and metrics["per_class"]["disc"]["AP"] > 0.02
    category_ids = {detection["category_id"] for detection in read_json(tmp_path / "detections.json")}
    assert 900 in category_ids and category_ids <= {900, 0, 7}


def test_any_category_ids_come_back_out(tiny_run, shapes, tmp_path):
    path = write_edited_copy(shapes / "train.json", tmp_path / "train.json", renumber_categories([900, 0, 7]))
    model_path = retina.train(*tiny_run, f"data.train={path}").model
    retina.predict(model_path, shapes / "val", out=tmp_path, threshold=0, pictures=False)
    predictions = read_json(tmp_path / "predictions.json")
    ids_by_name = {category["name"]: category["id"] for category in predictions["categories"]}
    assert ids_by_name == {"disc": 900, "square": 0, "triangle": 7}
    category_ids = {annotation["category_id"] for annotation in predictions["annotations"]}
    assert category_ids and category_ids <= {900, 0, 7}


def test_detection_limit_grows_for_crowded_images(tiny_run, shapes, tmp_path):
    def add_boxes(content):
        boxes = [[index % 100, index // 3, 9, 9] for index in range(200)]
        content["annotations"] += [{"image_id": 1, "category_id": 1, "bbox": box} for box in boxes]

    crowded = write_edited_copy(shapes / "val.json", tmp_path / "val.json", add_boxes)
    result = retina.train(*tiny_run, f"data.val={crowded}", "detect.min_score=0")
    assert read_spec(result.model).decoding.max_detections == result.metrics["max_detections"] > 200
    assert result.metrics["detections"] > 3 * 100


def test_classes_are_selected_and_merged_also_for_eval(tiny_run, shapes):
    model_path = retina.train(*tiny_run, "data.classes={cornered: [square, triangle]}").model
    box_count = read_dataset(shapes / "val.json").count_boxes_by_class()[1:].sum()
    per_class = retina.evaluate(model_path, data=shapes / "val.json").metrics["per_class"]
    assert {name: metrics["boxes"] for name, metrics in per_class.items()} == {"cornered": box_count} and box_count


def test_seeded_split_is_generated_and_saved(tiny_run):
    result = retina.train(*tiny_run, "data.val=null", "detect.min_score=0")
    train, val = (read_dataset(result.out / "split" / f"{name}.json") for name in ("train", "val"))
    assert len(train) + len(val) == 16 and len(val) > 1 and not set(train.paths) & set(val.paths)
    assert retina.evaluate(result.model, data=val.source, device="cpu").metrics == result.metrics
    assert result.metrics["detections"] == 100 * len(val)


def test_split_of_the_export_is_used(tiny_run, shapes):
    assert retina.train(*tiny_run, f"data.train={shapes}", "data.val=null").metrics["images"] == 3


def test_training_images_are_left_out_of_validation(tiny_run, shapes, tmp_path):
    def add_training_image(content):
        content["images"][0]["file_name"] = str(shutil.copy(shapes / "train/0001.jpg", tmp_path / "copy.jpg"))

    val_path = write_edited_copy(shapes / "val.json", tmp_path / "val.json", add_training_image)
    result = retina.train(*tiny_run, f"data.val={val_path}")
    provenance = read_json(result.out / "metrics.json")["provenance"]
    assert (result.metrics["images"], provenance["excluded_images"]) == (2, 1)
    assert provenance["leaks"][0] in result.report.read_text()


def test_validation_on_the_training_images_is_marked_and_fits_no_threshold(cli, tiny_run, shapes, tmp_path):
    status, output = cli("train", *tiny_run, f"data.val={shapes / 'train.json'}", "train.steps=40", "train.lr=0.01")
    metrics = read_json(tmp_path / "run/metrics.json")
    assert status == 0 and "training-set metrics" in output.lower()
    assert metrics["provenance"]["training_set"] and metrics["AP50"] > 0
    assert set(retina.load(tmp_path / "run/best.safetensors").thresholds.values()) == {0.35}


def test_broken_image_is_skipped_and_named(tiny_run, shapes, tmp_path):
    truncated = write_file(tmp_path / "truncated.jpg", (shapes / "train/0001.jpg").read_bytes()[:-900])
    path = write_edited_copy(
        shapes / "train.json", tmp_path / "train.json", lambda coco: coco["images"][0].update(file_name=str(truncated))
    )
    assert list(retina.train(*tiny_run, f"data.train={path}").failures) == [str(truncated)]


def test_intensity_range_of_16_bit_images_is_stored(tiny_run, tmp_path):
    for index, file_name in enumerate(("a.png", "b.png", "c.png")):
        image = np.random.default_rng(index).integers(7000, 7100, (48, 64), np.uint16)
        image[10:30, 10:30] = 8000 + index
        Image.fromarray(image).save(tmp_path / file_name)
    box = (10, 10, 20, 20)
    train_path = write_file(tmp_path / "train.json", build_coco([(1, 1, box), (2, 1, box)], ["a.png", "b.png"]))
    val_path = write_file(tmp_path / "val.json", build_coco([(1, 1, box)], ["c.png"]))
    model_path = retina.train(*tiny_run, f"data.train={train_path}", f"data.val={val_path}").model
    assert read_spec(model_path).preprocessing.intensity_range == pytest.approx((7000, 8000), abs=110)


def test_fine_tuning_refuses_a_conflicting_architecture(trained, shapes, tmp_path):
    with pytest.raises(retina.InputError, match="model.width is 32, but model.init"):
        retina.train(*get_fine_tuning_settings(trained, shapes, tmp_path), "model.width=32")


def test_initial_model_stays_the_best_if_fine_tuning_makes_it_worse(trained, shapes, tmp_path):
    result = retina.train(*get_fine_tuning_settings(trained, shapes, tmp_path), "train.steps=3", "train.lr=0.3")
    (_, initial_ap), (_, final_ap) = result.history
    assert final_ap < initial_ap == result.metrics["AP"] == pytest.approx(trained.metrics["AP"], abs=1e-3)
    assert have_same_weights(result.model, trained.model)
    assert not have_same_weights(tmp_path / "last.safetensors", trained.model)


def test_early_stopping(tiny_run, capfd):
    result = retina.train(*tiny_run, "train.steps=50", "train.validations=25", "train.patience=2", "train.lr=1e-9")
    assert "Stopped early" in capfd.readouterr().err and len(result.history) == 3


def test_minutes_end_a_run_with_the_schedule_complete(tiny_run, monkeypatch):
    clock = itertools.count(time.monotonic())  # each step takes a second
    monkeypatch.setattr("retina.training.trainer.time", SimpleNamespace(monotonic=lambda: next(clock)))
    settings = [setting for setting in tiny_run if "train.steps" not in setting]
    result = retina.train(*settings, "train.minutes=0.5", "train.lr=0.01")
    lrs = [event.value for event in load_tensorboard(result.out).Scalars("train/lr")]
    assert 26 < len(lrs) < 40 and lrs[-1] < 0.001 < 0.002 < max(lrs)


def test_slow_validations_leave_most_of_a_timed_run_for_training(tiny_run, monkeypatch):
    clock = SimpleNamespace(seconds=time.monotonic())

    def advance_clock_in(owner, name, seconds):
        method = getattr(owner, name)

        def call_slowly(*arguments):
            clock.seconds += seconds
            return method(*arguments)

        monkeypatch.setattr(owner, name, call_slowly)

    advance_clock_in(TrainStep, "__call__", 2)
    advance_clock_in(Validator, "evaluate", 10)
    monkeypatch.setattr("retina.training.trainer.time", SimpleNamespace(monotonic=lambda: clock.seconds))
    settings = [setting for setting in tiny_run if "train.steps" not in setting]
    result = retina.train(*settings, "train.minutes=1", "train.validations=5")
    assert [seconds for seconds, _ in result.history] == pytest.approx([22, 60], abs=2.5)
    assert len(load_tensorboard(result.out).Scalars("train/lr")) >= 19


def test_existing_run_is_left_unchanged(trained, shapes):
    files = [path for path in trained.out.rglob("*") if path.is_file() and ".retina" not in path.parts]
    modification_times = [path.stat().st_mtime_ns for path in files]
    settings = [*TINY_SETTINGS, f"data.train={shapes}", f"out={trained.out}"]
    with pytest.raises(retina.InputError, match="already holds a run"):
        retina.train(*settings)
    with pytest.raises(retina.InputError, match="train.steps=120, not 4"):
        retina.train(*settings, resume=True)
    with pytest.raises(retina.InputError, match="started with other"):
        retina.train(trained.out / "config.yaml", f"data.val={shapes / 'train.json'}", resume=True)
    assert retina.train(trained.out / "config.yaml", resume=True).metrics == trained.metrics
    assert len(files) > 5 and modification_times == [path.stat().st_mtime_ns for path in files]


def test_edited_model_blocks_only_a_resume_that_would_replace_it(tiny_run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Validator, "evaluate", lambda *_: 1 / 0)
        retina.train(*tiny_run)
    last_path = tmp_path / "run/last.safetensors"
    write_file(last_path, "edited")
    with pytest.raises(retina.InputError, match="(?s)last.safetensors.*--overwrite"):
        retina.train(*tiny_run, resume=True)
    finished = retina.train(*tiny_run, resume=True, overwrite=True)
    write_file(last_path, "edited")
    assert retina.train(*tiny_run, resume=True).history == finished.history and last_path.read_text() == "edited"


def test_overwrite_starts_a_new_run_and_removes_the_files_of_the_old_one(tiny_run):
    first = retina.train(*tiny_run, "data.val=null")
    assert (first.out / "split/val.json").exists()
    second = retina.train(*tiny_run, "train.steps=2", overwrite=True)
    assert second.metrics["images"] == 3 and not (second.out / "split").exists()
    assert [event.step for event in load_tensorboard(second.out).Scalars("loss/box")] == [1, 2]


def test_saved_config_repeats_the_run(tiny_run, tmp_path):
    first = retina.train(*tiny_run)
    assert have_same_weights(first.model, retina.train(first.out / "config.yaml", f"out={tmp_path / 'again'}").model)


def test_non_finite_loss_names_the_term_and_the_images(tiny_run, tmp_path, monkeypatch):
    compute_losses = DetectionCriterion.forward
    steps = itertools.count(1)

    def compute_diverging_losses(*arguments):
        losses = compute_losses(*arguments)
        return losses | {"box": losses["box"] * (torch.nan if next(steps) == 6 else 1)}

    monkeypatch.setattr(DetectionCriterion, "forward", compute_diverging_losses)
    with pytest.raises(retina.RunError, match=r"(?s)the box loss is not finite at step 6.*train/00\d\d\.jpg"):
        retina.train(*tiny_run, "train.steps=12")
    assert all(parameter.isfinite().all() for parameter in load_model(tmp_path / "run/last.safetensors").parameters())


def test_tta_flips_only_if_training_flips(tiny_run, tmp_path):
    def train_views(*settings):
        spec = read_spec(retina.train(*tiny_run, "detect.zooms=[1, 1, 1.25, 1.25]", *settings).model)
        return [tuple(vars(view).values()) for view in spec.decoding.views]

    assert train_views() == [(1, False), (1, True), (1.25, False), (1.25, True)]
    assert train_views("augment.transforms=[]", f"out={tmp_path / 'unflipped'}") == [(1, False), (1.25, False)]
