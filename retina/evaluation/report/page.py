"""Rendering the report's template. Jinja escapes every name."""

from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from retina.evaluation.evaluator import Evaluation
from retina.evaluation.metrics import FREQUENCY_METRICS, list_metric_notes
from retina.evaluation.provenance import Provenance
from retina.evaluation.report.advice import list_recommendations
from retina.evaluation.report.crops import attach_crops
from retina.evaluation.report.findings import Findings, compute_findings
from retina.evaluation.report.gallery import build_galleries
from retina.evaluation.report.history import TrainingHistory
from retina.structures.model_spec import DEFAULT_INTENSITY_MAPPING

_MAX_MATRIX_CLASSES = 20
_MAX_CURVES = 120
_SLIDER_THRESHOLDS = np.arange(101) / 100


def render_report(
    evaluation: Evaluation,
    provenance: Provenance,
    thresholds: Mapping[str, float] | None = None,
    history: TrainingHistory | None = None,
) -> str:
    """Builds the self-contained HTML page.

    Args:
        evaluation: Predictions, with at least one ground-truth box.
        provenance: What they were measured on.
        thresholds: Score thresholds by the model's class names. The default is the model's own or, for a results
            file, those with the best F1.
        history: That of the run which trained the model, if it is known.
    """
    history = history or TrainingHistory()
    spec = evaluation.spec
    model_thresholds = {} if spec is None else {info.name: info.threshold for info in spec.classes}
    model_thresholds.update(thresholds or {})
    dataset_names = evaluation.class_mapping.dataset_names
    findings = compute_findings(evaluation, {dataset_names[name]: value for name, value in model_thresholds.items()})
    galleries = build_galleries(findings)
    intensity_mapping = DEFAULT_INTENSITY_MAPPING if spec is None else spec.preprocessing.intensity_mapping
    attach_crops(chain.from_iterable(galleries.values()), evaluation.dataset, intensity_mapping)

    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["number"] = _format_number
    evaluated_classes = sorted((entry for entry in findings.classes if entry.gt_count), key=lambda entry: entry.ap or 0)
    return environment.get_template("page.html").render(
        provenance=provenance,
        has_model_thresholds=bool(model_thresholds),
        findings=findings,
        metrics=findings.metrics,
        notes=[*provenance.list_notes(), *list_metric_notes(findings.metrics)],
        recommendations=list_recommendations(findings, history),
        training_charts=history.build_charts(),
        evaluated_classes=evaluated_classes,
        curve_classes=evaluated_classes[:_MAX_CURVES],
        matrix=_select_matrix_cells(findings),
        frequency_metrics=FREQUENCY_METRICS,
        galleries=galleries,
        class_counts=_count_outcomes_by_threshold(findings),
    )


def _format_number(value: float | None, digits: int = 3) -> str:
    return "–" if value is None else f"{value:.{digits}f}"


def _select_matrix_cells(findings: Findings) -> dict[str, Any]:
    """Keeps the most often confused classes, and sums the others, so that each row and column keeps its total."""
    counts = findings.confusion_matrix
    confusions = findings.class_confusions
    used_labels = np.flatnonzero((counts.sum(0) + counts.sum(1))[:-1])
    confusion_counts = (confusions.sum(0) + confusions.sum(1))[used_labels]
    ranked_labels = used_labels[np.argsort(-confusion_counts, kind="stable")]
    shown_labels = np.sort(ranked_labels[:_MAX_MATRIX_CLASSES])
    other_labels = ranked_labels[_MAX_MATRIX_CLASSES:]

    label_groups = [[label] for label in shown_labels]
    if len(other_labels):
        label_groups.append(other_labels.tolist())
    label_groups.append([len(counts) - 1])
    cells = np.array([[counts[np.ix_(rows, columns)].sum() for columns in label_groups] for rows in label_groups])
    return {
        "names": [findings.classes[label].name for label in shown_labels],
        "counts": cells.tolist(),
        "row_fractions": (cells / np.maximum(cells.sum(1, keepdims=True), 1)).round(2).tolist(),
        "other_class_count": len(other_labels),
    }


def _count_outcomes_by_threshold(findings: Findings) -> list[dict[str, Any]]:
    """Each class's true and false positives at every slider position, followed by those at its own threshold."""
    class_counts = []
    for entry in findings.classes:
        scores, is_true_positive = findings.matches.rank_detections(entry.label)
        score_thresholds = np.concatenate((_SLIDER_THRESHOLDS, [entry.threshold]))
        detection_counts = np.searchsorted(-scores, -score_thresholds, "right")
        true_positive_counts = np.concatenate(([0], is_true_positive.cumsum()))[detection_counts]
        class_counts.append(
            {
                "gtCount": entry.gt_count,
                "threshold": entry.threshold,
                "truePositives": true_positive_counts.tolist(),
                "falsePositives": (detection_counts - true_positive_counts).tolist(),
            }
        )
    return class_counts
