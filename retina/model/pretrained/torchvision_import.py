"""Converts checkpoints of torchvision's RetinaNet, with the conventions that reproduce its detections."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.models._meta import _COCO_CATEGORIES

from retina.config.schema import MAX_INPUT_SIZE, MIN_INPUT_SIZE
from retina.model.retinanet import RetinaNet
from retina.model.serialization import build_model_from_state_dict
from retina.runtime.errors import InputError, summarize_error
from retina.structures.image_sizes import ResizeSpec
from retina.structures.model_spec import (
    DEFAULT_NORM_EPS,
    AnchorSpec,
    Architecture,
    ClassInfo,
    Color,
    ModelSpec,
    PostprocessConfig,
    PreprocessConfig,
)

RELEASE_PREFIX = "torchvision:"
RELEASES = {
    "torchvision:v1": "https://download.pytorch.org/models/retinanet_resnet50_fpn_coco-eeacb38b.pth",
    "torchvision:v2": "https://download.pytorch.org/models/retinanet_resnet50_fpn_v2_coco-5905b1c5.pth",
}
_LEVELS = range(3, 8)
_FPN_WIDTH = 256
_HEAD_DEPTH = 4
# torchvision's defaults, which a checkpoint does not record.
_ANCHOR_SIZES = tuple(32 * 2 ** (third / 3) for third in range(3))  # at P3
_ANCHOR_RATIOS = (0.5, 1.0, 2.0)
_MIN_SIZE = 800
_MAX_SIZE = 1333
_IMAGE_MEAN = (0.485, 0.456, 0.406)
_IMAGE_STD = (0.229, 0.224, 0.225)
_NMS_IOU = 0.5
_MIN_SCORE = 0.05
_MAX_DETECTIONS = 300

_CLASS_THRESHOLD = 0.5
_UNUSED_COCO_NAMES = ("__background__", "N/A")
# By whether the blocks are bottlenecks, and by the number of blocks in layer3.
_RESNET_NAMES = {(False, 2): "resnet18", (False, 6): "resnet34", (True, 6): "resnet50", (True, 23): "resnet101"}
_KEY_RENAMES = [
    (r"^backbone\.fpn\.inner_blocks\.(\d)(\.0)?", r"fpn.lateral_convs.\1"),
    (r"^backbone\.fpn\.layer_blocks\.(\d)(\.0)?", r"fpn.output_convs.\1"),
    (r"^backbone\.fpn\.extra_blocks\.p6", "fpn.extra_blocks.0"),
    (r"^backbone\.fpn\.extra_blocks\.p7", "fpn.extra_blocks.1"),
    (r"^head\.", ""),
    (r"_head\.(cls_logits|bbox_reg)", "_head.output"),
    (r"_head\.conv\.(\d)\.0", r"_head.convs.\1"),
    (r"_head\.conv\.(\d)\.1", r"_head.norms.\1"),
    # In older files, the indices count the ReLUs too.
    *((rf"_head\.conv\.{2 * index}", f"_head.convs.{index}") for index in range(_HEAD_DEPTH)),
]
_REQUIRED_KEYS = {
    "classification_head.output.weight",
    "classification_head.output.bias",
    "regression_head.output.bias",
    "fpn.extra_blocks.0.weight",
}


@dataclass(frozen=True)
class ImportSettings:
    """What a checkpoint does not record. Each None is assumed; `retina.import_weights` describes the fields."""

    class_names: Sequence[str] | None = None
    coco: bool | None = None
    norm_eps: float | None = None
    anchor_sizes: Sequence[float] | None = None
    anchor_ratios: Sequence[float] | None = None
    min_size: int | None = None
    max_size: int | None = None
    image_mean: Sequence[float] | None = None
    image_std: Sequence[float] | None = None
    nms_iou: float | None = None

    def __post_init__(self) -> None:
        for name in ("anchor_sizes", "anchor_ratios", "image_std"):
            values = getattr(self, name)
            if values is not None and not (len(values) and all(0 < value < math.inf for value in values)):
                raise InputError(f"{name} must be positive numbers, not {values}.")
        for name in ("image_mean", "image_std"):
            values = getattr(self, name)
            if values is not None and not (len(values) == 3 and all(map(math.isfinite, values))):
                raise InputError(f"{name} must be 3 numbers, for R, G and B, not {values}.")
        size_range = (MIN_INPUT_SIZE, MAX_INPUT_SIZE)
        ranges = {"norm_eps": (0, 1), "nms_iou": (0, 1), "min_size": size_range, "max_size": size_range}
        for name, (low, high) in ranges.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                raise InputError(f"{name} must be from {low} to {high}, not {value}.")


DEFAULT_IMPORT_SETTINGS = ImportSettings()


def download_torchvision_checkpoint(release: str) -> dict[str, Tensor]:
    """Returns the released COCO weights, through torchvision's cache and hash check."""
    if release not in RELEASES:
        raise InputError(f"{release!r} is unknown. Use {' or '.join(RELEASES)}.")
    try:
        return torch.hub.load_state_dict_from_url(RELEASES[release], None, "cpu", check_hash=True, weights_only=True)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"{release}: cannot download {RELEASES[release]} ({summarize_error(error)}). "
            "Download it elsewhere, and convert it with `retina import`."
        ) from None


