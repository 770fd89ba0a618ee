"""Fork safety. A child process gets its parent's locks in their current state, but only the thread that forked."""

import logging  # noqa: F401  # so that its fork handler, which takes a lock that a block may need, runs after ours
import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager


class _ForkBarrier:
    """A readers-writer lock, whose writer is the fork."""

    def __init__(self) -> None:
        self._depth_by_thread: Counter[int] = Counter()
        self.reset_state()

    def reset_state(self) -> None:
        """Forgets every thread but the current one."""
        thread_id = threading.get_ident()
        self._depth_by_thread &= Counter({thread_id: self._depth_by_thread[thread_id]})
        self._condition = threading.Condition()
        self._forking_threads: set[int] = set()

    @contextmanager
    def block_forks(self) -> Iterator[None]:
        """Makes a fork by another thread wait until the block ends, so that no child inherits a lock taken in it.

        That covers the locks of libraries and of imports. Any number of threads may be in such blocks, which may be
        nested. A block must not wait for a thread that has yet to enter one.
        """
        thread_id = threading.get_ident()
        with self._condition:
            self._condition.wait_for(lambda: thread_id in self._depth_by_thread or not self._forking_threads)
            self._depth_by_thread[thread_id] += 1
        try:
            yield
        finally:
            with self._condition:
                self._depth_by_thread -= Counter([thread_id])  # removes a count of 0
                self._condition.notify_all()

    def begin_fork(self) -> None:
        with self._condition:
            self._forking_threads.add(threading.get_ident())
            self._condition.wait_for(lambda: self._depth_by_thread.keys() <= self._forking_threads)

    def end_fork(self) -> None:
        with self._condition:
            self._forking_threads.discard(threading.get_ident())
            self._condition.notify_all()


_barrier = _ForkBarrier()
block_forks = _barrier.block_forks
_first_process_ids: dict[str, int] = {}

if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(
        before=_barrier.begin_fork, after_in_parent=_barrier.end_fork, after_in_child=_barrier.reset_state
    )


def is_library_inherited(library: str) -> bool:
    """Records a use of `library`, and returns whether an ancestor of this forked process had already used it.

    The library's worker threads are then gone, and no barrier keeps them from having held a lock at the fork.
    """
    return _first_process_ids.setdefault(library, os.getpid()) != os.getpid()
