"""The versions and the hardware that a bug report needs."""

import platform
from importlib.metadata import PackageNotFoundError, version

import torch

from retina.runtime.threads import count_cores

_DISTRIBUTIONS = ("retina", "torch", "torchvision", "timm", "numpy", "onnxruntime", "openvino")


def describe_environment(device: torch.device) -> dict[str, str]:
    environment = {"system": platform.platform(), "python": platform.python_version()}
    environment |= {name: _get_version(name) for name in _DISTRIBUTIONS}
    instruction_set = torch.backends.cpu.get_cpu_capability()
    environment["cpu"] = f"{count_cores()} cores, {torch.get_num_threads()} threads, {instruction_set}"
    environment["device"] = str(device)
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        environment["gpu"] = (
            f"{properties.name}, {properties.total_memory / 2**30:.0f} GiB, "
            f"compute capability {properties.major}.{properties.minor}"
        )
        environment["cuda"] = f"{torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
    return environment


def _get_version(distribution: str) -> str:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return "not installed"
