"""Convolutions on x86 CPUs: fused with the residual and ReLU by oneDNN, and by Winograd's method where it is faster."""

import platform
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from retina.model.optimization import winograd
from retina.model.optimization.convolution import FusedConv2d, apply_epilogue, fuse_conv_bn, get_compute_dtype
from retina.runtime.devices import cpu_has_bf16
from retina.structures.image_sizes import ceil_divide

_WINOGRAD_TILE_SIZES = {torch.float32: 4, torch.bfloat16: 2}  # 4x4 tiles would lose too many of bf16's 8 bits
_WINOGRAD_MIN_CHANNELS = {torch.float32: 128, torch.bfloat16: 256}
_WINOGRAD_MIN_PIXELS = 128
_WINOGRAD_MIN_TRAINING_PIXELS = 1800  # training transforms the filter at every step, which more pixels must amortize


class _ConvGeometry(NamedTuple):
    """In the order of oneDNN's arguments."""

    padding: Any
    stride: Any
    dilation: Any
    groups: int


def is_onednn_available() -> bool:
    return torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")


class OneDnnConv2d(FusedConv2d):
    """A `FusedConv2d` that calls oneDNN directly, with prepacked weights where no gradient is required."""

    def _convolve(self, x: Tensor, norm: nn.BatchNorm2d | None, relu: bool, residual: Tensor | None) -> Tensor:
        dtype = get_compute_dtype(x)
        if torch.compiler.is_compiling() or not x.is_cpu or not _is_supported_dtype(dtype):
            return super()._convolve(x, norm, relu, residual)
        if x.shape[3] == 1 and self.stride != (1, 1):  # oneDNN's bf16 weight gradient is wrong for this shape
            dtype = torch.float32
        x = x.to(dtype, memory_format=torch.channels_last)
        requires_grad = torch.is_grad_enabled() and (
            x.requires_grad or self.is_trainable() or (residual is not None and residual.requires_grad)
        )

        tile_size = _WINOGRAD_TILE_SIZES[dtype] if _should_use_winograd(self, x, requires_grad) else 0
        geometry, weight_shape, input_shape = self._describe_operation(x, tile_size)
        layout = None if requires_grad else _get_packed_layout(weight_shape, input_shape, geometry, dtype)
        key = (norm is not None, dtype, tile_size, layout)
        if key not in self.weight_cache:
            weight, bias = fuse_conv_bn(self, norm)
            if tile_size:
                weight, bias = winograd.transform_filter(weight, bias, tile_size)
            weight = weight.to(dtype)
            if not requires_grad:
                weight = _pack_weight(weight, geometry, input_shape)
            self.weight_cache[key] = (weight, bias.to(dtype))
        convolve = _ConvolutionFunction.apply if requires_grad else _run_convolution
        return convolve(x, *self.weight_cache[key], residual, relu, geometry, tile_size)

    def _describe_operation(self, x: Tensor, tile_size: int) -> tuple[_ConvGeometry, tuple[int, ...], tuple[int, ...]]:
        """The geometry, weight shape and input shape that oneDNN receives. `tile_size` is 0 without Winograd."""
        if not tile_size:
            geometry = _ConvGeometry(self.padding, self.stride, self.dilation, self.groups)
            return geometry, tuple(self.weight.shape), tuple(x.shape)
        batch_size, height, width = _get_batch_shape(x)
        point_count = (tile_size + 2) ** 2
        tile_count = batch_size * ceil_divide(height, tile_size) * ceil_divide(width, tile_size)
        weight_shape = (point_count * self.out_channels, self.in_channels, 1, 1)
        input_shape = (1, point_count * self.in_channels, 1, tile_count)
        return _ConvGeometry((0, 0), (1, 1), (1, 1), point_count), weight_shape, input_shape


def _is_supported_dtype(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 or (dtype == torch.bfloat16 and cpu_has_bf16())


def _pack_weight(weight: Tensor, geometry: _ConvGeometry, input_shape: tuple[int, ...]) -> Tensor:
    """Converts `weight` to oneDNN's blocked layout, which oneDNN would otherwise do on every call."""
    return torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, input_shape)


@lru_cache(maxsize=8192)
def _get_packed_layout(
    weight_shape: tuple[int, ...], input_shape: tuple[int, ...], geometry: _ConvGeometry, dtype: torch.dtype
) -> bytes:
    """The layout depends on `input_shape`, and converting between layouts is slow; but most shapes share one."""
    packed_weight = _pack_weight(torch.empty(weight_shape, dtype=dtype), geometry, input_shape)
    return torch.ops.mkldnn._get_mkldnn_serialized_md(packed_weight).numpy().tobytes()


