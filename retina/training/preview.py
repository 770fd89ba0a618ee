"""How a training run would see a dataset: the sizes of its objects, their anchor matches, and augmented samples."""

import math
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from retina.config import Config, ResolvedConfig
from retina.data.annotations.dataset import DetectionDataset, Problem
from retina.data.media.statistics import compute_intensity_range
from retina.data.pipeline.image_cache import ImageCache
from retina.data.pipeline.sampler import StepSampler
from retina.data.pipeline.training_dataset import TrainingDataset
from retina.ops.anchors import generate_anchor_grid
from retina.recipe.geometry import compute_box_sizes, describe_geometry
from retina.recipe.hardware import Hardware
from retina.recipe.model_spec import build_anchor_spec, build_resize_spec
from retina.recipe.resolution import resolve_config
from retina.runtime.output_writer import OutputWriter
from retina.structures.boxes import box_iou
from retina.structures.image_sizes import compute_padded_size
from retina.structures.model_spec import IntensityMapping
from retina.training.assigners import build_assigner
from retina.visualization.boxes import create_contact_sheet, draw_boxes
from retina.visualization.plots import plot_box_sizes, plot_class_counts

_MIN_BOX_SIZE = 4  # input pixels: the stride of P2, the finest level
_MAX_MATCHED_IMAGES = 300
_MAX_UNMATCHED_FRACTION = 0.1
_SAMPLE_COUNT = 12
_PADDING_COLOR = (0.45, 0.45, 0.45)


class TrainingPreview(NamedTuple):
    problems: list[Problem]
    notes: list[str]
    unmatched_fraction: float | None  # None if the image sizes are unknown


def preview_training(
    dataset: DetectionDataset, train: DetectionDataset, request: Config, writer: OutputWriter | None
) -> TrainingPreview:
    """Checks the boxes against the input size and the anchors that training would use.

    Args:
        dataset: The images of all splits, with sanitized boxes.
        train: The training images, from which the settings are derived.
        request: The settings of the run.
        writer: The output for `class_counts.png`, `box_sizes.png` and `augmented.jpg`, if they are to be drawn.
    """
    if writer:
        class_plot = plot_class_counts(dataset.class_names, dataset.count_boxes_by_class())
        writer.write_bytes("class_counts.png", class_plot, "visualization")
    train = train.select_images(train.image_sizes[:, 0] > 0)
    if not train.count_boxes_by_class().any():
        return TrainingPreview([], ["Without the image sizes, the input size and anchors cannot be checked."], None)

    config = resolve_config(request, train, Hardware())
    resize = build_resize_spec(config.input)
    dataset = dataset.select_images(dataset.image_sizes[:, 0] > 0)
    dataset = dataset.select_annotations(~dataset.is_crowd)
    box_sizes = compute_box_sizes(dataset, resize)
    problems = _list_tiny_boxes(dataset, box_sizes, resize.size)
    unmatched_fraction = compute_unmatched_fraction(train, config)
    if unmatched_fraction > _MAX_UNMATCHED_FRACTION:
        message = (
            f"no anchor matches {unmatched_fraction:.0%} of the boxes. Leave input.size, model.min_level and anchors "
            "unset, so that they are derived from the data, or use matching.kind=atss."
        )
        problems.append(Problem(dataset.source.name, "unmatched_boxes", message))

    if writer:
        size_plot = plot_box_sizes(box_sizes, dataset.labels, dataset.class_names, resize.size)
        writer.write_bytes("box_sizes.png", size_plot, "visualization")
        readable_train = train.select_images(train.paths != "")
        if len(readable_train):
            contact_sheet = _draw_augmented_samples(readable_train, config)
            with writer.open("augmented.jpg", "visualization") as file:
                contact_sheet.save(file, "JPEG", quality=90)
    notes = [
        f"Training would use: {describe_geometry(config)}.",
        f"Boxes that no anchor matches: {unmatched_fraction:.1%}.",
    ]
    return TrainingPreview(problems, notes, unmatched_fraction)


