"""cuDNN's convolution with a fused bias, residual addition and ReLU, for inference."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from retina.model.head import RetinaNetHead
from retina.model.optimization.convolution import FusedConv2d, get_compute_dtype
from retina.model.optimization.fast_path import FastPath

_CHANNEL_ALIGNMENT = 8  # of the Tensor Core kernels
_RELATIVE_TOLERANCE = 0.02  # bf16 has 8 bits, and the plain computation rounds three times

# These are shared by the process, so that each validation of a training run does not repeat the checks.
CUDNN_FUSION = FastPath("cuDNN's fusion of convolution, bias and ReLU")
_verified_layers: set[Hashable] = set()


class CudnnConv2d(FusedConv2d):
    """One kernel in place of up to four. The first call of each kind of layer is compared with the plain one."""

    def _convolve(self, x: Tensor, norm: nn.BatchNorm2d | None, relu: bool, residual: Tensor | None) -> Tensor:
        if relu and CUDNN_FUSION.enabled:
            with CUDNN_FUSION.disable_on_error():
                return self._convolve_and_verify(x, norm, residual)
        return super()._convolve(x, norm, relu, residual)

    def _convolve_and_verify(self, x: Tensor, norm: nn.BatchNorm2d | None, residual: Tensor | None) -> Tensor:
        dtype = get_compute_dtype(x)
        layer_key = (self.weight.shape, self.stride, self.dilation, dtype, x.device, residual is None)
        expected = None
        if layer_key not in _verified_layers:
            expected = super()._convolve(x, norm, True, residual)
            # With no residual, torch passes the uninitialized output as one, scaled by 0. The output reuses this
            # freed block, so a kernel that reads it fails the check.
            torch.full_like(expected, torch.nan)

        weight, bias = self._get_weights(norm, dtype)
        geometry: Any = (self.stride, self.padding, self.dilation, self.groups)
        if residual is None:
            output = torch.cudnn_convolution_relu(x.to(dtype), weight, bias, *geometry)
        else:
            output = torch.cudnn_convolution_add_relu(x.to(dtype), weight, residual.to(dtype), 1.0, bias, *geometry)
        if expected is not None:
            _check_output(output, expected)
            _verified_layers.add(layer_key)
            CUDNN_FUSION.is_verified = True
        CUDNN_FUSION.call_count += 1
        return output


class CudnnHead(RetinaNetHead):
    """A head with no norm after its convolutions, so that each fuses its ReLU."""

    def forward_level(self, x: Tensor) -> Tensor:
        for conv in self.convs:
            x = conv(x, relu=True)
        return self.predict_outputs(x)


def is_cudnn_available(device: torch.device) -> bool:
    """ROCm's devices have the type "cuda" too, but no cuDNN."""
    return device.type == "cuda" and torch.version.cuda is not None and torch.backends.cudnn.enabled


def fuse_cudnn(view: nn.Module) -> None:
    """Converts the layers of a view from `optimize_for_inference` in place."""
    for module in view.modules():
        if type(module) is FusedConv2d and _is_supported(module):
            module.__class__ = CudnnConv2d
        elif isinstance(module, RetinaNetHead) and all(map(_is_norm_absent, module.convs, module.norms)):
            module.__class__ = CudnnHead


def _is_supported(conv: nn.Conv2d) -> bool:
    is_aligned = conv.in_channels % _CHANNEL_ALIGNMENT == conv.out_channels % _CHANNEL_ALIGNMENT == 0
    return is_aligned and conv.groups == 1 and not isinstance(conv.padding, str)


def _is_norm_absent(conv: nn.Module, norm: nn.Module) -> bool:
    return isinstance(norm, nn.Identity) or conv.norm is norm


def _check_output(output: Tensor, expected: Tensor) -> None:
    magnitude = expected.float().norm()
    error = (output.float() - expected.float()).norm()
    # Diverged weights give non-finite values either way, and the postprocessor reports those.
    if magnitude.isfinite() and not error <= _RELATIVE_TOLERANCE * magnitude:
        raise RuntimeError(f"its relative error is {error / magnitude:.2g} in a layer of shape {tuple(output.shape)}")
