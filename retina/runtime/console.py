"""Messages and progress on standard error. Users' text is never interpreted as markup."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_LOG_INTERVAL_SECONDS = 10

ProgressCallback = Callable[[float, str], None]


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


_CONSOLE = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=not is_main_process())


def log_info(message: str) -> None:
    _CONSOLE.print(escape_unprintable(message))


def log_warning(message: str) -> None:
    _CONSOLE.print(escape_unprintable(f"Warning: {message}"), style="yellow")


@contextmanager
def suppress_library_logs(library: str) -> Iterator[None]:
    """Suppresses a library's log records below the level ERROR."""
    logger = logging.getLogger(library)
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(previous_level)


def escape_unprintable(text: str, encoding: str | None = None) -> str:
    """`text` with backslash escapes for the characters that the terminal's encoding lacks."""
    encoding = encoding or _CONSOLE.encoding
    return text.encode(encoding, "backslashreplace").decode(encoding)


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


@contextmanager
def track_progress(title: str, initial_progress: float = 0.0, shown: bool = True) -> Iterator[ProgressCallback]:
    """Yields `report_progress(fraction, detail)`, which updates a bar on a terminal and logs a line elsewhere."""
    start_time = time.monotonic()
    last_log_time = start_time
    columns = TextColumn(title), BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=_CONSOLE, transient=True, refresh_per_second=2)
    task = bar.add_task("", total=1)

    def report_progress(progress: float, detail: str) -> None:
        nonlocal last_log_time
        now = time.monotonic()
        remaining_seconds = (now - start_time) * (1 - progress) / max(progress - initial_progress, 1e-9)
        text = f"{progress:4.0%}  {format_duration(remaining_seconds)} left  {detail}"
        bar.update(task, completed=progress, description=text)
        if shown and not _CONSOLE.is_terminal and now - last_log_time > _LOG_INTERVAL_SECONDS:
            last_log_time = now
            log_info(f"{title} {text}")

    with bar if shown and _CONSOLE.is_terminal else nullcontext():
        yield report_progress
