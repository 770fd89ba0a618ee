import json

import numpy as np
import pytest

import retina
from tests.evaluation.helpers import build_detection, build_perfect_detections, evaluate_detections, write_inputs
from tests.helpers import (
    build_coco,
    generate_ground_truth,
    generate_noisy_detections,
    get_real_data,
    write_file,
    write_noise_image,
)

BOX_CONVERSIONS = {
    r"corners, \[x1": lambda x, y, width, height: [x, y, x + width, y + height],
    r"corners, \[y1": lambda x, y, width, height: [y, x, y + height, x + width],
    "centers": lambda x, y, width, height: [x + width / 2, y + height / 2, width, height],
    "normalized": lambda x, y, width, height: [x / 640, y / 640, width / 640, height / 640],
}


def build_document(coco, info):
    return coco | {"info": info, "annotations": build_perfect_detections(coco)}


@pytest.mark.parametrize("unusual_id", ["photo-1", 2**40, 2**70])
def test_detections_file_keeps_unusual_ids(tmp_path, unusual_id):
    coco = {
        "images": [{"id": unusual_id, "file_name": "a.jpg"}],
        "categories": [{"id": unusual_id, "name": "cat"}],
        "annotations": [{"image_id": unusual_id, "category_id": unusual_id, "bbox": [1, 1, 10, 10]}],
    }
    detections = build_perfect_detections(coco)
    result = retina.evaluate(**write_inputs(tmp_path, coco, detections), out=tmp_path / "out", report=False)
    assert result.metrics["APs"] == pytest.approx(1)
    assert json.loads((tmp_path / "out/detections.json").read_text()) == detections


@pytest.mark.parametrize("change", [{"image_id": 9}, {"category_id": 9}, {"score": None}, {"bbox": [1, 2]}])
def test_invalid_detection_is_refused(tmp_path, change):
    coco = build_coco([(1, 1, (2, 2, 20, 20))])
    with pytest.raises(retina.InputError, match=next(iter(change))):
        evaluate_detections(tmp_path, coco, [build_perfect_detections(coco)[0] | change])


@pytest.mark.parametrize("box_format", BOX_CONVERSIONS)
@pytest.mark.parametrize("is_document", [False, True])
def test_other_box_format_is_refused(tmp_path, box_format, is_document):
    coco = generate_ground_truth(20, 0)
    detections = generate_noisy_detections(coco, 0)
    for detection in detections:
        detection["bbox"] = BOX_CONVERSIONS[box_format](*detection["bbox"])
    with pytest.raises(retina.InputError, match=f"bbox .*{box_format}"):
        evaluate_detections(tmp_path, coco, coco | {"annotations": detections} if is_document else detections)


def test_corners_are_refused_although_they_reach_some_ap(tmp_path):
    coco = build_coco([(1, 1, (10 + index, 10, 160, 120)) for index in range(12)], shape=(200, 200))
    convert = BOX_CONVERSIONS[r"corners, \[x1"]
    detections = [build_detection(1, 1, convert(*entry["bbox"])) for entry in coco["annotations"]]
    with pytest.raises(retina.InputError, match="corners"):
        evaluate_detections(tmp_path, coco, detections)


@pytest.mark.parametrize("key", ["image_id", "category_id"])
@pytest.mark.parametrize("offset", [1, -1])
@pytest.mark.parametrize("has_unknown_id", [False, True])
def test_id_offset_is_refused(tmp_path, key, offset, has_unknown_id):
    boxes = [(index + 2, 2 + index % 2, (30 * index, 5, 20, 20)) for index in range(6)]
    coco = build_coco(boxes, [f"{name}.jpg" for name in "abcdefgh"], list(enumerate("wxyz", 1)), (40, 200))
    detections = build_perfect_detections(coco)
    if has_unknown_id:
        detections += [build_detection(1, 1, (0, 0, 5, 5), 0.1), build_detection(8, 4, (0, 0, 5, 5), 0.1)]
    with pytest.raises(retina.InputError, match=f"{key} has an offset of {offset} "):
        evaluate_detections(tmp_path, coco, [entry | {key: entry[key] + offset} for entry in detections])


