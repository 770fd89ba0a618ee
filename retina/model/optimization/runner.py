"""Inference through the fast paths, for a model that its user may still train, edit or hook."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn

from retina.model.head import HeadOutputs
from retina.model.optimization.apply import optimize_for_inference
from retina.model.optimization.cuda_graphs import RecurringGraphRunner, is_worth_capturing
from retina.model.optimization.cudnn import fuse_cudnn, is_cudnn_available
from retina.model.optimization.fast_path import FastPath
from retina.model.retinanet import RetinaNet

_SAMPLED_VALUES_PER_PARAMETER = 8


class InferenceRunner:
    """Calls `model` in evaluation mode, through an optimized view that is rebuilt whenever the model changes.

    A model with forward hooks is called directly, so that they fire.
    """

    def __init__(self, model: RetinaNet) -> None:
        self.graph_fast_path = FastPath("the CUDA graph of the forward pass")
        self._model = model
        self._view: _OptimizedView | None = None

    def __call__(self, images: Tensor, check_values: bool = True) -> HeadOutputs:
        """Runs the model on normalized (N, 3, H, W) `images`.

        Without `check_values` nothing is read back, and the outputs are valid only if `detect_stale_view` is false.
        """
        if self._view is not None:
            # The view runs before it is checked, so that on a GPU the check overlaps the forward pass.
            outputs = self._view(images)
            if self._view.snapshot.is_structure_current() and not (check_values and self.detect_stale_view()):
                return outputs
        modules = list(self._model.modules())
        if any(_list_hook_dicts(modules)):
            self._view = None
            with _evaluation_mode(modules):
                return self._model(images)
        self._view = _OptimizedView(self._model, self.graph_fast_path)
        return self._view(images)

    def detect_stale_view(self) -> Tensor:
        """Returns a boolean scalar on the device: whether the weights' values have changed since the view was built."""
        if self._view is None:
            return torch.zeros((), dtype=torch.bool, device=self._model.device)
        return self._view.snapshot.detect_changed_values()


class _OptimizedView:
    def __init__(self, model: RetinaNet, graph_fast_path: FastPath) -> None:
        self.snapshot = _Snapshot(model)
        self._view = optimize_for_inference(model)
        if is_cudnn_available(model.device):
            fuse_cudnn(self._view)
        self._graph_runner = RecurringGraphRunner(self._view, model.device, "the forward pass", graph_fast_path)

    def __call__(self, images: Tensor) -> HeadOutputs:
        run_view = self._graph_runner if is_worth_capturing(images.numel() // 3) else self._view
        return HeadOutputs(*run_view(images))


class _Snapshot:
    """Detects changes to a model without reading all of its weights.

    Version counters record in-place operations, but not a fused optimizer's step or a write through `Tensor.data`.
    So the first values of each parameter are compared too.
    """

    def __init__(self, model: nn.Module) -> None:
        # Flat lists, since walking the module tree would take a tenth of a small model's forward pass.
        modules = list(model.modules())
        self._hook_dicts = _list_hook_dicts(modules)
        self._member_dicts: list[dict] = [
            members for module in modules for members in (module._modules, module._parameters, module._buffers)
        ]
        self._members = self._list_members()  # keeps their ids from being reused
        self._tensors = [member for member in self._members if isinstance(member, Tensor)]
        # Tensors that were created in inference mode have no version counter.
        self._versioned_tensors = [tensor for tensor in self._tensors if not tensor.is_inference()]
        self._fingerprint = self._compute_fingerprint()
        self._sample_views = [
            parameter.detach().as_strided((min(parameter.numel(), _SAMPLED_VALUES_PER_PARAMETER),), (1,))
            for parameter in model.parameters()
        ]
        self._samples = torch.cat(self._sample_views)

    def is_structure_current(self) -> bool:
        """Whether the model has the same modules and tensors, at the same versions, and no forward hook."""
        return not any(self._hook_dicts) and self._compute_fingerprint() == self._fingerprint

    def detect_changed_values(self) -> Tensor:
        return (torch.cat(self._sample_views) != self._samples).any()

    def _list_members(self) -> list[object]:
        return list(chain.from_iterable(members.values() for members in self._member_dicts))

    def _compute_fingerprint(self) -> list[int]:
        versions = [tensor._version for tensor in self._versioned_tensors]
        return [*map(id, self._list_members()), *map(Tensor.data_ptr, self._tensors), *versions]


def _list_hook_dicts(modules: list[nn.Module]) -> list[dict]:
    return [hooks for module in modules for hooks in (module._forward_hooks, module._forward_pre_hooks)]


@contextmanager
def _evaluation_mode(modules: list[nn.Module]) -> Iterator[None]:
    training_modules = [module for module in modules if module.training]
    for module in training_modules:
        module.training = False
    try:
        yield
    finally:
        for module in training_modules:
            module.training = True
