"""Conv-BN fusion in the PAFPN and the heads. Each function converts a module in place, after `convert_convs`."""

from typing import Any

from torch import Tensor, nn

from retina.model.fpn import ConvNormReLU
from retina.model.head import RetinaNetHead


def fuse_pyramid(fpn: nn.Module) -> None:
    """Moves the norm, the addition and the ReLU of each `ConvNormReLU` into its convolution."""
    for module in fpn.modules():
        if isinstance(module, ConvNormReLU):
            layer: Any = module
            layer.conv.attach_norm(layer.norm)
            layer.__class__ = FusedConvNormReLU


def fuse_head(head: RetinaNetHead) -> None:
    """Moves each BatchNorm into its convolution. `head` must then stay in evaluation mode."""
    convs: Any = head.convs
    for conv, norm in zip(convs, head.norms, strict=True):
        if isinstance(norm, nn.BatchNorm2d):
            conv.attach_norm(norm)
            norm.__class__ = FoldedBatchNorm2d


class FusedConvNormReLU(ConvNormReLU):
    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.conv(x, relu=True, residual=residual)


class FoldedBatchNorm2d(nn.BatchNorm2d):
    """Only holds the tensors that the preceding convolution folds into its weights."""

    def forward(self, input: Tensor) -> Tensor:
        return input
