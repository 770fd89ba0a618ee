"""The `retina` command. Each command imports its workflow when it runs, so that `--help` is instant."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import retina
from retina.cli import (
    check_command,
    doctor_command,
    evaluation_commands,
    import_command,
    info_command,
    predict_command,
    split_commands,
    training_commands,
)
from retina.cli.printing import print_error
from retina.runtime.errors import RetinaError, convert_memory_errors

app = typer.Typer(
    help="Train, evaluate and run RetinaNet detectors.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (
    training_commands,
    evaluation_commands,
    predict_command,
    info_command,
    check_command,
    split_commands,
    import_command,
    doctor_command,
):
    app.add_typer(module.app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"retina {retina.__version__}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main(command: Sequence[str] = ()) -> None:
    """Runs `retina`, with `command` put before the arguments."""
    try:
        with convert_memory_errors():
            app([*command, *sys.argv[1:]], prog_name="retina")
    except RetinaError as error:
        print_error(f"Error: {error}", every_process=True)
        sys.exit(error.exit_status)
