"""timm's convolutional MobileNetV4, with each BatchNorm, residual addition and ReLU fused into its convolution."""

from typing import Any

from timm.layers import BatchNormAct2d, ConvNormAct
from timm.models._efficientnet_blocks import ConvBnAct, UniversalInvertedResidual
from timm.models.mobilenetv3 import MobileNetV3Features
from torch import Tensor, nn

from retina.model.optimization.convolution import FusedConv2d, convert_convs

_PLAIN_MODULES = {
    nn.Conv2d,
    nn.BatchNorm2d,
    nn.ReLU,
    nn.Identity,
    nn.Sequential,
    BatchNormAct2d,
    ConvNormAct,
    ConvBnAct,
    UniversalInvertedResidual,
}


def is_plain_mobilenet(body: Any) -> bool:
    """Whether `body` has only MobileNetV4's convolutional blocks, with no attention, layer scale or blur pooling."""
    module_types = {type(module) for module in body.modules() if module is not body}
    return type(body) is MobileNetV3Features and body.feature_hooks is None and module_types <= _PLAIN_MODULES


def fuse_mobilenet(body: Any, conv_class: type[FusedConv2d]) -> None:
    """Converts the layers of a plain MobileNetV4 feature extractor in place."""
    convert_convs(body, conv_class)
    for module in body.modules():
        if isinstance(module, ConvNormAct | ConvBnAct):
            _fuse_layer(module)
        elif isinstance(module, UniversalInvertedResidual):
            module.__class__ = FusedInvertedResidual
    body.conv_stem.attach_norm(body.bn1)
    body.__class__ = FusedMobileNet


class FusedMobileNet(MobileNetV3Features):
    def forward(self, x: Tensor) -> list[Tensor]:
        x = self.conv_stem(x, relu=True)
        stages = [x] if 0 in self._stage_out_idx else []
        for stage_number, blocks in enumerate(self.blocks, 1):
            x = blocks(x)
            if stage_number in self._stage_out_idx:
                stages.append(x)
        return stages


class FusedLayer(nn.Module):
    """Replaces timm's two classes for a convolution, BatchNorm and an optional ReLU."""

    conv: FusedConv2d
    has_relu: bool
    has_skip: bool

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        output = self.conv(x, relu=self.has_relu, residual=residual)
        return output + x if self.has_skip else output


class FusedInvertedResidual(UniversalInvertedResidual):
    def forward(self, x: Tensor) -> Tensor:
        residual = x if self.has_skip else None
        x = self.dw_mid(self.pw_exp(self.dw_start(x)))
        if isinstance(self.dw_end, nn.Identity):
            return self.pw_proj(x, residual)
        return self.dw_end(self.pw_proj(x), residual)


def _fuse_layer(layer: Any) -> None:
    norm = layer.bn if isinstance(layer, ConvNormAct) else layer.bn1
    layer.conv.attach_norm(norm)
    layer.has_skip = isinstance(layer, ConvBnAct) and layer.has_skip
    # The ReLU moves from timm's norm into the convolution.
    layer.has_relu = isinstance(norm.act, nn.ReLU)
    norm.act = nn.Identity()
    layer.__class__ = FusedLayer
