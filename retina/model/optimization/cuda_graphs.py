"""CUDA graphs for inference, where most input shapes occur too rarely to repay a capture."""

from collections import Counter
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from retina.model.optimization.fast_path import FastPath
from retina.runtime.cuda_graphs import GraphRunner, TensorFunction

EAGER_CALLS = 6  # before a shape is captured. A capture costs about what this many replays save.
_MAX_SHAPES = 12  # each graph keeps its inputs and outputs allocated
# In a larger batch the kernels take longer than their launches, so a graph would only cost memory and copies.
_MAX_BATCH_PIXELS = 16 * 640 * 640


def is_worth_capturing(pixel_count: int) -> bool:
    """Whether a graph can speed up a batch with `pixel_count` pixels in all."""
    return pixel_count <= _MAX_BATCH_PIXELS


class RecurringGraphRunner:
    """Calls `function` through a `GraphRunner` for the input shapes that recur, and otherwise in eager mode.

    Args:
        function: As for `GraphRunner`.
        device: Where `function` runs and the inputs are.
        description: What `function` does, for the warning.
        fast_path: Records the replays, and a failure, after which no runner that shares it captures a graph.
    """

    def __init__(self, function: TensorFunction, device: torch.device, description: str, fast_path: FastPath) -> None:
        self._function = function
        self._runner = GraphRunner(function, device, description)
        self._fast_path = fast_path
        self._call_counts: Counter[Hashable] = Counter()
        self._captured_shapes: set[Hashable] = set()

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if not (self._runner.enabled and self._fast_path.enabled and self._should_replay(inputs)):
            return self._function(*inputs)
        replay_count = self._runner.replay_count
        outputs = self._runner(*inputs)
        self._fast_path.failure = self._runner.failure
        self._fast_path.call_count += self._runner.replay_count - replay_count
        self._fast_path.is_verified = self._fast_path.call_count > 0
        return outputs

    def _should_replay(self, inputs: Sequence[Tensor]) -> bool:
        shapes = tuple(tensor.shape for tensor in inputs)
        if len(self._captured_shapes) < _MAX_SHAPES:
            self._call_counts[shapes] += 1
            if self._call_counts[shapes] > EAGER_CALLS:
                self._captured_shapes.add(shapes)
        return shapes in self._captured_shapes
