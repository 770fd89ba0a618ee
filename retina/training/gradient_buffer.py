"""Gradients at fixed addresses, which several CUDA graphs can share and one all-reduce can sum."""

from collections.abc import Sequence
from itertools import accumulate

from torch import Tensor, nn

from retina.structures.image_sizes import ceil_divide

_ALIGNMENT = 64  # elements; fused kernels vectorize only over aligned tensors


def allocate_gradient_buffer(parameters: Sequence[nn.Parameter]) -> Tensor:
    """Returns a flat tensor of zeros, and makes the gradient of each dense parameter a view of it."""
    sizes = [ceil_divide(parameter.numel(), _ALIGNMENT) * _ALIGNMENT for parameter in parameters]
    buffer = parameters[0].new_zeros(sum(sizes))
    for parameter, offset in zip(parameters, accumulate(sizes, initial=0), strict=False):
        parameter.grad = buffer.as_strided(parameter.shape, parameter.stride(), offset)
    return buffer
