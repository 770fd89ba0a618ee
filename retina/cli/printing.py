"""Results as text. Of several processes, only the first prints."""

import sys
from collections.abc import Sequence

import typer


def print_line(text: str) -> None:
    # rich is imported only when there is output, so that `--help` is instant.
    from retina.runtime.console import escape_unprintable, is_main_process

    if is_main_process():
        print(escape_unprintable(text, sys.stdout.encoding))


def print_error(text: str, every_process: bool = False) -> None:
    from retina.runtime.console import escape_unprintable, is_main_process

    if every_process or is_main_process():
        print(escape_unprintable(text, sys.stderr.encoding), file=sys.stderr)


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """Prints `rows`, of which the first is the header. The first column is aligned left, and the others right."""
    from rich.console import Console
    from rich.table import Column, Table

    columns = [Column(justify="right" if index else "left") for index in range(len(rows[0]))]
    table = Table(*columns, box=None, show_header=False, pad_edge=False)
    for row in rows:
        table.add_row(*map(_format_cell, row))
    # The width is unlimited, so that no number is wrapped or cut off.
    console = Console(width=sys.maxsize, markup=False, emoji=False, color_system=None)
    with console.capture() as capture:
        console.print(table)
    print_line(capture.get())


def _format_cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.3f}" if isinstance(value, float) else str(value)


def exit_on_failures(failures: dict[str, str], consequence: str) -> None:
    """Lists the images that failed, each with its reason, and exits with status 1 if there are any."""
    if failures:
        lines = [f"\n  {file_name}: {reason}" for file_name, reason in failures.items()]
        print_error(f"{len(failures)} images {consequence}:{''.join(lines)}")
        raise typer.Exit(1)
