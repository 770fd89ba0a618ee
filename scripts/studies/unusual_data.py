"""Trains the default recipe, with only its duration set, on synthetic datasets that differ from ordinary photos."""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFont
from PIL.ImageDraw import ImageDraw

import retina
from retina.runtime.files import create_directory
from scripts.studies.tables import print_table

_CLASS_COLORS = [(235, 60, 60), (235, 150, 50), (70, 200, 90), (70, 130, 240)]
_BACKGROUND_CELL_SIDE = 64


class SquareBox(NamedTuple):
    x: int
    y: int
    side: int

    @property
    def corners(self) -> tuple[int, int, int, int]:
        """Left, top, right and bottom, all inclusive as in Pillow."""
        return self.x, self.y, self.x + self.side - 1, self.y + self.side - 1

    def overlaps(self, other: "SquareBox") -> bool:
        return -self.side < self.x - other.x < other.side and -self.side < self.y - other.y < other.side


def _sample_color(rng: np.random.Generator) -> tuple[int, ...]:
    return tuple(rng.permutation([255, *rng.integers(90, 256, 2)]).tolist())


def _draw_disc_or_square(draw: ImageDraw, label: int, box: SquareBox, rng: np.random.Generator) -> None:
    draw_shape = draw.rectangle if label else draw.ellipse
    draw_shape(box.corners, fill=_sample_color(rng))


def _draw_colored_disc(draw: ImageDraw, label: int, box: SquareBox, rng: np.random.Generator) -> None:
    draw.ellipse(box.corners, fill=_CLASS_COLORS[label])


def _draw_oriented_triangle(draw: ImageDraw, label: int, box: SquareBox, rng: np.random.Generator) -> None:
    left, top, right, bottom = box.corners
    base_x = left if label else right
    apex_x = right if label else left
    draw.polygon([(base_x, top), (base_x, bottom), (apex_x, top + box.side // 2)], fill=_sample_color(rng))


def _draw_lettered_square(draw: ImageDraw, label: int, box: SquareBox, rng: np.random.Generator) -> None:
    letter_index, color_index = divmod(label, len(_CLASS_COLORS))
    draw.rectangle(box.corners, fill=_CLASS_COLORS[color_index])
    center = (box.x + box.side / 2, box.y + box.side / 2)
    font = ImageFont.load_default(0.8 * box.side)
    draw.text(center, chr(ord("A") + letter_index), fill="black", font=font, anchor="mm")


@dataclass(frozen=True)
class DatasetSpec:
    draw_object: Callable[[ImageDraw, int, SquareBox, np.random.Generator], None] = _draw_disc_or_square
    class_count: int = 2
    image_side: int = 320
    min_object_side: int = 24
    max_object_side: int = 64
    max_objects_per_image: int = 8
    train_image_count: int = 150
    image_mode: str = "RGB"


DATASET_SPECS = {
    "tiny": DatasetSpec(
        image_side=2000, min_object_side=8, max_object_side=8, max_objects_per_image=30, train_image_count=30
    ),
    "large": DatasetSpec(image_side=640, min_object_side=380, max_object_side=600, max_objects_per_image=1),
    "grey": DatasetSpec(image_mode="L"),
    "many": DatasetSpec(_draw_lettered_square, class_count=100, max_objects_per_image=14, train_image_count=300),
    "colour": DatasetSpec(_draw_colored_disc, class_count=4),
    "facing": DatasetSpec(_draw_oriented_triangle),
}


def write_dataset(spec: DatasetSpec, directory: Path, image_count: int, seed: int) -> Path:
    """Writes images and a CSV annotation file to the temporary `directory`, and returns the path of that file.

    The class names are uninformative, so that the recipe can derive its augmentation only from the pixels.
    """
    create_directory(directory)
    rng = np.random.default_rng(seed)
    cell_count = spec.image_side // _BACKGROUND_CELL_SIDE
    csv_lines = []
    for image_index in range(image_count):
        background = Image.fromarray(rng.integers(20, 120, (cell_count, cell_count, 3), np.uint8))
        image = background.resize((spec.image_side, spec.image_side), Image.Resampling.BICUBIC)
        file_name = f"{image_index}.jpg"
        boxes: list[SquareBox] = []
        for _ in range(spec.max_objects_per_image):
            side = int(rng.integers(spec.min_object_side, spec.max_object_side + 1))
            label = int(rng.integers(spec.class_count))
            x, y = rng.integers(spec.image_side - side, size=2).tolist()
            box = SquareBox(x, y, side)
            if any(map(box.overlaps, boxes)):
                continue
            boxes.append(box)
            spec.draw_object(ImageDraw(image), label, box, rng)
            csv_lines.append(f"{file_name},{x},{y},{x + side},{y + side},kind {label}\n")
        image.convert(spec.image_mode).save(directory / file_name, quality=92)
    annotation_path = directory / "annotations.csv"
    annotation_path.write_text("".join(csv_lines))
    return annotation_path


def train_recipe(spec: DatasetSpec, minutes: float, overrides: list[str]) -> dict[str, float]:
    """Returns the validation metrics of one run on a newly generated dataset."""
    with tempfile.TemporaryDirectory() as directory:
        data = {
            "train": write_dataset(spec, Path(directory, "train"), spec.train_image_count, seed=0),
            "val": write_dataset(spec, Path(directory, "val"), spec.train_image_count // 5, seed=1),
        }
        settings = {"out": Path(directory, "run"), "data": data, "train": {"minutes": minutes, "validations": 1}}
        return retina.train(settings, *overrides).metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", choices=list(DATASET_SPECS), help="by default, all")
    parser.add_argument("--minutes", type=float, default=1, help="the time of each run")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="such as extends=nano")
    arguments = parser.parse_args()
    rows = []
    for name in arguments.datasets or DATASET_SPECS:
        metrics = train_recipe(DATASET_SPECS[name], arguments.minutes, arguments.set)
        rows.append((name, f"{metrics['AP']:.2f}", f"{metrics['AP50']:.2f}"))
    print_table(("Dataset", "AP", "AP50"), rows)


if __name__ == "__main__":
    main()
