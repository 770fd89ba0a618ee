"""Standardization of the backbone's output channels with fixed statistics."""

import torch
from torch import Tensor, nn

# This fraction of the mean standard deviation is added to each channel's, so that nearly constant channels
# are not amplified into noise.
_STD_SMOOTHING = 0.3


class FeatureNormalizer(nn.Module):
    """Gives each channel of (N, C, H, W) features a mean of 0 and a similar variance.

    ReLU outputs share a large mean, which would dominate the first updates of a new FPN.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("scale", torch.ones(channels))

    def fit(self, features: Tensor) -> None:
        """Sets the statistics from (samples, C) `features`."""
        std, mean = torch.std_mean(features.float(), 0)
        self.mean.copy_(mean)
        self.scale.copy_(1 / (std + _STD_SMOOTHING * std.mean() + 1e-6))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean.to(x.dtype)[:, None, None]).mul_(self.scale.to(x.dtype)[:, None, None])
