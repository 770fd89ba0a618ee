"""Reads other programs' checkpoints without running any code in them."""

import argparse
import pickle
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from retina.runtime.errors import InputError, summarize_error

_WRAPPER_KEYS = ("model", "state_dict", "model_state_dict")


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """Returns the tensors of a `.safetensors` or `.pth` file, which may be nested in a training checkpoint."""
    if not path.is_file():
        raise InputError(f"{path}: no such file. Check the path.")
    content: Any
    try:
        # torchvision's training script stores its arguments, as a Namespace, beside the weights.
        with torch.serialization.safe_globals([argparse.Namespace]):
            content = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path}: not a file of weights alone, and loading anything else could run code. "
            "Save it with torch.save(model.state_dict(), ...)."
        ) from None
    except Exception as error:  # a damaged archive raises many exception types
        raise InputError(f"{path}: not a readable file of weights ({summarize_error(error)}).") from None
    if isinstance(content, dict):
        state_dict: Any = next((content[key] for key in _WRAPPER_KEYS if isinstance(content.get(key), dict)), content)
        tensors = {
            str(key).removeprefix("module."): value for key, value in state_dict.items() if isinstance(value, Tensor)
        }
        if tensors:
            return tensors
    raise InputError(f"{path}: holds no named weights. Save it with torch.save(model.state_dict(), ...).")
