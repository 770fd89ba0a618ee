"""RetinaNet (Lin et al., 2017) as a plain module. Assignment, losses and postprocessing are separate."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from retina.model.backbone import Backbone
from retina.model.box_coder import BoxCoder, build_box_coder
from retina.model.fpn import build_fpn
from retina.model.head import ClassificationHead, HeadOutputs, RegressionHead
from retina.ops.anchors import AnchorGrid, generate_anchor_grid
from retina.structures.image_sizes import ImageSize, compute_padded_size
from retina.structures.model_spec import DEFAULT_NORM_EPS, ModelSpec


class RetinaNet(nn.Module):
    """A backbone, an FPN, and dense classification and regression heads.

    Args:
        spec: The architecture, anchors, preprocessing and classes.
        pretrained: Whether the backbone starts from its published weights, or a file of weights.
        prior: The probability at which every class output starts.
    """

    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(self, spec: ModelSpec, pretrained: bool | Path = False, prior: float = 0.01) -> None:
        super().__init__()
        architecture = spec.architecture
        num_anchors_per_location = spec.anchors.num_anchors_per_location
        self.spec = spec
        # Stored optimizer state is positional, so the order of the submodules is part of the file format.
        self.backbone = Backbone(architecture, pretrained)
        self.fpn = build_fpn(self.backbone.out_channels, architecture)
        self.classification_head = ClassificationHead(architecture, num_anchors_per_location, len(spec.classes), prior)
        box_coder = build_box_coder(architecture, spec.anchors)
        self.regression_head = RegressionHead(architecture, num_anchors_per_location, box_coder)
        self.register_buffer("pixel_mean", 255 * torch.tensor(spec.preprocessing.mean), persistent=False)
        self.register_buffer("pixel_std", 255 * torch.tensor(spec.preprocessing.std), persistent=False)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    @property
    def box_coder(self) -> BoxCoder:
        return self.regression_head.box_coder

    def forward(self, images: Tensor) -> HeadOutputs:
        """Predicts class logits and an encoded box for every anchor.

        Args:
            images: (N, 3, H, W), as `normalize` returns them. H and W are multiples of 32.
        """
        features = self.fpn(self.backbone(images))
        return HeadOutputs(self.classification_head(features), self.regression_head(features))

    def normalize(self, images: Tensor) -> Tensor:
        """Converts (N, H, W, 3) RGB `images` from 0 to 255 to the (N, 3, H, W) input of `forward`."""
        if images.is_cpu and not torch.compiler.is_compiling():
            # Broadcasting over only 3 channels is not vectorized, and takes several times as long as over whole rows.
            width = images.shape[2]
            rows = (images.flatten(2) - self.pixel_mean.repeat(width)).div_(self.pixel_std.repeat(width))
            return rows.unflatten(2, (width, 3)).permute(0, 3, 1, 2)
        return (images - self.pixel_mean).div_(self.pixel_std).permute(0, 3, 1, 2)

    def normalize_and_pad(self, images: Tensor) -> Tensor:
        """Like `normalize`, and pads with zeros on the right and at the bottom to multiples of 32."""
        _, height, width, _ = images.shape
        padded_height, padded_width = compute_padded_size((height, width))
        if not torch.compiler.is_compiling() and (padded_height, padded_width) == (height, width):
            return self.normalize(images)  # `pad` would copy
        return pad(self.normalize(images), (0, padded_width - width, 0, padded_height - height))

    def get_anchors(self, image_size: ImageSize, device: torch.device | str | None = None) -> AnchorGrid:
        """Returns the cached anchors of a padded input of (height, width) `image_size`, by default on this device."""
        return generate_anchor_grid(self.spec.anchors, self.spec.architecture.levels, image_size, device or self.device)

    def freeze_backbone(self, frozen_stride: int, train_norm: bool) -> None:
        """Chooses the backbone parameters that train. This may update `spec`.

        Args:
            frozen_stride: The stages up to this stride are frozen; 0 freezes none.
            train_norm: Whether the BatchNorm layers of the other stages train and use batch statistics.
        """
        if train_norm and self.spec.architecture.norm_eps == 0:
            # torchvision's v1 weights use eps=0, which would divide by the zero batch variance of a dead channel.
            self.spec = replace(self.spec, architecture=replace(self.spec.architecture, norm_eps=DEFAULT_NORM_EPS))
            self.backbone.set_norm_eps(DEFAULT_NORM_EPS)
        self.backbone.freeze(frozen_stride, train_norm)

    @torch.no_grad()
    def fit_feature_normalizers(self, images: Iterable[Tensor]) -> None:
        """Measures the statistics of the backbone's outputs on (H, W, 3) RGB training `images` from 0 to 255."""
        backbone = self.backbone.eval()
        features_by_image = [backbone.extract_features(self.normalize(image.to(self.device)[None])) for image in images]
        for index, normalizer in enumerate(backbone.normalizers):
            samples = torch.cat([features[index][0].flatten(1).T for features in features_by_image])
            normalizer.fit(samples)  # type: ignore[operator]
