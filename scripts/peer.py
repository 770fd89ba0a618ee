"""torchvision's RetinaNet with seeded weights that behave like trained ones: the reference in tests and benchmarks."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.models import resnet50
from torchvision.models.detection import RetinaNet, retinanet_resnet50_fpn_v2
from torchvision.models.detection.backbone_utils import _resnet_fpn_extractor
from torchvision.ops import FrozenBatchNorm2d
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from retina.structures.detections import Detections


def build_seeded_torchvision(version: str, num_classes: int, seed: int = 0) -> RetinaNet:
    """Builds "v1" or "v2" as torchvision does for pretrained weights: v1's norms, stem and first stage are frozen."""
    torch.manual_seed(seed)
    if version == "v2":
        model = retinanet_resnet50_fpn_v2(weights=None, weights_backbone=None, num_classes=num_classes)
    else:
        eps = 0.0 if num_classes == 91 else 1e-5  # as for the released COCO weights
        body = resnet50(norm_layer=lambda channels: FrozenBatchNorm2d(channels, eps))
        model = RetinaNet(_resnet_fpn_extractor(body, 3, [2, 3, 4], LastLevelP6P7(256, 256)), num_classes)
    with torch.no_grad():
        for name, module in model.named_modules():
            if isinstance(module, nn.BatchNorm2d | FrozenBatchNorm2d):
                # A small scale at the end of each block keeps the activations in a trained model's range.
                module.weight.uniform_(0.7, 1.3).mul_(0.3 if name.endswith("bn3") else 1)
                module.bias.normal_(0, 0.1)
                module.running_mean.normal_(0, 0.1)  # type: ignore[union-attr]
                module.running_var.uniform_(0.5, 1.5)  # type: ignore[union-attr]
            elif isinstance(module, nn.Conv2d) and name.startswith("head.") and ".conv." in name:
                nn.init.kaiming_normal_(module.weight, nonlinearity="relu")
    return model.eval()


@torch.no_grad()
def calibrate_outputs(model: RetinaNet, image: np.ndarray, candidate_count: int) -> None:
    """Scales the output layers so that about `candidate_count` scores on `image` pass 0.05, with moderate deltas."""
    class_layer = model.head.classification_head.cls_logits
    box_layer = model.head.regression_head.bbox_reg
    class_layer.bias.zero_()
    box_layer.bias.zero_()
    images, _ = model.transform([to_torchvision_input(image)])
    outputs = model.head(list(model.backbone(images.tensors).values()))
    logits = outputs["cls_logits"].flatten()
    scale = 1.5 / logits.std()
    cutoff_logit = logits.topk(candidate_count).values[-2:].mean()
    class_layer.weight.mul_(scale)
    class_layer.bias.fill_(float(torch.logit(torch.tensor(0.05)) - scale * cutoff_logit))
    box_layer.weight.mul_(0.2 / outputs["bbox_regression"].std())


def generate_random_boxes(count: int, image_size: tuple[int, int], seed: int = 0, min_size: float = 4) -> Tensor:
    """Returns (count, 4) xyxy boxes, mostly small, inside an image of (height, width) `image_size`."""
    generator = torch.Generator().manual_seed(seed)
    extent = torch.tensor(image_size[::-1], dtype=torch.float32)
    sizes = min_size + torch.rand(count, 2, generator=generator) ** 2 * (0.8 * extent - min_size)
    origins = torch.rand(count, 2, generator=generator) * (extent - sizes)
    return torch.cat([origins, origins + sizes], 1)


def to_torchvision_input(image: np.ndarray, device: str = "cpu") -> Tensor:
    """Converts (H, W, 3) uint8 to (3, H, W) float32 from 0 to 1."""
    return torch.tensor(image, device=device).permute(2, 0, 1) / 255


def to_detections(output: dict[str, Any]) -> Detections:
    return Detections(output["boxes"].cpu().numpy(), output["scores"].cpu().numpy(), output["labels"].cpu().numpy())


def compute_match_fraction(
    expected: Detections, actual: Detections, box_tolerance: float = 0.1, score_tolerance: float = 1e-4
) -> float:
    """Returns the fraction of `expected` for which `actual` has a detection with the same class, box and score."""
    has_same_box = np.abs(expected.boxes[:, None] - actual.boxes).max(2, initial=0) <= box_tolerance
    has_same_score = np.abs(expected.scores[:, None] - actual.scores) <= score_tolerance
    return float((has_same_box & has_same_score & (expected.labels[:, None] == actual.labels)).any(1).mean())
