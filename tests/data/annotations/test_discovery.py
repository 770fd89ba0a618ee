import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from retina import InputError
from retina.config import load_config
from retina.data.annotations.dataset import format_dataset_summary
from retina.data.annotations.discovery import read_dataset, read_splits
from tests.data.annotations.export_writers import (
    CAT,
    DOG,
    FORMAT_WRITERS,
    build_coco_document,
    get_statuses,
    list_boxes,
    write_coco,
    write_cvat,
    write_darknet,
    write_data_config,
    write_header_csv,
    write_images,
    write_keras_csv,
    write_labelme,
    write_voc,
    write_yolo_labels,
)
from tests.helpers import get_real_data, write_file

BOXES_BY_IMAGE = {
    "a #1.jpg": [("cat", 2.5, 3, 20, 30), ("no", 30, 8, 50, 20)],
    "사진.PNG": [("고양이 แมว", 10, 5, 60.25, 40), ("010", 1, 1, 9, 9)],
    "empty.jpg": [],
}
EXPECTED_BOXES = sorted((name, *box) for name, boxes in BOXES_BY_IMAGE.items() for box in boxes)


def write_all_formats(directory):
    """Returns the path to read for each format. All formats share the images in images/."""
    write_images(directory / "images", *BOXES_BY_IMAGE)
    with_directory = {f"images/{name}": boxes for name, boxes in BOXES_BY_IMAGE.items()}
    return {
        "coco": write_coco(directory, BOXES_BY_IMAGE),
        "voc": write_voc(directory / "Annotations", BOXES_BY_IMAGE),
        "labelme": write_labelme(directory / "ann", BOXES_BY_IMAGE),
        "darknet": write_darknet(directory / "labels", BOXES_BY_IMAGE),
        "yaml": write_data_config(directory / "data.yaml", "train: images"),
        "cvat": write_cvat(directory, BOXES_BY_IMAGE),
        "keras": write_keras_csv(directory, with_directory),
        "header": write_header_csv(directory, with_directory),
    }


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\r"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_all_formats_give_same_dataset_in_any_encoding(tmp_path, encoding, newline):
    paths = write_all_formats(tmp_path)
    for file in tmp_path.rglob("*.*"):
        if file.parent.name != "images":
            text = (file.read_text("utf-8") + "\n\n").replace("\n", newline).replace("images/", "images\\")
            file.write_bytes(text.encode(encoding))
    for name, path in {**paths, "all": tmp_path}.items():
        dataset = read_dataset(path)
        assert (len(dataset), list_boxes(dataset)) == (3, EXPECTED_BOXES), name


