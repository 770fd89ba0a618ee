"""`retina demo` and `retina train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import retina
from retina.cli.metrics_table import print_metrics
from retina.cli.options import Out, Overwrite, Settings
from retina.cli.printing import exit_on_failures, print_line

if TYPE_CHECKING:
    pass


app = typer.Typer()


@app.command()
def demo(settings: Settings = None, out: Out = Path("runs/demo"), overwrite: Overwrite = False) -> None:
    """Draw a small dataset, then train, evaluate and predict on it."""
    print_metrics(retina.demo(out, *settings or [], overwrite=overwrite).metrics)
    print_line(f"The model is {out / 'best.safetensors'}. See {out / 'report.html'} and {out / 'predict/pictures'}.")


@app.command()
def train(
    arguments: Annotated[
        list[str] | None,
        Argument(metavar="[CONFIG.yaml] [KEY=VALUE]...", help="For example: data.train=a.json train.minutes=10"),
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in `out`, if there is one.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Train a detector."""
    result = retina.train(*arguments or [], resume=resume, overwrite=overwrite)
    print_metrics(result.metrics, result.provenance)
    print_line(f"The best model is {result.model}. Its error analysis is in {result.report}.")
    exit_on_failures(result.failures, "were skipped")
