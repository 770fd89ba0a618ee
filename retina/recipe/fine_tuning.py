"""The settings that a run inherits from `model.init`."""

from dataclasses import asdict
from typing import Any

from retina.config import Config
from retina.config.schema import Input, Model, Section
from retina.runtime.errors import InputError
from retina.structures.model_spec import ModelSpec


def inherit_architecture(request: Config, initial_spec: ModelSpec) -> Config:
    """`request` with the initial model's architecture and anchors, and its input size unless one was requested."""
    architecture = {key: value for key, value in asdict(initial_spec.architecture).items() if key in Model.model_fields}
    anchors = {"sizes": list(initial_spec.anchors.sizes), "ratios": list(initial_spec.anchors.ratios)}
    sections: dict[str, Section] = {}
    for section_name, inherited_values in (("model", architecture), ("anchors", anchors)):
        _check_conflicts(request, section_name, inherited_values)
        sections[section_name] = getattr(request, section_name).model_copy(update=inherited_values)
    if not (request.input.size or request.input.short_side or request.input.tile):
        resize = initial_spec.preprocessing.resize
        values = request.input.with_defaults(size=resize.size, short_side=resize.short_side, tile=resize.tile)
        sections["input"] = Input.model_construct(**values)
    return request.model_copy(update=sections)


def _check_conflicts(request: Config, section_name: str, inherited_values: dict[str, Any]) -> None:
    section = getattr(request, section_name)
    for key, inherited in inherited_values.items():
        requested = getattr(section, key)
        if key not in section.model_fields_set or requested is None:
            continue
        if _normalize_for_comparison(requested) != _normalize_for_comparison(inherited):
            raise InputError(
                f"{section_name}.{key} is {requested}, but model.init ({request.model.init}) has {inherited}. "
                f"Remove {section_name}.{key}."
            )


def _normalize_for_comparison(value: Any) -> Any:
    """Removes what is no conflict: rounding, and the tag of a backbone's pretrained weights."""
    if isinstance(value, list):
        return [round(item, 3) for item in value]
    return value.partition(".")[0] if isinstance(value, str) else value
