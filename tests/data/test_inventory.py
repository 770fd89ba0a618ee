import os
from pathlib import Path

import pytest

from retina import InputError
from retina.data.annotations.discovery import read_dataset
from retina.data.inventory import MAX_DIRECTORY_DEPTH, scan_directory
from retina.runtime.output_writer import open_output_directory
from tests.data.annotations.export_writers import CAT, write_images, write_voc
from tests.helpers import write_file


def get_relative_paths(paths, directory):
    return [Path(path).relative_to(directory).as_posix() for path in paths]


def test_scan_lists_files_in_order_and_records_system_files(tmp_path):
    for name in ("b.jpg", "a/2.jpg", "a/1.jpg", "._b.jpg", ".git/config", "__MACOSX/b.jpg", "a/Thumbs.db"):
        write_file(tmp_path / name, "")
    inventory = scan_directory(tmp_path)
    assert get_relative_paths(inventory.files, tmp_path) == ["b.jpg", "a/1.jpg", "a/2.jpg"]
    assert set(get_relative_paths(inventory.skipped, tmp_path)) == {"._b.jpg", ".git", "__MACOSX", "a/Thumbs.db"}


def test_scan_follows_links_but_not_loops(tmp_path):
    write_images(tmp_path, "export/a.jpg", "pool/b.jpg")
    for name, target in (("linked", "pool"), ("loop", "export"), ("parent", "")):
        (tmp_path / "export" / name).symlink_to(tmp_path / target)
    inventory = scan_directory(tmp_path / "export")
    assert get_relative_paths(inventory.files, inventory.root) == ["a.jpg", "linked/b.jpg"]
    assert get_relative_paths(inventory.skipped, inventory.root) == ["loop", "parent"]


def test_unreadable_deep_and_unmounted_directories_are_errors(tmp_path, monkeypatch):
    write_voc(tmp_path, {"a.jpg": [CAT]})
    (tmp_path / "locked").mkdir()
    (tmp_path / "unmounted").symlink_to(tmp_path / "absent")
    tmp_path.joinpath(*"d" * (MAX_DIRECTORY_DEPTH + 1)).mkdir(parents=True)
    scandir = os.scandir

    def deny_locked(path):  # file modes do not restrict the superuser
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", deny_locked)
    with pytest.raises(InputError, match=r"(?s)unmounted: a broken.*d/d: nested deeper.*locked: Permission denied"):
        read_dataset(tmp_path)


def test_scan_marks_outputs_from_above_and_from_below(tmp_path):
    with open_output_directory(tmp_path / "out", "predict", ["pictures", "train.json"]) as writer:
        writer.write_bytes("pictures/day/a.jpg", b"", "visualization")
        writer.write_bytes("train.json", b"", "dataset")
    write_file(tmp_path / "out/pictures/day/user.jpg", "")
    input_files = scan_directory(tmp_path).list_input_files()
    assert get_relative_paths(input_files, tmp_path / "out") == ["train.json", "pictures/day/user.jpg"]
    inventory = scan_directory(tmp_path / "out/pictures/day")
    assert inventory.roles == {str(inventory.root / "a.jpg"): "visualization"}


def test_scan_marks_outputs_without_manifest(tmp_path):
    for name in ("old/predictions.json", "old/predictions.csv", "old/pictures/day/a.jpg", "pictures/a.jpg"):
        write_file(tmp_path / name, "")
    assert get_relative_paths(scan_directory(tmp_path).list_input_files(), tmp_path) == ["pictures/a.jpg"]
