"""Every setting, with its default, limits and help text. `None` means: derived from the dataset or the hardware."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

MIN_INPUT_SIZE, MAX_INPUT_SIZE = 64, 8192
MAX_TILE = 65536
# An image of more than 8 bits is stretched so that these percentiles of its values become black and white.
DEFAULT_STRETCH = (0.05, 99.95)
DEFAULT_ALPHA = 0.25
UNFITTED_THRESHOLD = 0.35


def _check_ascending(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("the lower bound must come first")
    return pair


def _parse_scalars(value: Any) -> Any:
    """Converts the string scalars of a value that has no schema here to booleans, numbers and None."""
    if isinstance(value, dict):
        return {key: _parse_scalars(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_parse_scalars(item) for item in value]
    if isinstance(value, str) and value.lower() in ("true", "false", "null"):
        return json.loads(value.lower())
    if isinstance(value, str) and re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", value):
        return int(value) if value.lstrip("+-").isdigit() else float(value)
    return value


def _parse_transform(value: Any) -> Any:
    if isinstance(value, str):
        return {"name": value}
    if isinstance(value, dict) and len(value) == 1 and "name" not in value:
        [(name, arguments)] = value.items()
        value = {"name": name, **arguments} if isinstance(arguments, dict) else {"name": name}
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("write each transform as {name: HorizontalFlip, p: 0.5}")
    return _parse_scalars(value)


def _parse_none(value: Any) -> Any:
    return None if isinstance(value, str) and value.strip().lower() in ("none", "null", "~") else value


def _check_pattern(text: str) -> str:
    try:
        re.compile(text)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"not a regular expression ({error})") from None
    return text


Fraction = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0, le=1e6)]
Pixels = Annotated[int, Field(ge=MIN_INPUT_SIZE, le=MAX_INPUT_SIZE)]
Positives = Annotated[list[Positive], Field(min_length=1, max_length=16)]
Transform = Annotated[dict[str, Any], BeforeValidator(_parse_transform)]
Precision = Literal["auto", "fp32", "bf16", "fp16"]


def define_setting(default: Any, help_text: str, **limits: Any) -> Any:
    return Field(default, description=help_text, **limits)


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )

    def with_defaults(self, **defaults: Any) -> dict[str, Any]:
        """This section's values, with `defaults` in place of the unset ones."""
        return dict(self) | {key: value for key, value in defaults.items() if getattr(self, key) is None}

    @field_validator("*", mode="before")
    @classmethod
    def _parse_keywords(cls, value: Any, info: Any) -> Any:
        """Lets `null` and `auto` ask for a derived value, and choices be written in any case."""
        if not isinstance(value, str):
            return value
        field = cls.model_fields[info.field_name]
        word = value.strip().lower()
        if "Literal" in str(field.annotation) and f"'{word}'" in str(field.annotation):
            return word
        return None if word in ("", "~", "null", "auto") and field.default is None else value


class Data(Section):
    train: Path | None = define_setting(
        None, "The training annotations: a file or a directory, in any supported format."
    )
    val: Path | None = define_setting(
        None, "The validation annotations. Without them: the export's own split, or a seeded one."
    )
    train_images: Path | None = define_setting(
        None, "The training images' directory, if they are not beside the annotations."
    )
    val_images: Path | None = define_setting(None, "The same for validation.")
    classes: list[str] | dict[str, str | list[str]] | None = define_setting(
        None, "The classes to keep: a list, `{old: new}` to rename, or `{new: [old, old]}` to merge."
    )
    val_fraction: float = define_setting(0.2, "The fraction of images that a seeded split holds out.", gt=0, lt=1)
    group_by: Annotated[str, AfterValidator(_check_pattern)] | None = define_setting(
        None, "A regular expression; files in whose names it matches the same text stay in one split."
    )
    workers: int | None = define_setting(None, "Loader workers for each training process.", ge=0, le=256)


