"""Typed JSON decoding, within limits on size and nesting depth."""

import json
import mmap
import re
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from retina.runtime.errors import InputError
from retina.runtime.files import MIB, decode_text, map_bytes

MAX_JSON_BYTES = 8192 * MIB
MAX_JSON_DEPTH = 256

_CHUNK_BYTES = MIB
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'[]{}"'))
_STRING_OR_NON_FINITE = re.compile(rb'("(?:[^"\\]|\\.)*+")|-?Infinity|NaN')


class JsonSchemaError(InputError):
    """The file is valid JSON, but not of the requested type."""


def read_json(path: Path, schema: Any) -> Any:
    """Decodes the file as the msgspec type `schema`. The NaN and Infinity that Python writes are read as NaN."""
    data = map_bytes(path, MAX_JSON_BYTES)
    if json.detect_encoding(data[:4]) != "utf-8":
        data = decode_text(data[:], path).encode()
    _check_depth(data, path)
    return _decode(data, schema, path)


def _decode(data: bytes | mmap.mmap, schema: Any, path: Path) -> Any:
    try:
        return msgspec.json.decode(data, type=schema, strict=False)
    except msgspec.ValidationError as error:
        raise JsonSchemaError(f"{path}: unexpected content ({error}). Correct it, or export it again.") from error
    except UnicodeError:
        raise InputError(f"{path}: the text is not in the UTF-8 encoding. Save it as UTF-8.") from None
    except msgspec.DecodeError as error:
        offset_match = re.search(r"byte (\d+)", str(error))
        offset = int(offset_match[1]) if offset_match else len(data)
        if re.search(rb"NaN|Infinity", data[max(offset - 1, 0) : offset + 9]):
            quoted = _STRING_OR_NON_FINITE.sub(lambda match: match[1] or b'"nan"', data)
            if len(quoted) != len(data) or quoted != data[:]:
                return _decode(quoted, schema, path)
        line = data[:offset].count(b"\n") + 1
        raise InputError(f"{path}, line {line}: not valid JSON ({error}). Correct it, or export it again.") from None


def _check_depth(data: bytes | mmap.mmap, path: Path) -> None:
    """Counts the brackets outside strings. The decoder's only limit is the C stack, which differs by platform."""
    depth = 0
    pending = b""  # an open quote and an unfinished escape, carried over from the previous chunk
    for start in range(0, len(data), _CHUNK_BYTES):
        chunk = pending + data[start : start + _CHUNK_BYTES]
        if b"\\" in chunk:
            chunk = chunk.replace(b"\\\\", b"").replace(b'\\"', b"")
        tokens = np.frombuffer(chunk.translate(None, _NON_STRUCTURAL_BYTES), np.uint8)
        is_quote = tokens == ord('"')
        is_in_string = np.logical_xor.accumulate(is_quote)
        brackets = tokens[~(is_in_string | is_quote)]
        depths = depth + np.cumsum(np.where((brackets == ord("[")) | (brackets == ord("{")), 1, -1))
        if depths.max(initial=0) > MAX_JSON_DEPTH:
            raise InputError(f"{path}: nested deeper than the limit of {MAX_JSON_DEPTH} levels.")
        depth = depths[-1] if len(depths) else depth
        pending = b'"' if is_in_string[-1:].any() else b""
        if chunk.endswith(b"\\"):
            pending += b"\\"
