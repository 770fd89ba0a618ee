import json

import numpy as np
import pytest

import retina
from retina.evaluation.bootstrap import bootstrap_average_precision, sample_bootstrap_counts
from tests.evaluation.helpers import evaluate_detections, load_evaluation
from tests.helpers import generate_ground_truth, generate_noisy_detections, write_file


def repeat_images(entries, image_counts):
    source_ids = np.repeat(np.arange(1, len(image_counts) + 1), image_counts).tolist()
    return [
        entry | {"image_id": new_id}
        for new_id, source_id in enumerate(source_ids, 1)
        for entry in entries
        if entry["image_id"] == source_id
    ]


@pytest.mark.parametrize("seed", range(4))
def test_resample_ap_equals_pycocotools_on_repeated_images(tmp_path, seed):
    coco = generate_ground_truth(8, seed)
    coco["annotations"][0]["iscrowd"] = 1
    detections = generate_noisy_detections(coco, seed)
    evaluation = load_evaluation(tmp_path, coco, detections)
    resample_counts = sample_bootstrap_counts(evaluation.dataset, seed)[:, :3]
    actual = bootstrap_average_precision(evaluation.matches, resample_counts).overall.ap
    expected = []
    for image_counts in resample_counts.T:
        resample = coco | {"annotations": repeat_images(coco["annotations"], image_counts)}
        expected.append(evaluate_detections(tmp_path, resample, repeat_images(detections, image_counts), True)["AP"])
    assert actual == pytest.approx(expected, abs=1e-9)


def test_compare_separates_real_gain_from_sampling_variance(tmp_path):
    coco = generate_ground_truth(60, 0)
    data = write_file(tmp_path / "annotations.json", coco)
    detections = generate_noisy_detections(coco, 1)
    cats = [entry for entry in detections if entry["category_id"] == 1]
    accurate_dogs = [entry for entry in generate_noisy_detections(coco, 2, 0.02) if entry["category_id"] == 2]
    baseline = write_file(tmp_path / "baseline.json", detections)
    improved = write_file(tmp_path / "improved.json", cats + accurate_dogs)
    reseeded = write_file(tmp_path / "reseeded.json", generate_noisy_detections(coco, 3))

    result = retina.compare(baseline, improved, data=data, out=tmp_path / "out")
    assert [entry["better"] for entry in (result.overall, *result.per_class.values())] == ["b", None, "b"]
    assert result.overall["a"] == pytest.approx(retina.evaluate(predictions=baseline, data=data).metrics["AP"])
    assert json.loads((tmp_path / "out/compare.json").read_text())["per_class"]["cat"]["interval"] == [0, 0]
    assert retina.compare(improved, baseline, data=data).overall["better"] == "a"
    assert retina.compare(baseline, reseeded, data=data).overall["better"] is None
