"""The options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

MODEL_HELP = "A model file, an exported file, or torchvision:v1 or torchvision:v2."
LABELS_HELP = "Annotations in COCO JSON, Pascal VOC, CVAT XML, YOLO, LabelMe JSON or CSV: a file or a directory."
Settings = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Training settings.")]
Out = Annotated[Path, Option(help="The output directory.")]
Images = Annotated[Path | None, Option(help="The images' directory, if they are not beside the annotations.")]
Device = Annotated[str, Option(help="auto, cpu, mps, cuda or cuda:N.")]
Precision = Annotated[str, Option(help="auto, fp32, bf16 or fp16.")]
BatchSize = Annotated[int | None, Option(help="Images in one forward pass.")]
Size = Annotated[int | None, Option(help="The input's long side in pixels, in place of the model's own.")]
Tile = Annotated[int | None, Option(help="Cut large images into overlapping tiles of this many pixels.")]
Data = Annotated[Path, Option(help=LABELS_HELP)]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace modified outputs, and other files at the output paths.")
]
Split = Annotated[str | None, Option(help="The split to evaluate: train, val or test.")]


def get_load_options(
    device: str, precision: str, batch_size: int | None, size: int | None, tile: int | None
) -> dict[str, Any]:
    return {"device": device, "precision": precision, "batch_size": batch_size, "size": size, "tile": tile}
