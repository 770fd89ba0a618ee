"""Conv-BN fusion: a convolution, its frozen BatchNorm, a residual addition and ReLU in one call."""

from collections.abc import Hashable

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d

ConvWeights = tuple[Tensor, Tensor]  # weight and bias


class FusedConv2d(nn.Conv2d):
    """Computes `relu(norm(conv(x)) + residual)`, of which all but the convolution is optional.

    `convert_convs` creates it from an `nn.Conv2d`.
    """

    norm: nn.BatchNorm2d | None
    # Folded and cast weights. Those of a trainable layer are valid for one forward pass of the model, in which
    # the pyramid levels share them.
    weight_cache: dict[Hashable, ConvWeights]

    def forward(self, input: Tensor, relu: bool = False, residual: Tensor | None = None) -> Tensor:
        if self.norm is not None and self.norm.training:  # batch statistics cannot be folded
            return apply_epilogue(self.norm(self._convolve(input, None, False, None)), relu, residual)
        return self._convolve(input, self.norm, relu, residual)

    def attach_norm(self, norm: nn.BatchNorm2d | None) -> None:
        """Makes `forward` apply `norm`, which stays a submodule of its parent only, under its own key."""
        self.__dict__["norm"] = norm

    def absorb_norm(self) -> None:
        """Replaces the weight and the bias with the folded ones."""
        weight, bias = fuse_conv_bn(self, self.norm)
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.bias = nn.Parameter(bias, requires_grad=False)
        self.attach_norm(None)

    def is_trainable(self) -> bool:
        """Whether the convolution or its norm has a parameter that requires a gradient."""
        modules = [self] if self.norm is None else [self, self.norm]
        tensors = [tensor for module in modules for tensor in (module.weight, module.bias)]
        return any(tensor is not None and tensor.requires_grad for tensor in tensors)

    def _convolve(self, x: Tensor, norm: nn.BatchNorm2d | None, relu: bool, residual: Tensor | None) -> Tensor:
        weight, bias = self._get_weights(norm, get_compute_dtype(x))
        output = conv2d(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)
        return apply_epilogue(output, relu, residual)

    def _get_weights(self, norm: nn.BatchNorm2d | None, dtype: torch.dtype) -> ConvWeights:
        if torch.compiler.is_compiling():  # a graph keeps nothing between calls
            return fuse_conv_bn(self, norm)
        key = (norm is not None, dtype)
        if key not in self.weight_cache:
            weight, bias = fuse_conv_bn(self, norm)
            self.weight_cache[key] = (weight.to(dtype), bias.to(dtype))
        return self.weight_cache[key]


def convert_convs(root: nn.Module, conv_class: type[FusedConv2d]) -> None:
    """Turns every `nn.Conv2d` in `root` into a `conv_class` with no norm, in place."""
    for module in root.modules():
        if type(module) is nn.Conv2d:
            module.__class__ = conv_class
            assert isinstance(module, FusedConv2d)
            module.weight_cache = {}
            module.attach_norm(None)


def fuse_conv_bn(conv: nn.Conv2d, norm: nn.BatchNorm2d | None) -> ConvWeights:
    """Returns the weights of one convolution that equals `conv` followed by `norm` in evaluation mode."""
    bias = conv.weight.new_zeros(conv.out_channels) if conv.bias is None else conv.bias
    if norm is None:
        return conv.weight, bias
    assert norm.running_var is not None and norm.running_mean is not None
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return conv.weight * scale[:, None, None, None], (bias - norm.running_mean) * scale + norm.bias


def apply_epilogue(x: Tensor, relu: bool, residual: Tensor | None) -> Tensor:
    """Adds `residual` and applies ReLU, in place."""
    if residual is not None:
        x = x.add_(residual)
    return x.relu_() if relu else x


def get_compute_dtype(x: Tensor) -> torch.dtype:
    """Returns the dtype in which a convolution of `x` runs under the current autocast state."""
    device_type = x.device.type
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return x.dtype
