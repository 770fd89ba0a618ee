"""The Muon optimizer, for convolutions."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # Jordan et al.'s quintic
_NEWTON_SCHULZ_ITERATIONS = 5  # brings the singular values near 1
_UPDATE_RMS = 0.2  # that of a typical AdamW update, so that one learning rate serves both (Liu et al., 2025)


class Muon(Optimizer):
    """Momentum with an orthogonalized update (Jordan et al., 2024), so rare directions learn as fast as common ones.

    torch's Muon takes only matrices, and computes in bf16, which is very slow on CPUs that lack it.
    Like torch's fused optimizers, this one skips a step if its attribute `found_inf` is a nonzero tensor.
    """

    def __init__(self, parameter_groups: list[dict[str, Any]], momentum: float) -> None:
        super().__init__(parameter_groups, {"lr": 0.0})
        self.momentum = momentum

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            parameters_by_shape = defaultdict(list)
            for parameter in group["params"]:
                parameters_by_shape[parameter.shape].append(parameter)
            for parameters in parameters_by_shape.values():
                self._update_parameters(parameters, group["lr"], group["weight_decay"])

    def _update_parameters(self, parameters: list[Any], lr: float | Tensor, weight_decay: float) -> None:
        """Updates filters of one shape as one batch of matrices."""
        gradients = torch.stack([parameter.grad.permute(0, 2, 3, 1) for parameter in parameters])
        # A step is skipped by a factor of 0, since a branch would make the host wait for the device.
        step_factor: Any = 1.0
        found_inf = getattr(self, "found_inf", None)
        if found_inf is not None:
            step_factor = (found_inf == 0).float().reshape(())
            gradients = torch.where(found_inf > 0, 0, gradients)

        state = self.state[parameters[0]]
        if not state:
            state["momentum"] = torch.zeros_like(gradients)
        momentum_buffer = state["momentum"].lerp_(gradients, (1 - self.momentum) * step_factor)
        nesterov_gradients = gradients.lerp_(momentum_buffer, self.momentum)
        updates = orthogonalize(nesterov_gradients.flatten(2))
        updates.mul_(lr * step_factor * (_UPDATE_RMS * max(updates.shape[1:]) ** 0.5))
        torch._foreach_mul_(parameters, 1 - lr * weight_decay * step_factor)
        torch._foreach_sub_(parameters, updates.view_as(gradients).permute(0, 1, 4, 2, 3).unbind())


def orthogonalize(matrices: Tensor) -> Tensor:
    """(N, rows, columns) matrices with the same singular vectors, and singular values of about 1."""
    if matrices.shape[1] > matrices.shape[2]:  # the transpose has the smaller Gram matrix
        return orthogonalize(matrices.mT).mT.contiguous()
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices
