"""The metadata of model files and exported files: a format version and the `ModelSpec`. Imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from retina.model.migrations import migrate_spec_json
from retina.runtime.errors import InputError, summarize_error
from retina.runtime.versions import check_version
from retina.structures.image_sizes import ImageSize
from retina.structures.model_spec import ModelSpec

FORMAT_VERSION = 4
VERSION_KEY = "format_version"
SPEC_KEY = "retina"
EXPORT_KEY = "export"
# A value inside a graph with NMS. It is no output, since programs unpack exactly three.
CANDIDATE_SCORES_NAME = "retina/candidate_scores"


@dataclass(frozen=True)
class ExportSettings:
    """The variant of an exported graph. Files before format version 4 have the defaults."""

    input_size: ImageSize | None = None  # if set, the graph takes one image of this height and width
    has_nms: bool = True
    precision: Literal["fp32", "fp16", "int8"] = "fp32"


_SPEC_ADAPTER = TypeAdapter(ModelSpec)
_EXPORT_SETTINGS_ADAPTER = TypeAdapter(ExportSettings)


def dump_spec(spec: ModelSpec) -> str:
    """Returns `spec` as JSON in the current format."""
    return _SPEC_ADAPTER.dump_json(spec, by_alias=True).decode()


def parse_spec(spec_json: str, version: int = FORMAT_VERSION) -> ModelSpec:
    """Migrates and validates JSON that was stored at format `version`. Raises `ValueError` if it is invalid."""
    return _SPEC_ADAPTER.validate_json(migrate_spec_json(spec_json, version))


def serialize_spec(spec: ModelSpec) -> dict[str, str]:
    """Returns the metadata entries that describe a model with `spec`."""
    return {VERSION_KEY: str(FORMAT_VERSION), SPEC_KEY: dump_spec(spec)}


def deserialize_spec(metadata: Mapping[str, str], path: Path, advice: str) -> ModelSpec:
    """The inverse of `serialize_spec`, for every format version up to the current one.

    Args:
        metadata: The file's metadata entries.
        path: The file, for error messages.
        advice: The sentence that ends the error message if another program wrote the file.
    """
    if VERSION_KEY not in metadata:
        raise InputError(f"{path}: not a retina model file. {advice}")
    check_version(path, metadata[VERSION_KEY], FORMAT_VERSION)
    try:
        return parse_spec(metadata.get(SPEC_KEY, ""), int(metadata[VERSION_KEY]))
    except ValidationError as error:
        first_error = error.errors()[0]
        raise InputError(f"{path}: damaged metadata at {first_error['loc']}: {first_error['msg']}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: damaged metadata ({summarize_error(error)}).") from None


def dump_export_settings(settings: ExportSettings) -> str:
    """Returns the JSON of the metadata entry `EXPORT_KEY`."""
    return _EXPORT_SETTINGS_ADAPTER.dump_json(settings).decode()


def deserialize_export_settings(metadata: Mapping[str, str], path: Path) -> ExportSettings:
    """Reads the settings from the `metadata` entries of the exported file `path`."""
    try:
        return _EXPORT_SETTINGS_ADAPTER.validate_json(metadata.get(EXPORT_KEY, "{}"))
    except ValidationError as error:
        raise InputError(f"{path}: damaged metadata at {EXPORT_KEY}: {error.errors()[0]['msg']}.") from None
