"""The focal loss of millions of negatives, with its gradient in closed form and no tensor of targets."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import hardshrink

from retina.losses.focal import Gamma, sigmoid_focal_loss

HARD_NEGATIVE_PROBABILITY = 0.1  # a negative with a higher probability counts as hard
# Logits that are processed at once: few enough for a CPU's cache, or enough to keep a GPU busy.
_CPU_CHUNK_SIZE = 1 << 17
_GPU_CHUNK_SIZE = 1 << 26
# The loss and gradient at this logit are negligible, but its powers are not yet slow denormal numbers.
_MIN_LOGIT = -20.0


class NegativeLoss(NamedTuple):
    loss: Tensor
    hard_loss: Tensor  # the part of `loss` from hard negatives; it has no gradient
    # (rows,): each row's logit at its label, or 0. Its gradient shares the tensor of the negatives' gradient.
    target_class_logits: Tensor


def negative_focal_loss(
    logits: Tensor, labels: Tensor, valid_mask: Tensor, gamma: Gamma, weight: Tensor | None = None
) -> NegativeLoss:
    """Sums `weight * p^gamma * -log(1 - p)` over the negatives.

    Args:
        logits: (rows, classes).
        labels: (rows,): the column of each row's positive, which is excluded, or a negative number for none.
        valid_mask: (rows,): false for rows that are excluded.
        gamma: The focusing exponent.
        weight: (classes,) factors.
    """
    if not torch.compiler.is_compiling():
        return NegativeLoss(*_NegativeFocalLossFunction.apply(logits, labels, valid_mask, gamma, weight))
    # The compiler fuses the plain formula into one pass.
    is_target = labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
    losses = sigmoid_focal_loss(logits, torch.zeros_like(logits), gamma, None, "none", weight)
    losses = losses * (valid_mask[:, None] & ~is_target)
    hard_loss = (losses.detach() * (logits.to(losses.dtype).sigmoid() > HARD_NEGATIVE_PROBABILITY)).sum()
    return NegativeLoss(losses.sum(), hard_loss, (logits * is_target).sum(1, dtype=losses.dtype))


class _NegativeFocalLossFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, valid_mask: Tensor, gamma: Gamma, weight: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        dtype = torch.promote_types(logits.dtype, torch.float32)
        gradient = torch.empty_like(logits)
        target_columns = labels.clamp(min=0)[:, None]
        # Floating-point masks are faster than boolean ones.
        row_weights = valid_mask.to(dtype)[:, None]
        has_no_target = (labels < 0).to(dtype)[:, None]
        rows_per_chunk = max((_CPU_CHUNK_SIZE if logits.is_cpu else _GPU_CHUNK_SIZE) // logits.shape[1], 1)
        loss_sums = []
        hard_loss_sums = []
        for start in range(0, len(logits), rows_per_chunk):
            rows = slice(start, start + rows_per_chunk)
            x = logits[rows].to(dtype).clamp(min=_MIN_LOGIT)
            p = x.sigmoid()
            cross_entropy = x.sub_(p.log())  # -log(1 - p), at a tenth of the cost of softplus
            focal_weights = p.pow(gamma).mul_(row_weights[rows] if weight is None else row_weights[rows] * weight)
            columns = target_columns[rows]
            focal_weights.scatter_(1, columns, focal_weights.gather(1, columns).mul_(has_no_target[rows]))
            losses = cross_entropy.mul_(focal_weights)
            loss_sums.append(losses.sum())
            hard_loss_sums.append(hardshrink(p, HARD_NEGATIVE_PROBABILITY).sign_().mul_(losses).sum())
            # d/dx = p^gamma * p + gamma * (1 - p) * loss
            gradient[rows] = torch.lerp(losses.mul_(gamma), focal_weights, p, out=focal_weights)
        hard_loss = torch.stack(hard_loss_sums).sum()
        ctx.save_for_backward(gradient, target_columns, has_no_target)
        ctx.mark_non_differentiable(hard_loss)
        target_class_logits = (logits.gather(1, target_columns) * (1 - has_no_target))[:, 0]
        return torch.stack(loss_sums).sum(), hard_loss, target_class_logits

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(  # type: ignore[override]
        ctx: Any, grad_loss: Tensor, grad_hard_loss: Tensor, grad_target_logits: Tensor
    ) -> tuple[Tensor | None, ...]:
        gradient, target_columns, has_no_target = ctx.saved_tensors
        grad_targets = (grad_target_logits[:, None] * (1 - has_no_target)).to(gradient.dtype)
        # In place, since this is the largest tensor of a step. Autograd then refuses a second backward pass.
        return gradient.mul_(grad_loss).scatter_add_(1, target_columns, grad_targets), None, None, None, None
