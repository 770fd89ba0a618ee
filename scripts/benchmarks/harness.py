"""Interleaved timing of implementations. Each has its own process, so that they share no memory or threads."""

import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

Workload = Callable[[], Any]  # the timed function
WorkloadFactory = Callable[[], Workload]  # picklable; it runs once in the worker process, and is not timed

_SETTLE_SECONDS = 0.1  # lets the previous worker's idle threads stop spinning
_JOIN_TIMEOUT_SECONDS = 10


@dataclass
class Timing:
    round_seconds: list[float] = field(default_factory=list)  # the seconds of each timed round
    result: Any = None  # the return value of the first call
    peak_mb: float = 0

    @property
    def seconds(self) -> float:
        return statistics.median(self.round_seconds)


def read_memory_mb(field_name: str, process_id: int | str = "self") -> float:
    """Reads `VmRSS` (current) or `VmHWM` (peak) from a Linux process's status. It is 0 for a zombie process."""
    match = re.search(rf"{field_name}:\s+(\d+)", Path(f"/proc/{process_id}/status").read_text())
    return int(match[1]) / 1024 if match else 0


def _run_worker(setup: WorkloadFactory, connection: Connection) -> None:
    run_workload = setup()
    connection.send(None)  # ready
    while connection.recv():
        start_time = time.perf_counter()
        result = run_workload()
        connection.send((time.perf_counter() - start_time, result, read_memory_mb("VmHWM")))


def time_interleaved(
    setups: Mapping[str, WorkloadFactory], round_count: int, warmup_count: int = 2
) -> dict[str, Timing]:
    """Calls the implementations in round-robin order, and returns the timing of each by name.

    Args:
        setups: The setup function of each implementation, by name.
        round_count: The number of timed calls of each.
        warmup_count: The number of untimed calls before those.
    """
    context = multiprocessing.get_context("spawn")
    connections = {}
    processes = []
    timings = {name: Timing() for name in setups}
    try:
        for name, setup in setups.items():
            connections[name], worker_connection = context.Pipe()
            process = context.Process(target=_run_worker, args=(setup, worker_connection))
            process.start()
            processes.append(process)
            worker_connection.close()  # so that `recv` raises if the worker dies
        for connection in connections.values():
            connection.recv()
        for round_index in range(warmup_count + round_count):
            for name, connection in connections.items():
                time.sleep(_SETTLE_SECONDS)
                connection.send(True)
                seconds, result, peak_mb = connection.recv()
                timings[name].peak_mb = peak_mb
                if round_index == 0:
                    timings[name].result = result
                if round_index >= warmup_count:
                    timings[name].round_seconds.append(seconds)
        for connection, process in zip(connections.values(), processes, strict=True):
            connection.send(False)
            process.join(_JOIN_TIMEOUT_SECONDS)
    finally:
        for process in processes:
            process.kill()
    return timings


def print_speedup(description: str, timings: Mapping[str, Timing], name: str, baseline_name: str) -> None:
    """Prints a table row with the speedup of `name` over `baseline_name`: of the medians, and its range by round."""
    timing = timings[name]
    baseline = timings[baseline_name]
    speedups = [
        baseline_seconds / seconds
        for seconds, baseline_seconds in zip(timing.round_seconds, baseline.round_seconds, strict=True)
    ]
    print_row(
        description,
        f"{name} {1000 * timing.seconds:.0f} ms",
        f"{baseline_name} {1000 * baseline.seconds:.0f} ms",
        f"{baseline.seconds / timing.seconds:.2f}x ({min(speedups):.2f} to {max(speedups):.2f})",
    )


def print_row(*cells: str) -> None:
    """Prints a row of a Markdown table."""
    print("| " + " | ".join(cells) + " |", flush=True)


def check_result(condition: object, description: str) -> None:
    """Exits unless `condition`, a check of the results, is true."""
    if not condition:
        raise SystemExit(f"A result check failed, so the timings are invalid: {description}")
