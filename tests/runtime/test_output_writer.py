import errno
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from retina import InputError, RunError
from retina.runtime.manifest import read_output_roles
from retina.runtime.output_writer import open_output_directory, open_output_file
from tests.helpers import write_file

OUTPUT_NAMES = ["a.json", "b.json", "pictures"]
FILE_NAMES = ["a.json", "b.json", "pictures/c.jpg", "pictures/d/e.jpg"]


def run_command(directory, names, content=b"output", command="predict", **options):
    with open_output_directory(directory, command, OUTPUT_NAMES, **options) as writer:
        for name in names:
            writer.write_bytes(name, content)


def read_visible_files(directory):
    paths = [path for path in directory.rglob("*") if path.is_file() and ".retina" not in path.parts]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


@given(st.lists(st.tuples(st.sampled_from(["run", "edit"]), st.sets(st.sampled_from(FILE_NAMES))), max_size=6))
def test_writer_never_changes_a_file_of_the_user(tmp_path_factory, actions):
    directory = tmp_path_factory.mktemp("output")
    expected = {}
    for index, (action, names) in enumerate(actions):
        content = f"{action} {index}".encode()
        if action == "edit":
            expected |= {name: write_file(directory / name, content).read_bytes() for name in names}
        elif any(content.startswith(b"edit") for content in expected.values()):
            with pytest.raises(InputError, match="--overwrite"):
                run_command(directory, names, content)
        else:
            run_command(directory, names, content)
            expected = dict.fromkeys(names, content)
        assert read_visible_files(directory) == expected


def test_overwrite_replaces_only_the_files_that_are_written(tmp_path):
    run_command(tmp_path, FILE_NAMES)
    for name in ("a.json", "b.json", "pictures/mine.jpg"):
        write_file(tmp_path / name, "edited")
    run_command(tmp_path, ["a.json"], b"new", overwrite=True)
    assert read_visible_files(tmp_path) == {"a.json": b"new", "b.json": b"edited", "pictures/mine.jpg": b"edited"}


def test_output_of_another_command_is_not_replaced(tmp_path):
    run_command(tmp_path, ["a.json"], command="train")
    with pytest.raises(InputError, match=r"a.json \(not written by this command\)"):
        run_command(tmp_path, ["a.json"], command="eval")


def test_resume_and_input_paths_keep_earlier_outputs(tmp_path):
    run_command(tmp_path, ["a.json"])
    run_command(tmp_path, ["b.json"], resume=True)
    assert set(read_visible_files(tmp_path)) == {"a.json", "b.json"}
    run_command(tmp_path, [], input_paths=[tmp_path / "b.json"])
    assert set(read_visible_files(tmp_path)) == {"b.json"}


def test_second_command_is_refused_while_the_first_holds_the_lock(tmp_path, monkeypatch):
    monkeypatch.setattr("retina.runtime.output_writer._LOCK_TIMEOUT_SECONDS", 0)
    with open_output_directory(tmp_path, "eval", ["c.json"]), pytest.raises(InputError, match="another command"):
        run_command(tmp_path, ["a.json"])


def test_file_outputs_share_their_directory(tmp_path):
    with open_output_file(tmp_path / "a.onnx", "export") as first, open_output_file(tmp_path / "b.onnx", "export"):
        first.write_bytes("a.onnx", b"a")
    with open_output_file(tmp_path / "b.onnx", "export") as second:
        second.write_bytes("b.onnx", b"b")
    assert read_visible_files(tmp_path) == {"a.onnx": b"a", "b.onnx": b"b"}


def test_failed_write_keeps_the_earlier_file_replaceable(tmp_path, monkeypatch):
    def fail_to_sync(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run_command(tmp_path, ["a.json"], b"old")
    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
        patch.setattr(os, "fsync", fail_to_sync)
        run_command(tmp_path, ["a.json"], b"new")
    assert read_visible_files(tmp_path) == {"a.json": b"old"}
    run_command(tmp_path, ["a.json"], b"new")
    assert read_visible_files(tmp_path) == {"a.json": b"new"}


def test_read_only_directory_is_an_input_error(tmp_path, monkeypatch):
    def refuse_directory(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(os, "mkdir", refuse_directory)  # permission bits would not stop root
    with pytest.raises(InputError, match="Read-only file system"):
        run_command(tmp_path, ["a.json"])


@pytest.mark.parametrize("name", ["c.json", "pictures/../../c.jpg"])
def test_undeclared_name_is_rejected(tmp_path, name):
    with pytest.raises(ValueError, match="not among the declared outputs"):
        run_command(tmp_path / "out", [name])


def test_manifest_records_the_role_of_a_file_with_a_long_name(tmp_path):
    name = f"pictures/{'é' * 125}.jpg"
    with open_output_directory(tmp_path, "predict", OUTPUT_NAMES) as writer:
        writer.write_bytes(name, b"image", "visualization")
    assert read_output_roles(tmp_path) == {name: "visualization"}
