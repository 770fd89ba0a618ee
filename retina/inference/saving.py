"""`Detector.save`."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from retina.data.annotations.image_hashes import UNKNOWN_HASH, compute_image_hashes, encode_image_hashes
from retina.model.retinanet import RetinaNet
from retina.model.serialization import encode_model
from retina.runtime.errors import InputError, format_list
from retina.runtime.files import PathLike
from retina.runtime.output_writer import open_output_file


def save_model(model: RetinaNet, path: Path, trained_on: Iterable[PathLike], overwrite: bool) -> None:
    """Adds the hashes of the image files `trained_on` to `model.spec`, and writes the model file."""
    if path.suffix != ".safetensors":
        raise InputError(f"{path}: a model file must end in .safetensors. For other formats, use `retina.export`.")
    if isinstance(trained_on, str | os.PathLike):
        raise InputError(f"trained_on must be a list of image files, not the single path {trained_on}.")
    image_paths = [os.fspath(image_path) for image_path in trained_on]
    if image_paths:
        hashes = compute_image_hashes(image_paths)
        unreadable_paths = [image_paths[index] for index in (hashes == UNKNOWN_HASH).nonzero()[0]]
        if unreadable_paths:
            raise InputError(f"these files of trained_on cannot be read:{format_list(unreadable_paths)}")
        encoded_hashes = encode_image_hashes(hashes, model.spec.training_image_hashes)
        model.spec = replace(model.spec, training_image_hashes=encoded_hashes)
    with open_output_file(path, "save", overwrite=overwrite) as writer:
        writer.write_bytes(path.name, encode_model(model))
