"""The model file: safetensors, with a format version, the `ModelSpec` and a checksum in its metadata."""

import zlib
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from retina.model.metadata import VERSION_KEY, deserialize_spec, serialize_spec
from retina.model.migrations import migrate_state_dict
from retina.model.retinanet import RetinaNet
from retina.runtime.errors import InputError, summarize_error
from retina.structures.model_spec import ModelSpec

_CHECKSUM_KEY = "weights_crc32"  # since format version 4
_IMPORT_ADVICE = "If it holds torchvision's weights, use `retina import`."


def encode_model(model: RetinaNet) -> bytes:
    """Returns the content of the model file for `model`."""
    return encode_state_dict(model.spec, model.state_dict())


def encode_state_dict(spec: ModelSpec, tensors: Mapping[str, Tensor]) -> bytes:
    """Like `encode_model`, for the model that `spec` describes and its state dict."""
    state_dict = {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}
    return save(state_dict, serialize_spec(spec) | {_CHECKSUM_KEY: _compute_checksum(state_dict)})


def read_spec(path: Path) -> ModelSpec:
    """Reads the `ModelSpec` of the model file at `path`, without its weights."""
    return deserialize_spec(_read_metadata(path), path, _IMPORT_ADVICE)


def load_model(path: Path) -> RetinaNet:
    """Loads the model file at `path`, of any format version up to the current one, on the CPU in evaluation mode."""
    metadata = _read_metadata(path)
    spec = deserialize_spec(metadata, path, _IMPORT_ADVICE)
    state_dict = load_file(path)
    if _CHECKSUM_KEY in metadata and _compute_checksum(state_dict) != metadata[_CHECKSUM_KEY]:
        raise InputError(f"{path}: damaged; its weights do not match their checksum. Copy the file again.")
    return build_model_from_state_dict(spec, migrate_state_dict(state_dict, int(metadata[VERSION_KEY])), str(path))


def build_model_from_state_dict(spec: ModelSpec, state_dict: Mapping[str, Tensor], source: str) -> RetinaNet:
    """Builds a model in evaluation mode.

    Args:
        spec: The model's description.
        state_dict: Exactly the tensors of that model.
        source: Where they come from, for error messages.
    """
    with torch.random.fork_rng(devices=[]):  # loading a model must not advance the caller's random state
        model = RetinaNet(spec)
    try:
        model.load_state_dict(state_dict)
    except RuntimeError as error:
        detail = " ".join(str(error).partition("\n")[2].split())[:300]
        raise InputError(f"{source}: the weights do not fit the architecture ({detail}).") from None
    return model.eval()


def _read_metadata(path: Path) -> dict[str, str]:
    if not path.is_file():
        hint = f"Did you mean {path / 'best.safetensors'}?" if path.is_dir() else "Check the path."
        raise InputError(f"{path}: no such model file. {hint}")
    try:
        with safe_open(path, "pt") as file:
            return file.metadata() or {}
    except (SafetensorError, OSError) as error:
        hint = " Convert it with `retina import`." if path.suffix in (".pth", ".pt") else ""
        raise InputError(f"{path}: not a model file, or a damaged one ({summarize_error(error)}).{hint}") from None


def _compute_checksum(state_dict: Mapping[str, Tensor]) -> str:
    """The CRC-32 of the bytes of contiguous CPU tensors, in the order of their sorted keys."""
    checksum = 0
    for key in sorted(state_dict):
        checksum = zlib.crc32(state_dict[key].flatten().view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"
