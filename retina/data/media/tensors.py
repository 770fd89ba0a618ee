"""Images that are given as PyTorch tensors. Nothing here imports torch, which a caller with a tensor has loaded."""

import sys
from typing import TYPE_CHECKING

import numpy as np

from retina.runtime.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor
    from typing_extensions import TypeIs

_MAX_OVERSHOOT = 0.25  # bicubic resizing leaves the range 0 to 1 by less than this; normalization by more


def is_tensor(value: object) -> "TypeIs[Tensor]":
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def convert_tensor(tensor: "Tensor") -> np.ndarray:
    """Converts a (3 or 1, H, W) RGB or gray tensor, uint8 or floating from 0 to 1, to an (H, W, 3) uint8 array."""
    torch = sys.modules["torch"]
    is_supported_type = tensor.dtype == torch.uint8 or tensor.is_floating_point()
    if tensor.ndim != 3 or len(tensor) not in (1, 3) or not tensor.numel() or not is_supported_type:
        raise InputError(
            "an image tensor must be (3, height, width) RGB, uint8 or floating from 0 to 1, "
            f"not {tuple(tensor.shape)} {tensor.dtype}."
        )
    tensor = tensor.detach()
    if tensor.is_floating_point():
        low, high = map(float, tensor.aminmax())
        if not -_MAX_OVERSHOOT <= low <= high <= 1 + _MAX_OVERSHOOT:
            raise InputError(
                f"a floating image tensor must be from 0 to 1, not from {low:.3g} to {high:.3g}. "
                "Leave out any normalization, which the model applies itself."
            )
        tensor = tensor.float().mul(255).round_().clamp_(0, 255).byte()
    return tensor.expand(3, -1, -1).permute(1, 2, 0).contiguous().cpu().numpy()
