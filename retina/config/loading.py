"""Layering presets, YAML files and KEY=VALUE overrides into one validated `Config`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import ValidationError

from retina.config.schema import SECTIONS, SETTINGS, Config
from retina.runtime.errors import InputError, suggest_closest_match
from retina.runtime.files import PathLike
from retina.runtime.yaml_parsing import parse_yaml, read_yaml

_PACKAGE = Path(__file__).parent.parent
# A wheel carries the presets inside the package; a checkout has them beside it.
PRESETS = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent / "configs"

_PATH_KEYS = {"out", "model.init", "model.teacher", "model.pretrained"} | {
    f"data.{split}{suffix}" for split in ("train", "val") for suffix in ("", "_images")
}
_KEYWORDS = {"", "~", "null", "true", "false", "yes", "no", "on", "off", "0", "1"}
_LENGTH_KEYS = {"train.epochs", "train.steps", "train.minutes"}
_COMMAND_LINE = "the command line"
_MAX_EXTENDS = 16


class _SourcedValue(NamedTuple):
    value: Any
    source: str


def list_presets() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def load_config(source: PathLike | Mapping[str, Any] | None = None, overrides: Sequence[str] = ()) -> Config:
    """`source` is a YAML file, a preset's name or a mapping; `overrides` are KEY=VALUE texts, which win."""
    override_values = dict(_parse_override(text) for text in overrides)
    base = override_values.pop("extends", None)
    values: dict[str, _SourcedValue] = {}
    if isinstance(source, Mapping):
        _add_layer(values, {**source, **({"extends": base} if base else {})}, "the settings", Path(), ())
    elif source is not None:
        _add_file(values, _find_file(os.fspath(source), Path(), _COMMAND_LINE), (), base)
    elif base:
        override_values["extends"] = base
    _add_layer(values, override_values, _COMMAND_LINE, Path(), ())
    return _validate_values(values)


def format_config(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def flatten_config(config: Config) -> dict[str, Any]:
    """Every setting by its dotted key."""
    return _flatten_sections(config.model_dump(mode="json"), "")


def _parse_override(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"{text!r} is not a setting. Write KEY=VALUE, as in train.minutes=5.")
    key = key.strip()
    is_collection = value.lstrip().startswith(("[", "{")) and key not in _PATH_KEYS
    return key, parse_yaml(value, f"{_COMMAND_LINE}, {key}") if is_collection else value


def _find_file(name: Any, directory: Path, source: str) -> Path:
    if not isinstance(name, str):
        raise InputError(f"{source}: extends takes one file or preset name.")
    for path in (_resolve_path(name, directory), PRESETS / f"{name}.yaml", PRESETS / name):
        if os.path.isfile(path):
            return path
    presets = list_presets()
    hint = suggest_closest_match(name, presets)
    raise InputError(f"{source}: {name!r} is neither a file nor a preset ({', '.join(presets)}).{hint}")


def _add_file(values: dict[str, _SourcedValue], path: Path, chain: tuple[Path, ...], base: Any = None) -> None:
    """`base`, from the command line, replaces what the file extends."""
    if path in chain or len(chain) > _MAX_EXTENDS:
        raise InputError(f"{path}: extends forms a cycle, or is more than {_MAX_EXTENDS} files deep.")
    content = read_yaml(path)
    if base:
        content["extends"] = str(_find_file(base, Path(), _COMMAND_LINE))
    _add_layer(values, content, str(path), path.parent, (*chain, path))


def _add_layer(
    values: dict[str, _SourcedValue], content: Mapping[str, Any], source: str, directory: Path, chain: tuple[Path, ...]
) -> None:
    settings = _flatten_sections(content, source)
    if (base := settings.pop("extends", None)) not in (None, "", "null", "~"):
        _add_file(values, _find_file(base, directory, source), chain)
    if _LENGTH_KEYS & settings.keys():  # a new length replaces an inherited one, whatever its unit
        for key in _LENGTH_KEYS:
            values.pop(key, None)
    for key, value in settings.items():
        if key not in SETTINGS:
            raise InputError(f"{source}: unknown key {key!r}.{_suggest_key(key)}")
        if key in _PATH_KEYS and isinstance(value, str | os.PathLike):
            value = os.fspath(value)
            is_keyword = value.lower() in _KEYWORDS and (key == "model.pretrained" or not value.isalnum())
            if key == "out" or not (is_keyword or value == "null" or value.startswith("torchvision:")):
                value = str(_resolve_path(value, directory))
        values[key] = _SourcedValue(value, source)


def _suggest_key(key: str) -> str:
    """Prefers a setting of the same name in another section."""
    name = key.rpartition(".")[2].lower()
    same_name_keys = [setting for setting in SETTINGS if setting.endswith(f".{name}")]
    hint = suggest_closest_match(key, same_name_keys) or suggest_closest_match(key, [*SETTINGS, "extends"])
    if not hint and same_name_keys:
        return f" Did you mean {same_name_keys[0]!r}?"
    return hint


def _resolve_path(name: str, directory: Path) -> Path:
    if "\0" in name:
        raise InputError(f"{name!r} is not a valid path.")
    if not os.path.exists(directory / name):
        name = name.replace("\\", "/")
    return Path(os.path.abspath(directory / os.path.expanduser(name)))


def _flatten_sections(content: Mapping[str, Any], source: str) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in content.items():
        entries = {key: value}
        if key in SECTIONS:
            if value not in (None, "") and not isinstance(value, Mapping):
                example = next(iter(SECTIONS[key].model_fields))
                raise InputError(f"{source}: {key} is a section. Set a key inside it, such as {key}.{example}.")
            entries = {f"{key}.{name}": item for name, item in (value or {}).items()}
        elif key not in SETTINGS and isinstance(value, Mapping):
            raise InputError(f"{source}: unknown section {key!r}.{suggest_closest_match(key, SECTIONS)}")
        for repeated in entries.keys() & settings.keys():
            raise InputError(f"{source}: the key {repeated!r} is repeated. Keep one of the two.")
        settings |= entries
    return settings


def unflatten_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Nests settings with dotted keys into their sections."""
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        parent = nested.setdefault(section, {}) if section else nested
        parent[name] = value
    return nested


def _validate_values(values: dict[str, _SourcedValue]) -> Config:
    try:
        return Config.model_validate(unflatten_settings({key: entry.value for key, entry in values.items()}))
    except ValidationError as error:
        messages: dict[str, str] = {}
        for detail in error.errors():
            location = [str(part) for part in detail["loc"]]
            key = ".".join(location[: 2 if location[0] in SECTIONS else 1])
            prefix = f"{values[key].source}: {key} = {values[key].value!r:.80}" if key in values else key
            messages.setdefault(key, f"{prefix}: {detail['msg'].removeprefix('Value error, ')}.")
        raise InputError("\n".join(messages.values())) from None
