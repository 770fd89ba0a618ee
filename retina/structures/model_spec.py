"""Everything about a model but its weights. A model file stores it as JSON."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field

from retina.config.schema import DEFAULT_STRETCH, MAX_INPUT_SIZE
from retina.structures.image_sizes import ResizeSpec

Color = tuple[float, float, float]
_COCO_MAX_DETECTIONS = 100
_CANDIDATES_PER_OBJECT = 10
DEFAULT_NORM_EPS = 1e-5  # of BatchNorm in PyTorch


@dataclass(frozen=True)
class Architecture:
    """Its fields have the names of the `model` settings."""

    backbone: str
    min_level: Annotated[int, Field(ge=2, le=5)]
    max_level: Annotated[int, Field(ge=5, le=7)]
    p6_from: Literal["p5", "c5"]
    width: Annotated[int, Field(ge=8, le=1024)]  # the channels of the FPN and the heads
    depth: Annotated[int, Field(ge=0, le=8)]  # the hidden convolutions of each head
    head_norm: Literal["group", "batch", "none"]
    standardise: bool = False  # whether the backbone has feature normalizers
    norm_eps: float | None = None  # replaces the epsilon of the backbone's batch norms
    dinov2: Literal["none", "small", "base", "large"] = "none"
    pyramid: Literal["top_down", "two_way", "two_way_bn"] = "top_down"
    box_encoding: Literal["deltas", "distribution"] = "deltas"

    @property
    def levels(self) -> range:
        return range(self.min_level, self.max_level + 1)


@dataclass(frozen=True)
class AnchorSpec:
    sizes: tuple[float, ...]  # square roots of the areas, in strides of the level
    ratios: tuple[float, ...]  # height over width
    # "torchvision": integer anchors at the corners of cells, with a stride of the image size // the level's size.
    convention: Literal["centered", "torchvision"] = "centered"

    @property
    def num_anchors_per_location(self) -> int:
        return len(self.sizes) * len(self.ratios)


@dataclass(frozen=True)
class IntensityMapping:
    """How an image of more than 8 bits is mapped to the range 0 to 255."""

    clip_percentiles: tuple[float, float] = DEFAULT_STRETCH  # of each image; used only without `value_range`
    value_range: tuple[float, float] | None = None  # the values that become 0 and 255 in every image


DEFAULT_INTENSITY_MAPPING = IntensityMapping()


@dataclass(frozen=True)
class PreprocessConfig:
    resize: ResizeSpec
    mean: Color  # of RGB from 0 to 1
    std: Color
    clip_percentiles: tuple[float, float] = DEFAULT_STRETCH  # see `IntensityMapping`
    scale: Annotated[float, Field(gt=0)] | None = None  # the factor by which the median training image was resized
    intensity_range: tuple[float, float] | None = None  # derived from training images of more than 8 bits

    @property
    def intensity_mapping(self) -> IntensityMapping:
        return IntensityMapping(self.clip_percentiles, self.intensity_range)

    def __post_init__(self) -> None:
        if not 0 < self.resize.size <= MAX_INPUT_SIZE:
            raise ValueError(f"the input size must be from 1 to {MAX_INPUT_SIZE}")


@dataclass(frozen=True)
class TtaView:
    """One view of test-time augmentation. Programs that run exported files read its JSON names."""

    scale: Annotated[float, Field(ge=0.25, le=4, alias="zoom")] = 1.0
    hflip: Annotated[bool, Field(alias="mirrored")] = False


@dataclass(frozen=True)
class PostprocessConfig:
    min_score: float  # the lowest score that is evaluated, or that votes
    nms_iou: float
    max_detections: int
    candidates_per_level: int = 1000
    vote: bool = False  # box voting
    softmax: bool = False  # whether the classes compete with each other and with the background
    views: Annotated[tuple[TtaView, ...], Field(min_length=1, max_length=8)] = (TtaView(),)

    def increase_limits(self, object_count: int) -> "PostprocessConfig":
        """Returns limits under which `object_count` objects in one image can all be detected."""
        if object_count <= _COCO_MAX_DETECTIONS:
            return self
        return replace(
            self,
            max_detections=max(self.max_detections, object_count),
            candidates_per_level=max(self.candidates_per_level, _CANDIDATES_PER_OBJECT * object_count),
        )


@dataclass(frozen=True)
class ClassInfo:
    name: str
    id: int | str  # the category id in the training annotations
    threshold: float
    aliases: tuple[str, ...] = ()  # the names in those annotations, if the class was renamed or merged
    box_count: int | None = None  # in those annotations


@dataclass(frozen=True)
class ModelSpec:
    architecture: Architecture
    anchors: AnchorSpec
    preprocessing: PreprocessConfig
    decoding: PostprocessConfig
    classes: Annotated[tuple[ClassInfo, ...], Field(min_length=1)]
    excluded_classes: tuple[str, ...] = ()  # the classes of the training annotations that `data.classes` dropped
    origin: Literal["trained", "torchvision"] = "trained"
    # Encoded content hashes of the images that the weights were trained on; None if they are unknown.
    training_image_hashes: str | None = None
    # The pairs of class names whose training boxes coincide. `predict` keeps only the stronger of two coinciding
    # boxes of any other pair. None if that is unknown; it then keeps both.
    overlapping_classes: tuple[tuple[str, str], ...] | None = None

    @property
    def class_names(self) -> list[str]:
        return [info.name for info in self.classes]

    def with_thresholds(self, thresholds: Mapping[str, float]) -> "ModelSpec":
        classes = (replace(info, threshold=thresholds.get(info.name, info.threshold)) for info in self.classes)
        return replace(self, classes=tuple(classes))
