"""The Markdown tables that the studies print."""

import statistics
from collections.abc import Iterable, Sequence


def format_mean_std(values: Sequence[float]) -> str:
    """Formats the mean and, for more than one value, the sample standard deviation."""
    mean = f"{statistics.mean(values):.3f}"
    if len(values) == 1:
        return mean
    return f"{mean} ± {statistics.stdev(values):.3f}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(cells) + " |", flush=True)
