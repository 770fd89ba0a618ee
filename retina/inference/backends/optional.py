"""Imports the libraries of the package's extras."""

import os
import sys
from importlib import import_module
from typing import Any

from retina.runtime.errors import InputError


def import_optional(module_name: str, extra: str) -> Any:
    """Imports `module_name` with its telemetry off, or raises an `InputError` that names the `extra` to install."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime starts it at import, and other libraries import that
    if extra == "openvino":
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # OpenVINO then uses a stub
    try:
        module = import_module(module_name)
    except ImportError as error:
        raise InputError(f'{error.name or module_name} is not installed. Run: pip install "retina[{extra}]"') from None
    if module_name == "onnxruntime":
        module.disable_telemetry_events()
    return module
