"""Overlapping file I/O and decoding with the model's computation."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor


def count_cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def prefetch_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int = 0
) -> Generator[Result, None, None]:
    """Like `map`, on threads that run a bounded number of items ahead of the consumer, so that memory stays flat."""
    thread_count = thread_count or min(count_cores(), 16)
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(thread_count) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


class TaskQueue:
    """Runs tasks in order on one thread. After one fails, no other runs, and every method raises its error.

    Args:
        max_pending_count: `submit` waits while this many tasks are unfinished, so that their memory is bounded.
    """

    def __init__(self, max_pending_count: int) -> None:
        self._max_pending_count = max_pending_count
        self._executor = ThreadPoolExecutor(1)
        self._pending: deque[Future[None]] = deque()

    def submit(self, task: Callable[[], None]) -> None:
        while self._pending and (self._pending[0].done() or len(self._pending) >= self._max_pending_count):
            self._finish_oldest_task()
        previous = self._pending[-1] if self._pending else None

        def run_task() -> None:
            if previous:
                previous.result()
            task()

        self._pending.append(self._executor.submit(run_task))

    def wait_for_tasks(self) -> None:
        while self._pending:
            self._finish_oldest_task()

    def _finish_oldest_task(self) -> None:
        self._pending[0].result()  # a failed task stays in the queue
        self._pending.popleft()
