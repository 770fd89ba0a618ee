"""Choosing the device and the precision."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from retina.runtime.errors import InputError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str = "auto") -> torch.device:
    """Resolves `auto` to CUDA, else MPS, else the CPU. Under torchrun, each process takes its local rank's GPU."""
    device_counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if device_counts["mps"] else "cpu"
    device_type, _, index_text = name.lower().partition(":")
    if device_type not in device_counts or (index_text and not index_text.isdecimal()):
        raise InputError(f"device {name!r} is unknown. Use auto, cpu, mps, cuda or cuda:N.")
    index = _choose_gpu_index(index_text) if device_type == "cuda" else int(index_text or 0)
    if index >= device_counts[device_type]:
        raise InputError(
            f"device {device_type}:{index} is not available: this machine has {device_counts[device_type]}. "
            "Use auto or cpu."
        )
    if device_type != "cuda":
        return torch.device(device_type)
    _check_compute_capability(index)
    return torch.device("cuda", index)


def _choose_gpu_index(index_text: str) -> int:
    if not index_text:
        return int(os.environ.get("LOCAL_RANK", "0"))
    local_world_size = count_local_processes()
    if local_world_size > 1:
        raise InputError(
            f"device cuda:{index_text} would put all {local_world_size} processes on one GPU. "
            "Use device=cuda, and select the GPUs with CUDA_VISIBLE_DEVICES."
        )
    return int(index_text)


def _check_compute_capability(index: int) -> None:
    """Refuses a GPU for which torch has no kernels, which would otherwise fail at the first operation."""
    architectures = [int(number) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    major, minor = torch.cuda.get_device_capability(index)
    if architectures and 10 * major + minor < min(architectures):
        raise InputError(
            f"device cuda:{index} ({torch.cuda.get_device_name(index)}) has compute capability {major}.{minor}, but "
            f"torch {torch.__version__} has kernels only from {min(architectures) / 10}. "
            "Install a torch build for an older CUDA version, or use the device cpu."
        )


def count_local_processes() -> int:
    """The processes of this run on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def choose_precision(name: str, device: torch.device) -> str:
    """Resolves `auto` to the half precision that the hardware runs natively, if there is one."""
    if name != "auto":
        if name not in DTYPES:
            raise InputError(f"precision {name!r} is unknown. Use auto, {', '.join(DTYPES)}.")
        return name
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
    if device.type == "mps":
        return "fp16"
    return "bf16" if cpu_has_bf16() else "fp32"


def cpu_has_bf16() -> bool:
    # oneDNN's own test also accepts plain AVX-512, where bf16 is emulated and slower than fp32.
    return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def autocast(device: torch.device, precision: str) -> torch.autocast:
    is_half_precision = precision != "fp32"
    return torch.autocast(device.type, DTYPES[precision] if is_half_precision else None, enabled=is_half_precision)


@contextmanager
def enable_cudnn_benchmark() -> Iterator[None]:
    """Lets cuDNN time its algorithms for each new shape, which is faster only where shapes repeat, as in training."""
    was_enabled = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = was_enabled
