"""The checks that decode no pixels. `train` runs them before it starts, and `check` reports them."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import batched, chain

import numpy as np

from retina.data.annotations.dataset import DetectionDataset, Problem, compute_spelling_key
from retina.data.media.images import ImageError, read_image_header, read_image_size
from retina.runtime.errors import InputError, format_list
from retina.runtime.threads import prefetch_map
from retina.structures.image_sizes import ImageSize

_MISSING_IMAGE_FIX = (
    "Name the directory of the original images (--images, data.train_images, data.val_images); "
    "visualizations are never used."
)
# VOC counts from 1 and YOLO rounds, so a smaller overhang is not an annotation error.
_MAX_UNREPORTED_OVERHANG = 1.0
_MIN_BOX_SIZE = 1e-2
_IMAGES_PER_TASK = 32


def list_missing_images(dataset: DetectionDataset) -> list[Problem]:
    """Returns a problem for each image that has no path."""
    message = f"is named by {dataset.source.name} but is missing, or could be several files. {_MISSING_IMAGE_FIX}"
    return [Problem(name, "missing_image", message) for name in dataset.file_names[dataset.paths == ""].tolist()]


def require_images(*datasets: DetectionDataset) -> None:
    """Raises one `InputError` that names the missing images of all `datasets`, if there are any."""
    messages = []
    for dataset in datasets:
        if names := dataset.file_names[dataset.paths == ""].tolist():
            summary = f"{len(names)} of {len(dataset)} images are missing, or could be several files"
            messages.append(f"{dataset.source}: {summary}:{format_list(names, 100)}")
    if messages:
        raise InputError("\n".join([*messages, _MISSING_IMAGE_FIX]))


def measure_images(
    dataset: DetectionDataset, read_size: Callable[[str, ImageSize], ImageSize] = read_image_size
) -> tuple[DetectionDataset, dict[int, Problem]]:
    """Returns `dataset` with the actual image sizes, and the problem of each unreadable image by index.

    Args:
        dataset: The images to measure. Missing ones keep their annotated size.
        read_size: Maps a path and the annotated (height, width) to the actual one, or raises `ImageError`.
    """

    def measure_image(index: int) -> ImageSize | ImageError:
        annotated_size = dataset.get_image_size(index)
        try:
            return read_size(dataset.paths[index], annotated_size) if dataset.paths[index] else annotated_size
        except ImageError as error:
            return error

    image_sizes = dataset.image_sizes.copy()
    problems = {}
    batches = batched(range(len(dataset)), _IMAGES_PER_TASK)
    results = prefetch_map(lambda indices: list(map(measure_image, indices)), batches)
    for index, result in enumerate(chain.from_iterable(results)):
        if isinstance(result, ImageError):
            problems[index] = Problem(result.file, result.kind, result.reason)
        else:
            image_sizes[index] = result
    return replace(dataset, image_sizes=image_sizes), problems


def describe_exif_rotations(paths: Sequence[str]) -> list[str]:
    """Returns a note that counts the images that are not stored upright, if there are any."""
    rotated_paths = []
    for path in paths:
        with suppress(ImageError):  # `measure_images` reports it
            if read_image_header(path).orientation != 1:
                rotated_paths.append(path)
    if not rotated_paths:
        return []
    return [
        f"{len(rotated_paths)} images have an EXIF rotation, such as {rotated_paths[0]}. Boxes are taken to refer to "
        "the rotated image unless the annotated image size says otherwise; YOLO labels have no size to verify that."
    ]


def sanitize_boxes(dataset: DetectionDataset) -> tuple[DetectionDataset, list[Problem]]:
    """Clips boxes to their images, drops those that then have no area, and reports both by image."""
    boxes = dataset.get_boxes_xyxy()
    image_sizes = np.where(dataset.image_sizes > 0, dataset.image_sizes, np.inf)
    clipped_boxes = boxes.clip(0, np.tile(image_sizes[dataset.image_indices, ::-1], 2))
    clipped_sizes = clipped_boxes[:, 2:] - clipped_boxes[:, :2]
    is_dropped = (clipped_sizes < _MIN_BOX_SIZE).any(axis=1)
    is_reversed = (dataset.boxes[:, 2:] < 0).any(axis=1)
    has_no_area = (dataset.boxes[:, 2:] < _MIN_BOX_SIZE).any(axis=1)
    is_clipped = (np.abs(clipped_boxes - boxes) > _MAX_UNREPORTED_OVERHANG).any(axis=1)
    problems = []
    for kind, mask, message in (
        ("reversed_box", is_reversed, "with reversed corners, which training drops. Swap the corners."),
        ("empty_box", has_no_area & ~is_reversed, "of zero size, which training drops. Redraw or remove them."),
        ("box_outside", is_dropped & ~has_no_area, "outside the image, which training drops. Redraw them."),
        ("overhanging_box", is_clipped & ~is_dropped, "past the image's edge, which training clips. Trim them."),
    ):
        for index, count in zip(*np.unique(dataset.image_indices[mask], return_counts=True), strict=True):
            noun = "boxes" if count > 1 else "box"
            problems.append(Problem(dataset.file_names[index], kind, f"has {count} {noun} {message}"))
    clipped_dataset = replace(dataset, boxes=np.hstack([clipped_boxes[:, :2], clipped_sizes]))
    return clipped_dataset.select_annotations(~is_dropped), problems


def find_duplicate_boxes(dataset: DetectionDataset) -> list[Problem]:
    """Returns a problem for each image that has the same box twice."""
    first_indices, counts = dataset.find_distinct_boxes()
    image_indices = np.unique(dataset.image_indices[first_indices[counts > 1]])
    message = "has the same box twice, and a detection can match only one. Remove the copy."
    return [Problem(dataset.file_names[index], "duplicate_box", message) for index in image_indices]


def find_similar_class_names(class_names: Sequence[str], source_name: str) -> list[Problem]:
    """Returns a problem for each group of names that differ only in case, width, punctuation or a plural s."""
    names_by_key = defaultdict(list)
    for name in class_names:
        key = compute_spelling_key(unicodedata.normalize("NFKC", name)).rstrip(".")
        names_by_key[key.removesuffix("s") if len(key) > 3 else key].append(name)
    problems = []
    for names in names_by_key.values():
        if len(names) > 1:
            message = (
                f"the classes {', '.join(map(repr, names))} differ only in spelling. "
                f"If they are one class, merge them in data.classes, as in {{{names[0]}: [{', '.join(names)}]}}."
            )
            problems.append(Problem(source_name, "similar_classes", message))
    return problems