class Input(Section):
    size: Pixels | None = define_setting(None, "The long side of the resized image, in pixels.")
    max_size: Pixels | None = define_setting(
        None, "The latency budget: it bounds a derived `size`. Unset: 544, 768 with DINOv2, or more for small objects."
    )
    short_side: Pixels | None = define_setting(
        None, "If set, the short side is resized to this, and `size` caps the long."
    )
    tile: int | None = define_setting(
        None,
        "Every `tile` pixels of an image become `size` pixels, and inference is tiled. Derived for huge images.",
        ge=0,
        le=MAX_TILE,
    )


class Model(Section):
    init: str | None = define_setting(None, "A model file, or `torchvision:v1` or `torchvision:v2`, to fine-tune from.")
    teacher: str | None = define_setting(None, "A model file with the same classes, to distill from.")
    backbone: str = define_setting(
        "resnet50.detr_coco", "A timm model name, or this ResNet-50 that was trained on COCO."
    )
    dinov2: Literal["none", "small", "base", "large"] = define_setting(
        "none", "A DINOv2 transformer of this size joins the backbone, in place of its last stage."
    )
    pretrained: bool | Path = define_setting(
        True, "Whether the backbone starts from timm's weights, or a file of weights.", union_mode="left_to_right"
    )
    backbone_norm: Literal["frozen", "live"] | None = define_setting(
        None, "The backbone's batch norm. `live` is trainable. Derived: frozen if pretrained, else live."
    )
    frozen_stride: int | None = define_setting(
        None, "The backbone is frozen up to the stage with this stride; 0 trains it all.", ge=0, le=32
    )
    standardise: bool | None = define_setting(
        None, "Whether the backbone's outputs are standardized. Derived: if pretrained."
    )
    min_level: int | None = define_setting(None, "The finest FPN level; level n has a stride of 2^n.", ge=2, le=5)
    max_level: int | None = define_setting(None, "The coarsest FPN level.", ge=5, le=7)
    pyramid: Literal["top_down", "two_way", "two_way_bn"] = define_setting(
        "top_down", "The paper's FPN; a PAFPN with residual blocks; or a lighter PAFPN with batch norm."
    )
    p6_from: Literal["p5", "c5"] = define_setting("p5", "What P6 is computed from.")
    width: int = define_setting(64, "Channels in the FPN and the head.", ge=8, le=1024, multiple_of=8)
    depth: int = define_setting(
        3, "Hidden convolutions in the classification head, and in the regression head.", ge=0, le=8
    )
    head_norm: Literal["group", "batch", "none"] = define_setting("group", "The normalization layer in the head.")
    box_encoding: Literal["deltas", "distribution"] | None = define_setting(
        None, "Offsets from the anchor, or a distribution over 16 bins for the distance to each side. Derived."
    )
    prior: float | None = define_setting(
        None, "The prior probability, which sets the classification bias. Derived: 0.01 or less.", gt=0, lt=1
    )

    @property
    def has_weights(self) -> bool:
        return bool(self.pretrained or self.init)


class Anchors(Section):
    sizes: Positives | None = define_setting(None, "Anchor sizes, in strides of their level. Derived from the boxes.")
    ratios: Positives | None = define_setting(None, "Anchor heights over widths. Derived for max-IoU; otherwise 1.")


class Matching(Section):
    kind: Literal["atss", "iou", "task_aligned"] | None = define_setting(
        None, "The assigner: ATSS, max-IoU, or task-aligned, which ranks anchors by their predictions. Derived."
    )
    candidates: int = define_setting(
        9, "ATSS: the candidate locations for a box on each level. Task-aligned: the positives for a box.", ge=1, le=49
    )
    positive_iou: Fraction = define_setting(0.5, "Max-IoU: anchors from this IoU up are positive.", gt=0)
    negative_iou: Fraction = define_setting(0.4, "Max-IoU: anchors below this IoU are background.")

    @model_validator(mode="after")
    def _check_iou_order(self) -> Self:
        if self.negative_iou > self.positive_iou:
            raise ValueError("negative_iou must not exceed positive_iou")
        return self


