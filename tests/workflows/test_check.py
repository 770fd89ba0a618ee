import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import retina
from retina import InputError
from retina.data.annotations.discovery import read_dataset
from tests.data.annotations.export_writers import (
    CAT,
    write_coco,
    write_darknet,
)
from tests.helpers import build_coco, get_real_data, write_file, write_noise_image
from tests.split_helpers import BOX


def test_check_reports_every_file_and_protects_output(tmp_path):
    export = tmp_path / "export"
    exif = Image.Exif()
    for index, orientation in enumerate((1, 3, 6)):
        exif[0x0112] = orientation
        path = write_noise_image(export / f"{index}.jpg", seed=index)
        Image.open(path).copy().save(path, exif=exif)
    write_darknet(export, dict.fromkeys(["0.jpg", "1.jpg", "2.jpg"], [CAT]))
    write_coco(export, {"0.jpg": [CAT]})
    write_file(export / "notes.txt", "rain")
    report_path = write_file(tmp_path / "out/check.json", "the user's file")
    with pytest.raises(InputError, match="--overwrite"):
        retina.check(export, out=tmp_path / "out")

    retina.check(export, "input.size=128", out=tmp_path / "out", overwrite=True)
    report = json.loads(report_path.read_text())
    statuses = {Path(record["path"]).name: record["status"] for record in report["files"]}
    assert statuses == {path.name: "used" for path in export.iterdir()} | {"0.txt": "duplicate", "notes.txt": "skipped"}
    assert "Files: 7 used, 1 duplicate, 1 skipped." in report["notes"]
    assert any(note.startswith("2 images have an EXIF rotation") for note in report["notes"])


def test_check_notes_dropped_tiff_band(tmp_path):
    tifffile.imwrite(
        tmp_path / "a.tif", np.ones((48, 64, 4), np.uint8), photometric="rgb", extrasamples=["unspecified"]
    )
    result = retina.check(write_coco(tmp_path, {"a.tif": [CAT]}), "input.size=128")
    assert any("band is dropped" in note for note in result.notes)


def test_predictions_are_joined_to_source_images(tmp_path, trained, shapes):
    photos = shutil.copytree(shapes / "val", tmp_path / "photos")
    source_paths = sorted(photos.iterdir())[:2]
    output_directory = tmp_path / "out"
    retina.predict(trained.model, *source_paths, out=output_directory, csv=True, yolo=True, threshold=0.05)
    assert len(list(output_directory.glob("pictures/*"))) == 2
    box_counts = set()
    for name in ("", "predictions.json", "predictions.csv", "labels"):
        dataset = read_dataset(output_directory / name)
        assert dataset.paths.tolist() == list(map(str, source_paths)), name
        box_counts.add(len(dataset.boxes))
    assert len(box_counts) == 1 and min(box_counts) > 0


def test_check_reports_each_problem_with_its_file(tmp_path):
    for seed, name in enumerate(["ok", "boxes", "leak", "truncated", "resized"]):
        write_noise_image(tmp_path / f"{name}.jpg", (480, 640) if name == "resized" else (48, 64), seed)
    write_file(tmp_path / "truncated.jpg", (tmp_path / "truncated.jpg").read_bytes()[:-200])
    shutil.copy(tmp_path / "ok.jpg", tmp_path / "copy.jpg")
    file_names = [f"{name}.jpg" for name in ("ok", "boxes", "leak", "truncated", "resized", "copy", "missing")]
    boxes = [(1, 1, BOX), (1, 1, BOX), (2, 2, (5, 5, 0, 9)), (2, 2, (5, 5, 0.5, 0.5)), (3, 3, BOX)]
    categories = [(1, "cat"), (2, "Cats"), (3, "<script>$x^$")]
    write_file(tmp_path / "train.json", build_coco(boxes, file_names, categories))
    write_file(tmp_path / "val.json", build_coco([(1, 3, BOX)], ["leak.jpg"], categories))
    retina.check(tmp_path, "input.size=128", out=tmp_path / "out")
    report = json.loads((tmp_path / "out/check.json").read_text())
    assert (report["images"], report["boxes"], report["classes"]) == (7, 4, {"cat": 2, "Cats": 1, "<script>$x^$": 1})
    assert {problem["kind"]: problem["file"].rpartition("/")[2] for problem in report["problems"]} == {
        "missing_image": "missing.jpg",
        "broken_image": "truncated.jpg",
        "size_mismatch": "resized.jpg",
        "duplicate_image": "copy.jpg",
        "train_val_overlap": "leak.jpg",
        "empty_box": "boxes.jpg",
        "tiny_box": "boxes.jpg",
        "unmatched_boxes": "train.json",
        "duplicate_box": "ok.jpg",
        "similar_classes": "train.json",
    }
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        ".retina",
        "check.json",
        "class_counts.png",
        "box_sizes.png",
        "augmented.jpg",
    }


def test_check_accepts_clean_annotations(shapes):
    result = retina.check(shapes)
    assert (result.images, result.problems) == (19, [])


def test_check_counts_export_with_two_formats_once():
    result = retina.check(get_real_data("bccd"))
    assert result.images == 292
    assert sum(problem.kind == "empty_box" for problem in result.problems) == 2
