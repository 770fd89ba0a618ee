"""`retina doctor`."""

import typer

import retina
from retina.cli.options import Device
from retina.cli.printing import print_line

app = typer.Typer()


@app.command()
def doctor(device: Device = "auto") -> None:
    """Check that training and inference are correct on this machine, and print versions and speeds."""
    result = retina.doctor(device)
    for name, value in result.environment.items():
        print_line(f"{name}: {value}")
    print_line("")
    for check in result.checks:
        print_line(f"{'ok' if check.passed else 'FAILED':6}  {check.name}: {check.detail}")
    if not result.passed:
        raise typer.Exit(1)
