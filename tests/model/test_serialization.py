import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from retina import InputError
from retina.model.serialization import encode_model, load_model
from tests.helpers import build_tiny_model, write_file


@pytest.fixture
def model_path(tmp_path):
    return write_file(tmp_path / "model.safetensors", encode_model(build_tiny_model()))


def write_with_metadata(path, changes):
    with safe_open(path, "pt") as file:
        save_file(load_file(path), path.with_stem("changed"), file.metadata() | changes)
    return path.with_stem("changed")


def test_model_file_round_trip(tmp_path):
    model = build_tiny_model(("고양이", "=1+1"))
    loaded_model = load_model(write_file(tmp_path / "model.safetensors", encode_model(model)))
    assert loaded_model.spec == model.spec
    torch.testing.assert_close(loaded_model.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_load_model_rejects_newer_format_version(model_path):
    with pytest.raises(InputError, match="version 99, from a newer retina"):
        load_model(write_with_metadata(model_path, {"format_version": "99"}))


@pytest.mark.parametrize("spec_json", ["", "[1]", '{"classes": 3}', "[" * 100_000], ids=lambda text: text[:16])
def test_load_model_rejects_damaged_metadata(model_path, spec_json):
    with pytest.raises(InputError, match="damaged metadata"):
        load_model(write_with_metadata(model_path, {"retina": spec_json, "format_version": "3"}))


def test_load_model_rejects_truncated_file(model_path):
    with pytest.raises(InputError, match="damaged"):
        load_model(write_file(model_path, model_path.read_bytes()[:-9000]))


def test_load_model_rejects_zeroed_last_percent(model_path):
    content = model_path.read_bytes()
    zeroed_size = len(content) // 100
    with pytest.raises(InputError, match="checksum"):
        load_model(write_file(model_path, content[:-zeroed_size] + bytes(zeroed_size)))
