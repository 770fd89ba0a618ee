"""The backbone: a timm feature extractor, optionally with DINOv2, and the freezing of its stages."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d
from torch.nn.modules.batchnorm import _BatchNorm

from retina.model.dinov2 import DINOV2_LEVEL, DINOV2_STRIDE, Dinov2
from retina.model.feature_normalizer import FeatureNormalizer
from retina.model.pretrained.backbones import create_body
from retina.runtime.errors import InputError
from retina.structures.model_spec import Architecture

_LAST_LEVEL = 5


class Backbone(nn.Module):
    """Maps normalized (N, 3, H, W) images to the feature maps from C`min_level` to C5.

    Args:
        architecture: The model's architecture.
        pretrained: Whether to load the published weights, or a file of weights for the convolutional body.
    """

    def __init__(self, architecture: Architecture, pretrained: bool | Path = False) -> None:
        super().__init__()
        has_dinov2 = architecture.dinov2 != "none"
        self.levels = list(range(architecture.min_level, _LAST_LEVEL + 1))
        self.body: Any = create_body(architecture.backbone, pretrained, DINOV2_STRIDE if has_dinov2 else None)
        self.dinov2 = Dinov2(architecture, bool(pretrained)) if has_dinov2 else None

        body_levels = self.levels
        if has_dinov2:  # the body ends at C4
            body_levels = sorted({min(level, DINOV2_LEVEL) for level in self.levels})
        self.stage_index_by_level = _find_stage_indices(self.body, body_levels, architecture.backbone)
        stage_channels = self.body.feature_info.channels()
        channels_by_level = {level: stage_channels[index] for level, index in self.stage_index_by_level.items()}
        if self.dinov2 is not None:
            # DINOv2 features are concatenated to C4, and C5 is that concatenation after average pooling.
            fused_channels = channels_by_level[DINOV2_LEVEL] + self.dinov2.out_channels
            channels_by_level |= {DINOV2_LEVEL: fused_channels, _LAST_LEVEL: fused_channels}
        self.out_channels = [channels_by_level[level] for level in self.levels]

        self.normalizers = nn.ModuleList()
        if architecture.standardise:
            self.normalizers.extend(FeatureNormalizer(channels) for channels in self.out_channels)
        self.train_norm = False
        if architecture.norm_eps is not None:
            self.set_norm_eps(architecture.norm_eps)

    def forward(self, images: Tensor) -> list[Tensor]:
        features = self.extract_features(images)
        if not self.normalizers:
            return features
        return [normalizer(feature) for normalizer, feature in zip(self.normalizers, features, strict=True)]

    def extract_features(self, images: Tensor) -> list[Tensor]:
        """Returns the feature maps before the feature normalizers."""
        stages = self.body(images)
        features_by_level = {level: stages[index] for level, index in self.stage_index_by_level.items()}
        if self.dinov2 is not None:
            dinov2_features = self.dinov2(images).contiguous(memory_format=torch.channels_last)
            fused_features = torch.cat([features_by_level[DINOV2_LEVEL], dinov2_features], 1)
            features_by_level[DINOV2_LEVEL] = fused_features
            features_by_level[_LAST_LEVEL] = avg_pool2d(fused_features, 2)
        return [features_by_level[level] for level in self.levels]

    def freeze(self, frozen_stride: int, train_norm: bool) -> None:
        """Freezes the stages up to `frozen_stride`, unused parameters, and BatchNorm layers unless `train_norm`."""
        self.train_norm = train_norm
        parameters = list(self.body.eval().requires_grad_().parameters())
        stages = self.body(parameters[0].new_zeros(1, 3, 64, 64))
        trainable_parameters = _find_dependencies(stages[max(self.stage_index_by_level.values())], parameters)
        strides = self.body.feature_info.reduction()
        frozen_stages = [stage for stage, stride in zip(stages, strides, strict=True) if stride <= frozen_stride]
        if frozen_stages:
            trainable_parameters -= _find_dependencies(frozen_stages[-1], parameters)
        for parameter in parameters:
            parameter.requires_grad_(parameter in trainable_parameters)
        if not train_norm:
            for norm in self.list_batch_norms():
                norm.requires_grad_(False)
        if self.dinov2 is not None:
            self.dinov2.freeze(frozen_stride)
        self.train(self.training)

    def train(self, mode: bool = True) -> "Backbone":
        """Frozen BatchNorm layers stay in evaluation mode."""
        super().train(mode)
        for norm in self.list_batch_norms():
            is_trainable = self.train_norm and any(parameter.requires_grad for parameter in norm.parameters())
            norm.train(mode and is_trainable)
        return self

    def set_norm_eps(self, eps: float) -> None:
        for norm in self.list_batch_norms():
            norm.eps = eps

    def list_batch_norms(self) -> list[_BatchNorm]:
        return [module for module in self.body.modules() if isinstance(module, _BatchNorm)]


def _find_stage_indices(body: Any, levels: list[int], backbone_name: str) -> dict[int, int]:
    """For each level, the index of the last of `body`'s outputs with that level's stride."""
    index_by_stride = {stride: index for index, stride in enumerate(body.feature_info.reduction())}
    required_strides = [2**level for level in levels]
    if not set(required_strides) <= set(index_by_stride) or getattr(body, "output_fmt", "NCHW") != "NCHW":
        raise InputError(
            f"model.backbone: {backbone_name} has no channels-first stages at strides {required_strides}. "
            "Choose a convolutional backbone, such as resnet18 or convnext_tiny."
        )
    return {level: index_by_stride[2**level] for level in levels}


def _find_dependencies(output: Tensor, parameters: list[Tensor]) -> set[Tensor]:
    """The `parameters` on which `output` depends."""
    gradients = torch.autograd.grad(output.sum(), parameters, allow_unused=True, retain_graph=True)
    return {parameter for parameter, gradient in zip(parameters, gradients, strict=True) if gradient is not None}
