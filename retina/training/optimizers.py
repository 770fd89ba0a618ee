"""The optimizers, and which parameters each one trains."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from retina.config.resolved import ResolvedTrain
from retina.training.muon import Muon

_MOMENTUM = 0.9


class CombinedOptimizer:
    """Several optimizers that a `GradScaler` treats as one, so that an fp16 overflow in any skips the step of all."""

    _step_supports_amp_scaling = True  # the scaler then sets `found_inf`, and does not wait for the device
    found_inf: Tensor | None = None

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self.optimizers = optimizers

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def set_lr_multiplier(self, lr_multiplier: Tensor) -> None:
        """`lr_multiplier` is a scalar on the parameters' device, so that a CUDA graph does not fix its value."""
        for group in self.param_groups:
            group["lr"] = group["peak_lr"] * lr_multiplier

    def list_state_tensors(self) -> list[Tensor]:
        states = [state for optimizer in self.optimizers for state in optimizer.state.values()]
        return [tensor for state in states for tensor in state.values()]

    def step(self) -> None:
        for group in self.param_groups:
            # Fused AdamW is the same either way, but torch refuses a capture without this, and warns in eager mode.
            group["capturable"] = group["params"][0].is_cuda and torch.cuda.is_current_stream_capturing()
        for optimizer in self.optimizers:
            optimizer.found_inf = self.found_inf  # type: ignore[attr-defined]
            optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        return {type(optimizer).__name__: optimizer.state_dict() for optimizer in self.optimizers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for optimizer in self.optimizers:
            optimizer.load_state_dict(state[type(optimizer).__name__])


def build_optimizer(model: nn.Module, config: ResolvedTrain, is_backbone_pretrained: bool) -> CombinedOptimizer:
    """AdamW or SGD; under `train.optimizer=muon`, Muon for the hidden filters."""
    parameters_by_key: dict[tuple[bool, float, float], list[nn.Parameter]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        in_backbone = name.startswith("backbone.")
        is_filter = parameter.ndim > 1
        uses_muon = config.optimizer == "muon" and is_filter and ".output." not in name
        if in_backbone:
            uses_muon = uses_muon and config.backbone_muon and _mixes_channels(parameter)
        peak_lr = config.lr * (config.backbone_lr_factor if in_backbone and is_backbone_pretrained else 1)
        # Decay would pull the classification bias away from its prior, so no bias or norm gets any.
        weight_decay = config.weight_decay if is_filter else 0.0
        parameters_by_key[uses_muon, peak_lr, weight_decay].append(parameter)

    muon_groups: list[dict[str, Any]] = []
    other_groups: list[dict[str, Any]] = []
    for (uses_muon, peak_lr, weight_decay), parameters in parameters_by_key.items():
        groups = muon_groups if uses_muon else other_groups
        groups.append({"params": parameters, "peak_lr": peak_lr, "weight_decay": weight_decay})
    optimizers = [_build_sgd(other_groups) if config.optimizer == "sgd" else AdamW(other_groups, fused=True)]
    if muon_groups:
        optimizers.append(Muon(muon_groups, _MOMENTUM))
    return CombinedOptimizer(optimizers)


def _mixes_channels(parameter: Tensor) -> bool:
    """Whether `parameter` is a convolution's filter, and neither depthwise nor applied to the RGB input."""
    return parameter.ndim == 4 and parameter.shape[1] > 3


def _build_sgd(parameter_groups: list[dict[str, Any]]) -> Optimizer:
    optimizer = SGD(parameter_groups, momentum=_MOMENTUM, fused=True)
    # Fused SGD would leave its momentum buffers uninitialized if an fp16 overflow skipped the first step.
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer
