"""`retina predict`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

import retina
from retina.cli.options import MODEL_HELP, BatchSize, Device, Out, Overwrite, Precision, Size, Tile
from retina.cli.printing import exit_on_failures, print_line
from retina.runtime.errors import InputError

app = typer.Typer()


class _PredictCommand(TyperCommand):
    """Lets `--classes` take all values up to the next option. The parser itself needs the option before each."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        expanded_args: list[str] = []
        for argument in args:
            if expanded_args[-2:-1] == ["--classes"] and not argument.startswith("-"):
                expanded_args.append("--classes")
            expanded_args.append(argument)
        return super().parse_args(ctx, expanded_args)


@app.command("predict", cls=_PredictCommand)
def run_predict(
    model: Annotated[str, Argument(help=MODEL_HELP)],
    sources: Annotated[list[Path], Argument(help="Images, videos, directories and glob patterns.", readable=False)],
    out: Out,
    threshold: Annotated[
        list[str] | None,
        Option(metavar="[NAME=]SCORE", help="The lowest score to report. With NAME, repeat it for each class."),
    ] = None,
    classes: Annotated[list[str] | None, Option(metavar="NAME...", help="Report only these classes.")] = None,
    nms_iou: Annotated[float | None, Option(help="The IoU threshold of NMS, in place of the model's.")] = None,
    agnostic_nms: Annotated[
        bool | None,
        Option(help="Apply NMS across all classes, or none. By default: those whose training boxes don't overlap."),
    ] = None,
    max_detections: Annotated[int | None, Option(help="The most detections to report in an image.")] = None,
    frame_stride: Annotated[int, Option(help="Use only every Nth frame of a video.")] = 1,
    pictures: Annotated[bool, Option(help="Draw the detections on each image and video.")] = True,
    captions: Annotated[bool, Option(help="Draw class names and scores beside the boxes.")] = True,
    csv: Annotated[bool, Option("--csv", help="Also write predictions.csv.")] = False,
    yolo: Annotated[bool, Option("--yolo", help="Also write pre-labels as a YOLO dataset.")] = False,
    cvat: Annotated[bool, Option("--cvat", help="Also write pre-labels for CVAT.")] = False,
    label_studio: Annotated[bool, Option("--label-studio", help="Also write pre-labels for Label Studio.")] = False,
    resume: Annotated[bool, Option("--resume", help="Continue the stopped job in --out.")] = False,
    overwrite: Overwrite = False,
    device: Device = "auto",
    precision: Precision = "auto",
    batch_size: BatchSize = None,
    size: Size = None,
    tile: Tile = None,
) -> None:
    """Detect objects in images and videos."""
    result = retina.predict(
        model,
        *sources,
        out=out,
        threshold=_parse_threshold(threshold or []),
        classes=classes or None,
        nms_iou=nms_iou,
        agnostic_nms=agnostic_nms,
        max_detections=max_detections,
        frame_stride=frame_stride,
        pictures=pictures,
        captions=captions,
        csv=csv,
        yolo=yolo,
        cvat=cvat,
        label_studio=label_studio,
        resume=resume,
        overwrite=overwrite,
        device=device,
        precision=precision,
        size=size,
        batch_size=batch_size,
        tile=tile,
    )
    print_line(f"{result.detections} detections in {result.images} images: {result.predictions}")
    exit_on_failures(result.failures, "or videos could not be read")


def _parse_threshold(arguments: list[str]) -> float | dict[str, float] | None:
    thresholds = {}
    for argument in arguments:
        name, _, score = argument.rpartition("=")
        try:
            thresholds[name] = float(score)
        except ValueError:
            raise InputError(f"--threshold must be a score from 0 to 1, or NAME=SCORE, not {argument!r}.") from None
    if "" not in thresholds:
        return thresholds or None
    if len(thresholds) > 1:
        raise InputError("--threshold takes either one score for all classes, or NAME=SCORE for each of some.")
    return thresholds[""]