@pytest.mark.parametrize("stem_format", ["{}", "{:06}", "frame-{}"])
def test_file_stems_as_image_ids_are_refused(tmp_path, stem_format):
    numbers = sorted(range(1, 13), key=str)
    boxes = [(image_id, 1, (15 * number, 5, 14, 30)) for image_id, number in enumerate(numbers, 1)]
    coco = build_coco(boxes, [f"{stem_format.format(number)}.jpg" for number in numbers], shape=(40, 200))
    detections = build_perfect_detections(coco)
    for detection, number in zip(detections, numbers, strict=True):
        detection["image_id"] = f"frame-{number}" if "frame" in stem_format else number
    with pytest.raises(retina.InputError, match="image_id is the .* file name"):
        evaluate_detections(tmp_path, coco, detections)


def test_contiguous_class_indices_on_coco_are_refused(tmp_path):
    directory = get_real_data("cocoapi-example")
    data = directory / "instances_val2014_100.json"
    category_ids = sorted(category["id"] for category in json.loads(data.read_text())["categories"])
    detections = json.loads((directory / "instances_val2014_fakebbox100_results.json").read_text())
    for detection in detections:
        detection["category_id"] = category_ids.index(detection["category_id"])
    with pytest.raises(retina.InputError, match="category_id is a position, counted from 0"):
        retina.evaluate(data=data, predictions=write_file(tmp_path / "results.json", detections))


@pytest.mark.parametrize("jitter", [0.2, 0.4, 1])
def test_poor_detections_are_not_refused(tmp_path, jitter):
    for seed in range(8):
        coco = generate_ground_truth(2 + 3 * seed, seed)
        detections = generate_noisy_detections(coco, seed, jitter)
        for detection in detections:
            detection["bbox"] = np.abs(detection["bbox"]).tolist()
        assert evaluate_detections(tmp_path, coco, detections)["AP"] < 0.3


@pytest.mark.parametrize(
    ("info", "message"),
    [({"thresholds": {"cat": 0.02, "dog": 0.4}}, "predict .* --threshold 0.02"), ({"complete": False}, "--resume")],
)
def test_incomplete_predictions_are_refused(tmp_path, info, message):
    coco = generate_ground_truth(2, 0)
    paths = write_inputs(tmp_path, coco, build_document(coco, info))
    with pytest.raises(retina.InputError, match=message):
        retina.evaluate(**paths)
    with pytest.raises(retina.InputError, match=message):
        retina.compare(paths["predictions"], paths["predictions"], data=paths["data"])


@pytest.mark.parametrize("info", [{"thresholds": {"cat": 0.02, "dog": 0.02}}, "another program's text", None])
def test_document_is_joined_by_file_and_class_names(tmp_path, info):
    coco = generate_ground_truth(3, 0)
    document = build_document(coco, info)
    document["images"] = [
        {"id": 4 - image["id"], "file_name": f"photos/{image['file_name']}"} for image in coco["images"]
    ]
    document["categories"] = [{"id": 1, "name": "dog"}, {"id": 2, "name": "cat"}]
    for detection in document["annotations"]:
        detection |= {"image_id": 4 - detection["image_id"], "category_id": 3 - detection["category_id"]}
    assert evaluate_detections(tmp_path, coco, document)["AP"] == pytest.approx(1)
    document["images"][0]["file_name"] = "other.jpg"
    with pytest.raises(retina.InputError, match="0.jpg"):
        evaluate_detections(tmp_path, coco, document)


def test_document_is_joined_to_images_of_evaluated_split(tmp_path):
    """The splits have different images under one name."""
    boxes_by_split = {"train": (2, 2, 20, 20), "val": (30, 20, 20, 20)}
    for seed, (split, box) in enumerate(boxes_by_split.items()):
        write_noise_image(tmp_path / f"export/{split}/a.jpg", seed=seed)
        write_file(tmp_path / f"export/{split}.json", build_coco([(1, 1, box)], [f"{split}/a.jpg"]))
    coco = build_coco([(1, 1, boxes_by_split["train"]), (2, 1, boxes_by_split["val"])], ["train/a.jpg", "val/a.jpg"])
    path = write_file(tmp_path / "out/predictions.json", build_document(coco, {"image_root": "../export"}))
    for split in boxes_by_split:
        assert retina.evaluate(predictions=path, data=tmp_path / "export", split=split).metrics["AP"] == 1

    coco = build_coco([(1, 1, boxes_by_split["train"])])
    write_file(path, build_document(coco, {"image_root": "../export/train"}))
    with pytest.raises(retina.InputError, match="no unique entry for val/a.jpg"):
        retina.evaluate(predictions=path, data=tmp_path / "export")
