"""The recommended next steps, ranked by a rough estimate of the AP that each could gain."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from retina.evaluation.report.findings import ClassFindings, Findings
from retina.evaluation.report.history import TrainingHistory

_MAX_RECOMMENDATIONS = 4
_MIN_GAIN = 0.01
_MIN_USEFUL_AP50 = 0.05
_MAX_INTERVAL_WIDTH = 0.1
_MIN_TRAINING_BOXES = 300  # with fewer, the likely cause of a weak class is lack of data
_MAX_LISTED_NAMES = 4


class Recommendation(NamedTuple):
    gain: float
    action: str
    reason: str
    section_id: str  # of the evidence on the page


def list_recommendations(findings: Findings, history: TrainingHistory) -> list[Recommendation]:
    """At least one recommendation, the most valuable first."""
    # An undertrained model makes errors of every type, so training longer precedes the other steps.
    recommendations = [*_recommend_for_training(history), *_rank_recommendations(findings)]
    if not recommendations:
        reason = "No type of error costs much here. Evaluate images from where the model will be used, then export it."
        return [Recommendation(0, "Try it on new images.", reason, "errors")]
    return recommendations[:_MAX_RECOMMENDATIONS]


def _recommend_for_training(history: TrainingHistory) -> Iterator[Recommendation]:
    if rise := history.find_rising_ap():
        (earlier_step, earlier_ap, _), (last_step, last_ap, _) = rise
        yield Recommendation(
            last_ap - earlier_ap,
            "Train longer.",
            f"AP was still rising, from {earlier_ap:.3f} at step {earlier_step} to {last_ap:.3f} at step {last_step}. "
            "Start a run with at least twice the `train.minutes`, `train.epochs` or `train.steps`.",
            "training",
        )


def _rank_recommendations(findings: Findings) -> list[Recommendation]:
    ap50 = findings.metrics["AP50"]
    if ap50 < _MIN_USEFUL_AP50:
        reason = f"AP50 is {ap50:.3f}. Run `retina check`, inspect its visualizations, and train for longer."
        return [Recommendation(1, "Find out why almost nothing is detected.", reason, "galleries")]
    candidates = [
        *_recommend_for_ground_truth(findings),
        *_recommend_for_classes(findings),
        *_recommend_for_errors(findings),
        *_recommend_for_sizes(findings),
    ]
    return sorted((candidate for candidate in candidates if candidate.gain >= _MIN_GAIN), reverse=True)


def _recommend_for_ground_truth(findings: Findings) -> Iterator[Recommendation]:
    kinds = [label_error.kind for label_error in findings.label_errors]
    if kinds:
        yield Recommendation(
            max(len(kinds) / findings.gt_counts_by_area["all"] / 2, _MIN_GAIN),
            f"Check {_format_count(len(kinds), 'probable label error')}.",
            f"The model detects {_format_count(kinds.count('missing box'), 'object')} with no ground-truth box, and "
            f"predicts another class for {_format_count(kinds.count('wrong class'), 'annotation')}. If it is right, "
            "the training annotations probably have the same errors.",
            "label-errors-heading",
        )
    lower, upper = findings.interval or (0, 1)
    if upper - lower > _MAX_INTERVAL_WIDTH:
        uncertainty = "there is no confidence interval for the AP"
        if findings.interval:
            uncertainty = f"the AP's 95% confidence interval is {lower:.2f} to {upper:.2f}"
        reason = f"With {_format_count(findings.metrics['images'], 'image')}, {uncertainty}."
        yield Recommendation(min((upper - lower) / 4, 0.1), "Evaluate more images.", reason, "classes")


def _recommend_for_classes(findings: Findings) -> Iterator[Recommendation]:
    evaluated_classes = [entry for entry in findings.classes if entry.gt_count]
    untrained_names = [entry.name for entry in evaluated_classes if entry.training_box_count == 0]
    if untrained_names:
        yield Recommendation(
            len(untrained_names) / len(evaluated_classes),
            f"Add training images of {_format_names(untrained_names)}.",
            "The model was trained on no such boxes, so all of them are false negatives.",
            "classes",
        )

    median_ap = float(np.median([entry.ap or 0 for entry in evaluated_classes]))
    weak_classes = [
        entry for entry in evaluated_classes if (entry.ap or 0) < 0.8 * median_ap and entry.training_box_count != 0
    ]
    weak_classes = sorted(weak_classes, key=lambda entry: entry.ap or 0)[:3]
    if not weak_classes:
        return
    names = _format_names([entry.name for entry in weak_classes])
    action = f"Inspect the false negatives of {names}, and add such images."
    if all(entry.training_box_count and entry.training_box_count < _MIN_TRAINING_BOXES for entry in weak_classes):
        action = f"Annotate more images of {names}."
    yield Recommendation(
        sum(median_ap - (entry.ap or 0) for entry in weak_classes) / len(evaluated_classes),
        action,
        f"{'; '.join(map(_format_class_ap, weak_classes))}. The median class has {median_ap:.2f}.",
        "classes",
    )


def _recommend_for_errors(findings: Findings) -> Iterator[Recommendation]:
    costs = findings.error_costs
    metrics = findings.metrics
    confusions = findings.class_confusions
    if confusions.any():
        gt_label, predicted_label = np.unravel_index(confusions.argmax(), confusions.shape)
        gt_name = findings.classes[gt_label].name
        predicted_name = findings.classes[predicted_label].name
        yield Recommendation(
            costs["classification"],
            f"Reduce the confusion of {gt_name} with {predicted_name}.",
            f"Classification errors cost {costs['classification']:.3f} AP50, and {gt_name} is predicted as "
            f"{predicted_name} {_format_count(int(confusions.max()), 'time')}. Check that both are annotated "
            "consistently and add examples of both, or merge them with `data.classes`.",
            "confusion",
        )
    yield Recommendation(
        costs["localization"] + max(0.6 * metrics["AP50"] - metrics["AP75"], 0) / 2,
        "Improve the localization.",
        f"AP falls from {metrics['AP50']:.2f} at an IoU of 0.5 to {metrics['AP75']:.2f} at 0.75, and localization "
        f"errors cost {costs['localization']:.3f} AP50. Check that the ground-truth boxes are tight; raise "
        "`input.size` or train for longer.",
        "errors",
    )
    yield Recommendation(
        costs["background"],
        "Inspect the false positives.",
        f"Detections on the background cost {costs['background']:.3f} AP50. Annotate those that are real objects; "
        "for the others, add training images of such backgrounds.",
        "galleries",
    )
    yield Recommendation(
        costs["missed"],
        "Add images like those with false negatives.",
        f"Objects that are not detected at any score cost {costs['missed']:.3f} AP50.",
        "galleries",
    )
    yield Recommendation(
        costs["duplicate"],
        "Lower `detect.nms_iou`.",
        f"Duplicate detections that survive NMS cost {costs['duplicate']:.3f} AP50.",
        "errors",
    )


def _recommend_for_sizes(findings: Findings) -> Iterator[Recommendation]:
    small_ap = findings.metrics["APs"]
    larger_ap = findings.metrics["APm"] or findings.metrics["APl"]
    small_fraction = findings.gt_counts_by_area["small"] / findings.gt_counts_by_area["all"]
    if small_ap is not None and larger_ap and small_ap < 0.7 * larger_ap:
        yield Recommendation(
            small_fraction * (larger_ap - small_ap) / 2,
            "Raise the resolution for small objects.",
            f"{small_fraction:.0%} of the objects are under 32 px, with an AP of {small_ap:.2f} against "
            f"{larger_ap:.2f} for larger ones. Train with a higher `input.size`, or use sharper images.",
            "sizes",
        )


def _format_class_ap(entry: ClassFindings) -> str:
    description = f"{entry.name} has AP {entry.ap or 0:.2f}"
    if entry.training_box_count:
        description += f" from {entry.training_box_count} training boxes"
    return description


def _format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def _format_names(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    if len(names) > _MAX_LISTED_NAMES:
        listed_names = names[: _MAX_LISTED_NAMES - 1]
        return f"{', '.join(listed_names)} and {len(names) - len(listed_names)} more"
    return f"{', '.join(names[:-1])} and {names[-1]}"
