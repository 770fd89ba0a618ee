"""Runs an ONNX file in ONNX Runtime."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from retina.inference.backends.optional import import_optional
from retina.model.metadata import CANDIDATE_SCORES_NAME
from retina.runtime.console import log_warning
from retina.runtime.errors import InputError
from retina.runtime.threads import count_cores

_CPU_PROVIDER = "CPUExecutionProvider"
# By device type, in order of preference. TensorRT's provider is left out: it builds an engine for minutes.
_GPU_PROVIDERS = {
    "cuda": "CUDAExecutionProvider",
    "migraphx": "MIGraphXExecutionProvider",
    "dml": "DmlExecutionProvider",
}
_OUTPUT_FIELD_PATH = (7, 12, 1)  # ModelProto.graph, GraphProto.output, ValueInfoProto.name


class OnnxRuntimeSession:
    """A `Session` from the content of an ONNX file.

    Args:
        graph: The file's content.
        device: `auto`, which takes a GPU if the installed ONNX Runtime has a provider for one; `cpu`; or a key of
            `_GPU_PROVIDERS` with an optional `:N`.
    """

    def __init__(self, graph: bytes, device: str) -> None:
        onnxruntime = import_optional("onnxruntime", "onnx")
        self.device = _choose_device(device, onnxruntime.get_available_providers())
        device_type, _, index_text = self.device.partition(":")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = _choose_thread_count()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs, the cores decode images
        providers: list[Any] = [_CPU_PROVIDER]
        if device_type != "cpu":
            provider_options = {"device_id": index_text}
            if device_type == "cuda":
                onnxruntime.preload_dlls()  # finds CUDA and cuDNN in NVIDIA's Python packages
                provider_options["cudnn_conv_algo_search"] = "HEURISTIC"  # the default times each new shape
            options.enable_mem_pattern = device_type != "dml"  # DirectML does not support it
            providers.insert(0, (_GPU_PROVIDERS[device_type], provider_options))
        if CANDIDATE_SCORES_NAME.encode() in graph:
            graph += _encode_output(CANDIDATE_SCORES_NAME)
        self._session = onnxruntime.InferenceSession(graph, options, providers=providers)
        self._session.disable_fallback()
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map

        # If a provider cannot start, ONNX Runtime prints the cause and continues on the CPU.
        if device_type != "cpu" and _GPU_PROVIDERS[device_type] not in self._session.get_providers():
            message = f"ONNX Runtime could not start its {_GPU_PROVIDERS[device_type]} on {self.device}"
            if device != "auto":
                raise InputError(f"{message}. Check the driver and libraries that it names above, or use cpu.")
            log_warning(f"{message}, so the model runs on the CPU.")
            self.device = "cpu"

    def run(self, images: np.ndarray) -> Sequence[np.ndarray]:
        return self._session.run(None, {"images": images})


def _choose_device(name: str, available_providers: list[str]) -> str:
    """Returns `cpu`, or a device type with its index."""
    gpu_types = [device_type for device_type, provider in _GPU_PROVIDERS.items() if provider in available_providers]
    if name == "auto":
        name = gpu_types[0] if gpu_types else "cpu"
    if name == "cpu":
        return name
    device_type, _, index_text = name.lower().partition(":")
    if device_type not in gpu_types or (index_text and not index_text.isdecimal()):
        raise InputError(
            f"the installed ONNX Runtime has no device {name!r}. Use {', '.join(['auto', *gpu_types])} or cpu. "
            "For CUDA, install onnxruntime-gpu in place of onnxruntime."
        )
    return f"{device_type}:{index_text or os.environ.get('LOCAL_RANK', '0')}"


def _encode_output(name: str) -> bytes:
    """A serialized ONNX model with only an output of this short `name`. Protobuf merges concatenated messages.

    ONNX Runtime returns only declared outputs, and the `onnx` package would take too long to import.
    """
    message = name.encode()
    for field_number in reversed(_OUTPUT_FIELD_PATH):
        message = bytes([field_number << 3 | 2, len(message)]) + message  # a length-delimited field
    return message


def _choose_thread_count() -> int:
    """ONNX Runtime's default, 0, takes every physical core, whatever `OMP_NUM_THREADS` and the CPU affinity say."""
    thread_count = count_cores()
    requested_count = os.environ.get("OMP_NUM_THREADS", "")
    if requested_count.isdecimal():
        thread_count = min(thread_count, int(requested_count))
    return 0 if thread_count == os.cpu_count() else thread_count
