"""A synthetic, imbalanced dataset: colored shapes on a cluttered background."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from retina.runtime.output_writer import open_output_file
from retina.structures.image_sizes import ImageSize

CLASS_FREQUENCIES = {"disc": 0.72, "square": 0.21, "triangle": 0.07}
_CLASS_NAMES = tuple(CLASS_FREQUENCIES)
_CLUTTER_LINE_COUNT = 6


def write_shapes(
    directory: Path, name: str, image_count: int, seed: int, shape: ImageSize = (240, 320), overwrite: bool = False
) -> Path:
    """Writes images to `directory/name/`, and returns the path of their COCO file, `directory/name.json`.

    Args:
        directory: The output directory.
        name: The name of the subdirectory, and the stem of the COCO file.
        image_count: The number of images.
        seed: The seed of the images.
        shape: The height and the width of each image.
        overwrite: Whether to replace files that this function did not write, or that were modified.
    """
    rng = np.random.default_rng(seed)
    images: list[dict[str, object]] = []
    annotations: list[dict[str, object]] = []
    path = directory / f"{name}.json"
    with open_output_file(path, "shapes", overwrite=overwrite, sibling_names=[name]) as writer:
        for image_id in range(1, image_count + 1):
            image, objects = draw_shapes(shape, rng)
            file_name = f"{name}/{image_id:04}.jpg"
            with writer.open(file_name, "dataset", durable=False) as file:
                image.save(file, "JPEG", quality=90)
            images.append({"id": image_id, "file_name": file_name, "height": shape[0], "width": shape[1]})
            for label, box in objects:
                annotation = {"id": len(annotations) + 1, "image_id": image_id, "category_id": label + 1, "bbox": box}
                annotations.append(annotation | {"area": box[2] * box[3], "iscrowd": 0})
        categories = [{"id": class_id, "name": class_name} for class_id, class_name in enumerate(_CLASS_NAMES, 1)]
        document = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
        writer.write_json(path.name, document, "dataset")
    return path


def draw_shapes(shape: ImageSize, rng: np.random.Generator) -> tuple[Image.Image, list[tuple[int, list[int]]]]:
    """Returns an image of (height, width) `shape`, and the label and the [x, y, width, height] box of each object."""
    height, width = shape
    background = Image.fromarray(rng.integers(20, 120, (4, 5, 3), np.uint8))
    image = background.resize((width, height), Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)
    for _ in range(_CLUTTER_LINE_COUNT):
        endpoints = rng.random(4) * (width, height, width, height)
        draw.line(endpoints.tolist(), fill=tuple(rng.integers(0, 200, 3).tolist()), width=2)

    objects: list[tuple[int, list[int]]] = []
    for _ in range(rng.integers(3, 10)):
        size = int(rng.uniform(0.1, 0.3) * min(shape))
        x = int(rng.integers(width - size))
        y = int(rng.integers(height - size))
        is_overlapping = any(-size < x - box[0] < box[2] and -size < y - box[1] < box[3] for _, box in objects)
        if is_overlapping:
            continue
        label = int(rng.choice(len(_CLASS_NAMES), p=list(CLASS_FREQUENCIES.values())))
        color = tuple(rng.permutation([255, *rng.integers(60, 256, 2)]).tolist())
        # Pillow's corners are inclusive.
        _draw_object(draw, _CLASS_NAMES[label], (x, y, x + size - 1, y + size - 1), color)
        objects.append((label, [x, y, size, size]))
    return image, objects


def _draw_object(
    draw: ImageDraw.ImageDraw, class_name: str, corners: tuple[int, int, int, int], color: tuple[int, ...]
) -> None:
    left, top, right, bottom = corners
    if class_name == "disc":
        draw.ellipse(corners, fill=color)
    elif class_name == "square":
        draw.rectangle(corners, fill=color)
    else:
        draw.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], fill=color)
