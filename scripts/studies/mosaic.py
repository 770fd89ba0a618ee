"""Joins annotated images into one large image with a COCO file, for testing `--tile`."""

import argparse
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from retina.data.annotations.coco_writer import write_coco
from retina.data.annotations.dataset import TEXT
from retina.data.annotations.discovery import read_dataset
from retina.data.media.images import read_image
from retina.runtime.output_writer import open_output_file

_IMAGE_NAME = "joined.png"
_ANNOTATION_NAME = "joined.json"


def join_images(annotation_path: Path, output_directory: Path, overwrite: bool = False) -> Path:
    """Pastes the images into a square grid, and returns the path of the new COCO file.

    Args:
        annotation_path: The annotations of the images. A grid cell has their largest height and width.
        output_directory: The directory for the image and the COCO file.
        overwrite: Whether to replace files that this function did not write, or that were modified.
    """
    output_path = output_directory / _ANNOTATION_NAME
    with open_output_file(output_path, "mosaic", overwrite=overwrite, sibling_names=[_IMAGE_NAME]) as writer:
        dataset = read_dataset(annotation_path)
        cell_height, cell_width = dataset.image_sizes.max(axis=0).tolist()
        column_count = math.ceil(math.sqrt(len(dataset)))
        row_count = math.ceil(len(dataset) / column_count)
        row_indices, column_indices = np.divmod(np.arange(len(dataset)), column_count)
        offsets = np.column_stack([column_indices * cell_width, row_indices * cell_height])

        mosaic = Image.new("RGB", (column_count * cell_width, row_count * cell_height), "gray")
        for path, (left, top) in zip(dataset.paths, offsets.tolist(), strict=True):
            mosaic.paste(Image.fromarray(read_image(path).image), (left, top))
        with writer.create_path(_IMAGE_NAME, "dataset") as image_path:
            mosaic.save(image_path, compress_level=1)

        boxes = dataset.boxes.copy()
        boxes[:, :2] += offsets[dataset.image_indices]
        mosaic_dataset = replace(
            dataset,
            image_ids=np.array([1]),
            file_names=np.array([_IMAGE_NAME], TEXT),
            paths=np.array([str(output_directory.resolve() / _IMAGE_NAME)], TEXT),
            image_sizes=np.array([[mosaic.height, mosaic.width]]),
            boxes=boxes,
            image_indices=np.zeros_like(dataset.image_indices),
        )
        write_coco(mosaic_dataset, writer, _ANNOTATION_NAME)
    return output_path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations", type=Path)
    parser.add_argument("out", type=Path, help="the output directory")
    parser.add_argument("--overwrite", action="store_true", help="replace other files at the output paths")
    arguments = parser.parse_args()
    print(join_images(arguments.annotations, arguments.out, arguments.overwrite))


if __name__ == "__main__":
    main()