def _should_use_winograd(conv: nn.Conv2d, x: Tensor, requires_grad: bool) -> bool:
    is_plain_3x3 = conv.kernel_size == (3, 3) and conv.stride == conv.padding == conv.dilation == (1, 1)
    is_wide = conv.groups == 1 and min(conv.in_channels, conv.out_channels) >= _WINOGRAD_MIN_CHANNELS[x.dtype]
    min_pixels = _WINOGRAD_MIN_TRAINING_PIXELS if requires_grad else _WINOGRAD_MIN_PIXELS
    return is_plain_3x3 and is_wide and x.numel() // x.shape[1] >= min_pixels


def _run_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    relu: bool,
    geometry: _ConvGeometry,
    tile_size: int,
) -> Tensor:
    convolve = torch.ops.mkldnn._convolution_pointwise.default
    if tile_size:
        products = convolve(winograd.transform_input(x, tile_size), weight, bias, *geometry, "none", [], "")
        return apply_epilogue(winograd.transform_output(products, _get_batch_shape(x), tile_size), relu, residual)
    if residual is None:
        return convolve(x, weight, bias, *geometry, "relu" if relu else "none", [], "")
    activation = "relu" if relu else None
    convolve_and_add = torch.ops.mkldnn._convolution_pointwise.binary
    return convolve_and_add(x, residual.to(x.dtype), weight, bias, *geometry, "add", None, activation, [], None)


def _get_batch_shape(x: Tensor) -> winograd.BatchShape:
    return x.shape[0], x.shape[2], x.shape[3]


class _ConvolutionFunction(torch.autograd.Function):
    """`_run_convolution` with gradients. It saves only its input and output, which adjacent layers save anyway."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        residual: Tensor | None,
        relu: bool,
        geometry: _ConvGeometry,
        tile_size: int,
    ) -> Tensor:
        output = _run_convolution(x, weight, bias, residual, relu, geometry, tile_size).detach()
        ctx.save_for_backward(x, weight, output if relu else None)
        ctx.geometry = geometry
        ctx.tile_size = tile_size
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight, relu_output = ctx.saved_tensors
        grad_output = grad_output.contiguous(memory_format=torch.channels_last)
        if relu_output is not None:
            grad_output = torch.ops.aten.threshold_backward(grad_output, relu_output, 0)
        output_mask = list(ctx.needs_input_grad[:3])
        if ctx.tile_size:
            gradients = _compute_winograd_gradients(grad_output, x, weight, ctx.geometry, output_mask, ctx.tile_size)
        else:
            gradients = _compute_gradients(grad_output, x, weight, ctx.geometry, output_mask)
        grad_residual = grad_output if ctx.needs_input_grad[3] else None
        return *gradients, grad_residual, None, None, None


def _compute_gradients(
    grad_output: Tensor, x: Tensor, weight: Tensor, geometry: _ConvGeometry, output_mask: list[bool]
) -> tuple[Tensor | None, ...]:
    """The gradients of the input, the weight and the bias, or None where `output_mask` is false."""
    padding, stride, dilation, groups = geometry
    return torch.ops.aten.convolution_backward(
        grad_output, x, weight, [len(weight)], stride, padding, dilation, False, [0, 0], groups, output_mask
    )


def _compute_winograd_gradients(
    grad_output: Tensor, x: Tensor, weight: Tensor, geometry: _ConvGeometry, output_mask: list[bool], tile_size: int
) -> tuple[Tensor | None, ...]:
    grad_products = winograd.backpropagate_output(grad_output, tile_size)
    points = winograd.transform_input(x, tile_size)
    use_bmm = x.dtype == torch.float32  # oneDNN's fp32 weight gradient of a grouped convolution is slow
    if use_bmm:
        output_mask = [output_mask[0], False, False]
    grad_points, grad_weight, grad_bias = _compute_gradients(grad_products, points, weight, geometry, output_mask)
    if use_bmm:
        grad_by_point = grad_products[0, :, 0].unflatten(0, (geometry.groups, -1))
        inputs_by_point = points[0, :, 0].unflatten(0, (geometry.groups, -1))
        grad_weight = torch.bmm(grad_by_point, inputs_by_point.mT).view_as(weight)
        grad_bias = grad_by_point.sum(2).flatten()
    grad_x = None if grad_points is None else winograd.backpropagate_input(grad_points, _get_batch_shape(x), tile_size)
    return grad_x, grad_weight, grad_bias
