"""`retina info`."""

from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument

import retina
from retina.cli.options import MODEL_HELP
from retina.cli.printing import print_line, print_table

if TYPE_CHECKING:
    from retina.structures.model_spec import ModelSpec
    from retina.workflows.info import InfoResult

app = typer.Typer()


@app.command("info")
def run_info(model: Annotated[str, Argument(help=MODEL_HELP)]) -> None:
    """Show a model's classes, thresholds, architecture and input size."""
    result = retina.info(model)
    spec = result.spec
    architecture = spec.architecture
    dinov2_note = "" if architecture.dinov2 == "none" else f" with DINOv2 {architecture.dinov2}"
    values_by_heading = {
        "Format": _describe_format(result),
        "Backbone": architecture.backbone + dinov2_note,
        "FPN and heads": f"P{architecture.min_level} to P{architecture.max_level}, {architecture.width} channels",
        "Parameters": result.parameters and f"{result.parameters:,}",
        "Input": _describe_input(spec),
        "NMS": _describe_nms(spec),
        "Training images": "not recorded" if result.training_images is None else result.training_images,
    }
    for heading, value in values_by_heading.items():
        if value is not None:
            print_line(f"{heading + ':':17}{value}")
    print_line("")
    rows = [(entry.name, entry.id, entry.threshold, entry.box_count) for entry in spec.classes]
    print_table([("class", "id", "threshold", "training boxes"), *rows])


def _describe_format(result: "InfoResult") -> str:
    settings = result.export_settings
    if settings is None:
        return result.format
    parts = [result.format, settings.precision, "with NMS" if settings.has_nms else "without NMS"]
    if settings.input_size:
        height, width = settings.input_size
        parts.append(f"fixed shape {width}x{height}")
    return ", ".join(parts)


def _describe_input(spec: "ModelSpec") -> str:
    resize = spec.preprocessing.resize
    description = f"long side {resize.size} px"
    if resize.tile:
        description = f"tiles of {resize.tile} px, resized to {resize.size} px"
    elif resize.short_side:
        description = f"short side {resize.short_side} px, long side at most {resize.size} px"
    if intensity_range := spec.preprocessing.intensity_range:
        description += f", intensities from {intensity_range[0]:g} to {intensity_range[1]:g}"
    return description


def _describe_nms(spec: "ModelSpec") -> str:
    description = f"IoU {spec.decoding.nms_iou}"
    if spec.overlapping_classes is None:
        return f"{description}, within each class"
    exceptions = ", ".join("/".join(pair) for pair in spec.overlapping_classes)
    return f"{description}, across classes" + (f", except {exceptions}" if exceptions else "")
