"""`retina split` and `retina merge`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

import retina
from retina.cli.options import LABELS_HELP, Images, Out, Overwrite
from retina.cli.printing import print_line, print_table

if TYPE_CHECKING:
    from retina.data.annotations.dataset import DetectionDataset

app = typer.Typer()


@app.command("split")
def split_annotations(
    labels: Annotated[Path, Argument(help=LABELS_HELP)],
    out: Out,
    images: Images = None,
    val_fraction: Annotated[float, Option(help="The fraction of images to hold out for validation.")] = 0.2,
    test_fraction: Annotated[float, Option(help="The fraction of images to hold out for testing.")] = 0.0,
    seed: Annotated[int, Option(help="The seed of the assignment.")] = 0,
    group_by: Annotated[
        str | None, Option(help="A regular expression; file names with the same match stay in one split.")
    ] = None,
    resplit: Annotated[bool, Option("--resplit", help="Discard the existing splits.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Split annotations into train.json, val.json and test.json. Existing splits are kept."""
    splits = retina.split(
        labels,
        out=out,
        images=images,
        val_fraction=val_fraction,
        test_fraction=test_fraction,
        seed=seed,
        group_by=group_by,
        resplit=resplit,
        overwrite=overwrite,
    )
    _print_class_counts(splits)
    print_line(f"Wrote {', '.join(str(out / f'{name}.json') for name in splits)}.")


@app.command("merge")
def merge_annotations(
    labels: Annotated[list[Path], Argument(help=LABELS_HELP)],
    out: Annotated[Path, Option(help="The COCO .json file to write, or a directory for merged.json.")],
    images: Images = None,
    on_conflict: Annotated[
        Literal["error", "first", "last", "union"],
        Option(help="Whose boxes to keep for an image that two inputs annotate differently."),
    ] = "error",
    val_fraction: Annotated[float, Option(help="The fraction of images without a split to add to val.")] = 0.0,
    test_fraction: Annotated[float, Option(help="The fraction of images without a split to add to test.")] = 0.0,
    overwrite: Overwrite = False,
) -> None:
    """Merge datasets into one COCO file, joining classes by name. Existing splits are kept."""
    from retina.workflows.merge import get_merged_path

    merged = retina.merge(
        *labels,
        out=out,
        images=images,
        on_conflict=on_conflict,
        val_fraction=val_fraction,
        test_fraction=test_fraction,
        overwrite=overwrite,
    )
    _print_class_counts({"merged": merged})
    print_line(f"Wrote {get_merged_path(out)}.")


def _print_class_counts(splits: Mapping[str, "DetectionDataset"]) -> None:
    class_names = next(iter(splits.values())).class_names
    class_rows = zip(class_names, *(dataset.count_boxes_by_class() for dataset in splits.values()), strict=True)
    print_table([("", *splits), ("(images)", *map(len, splits.values())), *class_rows])
