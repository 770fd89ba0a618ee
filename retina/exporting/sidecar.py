"""The JSON file beside an exported model, for runtimes that cannot read its metadata."""

import json
from pathlib import Path
from typing import Any

from retina.model.metadata import (
    EXPORT_KEY,
    FORMAT_VERSION,
    VERSION_KEY,
    ExportSettings,
    dump_export_settings,
    dump_spec,
)
from retina.structures.model_spec import ModelSpec


def get_sidecar_path(model_path: Path) -> Path:
    """It keeps the model's suffix, so that `model.onnx` and `model.xml` can share a directory."""
    return model_path.with_name(f"{model_path.name}.json")


def build_sidecar(spec: ModelSpec, settings: ExportSettings) -> dict[str, Any]:
    """Returns the file's metadata, without the hashes of the training images."""
    fields = json.loads(dump_spec(spec))
    del fields["training_image_hashes"]
    return {VERSION_KEY: FORMAT_VERSION, EXPORT_KEY: json.loads(dump_export_settings(settings)), **fields}
