"""torch's process group: initializing it, and failing together."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from retina.runtime.errors import InputError, RetinaError, RunError
from retina.runtime.launcher import STORE_VARIABLE

# NCCL runs only inside training steps, so a longer wait means that a GPU hangs.
NCCL_TIMEOUT = timedelta(minutes=30)
# gloo also waits for slow work on one process, such as validation. A dead peer closes its socket, which ends a wait.
GLOO_TIMEOUT = timedelta(days=7)
_FAILURE_KEY = "retina/failure"
_LOST_PEER_PATTERN = re.compile("connection (closed|reset)|broken pipe|remote process exited", re.IGNORECASE)


@contextmanager
def open_process_group(device: torch.device | str) -> Iterator[tuple[int, int, Any]]:
    """Yields the rank, the world size and a gloo group. If one process fails, the others raise its message."""
    rank = int(os.environ["RANK"])
    world_size = int(os.environ["WORLD_SIZE"])
    store, host_group = _initialize_process_group(torch.device(device), rank, world_size)
    try:
        yield rank, world_size, host_group
    except Exception as error:
        raise _resolve_failure(store, rank, error) from error.__cause__
    dist.destroy_process_group()


def _initialize_process_group(device: torch.device, rank: int, world_size: int) -> tuple[dist.Store, Any]:
    uses_nccl = device.type == "cuda" and dist.is_nccl_available()
    try:
        store = _open_store()
        dist.init_process_group(
            "nccl" if uses_nccl else "gloo",
            store=store,
            rank=rank,
            world_size=world_size,
            timeout=NCCL_TIMEOUT if uses_nccl else GLOO_TIMEOUT,
        )
        host_group = dist.new_group(backend="gloo", timeout=GLOO_TIMEOUT)
    except (RuntimeError, ValueError) as error:
        raise _describe_communication_error(rank, error) from None
    return store, host_group


def _open_store() -> dist.Store:
    store: dist.Store
    if STORE_VARIABLE in os.environ:
        store = dist.FileStore(os.environ[STORE_VARIABLE], -1)
    else:
        store, _, _ = next(dist.rendezvous("env://"))
    return dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _resolve_failure(store: dist.Store, rank: int, error: Exception) -> Exception:
    """The error to raise: a peer's if it failed first, else `error`, which is published for the peers."""
    is_gloo_error = isinstance(error, RuntimeError) and "gloo" in str(error)
    if is_gloo_error or isinstance(error, dist.DistError):
        return _read_peer_failure(store) or _describe_communication_error(rank, error)
    message = str(error) if isinstance(error, RetinaError) else f"process {rank} failed: {error!r}"
    with suppress(dist.DistError):  # the store may have died with its host
        store.compare_set(_FAILURE_KEY, "", f"{type(error).__name__}:{message}")
        time.sleep(0.2)  # lets peers that raised the same error report it before torchrun terminates them
    return error


def _read_peer_failure(store: dist.Store) -> RetinaError | None:
    with suppress(dist.DistError):
        if store.check([_FAILURE_KEY]):
            error_type, _, message = store.get(_FAILURE_KEY).decode().partition(":")
            return InputError(message) if error_type == InputError.__name__ else RunError(message)
    return None


def _describe_communication_error(rank: int, error: Exception) -> RunError:
    """Keeps the whole message, since NCCL names the cause only in its last line."""
    if _LOST_PEER_PATTERN.search(str(error)):
        return RunError(f"another process of this run died. Continue with --resume.\n{error}")
    return RunError(
        f"process {rank} cannot communicate with the others:\n{error}\n"
        "On a machine with several network interfaces, set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME."
    )
