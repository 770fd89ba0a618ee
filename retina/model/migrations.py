"""Migrations of the names that model files, exported files and `state.pt` store. Imports no torch."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Migration:
    """What one format version renamed. Fields that it added have defaults in `ModelSpec`, and need no entry."""

    # From a regular expression to its replacement, applied in order to each `state_dict` key.
    state_dict_keys: Mapping[str, str] = field(default_factory=dict)
    # From the dotted path of a `ModelSpec` field to its new name. A path passes through lists.
    spec_fields: Mapping[str, str] = field(default_factory=dict)
    # From the dotted path of a `ModelSpec` field to its old and new values.
    spec_values: Mapping[str, Mapping[str, str]] = field(default_factory=dict)


MIGRATIONS_BY_VERSION = {
    4: Migration(
        state_dict_keys={
            r"^backbone\.standardisers\.": "backbone.normalizers.",
            r"^pyramid\.": "fpn.",
            r"^fpn\.lateral\.": "fpn.lateral_convs.",
            r"^fpn\.smooth\.": "fpn.output_convs.",
            r"^fpn\.extra\.": "fpn.extra_blocks.",
            r"^fpn\.downward\.": "fpn.top_down_blocks.",
            r"^fpn\.shrink\.": "fpn.downsample_convs.",
            r"^fpn\.upward\.": "fpn.bottom_up_blocks.",
            r"^(fpn\..*)\.first\.": r"\1.conv1.",
            r"^(fpn\..*)\.second\.": r"\1.conv2.",
            r"^class_subnet\.": "classification_head.",
            r"^box_subnet\.": "regression_head.",
            r"^(\w+_head)\.hidden\.": r"\1.convs.",
        },
        spec_fields={
            "preprocessing.stretch": "clip_percentiles",
            "classes.boxes": "box_count",
            "left_out": "excluded_classes",
        },
        spec_values={"anchors.convention": {"centred": "centered"}},
    ),
}


def migrate_state_dict[Value](state_dict: Mapping[str, Value], version: int) -> dict[str, Value]:
    """Renames the keys of a `RetinaNet.state_dict()` that was stored at format `version`. Their order is kept."""
    migrated = dict(state_dict)
    for migration in _list_migrations(version):
        for pattern, replacement in migration.state_dict_keys.items():
            migrated = {re.sub(pattern, replacement, key): value for key, value in migrated.items()}
    return migrated


def migrate_spec_json(spec_json: str, version: int) -> str:
    """Converts the JSON of a `ModelSpec` that was stored at format `version` to the current format."""
    spec = json.loads(spec_json)
    for migration in _list_migrations(version):
        for path, new_values in migration.spec_values.items():
            for parent, name in _find_fields(spec, path):
                parent[name] = new_values.get(str(parent[name]), parent[name])
        for path, new_name in migration.spec_fields.items():
            for parent, name in _find_fields(spec, path):
                parent[new_name] = parent.pop(name)
    return json.dumps(spec)


def _list_migrations(stored_version: int) -> list[Migration]:
    return [migration for version, migration in MIGRATIONS_BY_VERSION.items() if version > stored_version]


def _find_fields(node: Any, path: str) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields each JSON object that holds the field at `path`, with the field's name."""
    name, _, remaining_path = path.partition(".")
    if isinstance(node, list):
        for element in node:
            yield from _find_fields(element, path)
    elif isinstance(node, dict) and name in node:
        if remaining_path:
            yield from _find_fields(node[name], remaining_path)
        else:
            yield node, name
