import shutil

import pytest

from retina.data.annotations.discovery import read_splits
from retina.data.annotations.duplicates import check_duplicates
from tests.split_helpers import add_noise, write_split_export


def check_frames(directory, frames):
    """Checks an export of 20 training and 10 validation images, in which `frames` all show the first scene."""
    write_split_export(directory, train=range(20), val=range(20, 30))
    for frame in frames:
        add_noise(shutil.copy(directory / "scene0.jpg", directory / f"scene{frame}.jpg"), frame)
    return check_duplicates(read_splits(directory))


def test_fixed_camera_is_one_note(tmp_path):
    report = check_frames(tmp_path, range(1, 29))
    assert report.problems == []
    assert [note.startswith("29 of 30 images show nearly the same scene") for note in report.notes] == [True]


@pytest.mark.parametrize(("frames", "expected_files"), [([1, 20, 21], [20, 21]), (range(20, 30), [20])])
def test_near_duplicates_across_splits_are_problems(tmp_path, frames, expected_files):
    report = check_frames(tmp_path, frames)
    assert [problem.file for problem in report.problems] == [f"scene{scene}.jpg" for scene in expected_files]
    assert {problem.kind for problem in report.problems} == {"near_duplicate_across_splits"}
    assert report.notes == []