def test_same_annotations_in_other_formats_are_duplicates(tmp_path):
    write_all_formats(tmp_path)
    write_file(tmp_path / "README.txt", "Photographed on 1 2 3 4 May.")
    dataset = read_dataset(tmp_path)
    statuses = get_statuses(dataset, tmp_path)
    assert statuses.keys() == {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.*")}
    expected = {
        "labels/empty.txt": "used",
        "coco.json": "duplicate",
        "ann/사진.json": "duplicate",
        "README.txt": "skipped",
    }
    assert {name: statuses[name] for name in expected} == expected
    assert (
        format_dataset_summary(dataset) == "3 images, 1 background image, 4 boxes, 0 ignored regions, 2 skipped files"
    )


def test_duplicate_may_differ_by_what_conversion_loses(tmp_path):
    write_images(tmp_path, "a.jpg", "unlisted.jpg")
    document = build_coco_document({"a.jpg": [CAT, ("dog", 40, 6, 70, 30), DOG]})
    document["annotations"][2]["iscrowd"] = 1
    write_file(tmp_path / "coco.json", document)
    write_yolo_labels(tmp_path, {"a.jpg": [("dog", 40.4, 6, 64, 30), ("cat", 9, 13, 24, 36)]})
    dataset = read_dataset(tmp_path)
    assert (len(dataset), len(dataset.boxes), get_statuses(dataset, tmp_path)["a.txt"]) == (1, 3, "duplicate")


@pytest.mark.parametrize("changed_boxes", [[DOG], [("dog", *CAT[1:])], [("cat", 12, 12, 24, 36)], [CAT, CAT], []])
@pytest.mark.parametrize("format_name", ["coco", "voc", "darknet"])
def test_conflicting_annotations_are_refused_with_both_files(tmp_path, format_name, changed_boxes):
    write_images(tmp_path, "a.jpg", "b.jpg")
    write_coco(tmp_path, {"a.jpg": [CAT]}, "boxes.json")
    FORMAT_WRITERS[format_name](tmp_path, {"a.jpg": changed_boxes, "b.jpg": [CAT]})
    with pytest.raises(InputError, match=r"boxes\.json and .*(coco\.json|a\.xml|a\.txt) annotate .*a\.jpg differently"):
        read_dataset(tmp_path)


def test_conflicting_splits_of_two_formats_are_refused(tmp_path):
    write_images(tmp_path, "a.jpg")
    write_coco(tmp_path, {"a.jpg": [CAT]}, "train.json")
    write_header_csv(tmp_path, {"a.jpg": [CAT]}, "val.csv")
    with pytest.raises(InputError, match=r"train\.json and .*val\.csv .* different splits"):
        read_splits(tmp_path)


def test_different_images_are_combined_across_formats(tmp_path):
    for name, write_format in FORMAT_WRITERS.items():
        write_images(tmp_path / name, "a.jpg")
        write_format(tmp_path / name, {"a.jpg": [CAT]})
    dataset = read_dataset(tmp_path)
    assert {Path(path).parent.name for path in dataset.paths.tolist()} == FORMAT_WRITERS.keys()
    assert list_boxes(dataset) == [("a.jpg", *CAT)] * len(FORMAT_WRITERS)


@pytest.mark.parametrize("name", ["val.csv", "val.cvs", "val.json", "x/y/z/val.json", "val", "val.txt"])
def test_second_annotation_file_is_read_by_content(tmp_path, name):
    write_images(tmp_path, "a.jpg", "b.jpg")
    write_coco(tmp_path, {"a.jpg": [CAT]}, "instances_train.json")
    (write_header_csv if name.endswith((".csv", ".cvs")) else write_coco)(tmp_path, {"b.jpg": [DOG]}, name)
    splits = {split: list_boxes(dataset) for split, dataset in read_splits(tmp_path).items()}
    assert splits == {"train": [("a.jpg", *CAT)], "val": [("b.jpg", *DOG)]}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("val.json", {"images": [], "anotations": [{"bbox": [1, 1, 9, 9]}]}),
        ("val.json", {"images": [{"name": "b.jpg"}], "annotations": [{"bbox": [1, 1, 9, 9]}]}),
        ("val.json", '{"images": [{"id": 1'),
        ("val.json", ""),
        ("via.json", {"b.jpg": {"regions": [{"x": 1}]}}),
        ("val.jsonl", '{"file": "b.jpg", "boxes": [[1, 1, 9, 9]]}\n{"file": "c.jpg"}'),
        ("tuesday.csv", "filename,species,xmin,ymin,xmax,ymax\nb.jpg,cat,1,1,9,9"),
        ("boxes.txt", "b.jpg 1,1,9,9,0"),
        ("b.txt", "Car 0.0 0 -1.5 1 1 9 9"),
        ("b.xml", "<doc><item><bndbox><xmin>1</xmin></bndbox></item></doc>"),
        ("b.xml", "<annot"),
    ],
)
def test_unusable_annotation_file_is_refused_by_name(tmp_path, name, content):
    write_images(tmp_path, "a.jpg", "b.jpg")
    write_coco(tmp_path, {"a.jpg": [CAT]}, "train.json")
    write_file(tmp_path / name, content)
    with pytest.raises(InputError, match=re.escape(str(tmp_path / name))):
        read_splits(tmp_path)


def test_unrelated_files_are_skipped(tmp_path):
    write_images(tmp_path, "a.jpg")
    write_darknet(tmp_path, {"a.jpg": [CAT]})
    unrelated_files = {
        "notes.txt": "second batch, caf\xe9\n".encode("cp1252"),
        "notes.json": {"categories": [{"id": 0, "name": "cat"}]},
        "results.json": [{"image_id": 1, "category_id": 1, "bbox": [1, 1, 9, 9], "score": 0.5}],
        "results.csv": "epoch,box_loss,a,b,c,d\n1,2,3,4,5,6\n",
        "sizes.csv": "file,width,height\na.jpg,64,48\n",
        "settings.yaml": "a: !!python/tuple [1",
        "convert.py": 'row = {"bbox": [1, 2, 3, 4], "images": []}',
        "README.md": "# Format\nLike this:\nimage_path,xmin,ymin,xmax,ymax,label\nb.jpg,1,1,9,9,cat",
        "a.tif.aux.xml": "<PAMDataset/>",
        "a.txt.bak": "1 0.5 0.5 0.1 0.1",
        "run/last.safetensors": "",
        "run/split/val.json": build_coco_document({"../../a.jpg": [DOG]}),
    }
    for name, content in unrelated_files.items():
        write_file(tmp_path / name, content)
    dataset = read_dataset(tmp_path)
    assert list_boxes(dataset) == [("a.jpg", *CAT)]
    skipped_names = {name for name, status in get_statuses(dataset, tmp_path).items() if status == "skipped"}
    assert skipped_names == unrelated_files.keys()


@pytest.mark.parametrize(
    ("directory_names", "expected_counts"),
    [
        (["site_a", "field_test_march", "site_b"], {"": 3}),
        (["site_a", "train_station"], {"": 2}),
        (["site_a", "test"], {"test": 1, "": 1}),
        (["fish_train", "fish_test"], {"train": 1, "test": 1}),
        (["train/field_test", "train/lab", "val"], {"train": 2, "val": 1}),
    ],
)
def test_split_word_among_others_counts_only_beside_another_split(tmp_path, directory_names, expected_counts):
    for name in directory_names:
        write_images(tmp_path / name, "a.jpg")
        write_voc(tmp_path / name, {"a.jpg": [CAT]})
    assert {split: len(dataset) for split, dataset in read_splits(tmp_path).items()} == expected_counts


