"""`retina info`."""

from dataclasses import dataclass
from pathlib import Path

from retina.data.annotations.image_hashes import decode_image_hashes
from retina.inference.backends.exported import ExportedModel
from retina.inference.loading import load_any_model
from retina.model.metadata import ExportSettings
from retina.runtime.files import PathLike
from retina.structures.model_spec import ModelSpec


@dataclass(frozen=True)
class InfoResult:
    format: str  # "PyTorch", "ONNX" or "OpenVINO"
    parameters: int | None  # None for an exported file
    training_images: int | None  # None if the model doesn't record them
    spec: ModelSpec  # the architecture, anchors, preprocessing, postprocessing and classes
    export_settings: ExportSettings | None = None  # of an exported file


def info(model: PathLike) -> InfoResult:
    """Loads a model, which verifies the file, and describes it.

    Args:
        model: A model file, an exported file, or `torchvision:v1` or `torchvision:v2`.
    """
    loaded_model = load_any_model(model, "cpu")
    spec = loaded_model.spec
    hashes = spec.training_image_hashes
    training_image_count = None if hashes is None else len(decode_image_hashes(hashes))
    if isinstance(loaded_model, ExportedModel):
        format_name = "ONNX" if Path(model).suffix.lower() == ".onnx" else "OpenVINO"
        return InfoResult(format_name, None, training_image_count, spec, loaded_model.settings)
    parameter_count = sum(parameter.numel() for parameter in loaded_model.parameters())
    return InfoResult("PyTorch", parameter_count, training_image_count, spec)
