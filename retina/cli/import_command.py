"""`retina import`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import retina
from retina.cli.options import Overwrite
from retina.cli.printing import print_line
from retina.runtime.errors import InputError

app = typer.Typer()


@app.command("import")
def import_weights(
    weights: Annotated[str, Argument(help="A checkpoint of torchvision's RetinaNet, v1 or v2.")],
    out: Annotated[Path, Option(help="The model file to write.")],
    classes: Annotated[Path | None, Option(help="A text file with one name for each class output.")] = None,
    coco: Annotated[
        bool | None, Option(help="Whether 91 outputs are COCO's category ids; by default they are.")
    ] = None,
    norm_eps: Annotated[float | None, Option(help="The epsilon of the backbone's BatchNorm.")] = None,
    anchor_sizes: Annotated[str | None, Option(help="In pixels, for P3 (16,20,25) or for all five levels.")] = None,
    anchor_ratios: Annotated[str | None, Option(help="Heights over widths, such as 0.5,1,2.")] = None,
    min_size: Annotated[int | None, Option(help="The size to which the short side is resized.")] = None,
    max_size: Annotated[int | None, Option(help="The limit on the long side.")] = None,
    image_mean: Annotated[str | None, Option(help="The pixel mean as R,G,B, from 0 to 1.")] = None,
    image_std: Annotated[str | None, Option(help="The pixel standard deviation as R,G,B.")] = None,
    nms_iou: Annotated[float | None, Option(help="The IoU threshold of NMS.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Convert a torchvision checkpoint into a model file."""
    spec = retina.import_weights(
        weights,
        out,
        classes,
        norm_eps,
        coco=coco,
        anchor_sizes=_parse_numbers(anchor_sizes, "--anchor-sizes"),
        anchor_ratios=_parse_numbers(anchor_ratios, "--anchor-ratios"),
        min_size=min_size,
        max_size=max_size,
        image_mean=_parse_numbers(image_mean, "--image-mean"),
        image_std=_parse_numbers(image_std, "--image-std"),
        nms_iou=nms_iou,
        overwrite=overwrite,
    )
    version = "v2" if spec.architecture.head_norm == "group" else "v1"
    print_line(f"Wrote {out}: {version}, {spec.architecture.backbone}, {len(spec.classes)} classes.")


def _parse_numbers(text: str | None, option_name: str) -> list[float] | None:
    if text is None:
        return None
    try:
        return [float(number) for number in text.split(",")]
    except ValueError:
        raise InputError(f"{option_name} must be numbers separated by commas, not {text!r}.") from None
