import json
import tracemalloc

import hotcoco
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import retina
from retina.evaluation import overlaps
from retina.evaluation.metrics import SUMMARY_METRICS, list_metric_notes
from tests.evaluation.helpers import (
    build_detection,
    build_perfect_detections,
    evaluate_detections,
    load_evaluation,
    write_inputs,
)
from tests.helpers import build_coco, generate_ground_truth, generate_noisy_detections, get_real_data

BOXES = [(1, 1, (2, 2, 20, 20)), (1, 2, (30, 10, 20, 30))]


def build_grid(box_count):
    """One image with a grid of boxes that do not overlap."""
    boxes = [(1, 1, (12 * (index % 200), 12 * (index // 200), 10, 10)) for index in range(box_count)]
    return build_coco(boxes, shape=(2400, 2400))


def add_lvis_lists(coco, negative_ids, not_exhaustive_ids):
    for image, negative, not_exhaustive in zip(coco["images"], negative_ids, not_exhaustive_ids, strict=True):
        image |= {"neg_category_ids": negative, "not_exhaustive_category_ids": not_exhaustive}
    return coco


@pytest.mark.parametrize("reference", [False, True])
def test_metrics_equal_cocoapi_example(reference):
    directory = get_real_data("cocoapi-example")
    expected = json.loads((directory / "expected_stats.json").read_text())
    metrics = retina.evaluate(
        data=directory / expected["gt"], predictions=directory / expected["detections"], reference=reference
    ).metrics
    assert [metrics[name] for name in SUMMARY_METRICS] == pytest.approx(expected["stats"], abs=1e-6)


@settings(max_examples=25)
@given(seed=st.integers(0, 10_000), grid_size=st.sampled_from([1, 32]))
def test_metrics_equal_pycocotools_on_random_results(tmp_path, seed, grid_size):
    """With crowds, explicit areas, unsorted ids and empty boxes. The coarse grid ties IoUs, and hits area limits."""
    rng = np.random.default_rng(seed)

    def sample_box():
        return (rng.integers(0, [60, 60, 130, 130]) // grid_size * grid_size).tolist()

    image_ids = rng.permutation(50)[:3].tolist()
    boxes = [(int(rng.choice(image_ids)), int(rng.choice([0, 7, 900])), sample_box()) for _ in range(60)]
    coco = build_coco(boxes, "abc", [(900, "x"), (0, "y"), (7, "z"), (8, "unused")], (200, 200)) | {"info": {}}
    for image, image_id in zip(coco["images"], image_ids, strict=True):
        image["id"] = image_id
    detections = []
    for entry in coco["annotations"]:
        entry["area"] = rng.choice([0.7, 1]) * entry["bbox"][2] * entry["bbox"][3]
        entry["iscrowd"] = int(rng.random() < 0.1)
        jittered_box = (entry["bbox"] + rng.integers(0, 12, 4)).tolist()
        for box in (jittered_box, sample_box(), entry["bbox"]):
            detections.append(build_detection(entry["image_id"], entry["category_id"], box, rng.integers(1, 6) / 5))

    metrics = evaluate_detections(tmp_path, coco, detections)
    ground_truth = COCO(tmp_path / "annotations.json")
    evaluator = COCOeval(ground_truth, ground_truth.loadRes(detections), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    actual = [-1 if metrics[name] is None else metrics[name] for name in SUMMARY_METRICS]
    assert actual == pytest.approx(evaluator.stats, abs=1e-9)


@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize("annotation_ids", [(0, 1), (5, 5)])
def test_metrics_ignore_annotation_ids(tmp_path, annotation_ids, reference):
    coco = build_coco(BOXES)
    for entry, annotation_id in zip(coco["annotations"], annotation_ids, strict=True):
        entry["id"] = annotation_id
    assert evaluate_detections(tmp_path, coco, build_perfect_detections(coco), reference)["AP"] == pytest.approx(1)


@pytest.mark.parametrize("reference", [False, True])
def test_no_detections_give_zero_ap_and_note(tmp_path, reference):
    metrics = evaluate_detections(tmp_path, build_coco(BOXES), [], reference)
    assert (metrics["AP"], metrics["APl"]) == (0, None)
    assert "longer training" in list_metric_notes(metrics)[0]


def test_class_without_ground_truth_has_null_ap_and_false_positive_count(tmp_path):
    metrics = evaluate_detections(tmp_path, build_coco(BOXES[:1]), build_perfect_detections(build_coco(BOXES)))
    assert metrics["per_class"]["dog"] == {"AP": None, "AP50": None, "boxes": 0, "false_alarms": 1}
    assert metrics["AP"] == pytest.approx(1)


def test_detection_limit_is_100_per_class_and_image(tmp_path):
    coco = build_coco(BOXES)
    false_positives = [build_detection(1, 1, (50, 0, 5, 5), 0.95)] * 100
    per_class = evaluate_detections(tmp_path, coco, false_positives + build_perfect_detections(coco))["per_class"]
    assert (per_class["cat"]["AP"], per_class["dog"]["AP"]) == pytest.approx((0, 1))


@pytest.mark.parametrize("reference", [False, True])
def test_detection_limit_grows_for_dense_image(tmp_path, reference):
    coco = build_grid(130)
    metrics = evaluate_detections(tmp_path, coco, build_perfect_detections(coco), reference)
    assert (metrics["AP"], metrics["AR100"]) == pytest.approx((1, 1))
    assert "130" in list_metric_notes(metrics)[0]


def test_lvis_rules_count_only_verified_false_positives(tmp_path):
    """The false positives outrank the true ones, so AP is true positives / (true + counted false positives)."""
    box = (2, 2, 20, 20)
    coco = build_coco([(1, 1, box), (2, 1, box), (2, 2, (30, 2, 20, 20))], ["a.jpg", "b.jpg", "c.jpg", "d.jpg"])
    false_positives = [build_detection(image_id, 1, (40, 30, 9, 9), 0.95) for image_id in (1, 2, 3, 4)]
    detections = build_perfect_detections(coco) + false_positives
    assert evaluate_detections(tmp_path, coco, detections)["per_class"]["cat"]["AP"] == pytest.approx(2 / 6)

    # Cats are exhaustively annotated in image 1, partly in image 2, absent from image 3 and unverified in image 4.
    add_lvis_lists(coco, negative_ids=[[], [], [1], [2]], not_exhaustive_ids=[[], [1], [], []])
    metrics = evaluate_detections(tmp_path, coco, detections)
    assert metrics["per_class"]["cat"]["AP"] == pytest.approx(2 / 4)
    assert (metrics["protocol"], metrics["max_detections"]) == ("LVIS", 300)
    with pytest.raises(retina.InputError, match="LVIS's rules"):
        evaluate_detections(tmp_path, coco, detections, reference=True)


@pytest.mark.parametrize(("unverified_count", "expected_ap"), [(299, 1), (300, 0)])
def test_lvis_detection_limit_is_300_per_image(tmp_path, unverified_count, expected_ap):
    coco = add_lvis_lists(build_coco(BOXES[:1]), negative_ids=[[]], not_exhaustive_ids=[[]])
    detections = build_perfect_detections(coco) + [build_detection(1, 2, (40, 30, 9, 9), 0.95)] * unverified_count
    assert evaluate_detections(tmp_path, coco, detections)["AP"] == pytest.approx(expected_ap)


def test_lvis_metrics_equal_hotcoco(tmp_path):
    coco = generate_ground_truth(30, 0)
    coco["annotations"] = coco["annotations"][::3]
    for entry in coco["annotations"]:
        entry["area"] = entry["bbox"][2] * entry["bbox"][3]
    add_lvis_lists(coco, negative_ids=[[1], [], [2]] * 10, not_exhaustive_ids=[[2], [1], [], [], [], [1]] * 5)
    detections = generate_noisy_detections(generate_ground_truth(30, 0), 1)
    metrics = evaluate_detections(tmp_path, coco, detections)
    ground_truth = hotcoco.COCO(str(tmp_path / "annotations.json"))
    evaluator = hotcoco.COCOeval(ground_truth, ground_truth.load_res(detections), "bbox", lvis_style=True)
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    assert [metrics["AP"], metrics["AP50"], metrics["AP75"]] == pytest.approx(evaluator.stats[:3], abs=1e-9)


def test_find_overlaps_in_blocks_equals_dense_matrix(tmp_path):
    rng = np.random.default_rng(0)
    gt_boxes, detection_boxes = rng.uniform(1, [1000, 1000, 90, 90], (2, 700, 4)).tolist()
    coco = build_coco([(1, 1, box) for box in gt_boxes], shape=(1100, 1100))
    evaluation = load_evaluation(tmp_path, coco, [build_detection(1, 1, box) for box in detection_boxes])
    pairs = overlaps.find_overlaps(evaluation.dataset, evaluation.predictions)
    actual = np.zeros((700, 700))
    actual[pairs.detection_indices, pairs.gt_indices] = pairs.ious
    expected = overlaps.compute_coco_iou(detection_boxes, gt_boxes, [0] * 700)
    assert len(pairs.ious) > 700
    np.testing.assert_array_equal(actual, np.where(expected >= 0.1, expected, 0))


def test_dense_image_needs_no_quadratic_memory(tmp_path):
    coco = build_grid(2000)
    evaluation = load_evaluation(tmp_path, coco, build_perfect_detections(coco))
    overlaps.find_overlaps(evaluation.dataset, evaluation.predictions)  # imports SciPy
    tracemalloc.start()
    ap = evaluation.metrics["AP"]
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert ap == pytest.approx(1)
    assert peak_bytes < 2000 * 2000  # an eighth of the dense IoU matrix


def test_evaluate_refuses_images_over_limits(tmp_path, monkeypatch):
    with pytest.raises(retina.InputError, match="a.jpg has over 30,000 boxes"):
        evaluate_detections(tmp_path, build_grid(30_001), [])
    with pytest.raises(retina.InputError, match="over 2,000 boxes, the limit for pycocotools"):
        evaluate_detections(tmp_path, build_grid(2001), [], reference=True)
    monkeypatch.setattr(overlaps, "MAX_OVERLAPS_PER_IMAGE", 1000)
    stacked = build_coco([(1, 1, (2, 2, 20 + index / 8, 20)) for index in range(40)])
    with pytest.raises(retina.InputError, match="a.jpg has over 1,000 overlapping pairs"):
        retina.evaluate(**write_inputs(tmp_path, stacked, build_perfect_detections(stacked)))
