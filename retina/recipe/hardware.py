"""What the recipe needs to know about the machine."""

import shutil
from dataclasses import dataclass
from importlib.util import find_spec

import torch

from retina.runtime.devices import choose_precision, count_local_processes
from retina.runtime.threads import count_cores


@dataclass(frozen=True)
class Hardware:
    """The defaults describe one process on one CPU core."""

    has_gpu: bool = False
    precision: str = "fp32"  # what `auto` resolves to
    supports_compile: bool = False
    world_size: int = 1
    local_world_size: int = 1
    core_count: int = 1
    has_cuda: bool = False


def detect_hardware(device: torch.device, world_size: int) -> Hardware:
    return Hardware(
        has_gpu=device.type != "cpu",
        precision=choose_precision("auto", device),
        supports_compile=_supports_compile(device),
        world_size=world_size,
        local_world_size=count_local_processes(),
        core_count=count_cores(),
        has_cuda=device.type == "cuda",
    )


def _supports_compile(device: torch.device) -> bool:
    """`torch.compile` needs a recent GPU, Triton and a C compiler."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] < 8:
        return False
    return find_spec("triton") is not None and any(map(shutil.which, ("gcc", "clang")))
