"""Replays a function as a CUDA graph, since launching its kernels can take longer than running them."""

import gc
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from retina.runtime.console import log_warning
from retina.runtime.errors import summarize_error

_MAX_GRAPHS = 64
# A replay runs the kernels of eager mode, so only the order of atomic additions may differ.
_RELATIVE_TOLERANCE = 0.05
_ROUNDING_TOLERANCE = 1e-6  # relative to a tensor's norm, for a state that hardly changes

_capture_lock = threading.RLock()  # a graph would record another thread's work on the capture stream

TensorFunction = Callable[..., Sequence[Tensor]]


@dataclass
class _Graph:
    replay: Callable[[], None]
    inputs: list[Tensor]
    outputs: Sequence[Tensor]
    is_verified: bool = False


class GraphRunner:
    """Calls `function` through one CUDA graph for each combination of input shapes.

    The first call with new shapes runs in eager mode and captures the graph. The second runs both and compares them.
    If the capture fails or they differ, the runner warns once and stays in eager mode.

    Args:
        function: Maps tensors on `device` to a sequence of tensors. For equal input shapes, it must dispatch the same
            operators with the same scalar arguments, and read nothing back. Other tensors that it reads must stay at
            their addresses for the life of the runner. It must not modify its inputs.
        device: Where `function` runs.
        description: What `function` does, for the warning.
        enabled: Whether to capture at all. Only CUDA devices can.
        get_state: Lists the tensors that `function` modifies in place.
        on_failure: Repairs what an aborted call of `function` may have left behind on the host.
    """

    def __init__(
        self,
        function: TensorFunction,
        device: torch.device,
        description: str,
        enabled: bool = True,
        get_state: Callable[[], Sequence[Tensor]] = tuple,
        on_failure: Callable[[], None] | None = None,
    ) -> None:
        self.device = device
        self.description = description
        self.enabled = enabled and supports_graphs(device)
        self.failure: str | None = None  # why the runner was disabled
        self.replay_count = 0  # of the calls that ran only a replay
        self._function = function
        self._get_state = get_state
        self._on_failure = on_failure
        self._graphs: dict[Hashable, _Graph] = {}
        self._memory_pool: Any = None

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        """Returns the outputs, which no later call overwrites. `inputs` may be on the host."""
        key = tuple((tensor.shape, tensor.dtype) for tensor in inputs)
        graph = self._graphs.get(key)
        if graph is not None and graph.is_verified:
            self.replay_count += 1
            return self._replay(graph, inputs)
        device_inputs = [_pin(tensor, self.device).to(self.device, non_blocking=True) for tensor in inputs]
        if not self.enabled:
            return self._function(*device_inputs)
        with _use_capture_stream(self.device):
            if graph is not None:
                return self._verify(graph, device_inputs)
            # This also initializes cuDNN and any lazy state, which a capture cannot do.
            outputs = self._function(*device_inputs)
            if len(self._graphs) < _MAX_GRAPHS:
                with self._disable_on_error():
                    self._graphs[key] = self._capture(device_inputs)
            return outputs

    def clear(self) -> None:
        """Frees the graphs. Call it when a tensor that `function` reads has been replaced."""
        self._graphs.clear()
        self._memory_pool = None

    def _capture(self, inputs: list[Tensor]) -> _Graph:
        static_inputs = [tensor.clone() for tensor in inputs]
        replay, outputs, self._memory_pool = capture_graph(lambda: self._function(*static_inputs), self._memory_pool)
        return _Graph(replay, static_inputs, outputs)

    def _replay(self, graph: _Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
        for static_input, tensor in zip(graph.inputs, inputs, strict=True):
            static_input.copy_(_pin(tensor, self.device), non_blocking=True)
        graph.replay()
        return [tensor.clone() for tensor in graph.outputs]

    def _verify(self, graph: _Graph, inputs: list[Tensor]) -> Sequence[Tensor]:
        """Replays `graph`, undoes its effects, and compares them with those of eager mode, which are kept."""
        state = [tensor.detach() for tensor in self._get_state()]
        initial_state = [tensor.clone() for tensor in state]
        actual: list[Tensor] = []
        with self._disable_on_error():
            actual = self._replay(graph, inputs) + [tensor.clone() for tensor in state]
        for tensor, initial_tensor in zip(state, initial_state, strict=True):
            tensor.copy_(initial_tensor)
        outputs = self._function(*inputs)
        if self.enabled:
            with self._disable_on_error():
                initial_outputs = [torch.zeros_like(tensor) for tensor in outputs]
                graph.is_verified = _compare_changes(actual, [*outputs, *state], initial_outputs + initial_state)
        return outputs

    @contextmanager
    def _disable_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # CUDA, cuDNN and torch each have their own error types
            # An illegal operation also fails the end of the capture, which would hide it.
            self.failure = summarize_error(error.__context__ or error)
            self.enabled = False
            self.clear()
            if self._on_failure:
                self._on_failure()
            log_warning(f"the CUDA graph of {self.description} failed, so it runs in eager mode ({self.failure}).")


def supports_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def capture_graph(
    function: Callable[[], Sequence[Tensor]], memory_pool: Any
) -> tuple[Callable[[], None], Sequence[Tensor], Any]:
    """Records `function` on the current stream. Returns the replay function, its outputs and its memory pool."""
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.current_stream()
    # Collecting an unreachable graph would abort the capture. Other threads, such as a loader's, may use CUDA.
    with _pause_garbage_collection(), torch.cuda.graph(graph, memory_pool, stream, capture_error_mode="thread_local"):
        outputs = function()
    return graph.replay, outputs, graph.pool()


@torch.no_grad()
def _compare_changes(actual: list[Tensor], expected: list[Tensor], initial: list[Tensor]) -> bool:
    """Raises unless each tensor changed from `initial` as expected. Returns False if that cannot be decided."""
    norms = []
    for actual_tensor, expected_tensor, initial_tensor in zip(actual, expected, initial, strict=True):
        reference = expected_tensor.float()
        differences = (reference - actual_tensor.float(), reference - initial_tensor.float(), reference)
        norms += [difference.norm() for difference in differences]
    errors, changes, magnitudes = torch.stack(norms).view(-1, 3).cpu().unbind(1)
    if not changes.isfinite().all():  # as when the first steps in fp16 overflow
        return False
    is_close = errors <= _RELATIVE_TOLERANCE * changes + _ROUNDING_TOLERANCE * magnitudes
    if not is_close.all():
        raise RuntimeError(f"its replay differs from eager mode in {int((~is_close).sum())} of {len(is_close)} tensors")
    return True


def _pin(tensor: Tensor, device: torch.device) -> Tensor:
    """An upload from pageable memory would wait for the device."""
    return tensor.pin_memory() if tensor.is_cpu and device.type == "cuda" else tensor


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _use_capture_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot be captured, and autograd ties a parameter to the stream of its first use."""
    if device.type != "cuda":
        yield
        return
    caller_stream = torch.cuda.current_stream(device)
    capture_stream = _get_capture_stream(device)
    with _capture_lock, torch.cuda.stream(capture_stream):
        capture_stream.wait_stream(caller_stream)
        try:
            yield
        finally:
            caller_stream.wait_stream(capture_stream)


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
