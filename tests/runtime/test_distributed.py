import os
import signal
import time
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

from retina import InputError, RunError
from retina.runtime import process_group
from retina.runtime.distributed import join_process_group
from tests.processes import run_ranks

CPU = torch.device("cpu")
NCCL_MESSAGE = (
    "NCCL error in: NCCLUtils.cpp:93, unhandled system error\nLast error:\nError while creating /dev/shm/nccl"
)


def fail_on_rank_one(failure):
    with join_process_group(CPU) as context:
        context.run_on_main_process(lambda: time.sleep(0.3))  # slow work on one process is no failure
        if context.rank == 1 and failure == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if context.rank == 1:
            raise InputError("the cause on rank 1")
        context.all_reduce_max(0)


@pytest.mark.parametrize(
    ("failure", "message"), [("raises", "the cause on rank 1"), ("killed", "another process of this run died")]
)
def test_failure_of_one_process_ends_the_others_with_its_message(failure, message):
    assert message in str(run_ranks(partial(fail_on_rank_one, failure), 2)[0])


@pytest.fixture
def rank_zero_of_two(monkeypatch, tmp_path):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "RETINA_STORE_FILE": str(tmp_path / "store")}.items():
        monkeypatch.setenv(name, value)


def test_gloo_setup_error_names_its_cause(rank_zero_of_two, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    with pytest.raises(RunError, match="(?s)cannot communicate.*absent0.*GLOO_SOCKET_IFNAME"), join_process_group(CPU):
        pass


def test_nccl_has_a_finite_timeout_and_its_errors_are_shown_in_full(rank_zero_of_two, monkeypatch):
    timeouts = {}
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(dist, "init_process_group", lambda backend, timeout, **_: timeouts.update({backend: timeout}))
    monkeypatch.setattr(dist, "new_group", lambda backend, timeout: timeouts.update({backend: timeout}))
    with pytest.raises(RunError) as raised, join_process_group(torch.device("cuda", 0)):
        raise dist.DistBackendError(NCCL_MESSAGE)  # NCCL connects at the first collective
    assert NCCL_MESSAGE in str(raised.value) and "died" not in str(raised.value)
    assert timeouts == {"nccl": timedelta(minutes=30), "gloo": process_group.GLOO_TIMEOUT}
