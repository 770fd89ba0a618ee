"""`retina.load`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from retina.inference.backends.exported import EXTRA_BY_SUFFIX, ExportedModel, open_exported_model
from retina.inference.detector import Detector
from retina.runtime.errors import InputError
from retina.runtime.files import PathLike

if TYPE_CHECKING:
    from retina.model.retinanet import RetinaNet


def load(
    model: PathLike,
    device: str = "auto",
    precision: str = "auto",
    size: int | None = None,
    batch_size: int | None = None,
    tile: int | None = None,
) -> Detector:
    """Loads a detector.

    Args:
        model: A model file, an exported file, or `torchvision:v1` or `torchvision:v2`, which are downloaded once.
        device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.
        precision: `auto`, `fp32`, `bf16` or `fp16`.
        size: The long side of the input in pixels, in place of the model's.
        batch_size: The number of images in one forward pass; by default 1 on a CPU and 16 elsewhere.
        tile: The side in pixels of the overlapping tiles into which images are sliced.
    """
    loaded_model = load_any_model(model, device)
    return Detector(loaded_model, device, precision, size, batch_size, tile, name=os.fspath(model))


def load_any_model(model: PathLike, device: str) -> "RetinaNet | ExportedModel":
    """Loads what `load` accepts. An exported file is opened on `device`, and imports no torch."""
    return open_exported_model(Path(model), device) if _is_exported_file(model) else load_trainable_model(model)


def load_trainable_model(model: PathLike) -> "RetinaNet":
    """Loads a model file, `torchvision:v1` or `torchvision:v2` as a PyTorch module on the CPU."""
    name = os.fspath(model)
    if _is_exported_file(name):
        raise InputError(f"{name}: an exported file can only detect. Use the .safetensors file that it was made from.")
    # These modules import torch, which an exported file does not need.
    from retina.model.pretrained.torchvision_import import RELEASE_PREFIX, load_torchvision_release
    from retina.model.serialization import load_model

    return load_torchvision_release(name) if name.startswith(RELEASE_PREFIX) else load_model(Path(name))


def _is_exported_file(path: PathLike) -> bool:
    return Path(path).suffix.lower() in EXTRA_BY_SUFFIX