def compute_unmatched_fraction(dataset: DetectionDataset, config: ResolvedConfig) -> float:
    """Returns the fraction of boxes with no positive anchor, in a sample of the images.

    With max-IoU assignment, a box whose only match is a low-quality one below `negative_iou` counts as unmatched.
    """
    dataset = dataset.select_annotations(~dataset.is_crowd)
    resize = build_resize_spec(config.input)
    anchor_spec = build_anchor_spec(config.anchors)
    assigner = build_assigner(config.matching)
    levels = range(config.model.min_level, config.model.max_level + 1)
    image_indices = np.flatnonzero(dataset.count_boxes_by_image())
    matched_count = 0
    box_count = 0
    for image_index in image_indices[:: math.ceil(len(image_indices) / _MAX_MATCHED_IMAGES)]:
        image_size = dataset.get_image_size(image_index)
        boxes = dataset.get_boxes_xyxy(dataset.get_annotation_slice(image_index))
        if resize.tile:
            image_size = (resize.tile, resize.tile)
            boxes = _crop_tile_around_first_box(boxes, resize.tile)
        anchor_grid = generate_anchor_grid(anchor_spec, levels, compute_padded_size(resize.compute_size(image_size)))
        gt_boxes = torch.from_numpy(boxes * resize.compute_scale(image_size)).float()
        matches = assigner.match(gt_boxes[None], anchor_grid)[0]
        is_positive = matches >= 0
        matched_gt_indices = matches[is_positive]
        if config.matching.kind == "iou":
            ious = box_iou(anchor_grid.boxes[is_positive], gt_boxes[matched_gt_indices])
            matched_gt_indices = matched_gt_indices[ious >= config.matching.negative_iou]
        matched_count += len(matched_gt_indices.unique())
        box_count += len(gt_boxes)
    return 1 - matched_count / box_count


def _crop_tile_around_first_box(boxes: np.ndarray, tile_size: int) -> np.ndarray:
    """Returns those of the (N, 4) xyxy `boxes` whose centers are in the tile, in the tile's coordinates."""
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2
    origin = centers[0] - tile_size / 2
    is_inside = ((centers >= origin) & (centers < origin + tile_size)).all(1)
    return boxes[is_inside] - np.tile(origin, 2)


def _list_tiny_boxes(dataset: DetectionDataset, box_sizes: np.ndarray, input_size: int) -> list[Problem]:
    """`box_sizes` has the (boxes, 2) widths and heights at the input size."""
    is_tiny = np.sqrt(box_sizes.prod(1)) < _MIN_BOX_SIZE
    image_indices, counts = np.unique(dataset.image_indices[is_tiny], return_counts=True)
    message = f"smaller than {_MIN_BOX_SIZE} px at input.size={input_size}. Raise that, or remove accidental boxes."
    return [
        Problem(dataset.file_names[index], "tiny_box", f"has {count} {'boxes' if count > 1 else 'box'} {message}")
        for index, count in zip(image_indices, counts, strict=True)
    ]


def _draw_augmented_samples(dataset: DetectionDataset, config: ResolvedConfig) -> Image.Image:
    resize = build_resize_spec(config.input)
    intensity_range = compute_intensity_range(
        dataset.paths.tolist(), get_boxes=lambda index: dataset.get_boxes_xyxy(dataset.get_annotation_slice(index))
    )
    if resize.tile:  # tiled images are large, so only the one with the most boxes is decoded, and only once
        dataset = dataset.select_images(np.arange(len(dataset)) == dataset.count_boxes_by_image().argmax())
    image_cache = ImageCache(dataset, resize, IntensityMapping(value_range=intensity_range))
    if resize.tile:
        image_cache.preload()
    training_dataset = TrainingDataset(image_cache, config.augment, _PADDING_COLOR, config.train.seed)
    sampler = StepSampler(training_dataset.compute_padded_sizes(), _SAMPLE_COUNT, config.train.seed)
    samples = [training_dataset[sample_index] for sample_index in sampler.get_step_indices(0)]
    images = [
        draw_boxes(sample.image, sample.boxes[:, :4], sample.boxes[:, 4].astype(int), dataset.class_names, side=400)
        for sample in samples
    ]
    return create_contact_sheet(images, columns=4)
