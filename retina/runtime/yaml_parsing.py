"""YAML in which every scalar stays text, so that `no` and `010` can be names. The schema gives the types."""

from pathlib import Path
from typing import Any

import yaml

from retina.runtime.errors import InputError, summarize_error
from retina.runtime.files import MIB, read_text

MAX_DEPTH = 32
MAX_VALUES = 100_000


def read_yaml(path: Path) -> dict[str, Any]:
    """Returns the mapping in the file; an empty file gives an empty one."""
    content = parse_yaml(read_text(path, MIB), str(path)) or {}
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected lines of the form 'key: value'.")
    return content


def parse_yaml(text: str, source: str) -> Any:
    """Returns nested dicts, lists and strings. Repeated keys are errors, and aliases count toward the limits.

    Args:
        text: The YAML document.
        source: Its name in error messages.
    """
    limit_error = InputError(f"{source}: exceeds the limit of {MAX_VALUES:,} values, nested at most {MAX_DEPTH} deep.")
    value_count = 0

    def convert_node(node: yaml.Node, depth: int) -> Any:
        nonlocal value_count
        value_count += 1
        if value_count > MAX_VALUES or depth > MAX_DEPTH:
            raise limit_error
        if isinstance(node, yaml.ScalarNode):
            return node.value
        if isinstance(node, yaml.SequenceNode):
            return [convert_node(item, depth + 1) for item in node.value]
        mapping: dict[str, Any] = {}
        for key, value in node.value:
            location = f"{source}, line {key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{location}: a key must be plain text.")
            if key.value in mapping:
                raise InputError(f"{location}: the key {key.value!r} is repeated. Keep one of the two.")
            mapping[key.value] = convert_node(value, depth + 1)
        return mapping

    try:
        root = yaml.compose(text, yaml.BaseLoader)
    except RecursionError:
        raise limit_error from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        if "escape" in str(error.problem):
            hint = " Put Windows paths in single quotes."
        raise InputError(f"{source}{line}: not valid YAML ({error.problem}).{hint}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise InputError(f"{source}: not valid YAML ({summarize_error(error)}).") from None
    return convert_node(root, 0) if root else None
