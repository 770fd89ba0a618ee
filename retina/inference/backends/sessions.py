"""Sharing a runtime's session between threads, copies and forked processes."""

import ctypes
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol
from weakref import WeakSet

import numpy as np

from retina.runtime.errors import RunError
from retina.runtime.forking import block_forks, is_library_inherited

_SERVER_SCRIPT = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve_session; serve_session()"


class Session(Protocol):
    """An exported graph that a runtime has loaded."""

    metadata: dict[str, str]
    device: str

    def run(self, images: np.ndarray) -> Sequence[np.ndarray]:
        """Maps (N, H, W, 3) float32 `images` to the graph's outputs, and then any candidates' scores."""


SessionFactory = Callable[[str], Session]  # picklable; it loads the graph on the device of that name


class SharedSession:
    """A `Session` that threads may share, and that survives pickling, copying and forking.

    A forked process never calls a runtime that its parent used. OpenVINO's TBB workers, for one, update process-wide
    state even between inferences, and a child waits forever for an update that was in progress at the fork.

    Args:
        runtime: The name of the library.
        create_session: Loads the graph.
        device: The name of the device, or `auto`.
    """

    @block_forks()
    def __init__(self, runtime: str, create_session: SessionFactory, device: str) -> None:
        self._runtime = runtime
        self._create_session = create_session
        self._lock = threading.Lock()
        self._requested_device = device
        self._session: Session | None = self._open_session()
        self.metadata = self._session.metadata
        self.device = self._session.device
        _shared_sessions.add(self)

    def __reduce__(self) -> tuple[object, ...]:
        return SharedSession, (self._runtime, self._create_session, self._requested_device)

    def move_to_device(self, device: str) -> "SharedSession":
        """Returns a session on `device`: this one if it is already there, or if `device` is `auto`."""
        if device in ("auto", self.device, self._requested_device):
            return self
        return SharedSession(self._runtime, self._create_session, device)

    @block_forks()
    def run(self, images: np.ndarray) -> Sequence[np.ndarray]:
        with self._lock:
            if self._session is None:
                self._session = self._open_session()
            return self._session.run(images)

    def leak_session(self) -> None:
        """Drops the session without its destructor, which in a forked process would join threads that are gone."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._session))
        self._session = None

    def _open_session(self) -> Session:
        create_session = partial(self._create_session, self._requested_device)
        return SubprocessSession(create_session) if is_library_inherited(self._runtime) else create_session()


class SubprocessSession:
    """A `Session` in a newly executed interpreter, which exits with this object or with this process."""

    def __init__(self, create_session: Callable[[], Session]) -> None:
        self._create_session = create_session
        self._process: Any = None
        self._start_process()

    def __del__(self) -> None:
        self._stop_process()

    def run(self, images: np.ndarray) -> Sequence[np.ndarray]:
        if self._process is None:
            self._start_process()
        return self._send_request(images)

    def _start_process(self) -> None:
        # Not multiprocessing, which imports the user's main module again and refuses to start from a Pool's worker.
        command = [sys.executable, "-c", _SERVER_SCRIPT, *map(str, sys.path)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.metadata, self.device = self._send_request(self._create_session)

    def _stop_process(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def _send_request(self, request: object) -> Any:
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            response = pickle.load(self._process.stdout)
        except BaseException as error:
            self._stop_process()  # or the next request would read this one's response
            if isinstance(error, BrokenPipeError | EOFError | pickle.UnpicklingError):
                raise RunError("the process that runs the exported model has exited unexpectedly.") from None
            raise
        if isinstance(response, Exception):
            raise response
        return response


def serve_session() -> None:
    """Answers the requests of a `SubprocessSession` on standard input, until it is closed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole process group, and the client handles it
    requests = os.fdopen(0, "rb")
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a runtime may print
    session: Session | None = None
    while requests.peek():
        request = pickle.load(requests)
        response: object
        try:
            if session is None:
                session = request()
                response = (session.metadata, session.device)
            else:
                response = session.run(request)
        except Exception as error:
            response = error
        try:
            pickle.dump(response, responses)
            responses.flush()
        except BrokenPipeError:  # the client was killed
            os._exit(0)


def _leak_inherited_sessions() -> None:
    for shared_session in _shared_sessions:
        shared_session.leak_session()


_shared_sessions: WeakSet[SharedSession] = WeakSet()
if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(after_in_child=_leak_inherited_sessions)
