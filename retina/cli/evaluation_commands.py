"""`retina eval`, `compare`, `thresholds` and `export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import retina
from retina.cli.metrics_table import print_metrics, print_provenance_warnings
from retina.cli.options import MODEL_HELP, BatchSize, Data, Device, Images, Out, Overwrite, Precision, Size, Split, Tile
from retina.cli.printing import exit_on_failures, print_line, print_table

if TYPE_CHECKING:
    from retina.workflows.compare import CompareResult
    from retina.workflows.export import ExportResult
    from retina.workflows.fit_thresholds import ThresholdsResult

ModelFile = Annotated[str, Argument(help="A model file, or torchvision:v1 or torchvision:v2.")]
_UNREADABLE_IMAGES = "could not be read, so their boxes count as false negatives"

app = typer.Typer()


@app.command("eval")
def run_eval(
    data: Data,
    out: Out,
    model: Annotated[str | None, Argument(help=MODEL_HELP)] = None,
    predictions: Annotated[Path | None, Option(help="Evaluate this file of detections, in place of a model.")] = None,
    images: Images = None,
    split: Split = None,
    reference: Annotated[bool, Option("--reference", help="Compute AP and AR with pycocotools.")] = False,
    report: Annotated[bool, Option(help="Write report.html.")] = True,
    trained_on: Annotated[
        Path | None, Option(help="The training annotations, for class frequencies that the model does not record.")
    ] = None,
    overwrite: Overwrite = False,
    device: Device = "auto",
    precision: Precision = "auto",
    batch_size: BatchSize = None,
    size: Size = None,
    tile: Tile = None,
) -> None:
    """Evaluate a model, or its predictions, with COCO's metrics. Training images are left out."""
    result = retina.evaluate(
        model,
        data=data,
        out=out,
        predictions=predictions,
        images=images,
        split=split,
        reference=reference,
        report=report,
        trained_on=trained_on,
        overwrite=overwrite,
        device=device,
        precision=precision,
        size=size,
        batch_size=batch_size,
        tile=tile,
    )
    print_metrics(result.metrics, result.provenance)
    if result.report:
        print_line(f"The error analysis is in {result.report}.")
    exit_on_failures(result.failures, _UNREADABLE_IMAGES)


@app.command("compare")
def run_compare(
    a: Annotated[str, Argument(help=f"{MODEL_HELP} Or a .json file of predictions.")],
    b: Annotated[str, Argument(help="Another one.")],
    data: Data,
    images: Images = None,
    split: Split = None,
    out: Annotated[Path | None, Option(help="The directory for compare.json.")] = None,
    overwrite: Overwrite = False,
    device: Device = "auto",
    tile: Tile = None,
) -> None:
    """Test whether one model is significantly better than another, overall and for each class."""
    result = retina.compare(
        a, b, data=data, images=images, split=split, out=out, overwrite=overwrite, device=device, tile=tile
    )
    print_line(f"A is {a}\nB is {b}\n")
    print_comparison(result)
    exit_on_failures(result.failures, _UNREADABLE_IMAGES)


@app.command("thresholds")
def run_thresholds(
    model: ModelFile,
    data: Data,
    out: Annotated[Path | None, Option(help="The model file to write; it may be MODEL itself.")] = None,
    min_precision: Annotated[float | None, Option(help="Maximize recall at this precision.")] = None,
    min_recall: Annotated[float | None, Option(help="Maximize precision at this recall.")] = None,
    images: Images = None,
    split: Split = None,
    overwrite: Overwrite = False,
    device: Device = "auto",
    tile: Tile = None,
) -> None:
    """Fit each class's score threshold: to the best F1, or to a precision or a recall."""
    result = retina.fit_thresholds(
        model,
        data=data,
        out=out,
        images=images,
        split=split,
        min_precision=min_precision,
        min_recall=min_recall,
        overwrite=overwrite,
        device=device,
        tile=tile,
    )
    print_thresholds(result)
    print_line(f"Wrote {out}." if out else "Add --out to store them in a model file.")
    exit_on_failures(result.failures, _UNREADABLE_IMAGES)


@app.command("export")
def run_export(
    model: ModelFile,
    out: Annotated[Path, Option(help="FILE.onnx for ONNX, or FILE.xml for OpenVINO.")],
    shape: Annotated[
        str | None, Option(metavar="WxH", help="Fix the input to one image of this width and height.")
    ] = None,
    no_nms: Annotated[bool, Option("--no-nms", help="End the graph at the box and scores of every anchor.")] = False,
    fp16: Annotated[bool, Option("--fp16", help="Convert the network to fp16. Box decoding stays in fp32.")] = False,
    int8: Annotated[bool, Option("--int8", help="Quantize, calibrated on the images of --data.")] = False,
    data: Annotated[Path | None, Option(help="Annotations on which to verify the AP.")] = None,
    images: Images = None,
    split: Split = None,
    max_drop: Annotated[
        float | None,
        Option(help="The AP that may be lost. By default, a significant loss over 0.002 (int8: 0.01) is refused."),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Export a model with its postprocessing, and verify it against the original."""
    result = retina.export(
        model,
        out,
        shape=shape,
        nms=not no_nms,
        fp16=fp16,
        int8=int8,
        data=data,
        images=images,
        split=split,
        max_drop=max_drop,
        overwrite=overwrite,
    )
    print_export(result)
    exit_on_failures(result.failures, _UNREADABLE_IMAGES)


def print_comparison(result: "CompareResult") -> None:
    entries = [("(all)", result.overall), *result.per_class.items()]
    rows = [_format_comparison_row(name, entry) for name, entry in entries]
    print_table([("class", "AP of A", "AP of B", "B - A", "95% interval", "better"), *rows])
    if better := result.overall["better"]:
        print_line(f"{better.upper()} is better, by more than the sampling variance of these images explains.")
    else:
        print_line("These images do not show that either is better overall.")
    print_provenance_warnings(result.provenance)


def _format_comparison_row(name: str, entry: dict[str, Any]) -> tuple[object, ...]:
    interval = None
    verdict = "too few images"
    if entry["interval"] is not None:
        lower, upper = entry["interval"]
        interval = f"{lower:+.3f} to {upper:+.3f}"
        verdict = entry["better"].upper() if entry["better"] else "neither"
    return name, entry["a"], entry["b"], f"{entry['difference']:+.3f}", interval, verdict


def print_thresholds(result: "ThresholdsResult") -> None:
    classes = result.classes.items()
    rows = [(name, fitted.boxes, fitted.threshold, fitted.precision, fitted.recall) for name, fitted in classes]
    print_table([("class", "boxes", "threshold", "precision", "recall"), *rows])
    common_names = [name for name, fitted in classes if fitted.is_common]
    if common_names:
        print_line(f"With too few boxes or true positives, these share one threshold: {', '.join(common_names)}.")
    print_provenance_warnings(result.provenance)


def print_export(result: "ExportResult") -> None:
    check = result.check
    print_line(f"On {check.images} images, it matches {check.agreement:.1%} of the original's top detections.")
    if check.original_ap is not None:
        print_line(f"Its AP is {check.exported_ap:.4f}, and the original's is {check.original_ap:.4f}.")
        if check.native_ap is not None:
            print_line(f"Both are at this --shape. At its own input size, the original's is {check.native_ap:.4f}.")
        print_provenance_warnings(result.provenance)
    *paths, last_path = result.paths
    print_line(f"Wrote {', '.join(map(str, paths))} and {last_path}.")
