import os
import threading
import time

import pytest

from retina.runtime.forking import block_forks

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning"),
]


def test_fork_waits_for_blocks_of_other_threads_only():
    library_lock = threading.Lock()
    entered_event = threading.Event()

    def hold_lock():
        with block_forks(), library_lock:
            entered_event.set()
            time.sleep(0.1)
            with block_forks():  # nested, while the fork is pending
                pass

    thread = threading.Thread(target=hold_lock)
    thread.start()
    entered_event.wait()
    with block_forks():
        process_id = os.fork()
    if not process_id:
        with block_forks():
            os._exit(library_lock.locked())
    thread.join()
    assert os.waitpid(process_id, 0)[1] == 0
