"""AP and AR from pycocotools, the reference implementation."""

import io
from contextlib import redirect_stdout

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from retina.data.annotations.dataset import DetectionDataset
from retina.evaluation.matches import get_max_detections, is_federated, rank_image_ids
from retina.evaluation.predictions import DatasetPredictions
from retina.runtime.errors import InputError

MAX_REFERENCE_BOXES = 2000  # in one image; pycocotools loops over every pair of a box and a detection in Python


def check_reference_limits(dataset: DetectionDataset) -> None:
    """Raises `InputError` for a dataset that pycocotools would evaluate wrongly, or for hours."""
    if is_federated(dataset):
        raise InputError(f"{dataset.source}: needs LVIS's rules, which pycocotools lacks. Omit --reference.")
    if dataset.count_max_boxes() > MAX_REFERENCE_BOXES:
        raise InputError(
            f"{dataset.source}: an image has over {MAX_REFERENCE_BOXES:,} boxes, the limit for pycocotools, whose time "
            "is quadratic in that count. Omit --reference."
        )


def run_pycocotools(dataset: DetectionDataset, predictions: DatasetPredictions) -> tuple[np.ndarray, np.ndarray]:
    """Runs `COCOeval` on the arrays.

    Returns:
        AP of shape (area ranges, IoU thresholds, classes), and recall with a leading axis for 1, 10 and all
        detections. Both are NaN without ground truth.
    """
    image_ids = rank_image_ids(dataset)
    gt_columns = {
        "image_id": image_ids[dataset.image_indices],
        "category_id": dataset.labels,
        "bbox": dataset.boxes,
        "area": dataset.areas,
        "iscrowd": dataset.is_crowd.astype(int),
    }
    detection_columns = {
        "image_id": image_ids[predictions.image_indices],
        "category_id": predictions.labels,
        "bbox": predictions.boxes,
        "area": predictions.boxes[:, 2] * predictions.boxes[:, 3],
        "score": predictions.scores,
    }
    with redirect_stdout(io.StringIO()):
        evaluator = COCOeval(_build_coco(dataset, gt_columns), _build_coco(dataset, detection_columns), "bbox")
        evaluator.params.maxDets = [1, 10, get_max_detections(dataset)]
        evaluator.evaluate()
        evaluator.accumulate()
    # The axes of "precision" are IoU, recall, class, area and detection limit; "recall" lacks the second.
    ap = np.asarray(evaluator.eval["precision"])[..., -1].mean(1).transpose(2, 0, 1)
    recall = np.asarray(evaluator.eval["recall"]).transpose(3, 2, 0, 1)
    return np.where(ap < 0, np.nan, ap), np.where(recall < 0, np.nan, recall)


def _build_coco(dataset: DetectionDataset, columns: dict[str, np.ndarray]) -> COCO:
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    # Ids start at 1, since pycocotools takes a match with annotation 0 for no match.
    annotations = [dict(zip(columns, row, strict=True), id=number) for number, row in enumerate(rows, 1)]
    images = [{"id": image_id} for image_id in range(len(dataset))]
    categories = [{"id": label} for label in range(len(dataset.class_names))]
    coco = COCO()
    coco.dataset = {"images": images, "categories": categories, "annotations": annotations}  # type: ignore[typeddict-item]
    coco.createIndex()
    return coco