class Loss(Section):
    kind: Literal["quality", "focal", "softmax"] = define_setting(
        "quality", "The classification loss: quality focal loss, sigmoid focal loss, or softmax focal loss."
    )
    gamma: float | None = define_setting(
        None, "The focusing exponent; 0 gives cross-entropy. Derived: 0 for task-aligned targets, else 2.", ge=0, le=10
    )
    gamma_end: float | None = define_setting(None, "If set, gamma moves linearly to this value.", ge=0, le=10)
    alpha: Annotated[Fraction | dict[str, Fraction] | None, BeforeValidator(_parse_none)] = define_setting(
        DEFAULT_ALPHA, "`focal`, `softmax`: positives weigh this, negatives 1 - alpha. Also `{class: alpha}` or `none`."
    )
    hard_negatives: Positive | None = define_setting(
        None, "Hard negative mining (OHEM): the negatives kept for each positive."
    )
    box: Literal["giou", "smooth_l1", "l1"] = define_setting("giou", "The box loss.")
    box_weight: float | None = define_setting(
        None, "The box loss's weight. Derived: 4 under task-aligned assignment, else 2.", ge=0, le=1000
    )
    distribution_weight: float = define_setting(
        1.0, "The weight of distribution focal loss, under `model.box_encoding=distribution`.", ge=0, le=1000
    )
    distillation_weight: float = define_setting(
        1.0, "The weight of the loss against `model.teacher`'s predictions.", ge=0, le=1000
    )
    smooth_l1_beta: Positive = define_setting(1 / 9, "Where smooth L1 turns from square to linear.")


class Balance(Section):
    weights: Literal["none", "inverse", "effective"] = define_setting(
        "none", "Class weights: by inverse frequency, or by the effective number of boxes."
    )
    beta: float = define_setting(0.999, "`effective`: the nearer to 1, the nearer to inverse frequency.", ge=0, lt=1)
    sampling: Literal["none", "over", "under"] | None = define_setting(
        None, "Repeat-factor sampling of images with rare classes, or under-sampling of the others. Derived."
    )
    threshold: Fraction | None = define_setting(
        None, "Classes in a smaller fraction of the images are repeated, or in a larger one skipped. Derived.", gt=0
    )


class Augment(Section):
    crop: int | None = define_setting(
        None, "The side of the square training crops; 0 trains on whole images.", ge=0, le=MAX_INPUT_SIZE
    )
    scale: Annotated[
        tuple[Annotated[float, Field(ge=0.05, le=8)], Annotated[float, Field(ge=0.05, le=8)]],
        AfterValidator(_check_ascending),
    ] = define_setting((0.55, 1.4), "The range of the scale jitter.")
    mosaic: Fraction = define_setting(0.5, "The probability that a crop is a mosaic of four images.")
    copy_paste: Fraction | None = define_setting(
        None, "The probability that an object of a rare class is pasted into a sample. Derived."
    )
    transforms: list[Transform] | None = define_setting(
        None,
        "albumentations transforms, each as `{name: ..., argument: ...}`. Derived: a flip and color jitter.",
    )


