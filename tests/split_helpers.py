"""Small datasets of numbered scenes, for the tests of splitting, merging and leakage."""

import re

import numpy as np
from PIL import Image

from retina.data.annotations.discovery import read_splits
from tests.helpers import build_coco, write_file, write_noise_image

BOX = (8, 8, 24, 24)


def write_scenes(path, scenes, box=BOX, categories=((1, "cat"), (2, "dog"))):
    """Writes a COCO file, and beside it an image with one box for each scene number. Equal numbers are copies."""
    file_names = [f"scene{scene}.jpg" for scene in scenes]
    for scene, file_name in zip(scenes, file_names, strict=True):
        write_noise_image(path.parent / file_name, seed=scene)
    boxes = [(image_id, categories[0][0], box) for image_id in range(1, len(file_names) + 1)]
    return write_file(path, build_coco(boxes, file_names, categories))


def write_split_export(directory, **scenes_by_split):
    for name, scenes in scenes_by_split.items():
        write_scenes(directory / f"{name}.json", scenes)
    return directory


def add_noise(path, seed):
    """Turns an image into a near-duplicate of itself."""
    pixels = np.asarray(Image.open(path)) + np.random.default_rng(seed).normal(0, 6, (48, 64, 3))
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)


def get_scenes(dataset):
    return {int(re.search(r"scene(\d+)\.jpg$", path)[1]) for path in dataset.paths.tolist()}


def read_scenes(path):
    return {name: get_scenes(dataset) for name, dataset in read_splits(path).items()}
