"""COCO metrics as text."""

from typing import TYPE_CHECKING, Any

from retina.cli.printing import print_line, print_table

if TYPE_CHECKING:
    from retina.evaluation.provenance import Provenance


def print_metrics(metrics: dict[str, Any], provenance: "Provenance | None" = None) -> None:
    """Prints the summary and per-class tables, with the notes and warnings that apply to them."""
    from retina.evaluation.metrics import FREQUENCY_METRICS, SUMMARY_METRICS, list_metric_notes

    print_table([SUMMARY_METRICS, [metrics[name] for name in SUMMARY_METRICS]])
    per_class = metrics["per_class"]
    rows = [(name, entry["boxes"], entry["AP"], entry["AP50"]) for name, entry in per_class.items() if entry["boxes"]]
    print_table([("class", "boxes", "AP", "AP50"), *rows])

    groups = [f"{group} {metrics[key]:.3f}" for group, key in FREQUENCY_METRICS.items() if metrics.get(key) is not None]
    if len(groups) > 1:
        print_line(f"AP by class frequency in training: {', '.join(groups)}.")
    absent_classes = [f"{name} ({entry['false_alarms']})" for name, entry in per_class.items() if not entry["boxes"]]
    if absent_classes:
        print_line(f"Classes without ground truth, and their false positives: {', '.join(absent_classes)}.")
    for note in list_metric_notes(metrics):
        print_line(note)
    print_provenance_warnings(provenance)


def print_provenance_warnings(provenance: "Provenance | None") -> None:
    """They go to standard output, so that they stay with the numbers when that is redirected."""
    if provenance is not None:
        for warning in provenance.list_warnings():
            print_line(warning)
