import json
from typing import Any

import pytest

from retina import InputError
from retina.runtime import json_parsing
from retina.runtime.json_parsing import MAX_JSON_DEPTH, read_json
from tests.helpers import write_file


@pytest.mark.parametrize("chunk_bytes", [7, 64, 1 << 20])
def test_depth_limit_is_exact_and_ignores_strings(tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(json_parsing, "_CHUNK_BYTES", chunk_bytes)
    content = 0
    for level in range(MAX_JSON_DEPTH):
        content = ['\\"[{\\', content] if level % 2 else {']}"\n\\': content}
    assert read_json(write_file(tmp_path / "a.json", json.dumps(content)), Any) == content
    with pytest.raises(InputError, match=f"limit of {MAX_JSON_DEPTH} levels"):
        read_json(write_file(tmp_path / "a.json", json.dumps([content])), Any)
