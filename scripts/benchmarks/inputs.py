"""The benchmarks' photos and weights."""

from pathlib import Path

import numpy as np
import torch
from matplotlib import cbook
from PIL import Image
from torchvision.models.detection import RetinaNet

from retina.model.pretrained.torchvision_import import convert_torchvision_checkpoint
from retina.model.serialization import encode_model
from scripts.peer import build_seeded_torchvision, calibrate_outputs

NUM_CLASSES = 80


def write_photo(path: Path, width: int, height: int, seed: int = 0) -> Path:
    """Writes a real photo, tiled to fill the size, with sensor noise so that it decodes as slowly as a camera's."""
    source = Image.open(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))
    tile = np.asarray(source.resize((width // 2 + 1, height * 2 // 3)))
    image = np.roll(np.tile(tile, (2, 2, 1)), 97 * seed, 1)[:height, :width]
    noise = np.random.default_rng(seed).integers(-6, 7, (height, width, 1), np.int16)
    path.parent.mkdir(exist_ok=True)
    Image.fromarray((image + noise).clip(0, 255).astype(np.uint8)).save(path, quality=92)
    return path


def write_models(photo_path: Path, candidate_count: int, version: str = "v1") -> Path:
    """Writes the same weights for torchvision (`.pth`) and for retina (`.safetensors`). Returns the latter's path."""
    path = photo_path.parent / f"{photo_path.stem}-{version}-{candidate_count}.safetensors"
    if not path.exists():
        model = build_seeded_torchvision(version, NUM_CLASSES)
        calibrate_outputs(model, np.array(Image.open(photo_path)), candidate_count)
        torch.save(model, path.with_suffix(".pth"))
        path.write_bytes(encode_model(convert_torchvision_checkpoint(model.state_dict(), "the benchmark")))
    return path


def load_peer(model_path: Path, device: str = "cpu") -> RetinaNet:
    return torch.load(model_path.with_suffix(".pth"), device, weights_only=False)  # `write_models` just wrote it
