"""timm's plain ResNets, with each BatchNorm, residual addition and ReLU fused into its convolution."""

from typing import Any

from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn

from retina.model.optimization.convolution import FusedConv2d, convert_convs

_STEM_NAMES = ["conv1", "bn1", "act1", "maxpool"]
_STAGE_NAMES = ["layer1", "layer2", "layer3", "layer4"]
_PLAIN_MODULES = {nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.MaxPool2d, nn.Identity, nn.Sequential, BasicBlock, Bottleneck}


def is_plain_resnet(body: Any) -> bool:
    """Whether `body` has the classic stem and blocks, with no attention, blur pooling or other additions."""
    child_names = [name for name, _ in body.named_children()]
    if child_names not in (_STEM_NAMES + _STAGE_NAMES, _STEM_NAMES + _STAGE_NAMES[:-1]):
        return False
    module_types = {type(module) for module in body.modules() if module is not body}
    return type(body.conv1) is nn.Conv2d and module_types <= _PLAIN_MODULES


def fuse_resnet(body: Any, conv_class: type[FusedConv2d]) -> nn.Module:
    """Converts the layers of a plain ResNet feature extractor in place, and returns the module that runs them."""
    convert_convs(body, conv_class)
    body.conv1.attach_norm(body.bn1)
    for block in body.modules():
        if not isinstance(block, BasicBlock | Bottleneck):
            continue
        layers: Any = block
        layers.conv1.attach_norm(layers.bn1)
        layers.conv2.attach_norm(layers.bn2)
        if layers.downsample is not None:
            layers.downsample[0].attach_norm(layers.downsample[1])
        if isinstance(block, Bottleneck):
            layers.conv3.attach_norm(layers.bn3)
            layers.__class__ = FusedBottleneck
        else:
            layers.__class__ = FusedBasicBlock
    return FusedResNet(dict(body.named_children()))


class FusedResNet(nn.ModuleDict):
    def forward(self, images: Tensor) -> list[Tensor | None]:
        """Returns the stages at timm's indices. The stem's large output, which no FPN level uses, is None."""
        x = self["maxpool"](self["conv1"](images, relu=True))
        stages: list[Tensor | None] = [None]
        for name in _STAGE_NAMES:
            if name in self:
                x = self[name](x)
                stages.append(x)
        return stages


class FusedBasicBlock(BasicBlock):
    def forward(self, x: Tensor) -> Tensor:
        shortcut = _compute_shortcut(self.downsample, x)
        x = self.conv1(x, relu=True)
        return self.conv2(x, relu=True, residual=shortcut)


class FusedBottleneck(Bottleneck):
    def forward(self, x: Tensor) -> Tensor:
        shortcut = _compute_shortcut(self.downsample, x)
        x = self.conv1(x, relu=True)
        x = self.conv2(x, relu=True)
        return self.conv3(x, relu=True, residual=shortcut)


def _compute_shortcut(downsample: Any, x: Tensor) -> Tensor:
    return x if downsample is None else downsample[0](x)
