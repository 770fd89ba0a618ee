"""Injects label errors into a copy of the ground truth, and counts how many the report's list of label errors finds."""

import argparse
from dataclasses import replace

import numpy as np

import retina
from retina.evaluation.evaluator import Evaluation, evaluate_detector
from retina.evaluation.inputs import select_evaluation_images
from retina.evaluation.label_errors import find_label_errors
from retina.evaluation.matches import match_predictions
from retina.structures.boxes import box_iou

_TRIAL_COUNT = 3


def run_trial(evaluation: Evaluation, count_per_kind: int, seed: int) -> None:
    """Relabels `count_per_kind` boxes, removes as many, and prints how many of them are listed as label errors."""
    dataset = evaluation.dataset
    class_count = len(dataset.class_names)
    injected_count = 2 * count_per_kind
    rng = np.random.default_rng(seed)
    injected_indices = rng.permutation(len(dataset.labels))[:injected_count]
    relabeled_indices, removed_indices = np.split(injected_indices, 2)
    labels = dataset.labels.copy()
    labels[relabeled_indices] = (labels[relabeled_indices] + rng.integers(1, class_count, count_per_kind)) % class_count
    is_kept = ~np.isin(np.arange(len(labels)), removed_indices)

    matches = match_predictions(replace(dataset, labels=labels).select_annotations(is_kept), evaluation.predictions)
    detection_indices = np.array([error.detection_index for error in find_label_errors(matches)], int)
    listed = matches.predictions[detection_indices]
    is_match = dataset.image_indices[injected_indices, None] == listed.image_indices
    is_match &= box_iou(dataset.get_boxes_xyxy()[injected_indices, None], listed.get_boxes_xyxy()) >= 0.5
    is_top_ranked = is_match[:, :injected_count].any(axis=1)
    print(
        f"{injected_count} injected errors: the first {injected_count} entries have "
        f"{is_top_ranked[:count_per_kind].sum()} wrong classes and {is_top_ranked[count_per_kind:].sum()} missing "
        f"boxes; all {len(listed)} entries have {is_match.any(axis=1).sum()} errors."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("annotations")
    parser.add_argument("--each", type=int, default=15, help="the number of boxes to remove, and to relabel")
    arguments = parser.parse_args()
    detector = retina.load(arguments.model)
    dataset = select_evaluation_images(arguments.annotations, None, None, [(arguments.model, detector.spec)]).dataset
    if len(dataset.labels) < 2 * arguments.each:
        parser.error(f"--each {arguments.each} needs {2 * arguments.each} boxes, but there are {len(dataset.labels)}")
    evaluation = evaluate_detector(detector, dataset)
    for seed in range(_TRIAL_COUNT):
        run_trial(evaluation, arguments.each, seed)


if __name__ == "__main__":
    main()
