import pytest
import torch

from retina import InputError
from retina.runtime.devices import choose_device


@pytest.fixture
def two_gpus(monkeypatch):
    """A stand-in for two GPUs: one that torch has kernels for, and an older one."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: [(7, 5), (6, 1)][index])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: ["Tesla T4", "GTX 1080"][index])


def test_gpu_older_than_the_kernels_is_refused_with_the_cause(two_gpus):
    assert choose_device("auto") == torch.device("cuda", 0)
    with pytest.raises(InputError, match=r"GTX 1080\) has compute capability 6.1.*only from 7.5"):
        choose_device("cuda:1")


def test_gpu_index_is_refused_with_several_local_ranks(two_gpus, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert choose_device("cuda") == torch.device("cuda", 0)
    with pytest.raises(InputError, match="all 2 processes on one GPU"):
        choose_device("cuda:0")
