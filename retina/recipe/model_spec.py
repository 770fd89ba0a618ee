"""The `ModelSpec` that a resolved config describes."""

from dataclasses import fields, replace

import numpy as np

from retina.config import ResolvedConfig
from retina.config.resolved import ResolvedAnchors, ResolvedInput
from retina.config.schema import UNFITTED_THRESHOLD, Model
from retina.data.annotations.class_overlap import find_overlapping_classes
from retina.data.annotations.dataset import DetectionDataset
from retina.data.media.statistics import compute_intensity_range
from retina.model.pretrained.backbones import get_pixel_statistics
from retina.recipe.training_data import TrainingData
from retina.structures.image_sizes import ResizeSpec
from retina.structures.model_spec import (
    AnchorSpec,
    Architecture,
    ClassInfo,
    ModelSpec,
    PostprocessConfig,
    PreprocessConfig,
    TtaView,
)


def build_model_spec(config: ResolvedConfig, data: TrainingData, initial_spec: ModelSpec | None) -> ModelSpec:
    """The architecture, anchors and pixel normalization are those of `initial_spec`, if there is one."""
    resize = build_resize_spec(config.input)
    if initial_spec:
        architecture = initial_spec.architecture
        anchors = initial_spec.anchors
        preprocessing = initial_spec.preprocessing
    else:
        keys = [field.name for field in fields(Architecture) if field.name in Model.model_fields]
        architecture = Architecture(**{key: getattr(config.model, key) for key in keys})
        anchors = build_anchor_spec(config.anchors)
        preprocessing = PreprocessConfig(resize, *get_pixel_statistics(architecture.backbone))
    intensity_range = preprocessing.intensity_range or _derive_intensity_range(data.train, preprocessing)
    median_scale = float(np.median([resize.compute_scale(size) for size in data.train.image_sizes.tolist()]))
    max_box_count = max(dataset.count_max_boxes(resize.tile) for dataset in (data.train, data.val))
    # NMS across classes would drop some of the true positives that a minimum recall counts on.
    detect = config.detect
    overlapping_classes = None if detect.min_recall else find_overlapping_classes(data.train, detect.nms_iou)
    return ModelSpec(
        architecture,
        anchors,
        replace(preprocessing, resize=resize, scale=median_scale, intensity_range=intensity_range),
        _build_postprocess_config(config).increase_limits(max_box_count),
        _build_classes(config, data),
        data.excluded_classes,
        training_image_hashes=data.training_image_hashes,
        overlapping_classes=overlapping_classes,
    )


def build_resize_spec(input_config: ResolvedInput) -> ResizeSpec:
    return ResizeSpec(input_config.size, input_config.short_side, tile=input_config.tile or None)


def build_anchor_spec(anchors_config: ResolvedAnchors) -> AnchorSpec:
    return AnchorSpec(tuple(anchors_config.sizes), tuple(anchors_config.ratios))


def _derive_intensity_range(dataset: DetectionDataset, preprocessing: PreprocessConfig) -> tuple[float, float] | None:
    return compute_intensity_range(
        dataset.paths.tolist(),
        preprocessing.intensity_mapping.clip_percentiles,
        get_boxes=lambda image_index: dataset.get_boxes_xyxy(dataset.get_annotation_slice(image_index)),
    )


def _build_classes(config: ResolvedConfig, data: TrainingData) -> tuple[ClassInfo, ...]:
    threshold = UNFITTED_THRESHOLD if config.detect.threshold is None else config.detect.threshold
    box_counts = data.train.count_boxes_by_class().tolist()
    classes = []
    for (name, class_id), box_count in zip(data.train.ids_by_name.items(), box_counts, strict=True):
        aliases = tuple(old_name for old_name, new_name in data.renames.items() if new_name == name != old_name)
        classes.append(ClassInfo(name, class_id, threshold, aliases, box_count))
    return tuple(classes)


def _build_postprocess_config(config: ResolvedConfig) -> PostprocessConfig:
    detect = config.detect
    is_flip_trained = any(transform["name"] == "HorizontalFlip" for transform in config.augment.transforms)
    views = [TtaView(scale, is_flip_trained and index % 2 == 1) for index, scale in enumerate(detect.zooms)]
    return PostprocessConfig(
        detect.min_score,
        detect.nms_iou,
        detect.max_detections,
        vote=detect.vote,
        softmax=config.loss.kind == "softmax",
        views=tuple(dict.fromkeys(views)),
    )