class Train(Section):
    epochs: int | None = define_setting(None, "The length of the run in passes over the images.", ge=1, le=10**6)
    steps: int | None = define_setting(None, "The length in optimizer steps.", ge=1, le=10**9)
    minutes: Positive | None = define_setting(None, "The length in wall time; the schedule is fitted to it.")
    batch_size: int | None = define_setting(None, "Images in an optimizer step, over all processes.", ge=1, le=65536)
    micro_batch: int | None = define_setting(
        None, "Images in one forward pass; gradients are accumulated. Derived from memory.", ge=1
    )
    optimizer: Literal["muon", "adamw", "sgd"] = define_setting(
        "muon", "Muon for the hidden convolutions of the FPN and the head, with AdamW for the rest; AdamW; or SGD."
    )
    backbone_muon: bool = define_setting(
        False, "`muon`: whether it also trains the backbone's convolutions, which is slow for a large one on a CPU."
    )
    base_lr: Positive | None = define_setting(None, "The learning rate at batch size 16. Derived from the optimizer.")
    lr: Positive | None = define_setting(None, "The learning rate. Derived: `base_lr`, scaled to the batch size.")
    backbone_lr_factor: Positive = define_setting(0.02, "A pretrained backbone's learning rate, relative to the rest.")
    weight_decay: float = define_setting(0.05, "Weight decay. Biases and norms get none.", ge=0, le=10)
    clip_norm: float = define_setting(10.0, "The limit on the gradient's norm; 0 for none.", ge=0)
    warmup_steps: int = define_setting(50, "Steps of linear warm-up, cut to a tenth of the run.", ge=0, le=10**9)
    schedule: Literal["cosine", "steps"] = define_setting("cosine", "The learning rate schedule.")
    milestones: list[Fraction] = define_setting(
        [2 / 3, 8 / 9], "`steps`: the fractions of the run at which the rate falls tenfold."
    )
    ema_decay: float = define_setting(
        0.999, "The decay of the EMA of the weights, which is validated and saved; 0: off.", ge=0, lt=1
    )
    validations: int = define_setting(
        5, "The number of validations, spread evenly; fewer in a timed run if they are slow.", ge=1, le=10**6
    )
    patience: int | None = define_setting(
        None, "Early stopping after this many validations with no better AP. Unset: never.", ge=1
    )
    save_minutes: float = define_setting(1.0, "The time between checkpoints, which `--resume` reads.", ge=0)
    precision: Precision = define_setting("auto", "`auto` is the half precision that the hardware has, if any.")
    compile: bool | None = define_setting(None, "Whether to use `torch.compile`. Derived: for long runs on CUDA.")
    cuda_graph: bool | None = define_setting(
        None, "Whether the training step is captured in a CUDA graph. Derived: true on a CUDA device."
    )
    processes: int | None = define_setting(None, "Processes on this machine. Derived: one for each GPU.", ge=1, le=64)
    seed: int = define_setting(0, "The seed of the weights, the split, the order and the augmentation.", ge=0, lt=2**32)


class Detect(Section):
    min_score: Fraction = define_setting(0.02, "The lowest score that is kept for evaluation.")
    nms_iou: Fraction = define_setting(0.6, "The IoU threshold of NMS within a class.")
    max_detections: int = define_setting(
        100, "The detection limit in evaluation and exports; raised for crowded images.", ge=1, le=10**6
    )
    vote: bool = define_setting(
        True, "Box voting: each box becomes the weighted mean of the candidates that overlap it."
    )
    zooms: Annotated[list[Annotated[float, Field(ge=0.25, le=4)]], Field(min_length=1, max_length=8)] = define_setting(
        [1.0], "Scales for test-time augmentation. Every second one is also flipped horizontally, if training flips."
    )
    threshold: Fraction | None = define_setting(
        None, "The lowest score that `predict` reports. Unset: fitted for each class."
    )
    min_precision: Fraction | None = define_setting(None, "Fit thresholds to this precision, not to the best F1.", gt=0)
    min_recall: Fraction | None = define_setting(None, "Fit thresholds to this recall, not to the best F1.", gt=0)

    @model_validator(mode="after")
    def _check_single_target(self) -> Self:
        if [self.threshold, self.min_precision, self.min_recall].count(None) < 2:
            raise ValueError("set only one of threshold, min_precision and min_recall")
        return self


class Config(Section):
    out: Path = define_setting(Path("runs/train"), "The run's output directory.")
    device: str = define_setting("auto", "`auto` (CUDA, else MPS, else the CPU), `cpu`, `mps`, `cuda` or `cuda:N`.")
    data: Data = Field(default_factory=Data)
    input: Input = Field(default_factory=Input)
    model: Model = Field(default_factory=Model)
    anchors: Anchors = Field(default_factory=Anchors)
    matching: Matching = Field(default_factory=Matching)
    loss: Loss = Field(default_factory=Loss)
    balance: Balance = Field(default_factory=Balance)
    augment: Augment = Field(default_factory=Augment)
    train: Train = Field(default_factory=Train)
    detect: Detect = Field(default_factory=Detect)


SECTIONS: dict[str, type[Section]] = {
    name: field.annotation
    for name, field in Config.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}
SETTINGS = {name: field for name, field in Config.model_fields.items() if name not in SECTIONS} | {
    f"{prefix}.{name}": field for prefix, section in SECTIONS.items() for name, field in section.model_fields.items()
}
