"""What a set of metrics was measured on. Every output states it."""

import os
from dataclasses import dataclass
from pathlib import Path

from retina.runtime.files import PathLike


@dataclass(frozen=True)
class Provenance:
    """The `provenance` of `metrics.json` and `compare.json`. It holds no absolute path."""

    model: str  # or a results file; for a comparison, both names
    data: str
    split: str | None = None  # None if the data has no splits
    training_set: bool = False  # whether the metrics include training images
    training_images: int | None = None  # evaluated images that a model was trained on; None if that is unknown
    excluded_images: int = 0  # training images that were not evaluated
    leaks: tuple[str, ...] = ()  # training's warnings about overlap between its training and validation images
    notes: tuple[str, ...] = ()

    def list_warnings(self) -> list[str]:
        """The reasons why the metrics may overstate the accuracy on new images."""
        if not self.training_set:
            return list(self.leaks)
        if self.training_images is None:
            cause = "the evaluated images are training data"
        else:
            cause = f"{self.training_images} of the evaluated images are training images"
        return [f"Training-set metrics: {cause}, so the metrics overstate the accuracy on new images.", *self.leaks]

    def list_notes(self) -> list[str]:
        if not self.excluded_images:
            return list(self.notes)
        return [f"Training images that are left out: {self.excluded_images}.", *self.notes]


def shorten_path(path: PathLike) -> str:
    """A file's name with that of its directory, or a directory's name. Other names, such as torchvision:v2, stay."""
    absolute_path = Path(os.path.abspath(path))
    if absolute_path.is_dir() or not absolute_path.suffix:
        return absolute_path.name
    return Path(absolute_path.parent.name, absolute_path.name).as_posix()
