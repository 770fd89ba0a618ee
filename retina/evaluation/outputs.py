"""The files that `eval` and training write."""

from collections.abc import Mapping
from dataclasses import asdict

from retina.evaluation.evaluator import Evaluation
from retina.evaluation.metrics import Metrics
from retina.evaluation.provenance import Provenance
from retina.evaluation.report.history import TrainingHistory
from retina.evaluation.report.page import render_report
from retina.runtime.output_writer import OutputWriter

METRICS_NAME = "metrics.json"
REPORT_NAME = "report.html"


def write_metrics(writer: OutputWriter, metrics: Metrics, provenance: Provenance) -> None:
    """Writes `metrics.json`."""
    writer.write_json(METRICS_NAME, {**metrics, "provenance": asdict(provenance)}, indent=2)


def write_report(
    writer: OutputWriter,
    evaluation: Evaluation,
    provenance: Provenance,
    thresholds: Mapping[str, float] | None = None,
    history: TrainingHistory | None = None,
) -> None:
    """Writes `report.html`. The arguments are those of `render_report`."""
    page = render_report(evaluation, provenance, thresholds, history)
    writer.write_bytes(REPORT_NAME, page.encode(errors="replace"))
