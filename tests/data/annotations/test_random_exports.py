from pathlib import Path

import numpy as np
import pytest

from retina import InputError
from retina.data.annotations.discovery import read_splits
from tests.data.annotations.export_writers import CAT, CLASS_NAMES, FORMAT_WRITERS, write_images
from tests.helpers import write_file

STEMS = [
    "0",
    "1",
    "frame_000001",
    "license_plate",
    "README",
    "a #1",
    "사진",
    "v1.2",
    "Test 3",
    "val_7",
    "x,y",
    "IMG_0001",
]
SPLIT_DIRECTORIES = {"train": "train", "val": "valid", "test": "test", "": "site"}
LAYOUTS = [("", ""), ("images", "labels"), ("JPEGImages", "Annotations"), ("photos", "")]
UNRELATED_FILES = {"notes.md": "# Batch", "info.json": {"owner": "lab"}, ".DS_Store": "", "log.txt": "day 2: rain"}


def generate_boxes(rng):
    corners = rng.integers([0, 0, 88, 88], [80, 80, 256, 192], (rng.integers(1, 4), 4)) / 4
    return [(CLASS_NAMES[rng.integers(len(CLASS_NAMES))], *box) for box in corners.tolist()]


def write_random_batch(directory, rng):
    """Returns the expected boxes by image path, and whether the batch has a conflict."""
    image_directory, annotation_directory = (directory / name for name in LAYOUTS[rng.integers(len(LAYOUTS))])
    names = [f"{stem}{rng.choice(['.jpg', '.JPG', '.png'])}" for stem in rng.choice(STEMS, 3, replace=False)]
    boxes_by_image = {name: generate_boxes(rng) for name in names}
    if rng.random() < 0.5:
        boxes_by_image[names[-1]] = []
    write_images(image_directory, *names)
    first_format, second_format = rng.choice(list(FORMAT_WRITERS), 2, replace=False)
    FORMAT_WRITERS[first_format](annotation_directory, boxes_by_image)
    second_copy = rng.choice(["none", "duplicate", "conflict"], p=[0.5, 0.42, 0.08])
    if second_copy != "none":
        changes = {names[0]: [*boxes_by_image[names[0]], CAT]} if second_copy == "conflict" else {}
        FORMAT_WRITERS[second_format](annotation_directory, boxes_by_image | changes)
    name = rng.choice(list(UNRELATED_FILES))
    write_file(directory / name, UNRELATED_FILES[name])
    return {
        str(image_directory / name): sorted(boxes) for name, boxes in boxes_by_image.items()
    }, second_copy == "conflict"


def get_boxes_by_path(dataset):
    boxes_by_path = {path: [] for path in dataset.paths.tolist()}
    assert len(boxes_by_path) == len(dataset)
    for index, label, box in zip(dataset.image_indices, dataset.labels, dataset.get_boxes_xyxy(), strict=True):
        boxes_by_path[dataset.paths[index]].append((dataset.class_names[label], *box.round(3).tolist()))
    return {path: sorted(boxes) for path, boxes in boxes_by_path.items()}


@pytest.mark.parametrize("seed", range(60))
def test_read_returns_written_boxes_and_accounts_for_every_file(tmp_path, seed):
    """The read is refused if and only if two files conflict."""
    rng = np.random.default_rng(seed)
    expected = {}
    conflict_count = 0
    for batch_index in range(rng.integers(1, 5)):
        split = str(rng.choice(list(SPLIT_DIRECTORIES)))
        parts = [SPLIT_DIRECTORIES[split], f"batch{batch_index}"]
        boxes_by_path, has_conflict = write_random_batch(tmp_path.joinpath(*rng.permutation(parts)), rng)
        expected.setdefault(split, {}).update(boxes_by_path)
        conflict_count += has_conflict
    if conflict_count:
        with pytest.raises(InputError, match="differently"):
            read_splits(tmp_path)
        return

    splits = read_splits(tmp_path)
    assert {split: get_boxes_by_path(dataset) for split, dataset in splits.items()} == expected
    records = next(iter(splits.values())).file_records
    assert [record.path for record in records] == sorted(str(path) for path in tmp_path.rglob("*") if path.is_file())
    skipped_names = {Path(record.path).name for record in records if record.status == "skipped"}
    assert skipped_names and skipped_names <= UNRELATED_FILES.keys()