def load_torchvision_release(release: str) -> RetinaNet:
    """Downloads and converts one of `RELEASES`."""
    return convert_torchvision_checkpoint(download_torchvision_checkpoint(release), release)


def convert_torchvision_checkpoint(
    checkpoint: dict[str, Tensor], source: str, settings: ImportSettings = DEFAULT_IMPORT_SETTINGS
) -> RetinaNet:
    """Builds a model that gives the detections of torchvision's.

    Args:
        checkpoint: The `state_dict` of torchvision's RetinaNet, v1 or v2.
        source: Where it comes from, for error messages.
        settings: What it does not record.
    """
    state_dict = {_rename_key(key): tensor for key, tensor in checkpoint.items()}
    if not state_dict.keys() >= _REQUIRED_KEYS:
        raise InputError(f"{source}: not a checkpoint of torchvision's RetinaNet; it lacks the head or the FPN.")
    anchors = _resolve_anchors(len(state_dict["regression_head.output.bias"]) // 4, settings, source)
    output_count = len(state_dict["classification_head.output.bias"]) // anchors.num_anchors_per_location
    is_coco = output_count == len(_COCO_CATEGORIES) and settings.coco is not False
    if settings.coco and not is_coco:
        raise InputError(f"{source}: has {output_count} class outputs, but COCO's layout has {len(_COCO_CATEGORIES)}.")
    classes = _resolve_classes(output_count, settings.class_names, is_coco, source)
    output_indices = [class_info.id for class_info in classes]
    for key in ("classification_head.output.weight", "classification_head.output.bias"):
        state_dict[key] = state_dict[key].unflatten(0, (-1, output_count))[:, output_indices].flatten(0, 1)

    resize = ResizeSpec(settings.max_size or _MAX_SIZE, settings.min_size or _MIN_SIZE, "torchvision")
    mean = _to_color(settings.image_mean or _IMAGE_MEAN)
    std = _to_color(settings.image_std or _IMAGE_STD)
    nms_iou = _NMS_IOU if settings.nms_iou is None else settings.nms_iou
    spec = ModelSpec(
        _infer_architecture(state_dict, is_coco, settings.norm_eps, source),
        anchors,
        PreprocessConfig(resize, mean, std),
        PostprocessConfig(_MIN_SCORE, nms_iou, _MAX_DETECTIONS),
        classes,
        origin="torchvision",
    )
    return build_model_from_state_dict(spec, state_dict, source)


def list_assumptions(spec: ModelSpec, settings: ImportSettings) -> list[str]:
    """Describes each value in the imported `spec` that `settings` left open, with the option that sets it."""
    resize = spec.preprocessing.resize
    norm_eps = DEFAULT_NORM_EPS if spec.architecture.norm_eps is None else spec.architecture.norm_eps
    descriptions = {
        "norm_eps": f"BatchNorm epsilon {norm_eps:g}",
        "anchor_sizes": f"anchor sizes {_format_numbers([int(8 * size) for size in spec.anchors.sizes])} at P3",
        "anchor_ratios": f"anchor aspect ratios {_format_numbers(spec.anchors.ratios)}",
        "min_size": f"the short side is resized to {resize.short_side} px",
        "max_size": f"the long side is limited to {resize.size} px",
        "image_mean": f"pixel mean {_format_numbers(spec.preprocessing.mean)}",
        "image_std": f"pixel standard deviation {_format_numbers(spec.preprocessing.std)}",
        "nms_iou": f"NMS at IoU {spec.decoding.nms_iou:g}",
    }
    if norm_eps and spec.architecture.head_norm == "none":
        descriptions["norm_eps"] += "; a v1 model that was fine-tuned from torchvision's COCO weights needs 0"
    assumptions = [
        f"{description} (--{name.replace('_', '-')})"
        for name, description in descriptions.items()
        if getattr(settings, name) is None
    ]
    has_dropped_outputs = spec.classes[-1].id != len(spec.classes) - 1
    if has_dropped_outputs and settings.coco is None:
        assumptions.append("the 91 outputs are COCO's category ids, and the unused ones are dropped (--no-coco)")
    if not has_dropped_outputs and settings.class_names is None:
        assumptions.append("each class is named by its output index (--classes)")
    return assumptions


def _rename_key(key: str) -> str:
    for pattern, replacement in _KEY_RENAMES:
        key = re.sub(pattern, replacement, key)
    return key


def _infer_architecture(
    state_dict: dict[str, Tensor], is_coco: bool, norm_eps: float | None, source: str
) -> Architecture:
    has_frozen_norm = "backbone.body.bn1.num_batches_tracked" not in state_dict
    has_group_norm = "classification_head.norms.0.weight" in state_dict
    if norm_eps is None and is_coco and has_frozen_norm and not has_group_norm:
        norm_eps = 0.0  # torchvision sets this for its released v1 weights
    has_bottlenecks = "backbone.body.layer1.0.conv3.weight" in state_dict
    layer3_blocks = {key.split(".")[3] for key in state_dict if key.startswith("backbone.body.layer3.")}
    backbone = _RESNET_NAMES.get((has_bottlenecks, len(layer3_blocks)))
    if backbone is None:
        raise InputError(f"{source}: the backbone is not one of {', '.join(_RESNET_NAMES.values())}.")
    return Architecture(
        backbone,
        min_level=_LEVELS[0],
        max_level=_LEVELS[-1],
        p6_from="p5" if state_dict["fpn.extra_blocks.0.weight"].shape[1] == _FPN_WIDTH else "c5",
        width=_FPN_WIDTH,
        depth=_HEAD_DEPTH,
        head_norm="group" if has_group_norm else "none",
        norm_eps=norm_eps,
    )


def _resolve_anchors(num_anchors_per_location: int, settings: ImportSettings, source: str) -> AnchorSpec:
    ratios = tuple(map(float, settings.anchor_ratios or _ANCHOR_RATIOS))
    sizes = list(settings.anchor_sizes or _ANCHOR_SIZES)
    anchor_count = len(sizes) * len(ratios)
    if anchor_count == num_anchors_per_location:
        return AnchorSpec(tuple(size / 2 ** _LEVELS[0] for size in sizes), ratios, "torchvision")
    if anchor_count != num_anchors_per_location * len(_LEVELS):
        raise InputError(
            f"{source}: has {num_anchors_per_location} anchors for each location, but {len(sizes)} sizes and "
            f"{len(ratios)} ratios give {anchor_count}. Set --anchor-sizes and --anchor-ratios."
        )
    # The sizes of every level are listed. P7's determine the others, which are floored halves.
    sizes_in_strides = tuple((size + 0.5) / 2 ** _LEVELS[-1] for size in sizes[-len(sizes) // len(_LEVELS) :])
    if sizes != [math.floor(size * 2**level) for level in _LEVELS for size in sizes_in_strides]:
        raise InputError(
            f"--anchor-sizes {_format_numbers(sizes)}: only whole sizes that double from each level to the next "
            "can be imported."
        )
    return AnchorSpec(sizes_in_strides, ratios, "torchvision")


def _resolve_classes(
    output_count: int, names: Sequence[str] | None, is_coco: bool, source: str
) -> tuple[ClassInfo, ...]:
    """Each class's id is the index of its output."""
    coco_ids = [index for index, name in enumerate(_COCO_CATEGORIES) if name not in _UNUSED_COCO_NAMES]
    if names is None:
        names = _COCO_CATEGORIES if is_coco else [str(index) for index in range(output_count)]
    if is_coco and len(names) == len(coco_ids):
        name_by_id = dict(zip(coco_ids, names, strict=True))
    elif len(names) == output_count:
        name_by_id = {index: name for index, name in enumerate(names) if not (is_coco and name in _UNUSED_COCO_NAMES)}
    else:
        raise InputError(
            f"{source}: has {output_count} class outputs, but {len(names)} names were given. "
            "Give one line for each output, including the background's if it has one."
        )
    if not name_by_id or len(set(name_by_id.values())) < len(name_by_id):
        raise InputError(f"{source}: a class name is given twice. Give each output a different name.")
    return tuple(ClassInfo(name, class_id, _CLASS_THRESHOLD) for class_id, name in name_by_id.items())


def _to_color(values: Sequence[float]) -> Color:
    red, green, blue = map(float, values)
    return red, green, blue


def _format_numbers(numbers: Sequence[float]) -> str:
    return ",".join(f"{number:g}" for number in numbers)
