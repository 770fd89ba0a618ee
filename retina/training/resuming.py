"""Which settings a resumed run must share with its checkpoint, and which it may change."""

from pathlib import Path
from typing import Any

from retina.config import Config
from retina.config.loading import flatten_config, unflatten_settings
from retina.runtime.errors import InputError

# These say where and how fast a run goes.
_RUNTIME_KEYS = {
    "out",
    "device",
    "data.workers",
    "train.micro_batch",
    "train.processes",
    "train.compile",
    "train.cuda_graph",
    "train.precision",
    "train.save_minutes",
}
# The annotations' content is compared instead.
_DATA_PATH_KEYS = {"data.train", "data.val", "data.train_images", "data.val_images"}
_CHANGEABLE_KEYS = _RUNTIME_KEYS | _DATA_PATH_KEYS


def restore_request(checkpoint: dict[str, Any], request: Config, directory: Path) -> Config:
    """The checkpoint's recipe with the runtime settings and data paths of `request`, which must otherwise agree."""
    requested = flatten_config(request)
    originally_requested = checkpoint["requested"]
    resolved = flatten_config(Config.model_validate_json(checkpoint["config"]))
    for key, value in requested.items():
        if key in _CHANGEABLE_KEYS or key not in originally_requested:
            continue
        # The run's own config.yaml, which has the resolved values, requests the same run too.
        if value not in (originally_requested[key], resolved[key]):
            raise InputError(
                f"{directory} was started with other settings: {key}={originally_requested[key]}, not {value}. "
                "Resume with the same ones, or start a new run from model.init."
            )
    return Config.model_validate(unflatten_settings(resolved | {key: requested[key] for key in _CHANGEABLE_KEYS}))
