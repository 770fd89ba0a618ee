"""Starting and supervising one process for each device on this machine.

The launcher and its children communicate through files in a temporary directory. That works on Windows too, where
`Popen.terminate` runs no handler and a thread that blocks on stdin hangs the import of NumPy.
"""

import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from retina.runtime.errors import Interrupted, RetinaError, RunError
from retina.runtime.signals import handle_stop_signals
from retina.runtime.threads import count_cores

STORE_VARIABLE = "RETINA_STORE_FILE"
_FUNCTION_FILE = "function"
_STOP_FILE = "stop"
_MESSAGE_DIRECTORY = "messages"
_LAUNCHER_LOCK_FILE = "launcher.lock"
_POLL_SECONDS = 0.1
# After one process fails, the others have this long to save a checkpoint and exit.
_FAILURE_TIMEOUT_SECONDS = 30

_Process = subprocess.Popen[bytes]
_MessageHandler = Callable[[Any], object]
_message_numbers = count()


def is_launched_process() -> bool:
    """Whether torchrun or `launch_processes` started this process."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def launch_processes[Result](
    function: Callable[[], Result], process_count: int, handle_message: _MessageHandler | None = None
) -> Result:
    """Runs the picklable `function` in new interpreters. Returns the result of rank 0, or raises the first error.

    Unlike multiprocessing, this does not import the caller's script again, so that needs no `__main__` guard.
    `handle_message` gets the arguments of `send_to_launcher`, here. If it raises, the processes are asked to stop.
    """
    with tempfile.TemporaryDirectory(prefix="retina-") as directory_name:
        directory = Path(directory_name)
        (directory / _FUNCTION_FILE).write_bytes(pickle.dumps(function))
        (directory / _MESSAGE_DIRECTORY).mkdir()
        with FileLock(directory / _LAUNCHER_LOCK_FILE), handle_stop_signals((directory / _STOP_FILE).touch):
            exit_statuses = _run_children(directory, process_count, handle_message)
        was_stopped = (directory / _STOP_FILE).exists()
        outcomes = [pickle.loads(path.read_bytes()) for path in sorted(directory.glob("outcome-*"))]
    for outcome in outcomes:
        if isinstance(outcome, RetinaError):
            raise outcome
    if any(exit_statuses) and was_stopped:
        raise Interrupted("stopped by a signal. Continue with --resume.")
    if any(exit_statuses):
        raise RunError(f"the training processes exited with the statuses {exit_statuses}.")
    return outcomes[0]


def send_to_launcher(message: object) -> None:
    """Passes a picklable `message` from rank 0 of `launch_processes` to its `handle_message`."""
    directory = Path(os.environ[STORE_VARIABLE]).parent
    partial_path = directory / "message.partial"
    partial_path.write_bytes(pickle.dumps(message))
    partial_path.replace(directory / _MESSAGE_DIRECTORY / str(next(_message_numbers)))


def _run_children(directory: Path, process_count: int, handle_message: _MessageHandler | None) -> list[int]:
    children: list[_Process] = []
    try:
        children.extend(_start_child(directory, rank, process_count) for rank in range(process_count))
        try:
            _wait_for_children(children, _MessageReader(directory, handle_message).deliver_messages)
        except Exception:
            (directory / _STOP_FILE).touch()  # lets them save a checkpoint
            _wait_for_children(children, lambda: None)
            raise
    finally:
        for child in children:
            child.kill()
    return [child.wait() for child in children]


class _MessageReader:
    def __init__(self, directory: Path, handle_message: _MessageHandler | None) -> None:
        self._directory = directory / _MESSAGE_DIRECTORY
        self._handle_message = handle_message
        self._next_number = 0

    def deliver_messages(self) -> None:
        while self._handle_message is not None and (path := self._directory / str(self._next_number)).exists():
            message = pickle.loads(path.read_bytes())
            path.unlink()
            self._next_number += 1
            self._handle_message(message)


def _start_child(directory: Path, rank: int, process_count: int) -> _Process:
    environment = {
        "OMP_NUM_THREADS": str(max(count_cores() // process_count, 1)),
        **os.environ,
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(process_count),
        "LOCAL_WORLD_SIZE": str(process_count),
        "PYTHONPATH": os.pathsep.join(sys.path),
        STORE_VARIABLE: str(directory / "store"),
    }
    # In a process group of its own, a child learns of Ctrl-C only from the launcher.
    return subprocess.Popen(
        [sys.executable, "-m", __name__, str(directory)],
        env=environment,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


def _wait_for_children(children: list[_Process], on_poll: Callable[[], None]) -> None:
    deadline = math.inf
    while time.monotonic() < deadline:
        exit_statuses = [child.poll() for child in children]
        on_poll()
        if None not in exit_statuses:
            return
        if any(exit_statuses):
            deadline = min(deadline, time.monotonic() + _FAILURE_TIMEOUT_SECONDS)
        time.sleep(_POLL_SECONDS)


def _watch_launcher(directory: Path) -> None:
    """Forwards a stop request as SIGTERM, and exits once the launcher's lock is free, as it is after kill -9."""
    launcher_lock = FileLock(directory / _LAUNCHER_LOCK_FILE)
    is_stop_forwarded = False
    while True:
        with suppress(Timeout):
            launcher_lock.acquire(timeout=_POLL_SECONDS)
            os._exit(1)
        if not is_stop_forwarded and (directory / _STOP_FILE).exists():
            is_stop_forwarded = True
            signal.raise_signal(signal.SIGTERM)


def _run_child(directory: Path) -> None:
    threading.Thread(target=_watch_launcher, args=(directory,), daemon=True).start()
    outcome: Any
    try:
        outcome = pickle.loads((directory / _FUNCTION_FILE).read_bytes())()
    except RetinaError as error:
        outcome = error
    (directory / f"outcome-{int(os.environ['RANK']):04}").write_bytes(pickle.dumps(outcome))
    sys.stderr.flush()
    os._exit(isinstance(outcome, RetinaError))  # destroying a broken process group can hang


if __name__ == "__main__":
    _run_child(Path(sys.argv[1]))