def test_file_with_scores_is_read_only_if_named(tmp_path):
    write_images(tmp_path, "a.jpg")
    scored_path = write_coco(tmp_path, {"a.jpg": [DOG]}, "detected.json", score=0.9)
    assert list_boxes(read_dataset(scored_path)) == [("a.jpg", *DOG)]
    with pytest.raises(InputError, match="detected.json: has scores"):
        read_dataset(tmp_path)
    write_voc(tmp_path, {"a.jpg": [CAT]})
    write_coco(tmp_path, {"a.jpg": [DOG]}, "predictions.json", score=0.9)
    write_file(tmp_path / "scored.csv", "file,xmin,ymin,xmax,ymax,class,score\na.jpg,1,1,9,9,dog,0.5")
    write_images(tmp_path, "runs/predict/a.jpg")
    write_yolo_labels(tmp_path / "runs/predict/labels", {"a.jpg": [DOG]}, row_suffix=" 0.9")
    assert list_boxes(read_dataset(tmp_path)) == [("a.jpg", *CAT)]


def generate_mutations(content, count, rng):
    """Copies of `content` with one to three of its tokens replaced."""
    replacements = b'null NaN 1e999 -1 0 [] {} "" \0 \xff , true ../ *a & \\ud800'.split() + [b"", b"\n", b"9" * 30]
    for _ in range(count):
        tokens = re.findall(rb"[\w.]+|\W", content)
        for index in rng.integers(len(tokens), size=rng.integers(1, 4)):
            candidates = replacements if rng.random() < 0.7 else tokens
            tokens[index] = candidates[rng.integers(len(candidates))]
        yield b"".join(tokens)


def test_mutated_file_is_refused_or_loses_no_box_silently(tmp_path):
    paths = write_all_formats(tmp_path)
    targets = [(path, path) for path in paths.values() if path.is_file()]
    targets += [
        (tmp_path / "labels/사진.txt", paths["yaml"]),
        (tmp_path / "Annotations/사진.xml", paths["voc"]),
        (tmp_path / "ann/사진.json", paths["labelme"]),
    ]
    rng = np.random.default_rng(0)
    outcome_counts = {"read": 0, "refused": 0}
    silent_losses = []
    for file, path in targets:
        original = file.read_bytes()
        for mutation in generate_mutations(original, 150, rng):
            file.write_bytes(mutation)
            try:
                dataset = read_dataset(path)
            except InputError as error:
                assert str(tmp_path) in str(error)
                outcome_counts["refused"] += 1
                continue
            outcome_counts["read"] += 1
            if len(dataset.boxes) < len(EXPECTED_BOXES) and not dataset.problems:
                silent_losses.append(mutation)
        file.write_bytes(original)
    assert not silent_losses and min(outcome_counts.values()) > 50


def test_mutated_config_is_loaded_or_refused(tmp_path):
    original = (
        b"extends: paper-r50\nout: a\ndata: {classes: {a: [b]}, group_by: x}\n"
        b"train:\n  lr: 1e-3\naugment:\n  scale: [1, 2]\n  transforms: [{name: Blur, p: 1}]\n"
    )
    loaded_count = 0
    for mutation in generate_mutations(original, 200, np.random.default_rng(0)):
        with suppress(InputError):
            load_config(write_file(tmp_path / "run.yaml", mutation))
            loaded_count += 1
    assert 5 < loaded_count < 195


@pytest.mark.parametrize(("name", "other_format"), [("bccd", "Annotations"), ("aquarium", "data.yaml")])
def test_real_datasets_agree_in_both_formats(name, other_format):
    directory = get_real_data(name)
    splits = read_splits(directory / other_format)
    assert splits.keys() == {"train", "val"}
    for split, dataset in splits.items():
        expected = read_dataset(directory / f"{split}.json")
        assert [row[:2] for row in list_boxes(dataset)] == [row[:2] for row in list_boxes(expected)]
        np.testing.assert_allclose(np.sort(dataset.boxes, axis=0), np.sort(expected.boxes, axis=0), atol=0.02)
    assert len(read_dataset(directory)) == sum(map(len, splits.values()))


@pytest.mark.parametrize(
    ("name", "image_count", "box_count", "class_count"),
    [
        ("cvat-xml", 100, 273, 20),
        ("cvat-yolo", 100, 16, 20),
        ("cvat-yolo/obj.data", 100, 16, 20),
        ("deepforest", 1, 61, 1),
        ("deepforest/OSBS_029.csv", 1, 61, 1),
        ("deepforest/blank_annotations.csv", 1, 0, 0),
        ("label-studio", 11, 11, 8),
        ("vott", 2, 3, 1),
    ],
)
def test_real_exports(name, image_count, box_count, class_count):
    dataset = read_dataset(get_real_data("exports") / name)
    assert (len(dataset), len(dataset.boxes), len(dataset.class_names)) == (image_count, box_count, class_count)
