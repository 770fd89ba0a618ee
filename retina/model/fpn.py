"""The feature pyramid network (Lin et al., 2017), optionally with bottom-up path aggregation (Liu et al., 2018)."""

from torch import Tensor, nn
from torch.nn.functional import interpolate, relu, silu

from retina.model.head import build_group_norm
from retina.structures.model_spec import Architecture


class FeaturePyramidNetwork(nn.Module):
    """Maps the backbone's feature maps to one (N, width, H, W) map for each pyramid level, finest first.

    Args:
        in_channels: The channel count of each backbone feature map, finest first.
        architecture: The model's architecture. `pyramid="two_way"` makes this a PAFPN.
    """

    def __init__(self, in_channels: list[int], architecture: Architecture) -> None:
        super().__init__()
        width = architecture.width
        self.lateral_convs = nn.ModuleList(nn.Conv2d(channels, width, 1) for channels in in_channels)
        self.output_convs = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in in_channels)
        self.extra_blocks = ExtraBlocks(in_channels[-1], architecture)
        for name, parameter in self.named_parameters():
            if name.endswith("weight"):
                nn.init.kaiming_uniform_(parameter, a=1)
            else:
                nn.init.zeros_(parameter)

        # The layers of the PAFPN keep PyTorch's default initialization.
        merge_count = len(in_channels) - 1 if architecture.pyramid == "two_way" else 0
        self.top_down_blocks = nn.ModuleList(ResidualBlock(width) for _ in range(merge_count))
        self.downsample_convs = nn.ModuleList(_build_downsample_conv(width, width) for _ in range(merge_count))
        self.bottom_up_blocks = nn.ModuleList(ResidualBlock(width) for _ in range(merge_count))

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        merged = [self.lateral_convs[-1](features[-1])]
        for index in reversed(range(len(features) - 1)):
            upsampled = interpolate(merged[0], features[index].shape[2:])
            level = self.lateral_convs[index](features[index]) + upsampled
            if self.top_down_blocks:
                level = self.top_down_blocks[index](level)
            merged.insert(0, level)
        for index, (downsample, block) in enumerate(zip(self.downsample_convs, self.bottom_up_blocks, strict=True)):
            merged[index + 1] = block(downsample(merged[index]) + merged[index + 1])

        levels = [conv(level) for conv, level in zip(self.output_convs, merged, strict=True)]
        return levels + self.extra_blocks(features[-1], levels[-1])


class BatchNormPAFPN(nn.Module):
    """A PAFPN of `ConvNormReLU` layers, each of which is one convolution at inference.

    It has the arguments and the outputs of `FeaturePyramidNetwork`.
    """

    def __init__(self, in_channels: list[int], architecture: Architecture) -> None:
        super().__init__()
        width = architecture.width
        merge_count = len(in_channels) - 1
        self.lateral_convs = nn.ModuleList(ConvNormReLU(channels, width, 1) for channels in in_channels)
        self.top_down_blocks = nn.ModuleList(ConvNormReLU(width, width, 3) for _ in range(merge_count))
        self.downsample_convs = nn.ModuleList(ConvNormReLU(width, width, 3, stride=2) for _ in range(merge_count))
        self.bottom_up_blocks = nn.ModuleList(ConvNormReLU(width, width, 3) for _ in range(merge_count))
        self.extra_blocks = ExtraBlocks(in_channels[-1], architecture)

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        levels = [self.lateral_convs[-1](features[-1])]
        for index in reversed(range(len(features) - 1)):
            upsampled = interpolate(levels[0], features[index].shape[2:])
            merged = self.lateral_convs[index](features[index], upsampled)
            levels.insert(0, self.top_down_blocks[index](merged))
        for index, (downsample, block) in enumerate(zip(self.downsample_convs, self.bottom_up_blocks, strict=True)):
            levels[index + 1] = block(downsample(levels[index], levels[index + 1]))
        return levels + self.extra_blocks(features[-1], levels[-1])


def build_fpn(in_channels: list[int], architecture: Architecture) -> nn.Module:
    """Builds the pyramid of `architecture.pyramid`, for backbone feature maps with `in_channels`, finest first."""
    fpn_class = BatchNormPAFPN if architecture.pyramid == "two_way_bn" else FeaturePyramidNetwork
    return fpn_class(in_channels, architecture)


class ExtraBlocks(nn.ModuleList):
    """The strided convolutions that compute P6 and P7, as far as the architecture has them."""

    def __init__(self, c5_channels: int, architecture: Architecture) -> None:
        width = architecture.width
        p6_from_c5 = architecture.p6_from == "c5"
        in_channels = [c5_channels if p6_from_c5 else width, width][: architecture.max_level - 5]
        super().__init__(_build_downsample_conv(channels, width) for channels in in_channels)
        self.p6_from_c5 = p6_from_c5

    def forward(self, c5: Tensor, p5: Tensor) -> list[Tensor]:
        levels = []
        if len(self) >= 1:  # P6
            levels.append(self[0](c5 if self.p6_from_c5 else p5))
        if len(self) == 2:  # P7
            levels.append(self[1](relu(levels[-1])))
        return levels


class ConvNormReLU(nn.Module):
    """Computes `relu(batch_norm(conv(x)) + residual)`, in which `residual` is optional."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
        self.norm = nn.BatchNorm2d(out_channels)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = self.norm(self.conv(x))
        return relu(x if residual is None else x + residual)


class ResidualBlock(nn.Module):
    """GroupNorm and two 3x3 convolutions, added to the input."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = build_group_norm(channels)
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv2(silu(self.conv1(self.norm(x)))) + x


def _build_downsample_conv(in_channels: int, out_channels: int) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, stride=2, padding=1)
