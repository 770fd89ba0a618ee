"""What the evaluation tests share."""

from dataclasses import replace

import retina
from retina.data.annotations.discovery import read_dataset
from retina.data.annotations.image_hashes import compute_image_hashes, encode_image_hashes
from retina.evaluation.results_file import evaluate_results, read_results
from retina.model.serialization import encode_model, load_model
from tests.helpers import write_file


def build_detection(image_id, category_id, bbox, score=0.9):
    return {"image_id": image_id, "category_id": category_id, "bbox": list(bbox), "score": score}


def build_perfect_detections(coco):
    return [build_detection(entry["image_id"], entry["category_id"], entry["bbox"]) for entry in coco["annotations"]]


def write_inputs(directory, coco, detections):
    """Returns the `data` and `predictions` arguments of `retina.evaluate`."""
    return {
        "data": write_file(directory / "annotations.json", coco),
        "predictions": write_file(directory / "results.json", detections),
    }


def evaluate_detections(directory, coco, detections, reference=False):
    return retina.evaluate(**write_inputs(directory, coco, detections), reference=reference).metrics


def load_evaluation(directory, coco, detections):
    paths = write_inputs(directory, coco, detections)
    return evaluate_results(read_results(paths["predictions"]), read_dataset(paths["data"]))


def copy_model(source_path, output_path, training_paths):
    """Copies a model with other training images. None stands for a file from before they were recorded."""
    hashes = None
    if training_paths is not None:
        hashes = encode_image_hashes(compute_image_hashes([str(path) for path in training_paths]))
    model = load_model(source_path)
    model.spec = replace(model.spec, training_image_hashes=hashes)
    return write_file(output_path, encode_model(model))
