import shutil

import numpy as np
import pytest

import retina
from retina.evaluation.thresholds import ThresholdTarget
from tests.evaluation.helpers import build_detection, load_evaluation
from tests.helpers import build_coco, generate_ground_truth, generate_noisy_detections, write_file


@pytest.mark.parametrize(
    "target", [ThresholdTarget(), ThresholdTarget(min_precision=0.9), ThresholdTarget(min_recall=0.7)]
)
def test_thresholds_equal_exhaustive_search(tmp_path, target):
    coco = generate_ground_truth(40, 0)
    evaluation = load_evaluation(tmp_path, coco, generate_noisy_detections(coco, 0))
    for label, fitted in enumerate(evaluation.fit_thresholds(target).values()):
        scores, is_true_positive = evaluation.matches.rank_detections(label)
        precision = np.array([is_true_positive[scores >= score].mean() for score in scores])
        recall = np.array([is_true_positive[scores >= score].sum() / fitted.boxes for score in scores])
        if target.min_precision:
            assert fitted.precision >= 0.9
            assert fitted.recall == recall[precision >= 0.9].max()
        elif target.min_recall:
            assert fitted.recall >= 0.7
            assert fitted.precision == precision[recall >= 0.7].max()
        else:
            best_f1 = np.max(2 * precision * recall / (precision + recall + 1e-12))
            assert 2 / (1 / fitted.precision + 1 / fitted.recall) == pytest.approx(best_f1)
        assert fitted.meets_goal
        assert not fitted.is_common


def test_class_with_few_boxes_takes_common_threshold(tmp_path):
    boxes = [(1, 1 if index < 20 else 2, (20 * index, 0, 10, 10)) for index in range(22)]
    detections = [build_detection(*box, 0.8) for box in boxes[:21]] + [build_detection(1, 1, (0, 50, 10, 10), 0.4)]
    evaluation = load_evaluation(tmp_path, build_coco(boxes, shape=(100, 500)), detections)
    dog = evaluation.fit_thresholds(ThresholdTarget())["dog"]
    assert (dog.threshold, dog.is_common, dog.recall) == (pytest.approx(0.6), True, 0.5)
    assert not evaluation.fit_thresholds(ThresholdTarget(min_recall=0.9))["dog"].meets_goal


def test_min_recall_keeps_extra_recall_at_equal_precision(tmp_path):
    coco = generate_ground_truth(20, 0)
    detections = [entry | {"score": 1 - entry["id"] / 100} for entry in coco["annotations"]]
    evaluation = load_evaluation(tmp_path, coco, detections)
    assert evaluation.fit_thresholds(ThresholdTarget(min_recall=0.5))["cat"].recall == 1


def test_stored_thresholds_affect_predict_but_not_eval(trained, shapes, tmp_path):
    data = shapes / "val.json"
    refitted = retina.fit_thresholds(trained.model, data=data).classes
    assert retina.load(trained.model).thresholds == {name: fitted.threshold for name, fitted in refitted.items()}

    strict_path = tmp_path / "strict.safetensors"
    retina.fit_thresholds(trained.model, data=shapes / "train.json", split="train", min_recall=0.2, out=strict_path)
    detector = retina.load(strict_path)
    thresholds = np.array(list(detector.thresholds.values()))
    assert len(set(thresholds)) > 1
    image_paths = sorted((shapes / "train").glob("*.jpg"))[:6]
    expected_counts = [
        int((detections.scores >= thresholds[detections.labels]).sum())
        for detections in detector.predict(image_paths, 0.02)
    ]
    assert sum(expected_counts) > 0
    assert [len(detections) for detections in detector.predict(image_paths)] == expected_counts
    assert retina.evaluate(strict_path, data=data).metrics == trained.metrics


def test_thresholds_replace_only_their_input_or_own_output(trained, shapes, tmp_path):
    data = shapes / "val.json"
    model_path = shutil.copytree(trained.out, tmp_path / "run") / "best.safetensors"
    result = retina.fit_thresholds(model_path, data=data, min_recall=0.1, out=model_path)
    thresholds = retina.load(model_path).thresholds
    assert thresholds == {name: fitted.threshold for name, fitted in result.classes.items()}
    assert thresholds != retina.load(trained.model).thresholds

    user_path = write_file(tmp_path / "user.safetensors", "the user's")
    for path in (model_path, user_path):
        content = path.read_bytes()
        with pytest.raises(retina.InputError, match="--overwrite"):
            retina.fit_thresholds(trained.model, data=data, out=path)
        assert path.read_bytes() == content
    retina.fit_thresholds(trained.model, data=data, out=user_path, overwrite=True)
    retina.fit_thresholds(model_path, data=data, out=user_path)
