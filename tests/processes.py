"""Child processes for tests. They fork from a server that has imported torch once, which saves seconds on each."""

import multiprocessing
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from retina.cli.main import main
from retina.runtime.launcher import STORE_VARIABLE

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["retina.training.run", "retina.workflows.train", "retina.cli.main", "pytest"])
_TIMEOUT_SECONDS = 240


def _run_rank(function, environment, connection):
    os.environ.update(environment)
    torch.set_num_threads(1)
    try:
        outcome = function()
    except Exception as error:
        outcome = error
    connection.send_bytes(multiprocessing.reduction.pickle.dumps(outcome))  # tensors by value, not in shared memory


def run_ranks(function, world_size):
    """Runs `function` as each rank of a process group. Returns its result or error, or None if the rank died."""
    with tempfile.TemporaryDirectory() as directory:
        processes = []
        connections = []
        for rank in range(world_size):
            environment = dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
            environment |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(world_size))
            environment[STORE_VARIABLE] = str(Path(directory, "store"))
            connection, child_connection = _CONTEXT.Pipe()
            processes.append(_CONTEXT.Process(target=_run_rank, args=(function, environment, child_connection)))
            processes[-1].start()
            child_connection.close()
            connections.append(connection)
        outcomes = [None] * world_size
        for rank, connection in enumerate(connections):
            with suppress(EOFError):
                assert connection.poll(_TIMEOUT_SECONDS)
                outcomes[rank] = connection.recv()
        for process in processes:
            process.join()
    return outcomes


def _run_command(arguments, log_path, thread_count):
    os.setsid()
    torch.set_num_threads(thread_count)
    with open(log_path, "w") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    sys.argv = ["retina", *arguments]
    main()


def start_command(arguments, log_path):
    """Starts `retina` as the leader of a new process group, with this process's thread count."""
    process = _CONTEXT.Process(target=_run_command, args=(arguments, log_path, torch.get_num_threads()))
    process.start()
    return process


def wait_until(condition):
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def is_running(process):
    """A zombie has exited; a container's init process may never reap it."""
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
