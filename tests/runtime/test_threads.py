from threading import Event

import pytest

from retina.runtime.threads import TaskQueue


def test_task_queue_keeps_the_order_and_runs_nothing_after_a_failure():
    queue = TaskQueue(max_pending_count=8)
    may_start = Event()
    results = []
    queue.submit(may_start.wait)
    for divisor in (1, 2, 0, 4):
        queue.submit(lambda divisor=divisor: results.append(4 // divisor))
    assert not results
    may_start.set()
    for call in (queue.wait_for_tasks, lambda: queue.submit(results.clear), queue.wait_for_tasks):
        with pytest.raises(ZeroDivisionError):
            call()
    assert results == [4, 2]
