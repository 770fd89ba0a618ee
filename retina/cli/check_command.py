"""`retina check`."""

from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import retina
from retina.cli.options import LABELS_HELP, Images, Overwrite, Settings
from retina.cli.printing import print_line, print_table
from retina.runtime.errors import format_list

if TYPE_CHECKING:
    from retina.workflows.check import CheckResult

app = typer.Typer()


@app.command()
def check(
    labels: Annotated[Path, Argument(help=LABELS_HELP)],
    settings: Settings = None,
    images: Images = None,
    out: Annotated[Path | None, Option(help="A directory for check.json and the visualizations.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Find the faults in a dataset that would degrade training. Exits with 1 if there are any."""
    result = retina.check(labels, *settings or [], images=images, out=out, overwrite=overwrite)
    _print_check_result(result, out)
    raise typer.Exit(1 if result.problems else 0)


def _print_check_result(result: "CheckResult", output_directory: Path | None) -> None:
    print_line(f"{result.images} images, {result.boxes} usable boxes.\n")
    print_table([("class", "boxes"), *result.classes.items()])
    for note in result.notes:
        print_line(note)
    problems_by_kind = defaultdict(list)
    for problem in result.problems:
        problems_by_kind[problem.kind].append(problem)
    for kind, problems in problems_by_kind.items():
        print_line(f"\n{kind.replace('_', ' ').capitalize()} ({len(problems)}):{format_list(problems, 5)}")
    if output_directory:
        report_hint = f"The full report and visualizations are in {output_directory}."
    else:
        report_hint = "Add --out for the full report and visualizations."
    print_line(f"\nProblems: {len(result.problems) or 'none'}. {report_hint}")
