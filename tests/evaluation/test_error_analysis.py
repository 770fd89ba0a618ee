import hotcoco
import numpy as np
import pytest

from retina.evaluation.error_analysis import classify_errors, compute_confusion_matrix, compute_error_costs
from retina.evaluation.label_errors import find_label_errors
from retina.evaluation.thresholds import compute_precision_recall
from tests.evaluation.helpers import build_detection, load_evaluation
from tests.helpers import build_coco, generate_ground_truth, generate_noisy_detections


def generate_confused_detections(coco):
    """Detections with every type of error."""
    rng = np.random.default_rng(0)
    detections = generate_noisy_detections(coco, 0, 0.15) + generate_noisy_detections(coco, 1, 0.15)[::3]
    for detection in detections:
        if rng.random() < 0.25:
            detection["category_id"] = 3 - detection["category_id"]
    return detections


def test_classify_errors_gives_tide_types(tmp_path):
    coco = build_coco([(1, 1, (0, 0, 20, 20)), (1, 1, (40, 0, 20, 20))])
    detections_by_type = {
        "": build_detection(1, 1, (0, 0, 20, 20), 0.9),
        "duplicate": build_detection(1, 1, (1, 0, 20, 20), 0.8),
        "localization": build_detection(1, 1, (40, 12, 20, 20), 0.7),
        "background": build_detection(1, 1, (0, 30, 9, 9), 0.6),
        "classification": build_detection(1, 2, (40, 0, 20, 20), 0.5),
        "both": build_detection(1, 2, (40, 12, 20, 20), 0.4),
    }
    errors = classify_errors(load_evaluation(tmp_path, coco, list(detections_by_type.values())).matches)
    assert errors.types.tolist() == list(detections_by_type)
    assert errors.gt_indices.tolist() == [-1, 0, 1, -1, 1, 1]


def test_error_costs_equal_hotcoco_tide(tmp_path):
    coco = generate_ground_truth(60, 0)
    for entry in coco["annotations"]:
        entry["area"] = entry["bbox"][2] * entry["bbox"][3]
    detections = generate_confused_detections(coco)
    matches = load_evaluation(tmp_path, coco, detections).matches
    costs = compute_error_costs(matches, classify_errors(matches))
    ground_truth = hotcoco.COCO(str(tmp_path / "annotations.json"))
    evaluator = hotcoco.COCOeval(ground_truth, ground_truth.load_res(detections), "bbox")
    evaluator.evaluate()
    expected = evaluator.tide_errors()["delta_ap"]
    assert min(costs.values()) > 0
    assert list(costs.values()) == pytest.approx(
        [expected[key] for key in ("Cls", "Loc", "Both", "Dupe", "Bkg", "Miss")]
    )


def test_confusion_matrix_agrees_with_precision_and_recall(tmp_path):
    coco = generate_ground_truth(40, 0)
    coco["annotations"][0]["iscrowd"] = 1
    matches = load_evaluation(tmp_path, coco, generate_confused_detections(coco)).matches
    thresholds = np.array([0.3, 0.6])
    matrix = compute_confusion_matrix(matches, thresholds)
    assert np.count_nonzero(matrix) == 8
    for label, gt_count in enumerate(matches.dataset.count_boxes_by_class()):
        precision, recall = compute_precision_recall(*matches.rank_detections(label), gt_count, thresholds[label])
        assert matrix[label, label] / matrix[label].sum() == pytest.approx(recall)
        assert matrix[label, label] / matrix[:, label].sum() == pytest.approx(precision)


def test_confusion_matrix_prefers_true_positive_to_higher_scoring_class(tmp_path):
    boxes = [(0, 0, 20, 20), (40, 0, 20, 20)]
    detections = [build_detection(1, 2, box, 0.9) for box in boxes] + [build_detection(1, 1, boxes[0], 0.6)]
    matches = load_evaluation(tmp_path, build_coco([(1, 1, box) for box in boxes]), detections).matches
    assert compute_confusion_matrix(matches, np.array([0.5, 0.5])).tolist() == [[1, 1, 0], [0, 0, 0], [0, 1, 0]]


def test_planted_label_errors_rank_first(tmp_path):
    coco = generate_ground_truth(60, 0)
    detections = generate_noisy_detections(coco, 0, 0.04)
    annotations = coco["annotations"]
    for entry in annotations[5::40]:
        entry["category_id"] = 3 - entry["category_id"]
    kinds_by_image_id = {entry["image_id"]: "wrong class" for entry in annotations[5::40]}
    kinds_by_image_id |= {entry["image_id"]: "missing box" for entry in annotations[25::40]}
    del annotations[25::40]

    matches = load_evaluation(tmp_path, coco, detections).matches
    image_ids = matches.dataset.image_ids[matches.predictions.image_indices]
    top_errors = find_label_errors(matches)[: len(kinds_by_image_id)]
    correct_count = sum(kinds_by_image_id.get(image_ids[error.detection_index]) == error.kind for error in top_errors)
    assert len(kinds_by_image_id) == 12
    assert correct_count >= 9
