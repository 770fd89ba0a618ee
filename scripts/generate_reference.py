"""Writes docs/config.md from the schema, and docs/api.md from the docstrings of the public API."""

import ast
import inspect
import json
import re
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any

import retina
import retina.losses
from retina.config import Config
from retina.config.loading import flatten_config
from retina.config.schema import SETTINGS

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"
_CONFIG_HEADER = """# Settings

Every key that a YAML file or a `KEY=VALUE` argument can set. A key with no default is optional, or is derived from the
dataset and the hardware; a run's `config.yaml` has the values that it used. [Training](training.md) explains how files
and arguments combine. `python -m scripts.generate_reference` writes this page from `retina/config/schema.py`.

| Key | Default | Meaning |
| --- | --- | --- |
"""
_API_HEADER = """# Python API

`python -m scripts.generate_reference` writes this page from the docstrings. [Predicting from Python](python.md) has
examples.
"""
# The detector's other members serve the commands, and may change.
_DETECTOR_MEMBERS = ("predict", "stream", "save", "model", "classes", "thresholds")


def generate_config_page() -> str:
    rows = [
        f"| `{key}` | {_format_default(default)} | {SETTINGS[key].description} |\n"
        for key, default in flatten_config(Config()).items()
    ]
    return _CONFIG_HEADER + "".join(rows)


def _format_default(default: Any) -> str:
    if default is None:
        return ""
    rounded = json.loads(json.dumps(default), parse_float=lambda digits: round(float(digits), 4))
    return f"`{default if isinstance(default, str) else json.dumps(rounded)}`"


def generate_api_page() -> str:
    sections = [_API_HEADER]
    for module in (retina, retina.losses):
        sections.append(f"## {module.__name__}\n")
        for name in module.__all__:
            sections += _document_object(f"{module.__name__}.{name}", getattr(module, name))
    return "\n".join(sections)


def _document_object(name: str, value: Any) -> list[str]:
    """The sections of a function or class: its own, and those of its members and its result type."""
    sections = [f"### {name}\n", f"```python\n{_format_declaration(value)}\n```\n", _format_docstring(value)]
    for member_name in _list_members(value):
        member = inspect.getattr_static(value, member_name)
        sections += _document_object(f"{name}.{member_name}", getattr(member, "fget", member))
    result_type = inspect.get_annotations(value).get("return")
    if inspect.isclass(result_type) and result_type.__name__.endswith("Result"):
        sections.append(f"```python\n{_format_declaration(result_type)}\n```\n")
    return [section for section in sections if section]


def _list_members(value: Any) -> Sequence[str]:
    if value is retina.Detections:
        members = vars(value).items()
        return [name for name, member in members if name[0] != "_" and isinstance(member, FunctionType | property)]
    return _DETECTOR_MEMBERS if value is retina.Detector else ()


def _format_declaration(value: Any) -> str:
    """The source of a function's signature, or of a class's fields and constructor."""
    source = textwrap.dedent(inspect.getsource(value))
    lines = source.splitlines()
    [definition] = ast.parse(source).body
    assert isinstance(definition, ast.FunctionDef | ast.ClassDef)
    declaration = _get_header_lines(definition, lines)
    for node in definition.body if isinstance(definition, ast.ClassDef) else []:
        if isinstance(node, ast.AnnAssign):
            declaration += lines[node.lineno - 1 : node.end_lineno]
        elif isinstance(node, ast.FunctionDef) and node.name == "__init__":
            declaration += _get_header_lines(node, lines)
    if len(declaration) == 1 and isinstance(definition, ast.ClassDef):
        declaration[0] += " ..."
    return "\n".join(declaration)


def _get_header_lines(definition: ast.FunctionDef | ast.ClassDef, lines: list[str]) -> list[str]:
    header = lines[definition.lineno - 1 : definition.body[0].lineno - 1]
    if isinstance(definition, ast.FunctionDef):
        header[-1] += " ..."
    return header


def _format_docstring(value: Any) -> str:
    """Turns the entries of `Args:`, `Returns:` and `Raises:` into lists."""
    docstring = inspect.cleandoc(value.__doc__ or "")
    docstring = re.sub(r"^(Args|Returns|Raises):$", r"\1:\n", docstring, flags=re.MULTILINE)
    docstring = re.sub(r"^    (\*?\w+):", r"- `\1`:", docstring, flags=re.MULTILINE)
    docstring = re.sub(r"^    (    )?", lambda match: "  " if match[1] else "", docstring, flags=re.MULTILINE)
    return f"{docstring}\n" if docstring else ""


PAGES: dict[str, Callable[[], str]] = {"config.md": generate_config_page, "api.md": generate_api_page}

if __name__ == "__main__":
    for page_name, generate_page in PAGES.items():
        (DOCS_DIRECTORY / page_name).write_text(generate_page(), encoding="utf-8")
