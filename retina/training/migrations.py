"""Migrating the checkpoints of earlier releases to today's format version."""

import json
from collections.abc import Callable
from typing import Any

from retina.model.migrations import migrate_spec_json, migrate_state_dict

STATE_VERSION = 4

_Checkpoint = dict[str, Any]

_RENAMED_STATE_FIELDS_IN_4 = {
    "validations": "validation_count",
    "since_best": "validations_since_best",
    "best": "best_metrics",
}
# The settings that a default or a preset gave in version 3, each with those that it gives in version 4.
_CHANGED_REQUESTS_IN_4: list[tuple[dict[str, Any], dict[str, Any]]] = [
    ({"matching.kind": "atss"}, {"matching.kind": None}),
    ({"model.prior": 0.01}, {"model.prior": None}),
    ({"loss.gamma": 2}, {"loss.gamma": None}),
    ({"loss.box_weight": 2}, {"loss.box_weight": None}),
    (  # the preset `fast`
        {"model.backbone": "resnet18.tv_in1k", "train.backbone_lr_factor": 0.03},
        {
            "model.backbone": "mobilenetv4_conv_small.e2400_r224_in1k",
            "model.min_level": 3,
            "model.pyramid": "two_way_bn",
            "model.width": 96,
            "model.depth": 1,
            "model.head_norm": "batch",
            "train.backbone_lr_factor": 0.06,
        },
    ),
]


def _migrate_1_to_2(checkpoint: _Checkpoint) -> None:
    # What a run of version 1 did, in the settings that came later.
    config = json.loads(checkpoint["config"])
    config.setdefault("input", {})["tile"] = 0
    config.setdefault("balance", {})["sampling"] = "none"
    config.setdefault("detect", {})["vote"] = False
    checkpoint["config"] = json.dumps(config)
    # The same arguments now request other defaults. The run continues with the values that it resolved.
    checkpoint["requested"] |= {"detect.threshold": None, "augment.scale": [0.55, 1.4]}


def _migrate_2_to_3(checkpoint: _Checkpoint) -> None:
    # The preset `accurate` no longer requests test-time augmentation.
    if checkpoint["requested"].get("detect.zooms") == [1, 1, 1.25, 1.25]:
        checkpoint["requested"]["detect.zooms"] = [1.0]


def _migrate_3_to_4(checkpoint: _Checkpoint) -> None:
    state = {_RENAMED_STATE_FIELDS_IN_4.get(name, name): value for name, value in checkpoint.pop("position").items()}
    components = checkpoint.pop("learner")
    checkpoint["train_state"] = state
    checkpoint["train_step"] = {
        "model": components.pop("network"),
        "ema_model": components.pop("average"),
        "scaler": components.pop("scaler"),
        "optimizer": components,  # what remains, by the optimizers' class names
    }
    checkpoint["data_fingerprint"] = checkpoint.pop("labels")
    checkpoint["skipped_images"] = list(state["failures"])

    config = json.loads(checkpoint["config"])
    config["model"]["box_encoding"] = "deltas"
    config["augment"]["copy_paste"] = 0
    checkpoint["config"] = json.dumps(config)
    # The same arguments now request other values. The run continues with those that it resolved.
    requested = checkpoint["requested"]
    for old_settings, new_settings in _CHANGED_REQUESTS_IN_4:
        if old_settings.items() <= requested.items():
            requested |= new_settings


_MIGRATION_BY_VERSION: dict[int, Callable[[_Checkpoint], None]] = {
    1: _migrate_1_to_2,
    2: _migrate_2_to_3,
    3: _migrate_3_to_4,
}


def migrate_checkpoint(checkpoint: _Checkpoint) -> _Checkpoint:
    stored_version = int(checkpoint["format_version"])
    for version in range(stored_version, STATE_VERSION):
        _MIGRATION_BY_VERSION[version](checkpoint)
    # The weights and the spec have the same version number as a model file, and use its migrations.
    checkpoint["spec"] = migrate_spec_json(checkpoint["spec"], stored_version)
    components = checkpoint["train_step"]
    for name in ("model", "ema_model"):
        components[name] = migrate_state_dict(components[name], stored_version)
    return checkpoint
