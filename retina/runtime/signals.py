"""Turning SIGINT and SIGTERM into a request to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def handle_stop_signals(request_stop: Callable[[], object]) -> Iterator[None]:
    """Calls `request_stop` on each signal. Only a second SIGINT forces the exit, as a KeyboardInterrupt.

    SIGTERM may arrive several times, since Slurm signals every process and torchrun forwards its own copy.
    """
    if threading.current_thread() is not threading.main_thread():
        yield  # only the main thread may install handlers
        return
    sigint_count = 0

    def handle_signal(signal_number: int, _: object) -> None:
        nonlocal sigint_count
        if signal_number == signal.SIGINT:
            sigint_count += 1
        if sigint_count > 1 and signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        request_stop()

    previous_handlers = {number: signal.signal(number, handle_signal) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def ignore_stop_signals() -> None:
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
