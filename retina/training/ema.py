"""The exponential moving average (EMA) of the weights, which is what a run validates and saves."""

import copy

import torch
import torch.distributed as dist
from torch import Tensor, nn

from retina.model.retinanet import RetinaNet
from retina.training.batch_norms import list_running_statistics


class ModelEma:
    """Averages the trainable parameters of `model`, which is in training mode, and the statistics that it updates."""

    def __init__(self, model: RetinaNet, max_decay: float) -> None:
        self.model = copy.deepcopy(model).eval().requires_grad_(False)
        self.max_decay = max_decay
        self.tensors: list[Tensor] = []  # those of `self.model` that change
        self._source_tensors: list[Tensor] = []
        self._statistics: list[Tensor] = []
        ema_state = self.model.state_dict(keep_vars=True)
        source_statistics = {tensor for tensor in list_running_statistics(model) if tensor.is_floating_point()}
        for key, tensor in model.state_dict(keep_vars=True).items():
            if tensor in source_statistics:
                self._statistics.append(ema_state[key])
            if tensor.requires_grad or tensor in source_statistics:
                self.tensors.append(ema_state[key])
                self._source_tensors.append(tensor)

    def compute_decay(self, step: int) -> float:
        # The average spans about the last tenth of the steps so far, so it suits a run of any length.
        return min(self.max_decay, step / (step + 10))

    @torch.no_grad()
    def update(self, weight: Tensor) -> None:
        """`weight` is 1 minus the decay, as a scalar on the device."""
        torch._foreach_lerp_(self.tensors, self._source_tensors, [weight] * len(self.tensors))

    def broadcast_statistics(self) -> None:
        """Gives every process the batch norm statistics of rank 0."""
        for tensor in self._statistics:
            dist.broadcast(tensor, 0)

    def is_finite(self) -> bool:
        return bool(nn.utils.get_total_norm(self.tensors, torch.inf).isfinite())
