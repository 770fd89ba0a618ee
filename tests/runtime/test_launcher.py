"""This module imports no torch, so that its child processes start quickly."""

import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import psutil
import pytest

from retina.runtime.errors import Interrupted
from retina.runtime.launcher import launch_processes, send_to_launcher
from retina.runtime.signals import handle_stop_signals


def wait_for_stop(directory):
    stop_signal = threading.Event()
    with handle_stop_signals(stop_signal.set):
        (directory / f"ready-{os.getpid()}").touch()
        while not stop_signal.is_set():
            time.sleep(0.01)
    (directory / f"saved-{os.environ['RANK']}").write_text(sys.stdin.read())
    raise Interrupted("saved")


def wait_for_children(directory):
    while len(paths := list(directory.glob("ready-*"))) < 2:
        time.sleep(0.01)
    return [psutil.Process(int(path.name.removeprefix("ready-"))) for path in paths]


def test_children_are_stopped_without_terminate_and_without_a_pipe_on_stdin(tmp_path, monkeypatch):
    def stop_launcher():
        wait_for_children(tmp_path)
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(subprocess.Popen, "terminate", subprocess.Popen.kill)  # as on Windows
    threading.Thread(target=stop_launcher, daemon=True).start()
    with pytest.raises(Interrupted, match="saved"):
        launch_processes(partial(wait_for_stop, tmp_path), 2)
    assert [path.read_text() for path in tmp_path.glob("saved-*")] == ["", ""]


def test_children_exit_when_the_launcher_is_killed(tmp_path):
    script = (
        "import functools, pathlib, sys; from tests.runtime.test_launcher import *;"
        "launch_processes(functools.partial(wait_for_stop, pathlib.Path(sys.argv[1])), 2)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(tmp_path)}
    launcher = subprocess.Popen([sys.executable, "-c", script, tmp_path], env=environment)
    children = wait_for_children(tmp_path)
    launcher.kill()
    launcher.wait()
    _, survivors = psutil.wait_procs(children, timeout=20)
    assert not survivors and not list(tmp_path.glob("saved-*"))


def send_and_wait_for_stop(directory):
    if os.environ["RANK"] == "0":
        threading.Thread(target=lambda: send_to_launcher(len(wait_for_children(directory)))).start()
    wait_for_stop(directory)


def test_message_handler_that_raises_lets_the_children_save(tmp_path):
    with pytest.raises(KeyError, match="2"):
        launch_processes(partial(send_and_wait_for_stop, tmp_path), 2, {}.__getitem__)
    assert len(list(tmp_path.glob("saved-*"))) == 2
