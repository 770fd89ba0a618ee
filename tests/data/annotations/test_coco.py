import numpy as np
import pytest

from retina import InputError
from retina.data.annotations.coco_writer import write_coco as write_dataset
from retina.data.annotations.dataset import FederatedClasses, concatenate_datasets
from retina.data.annotations.discovery import read_dataset, read_splits
from retina.runtime.output_writer import open_output_file
from tests.data.annotations.export_writers import CAT, DOG, build_coco_document, write_images
from tests.helpers import build_coco, write_file


def read_document(directory, document):
    return read_dataset(write_file(directory / "a.json", document))


def test_unused_parent_category_is_not_class(tmp_path):
    document = build_coco([(1, 1, (1, 1, 9, 9))], categories=[(0, "creatures"), (1, "fish"), (2, "ray"), (3, "person")])
    for category, parent in zip(document["categories"], ["none", "creatures", "creatures", "person"], strict=True):
        category["supercategory"] = parent
    dataset = read_document(tmp_path, document)
    assert dataset.ids_by_name == {"fish": 1, "ray": 2, "person": 3}
    assert dataset.declared_class_names == ("creatures", "fish", "ray", "person")
    document["annotations"][0]["category_id"] = 0
    assert read_document(tmp_path, document).count_boxes_by_class().tolist() == [1, 0, 0, 0]


def test_category_with_boxes_gives_id_among_namesakes(tmp_path):
    document = build_coco([(1, 1, (1, 1, 9, 9))], categories=[(0, "fish"), (1, "fish"), (2, "ray")])
    assert read_document(tmp_path, document).ids_by_name == {"fish": 1, "ray": 2}


def test_error_names_annotation_in_long_file_with_mixed_id_types(tmp_path):
    document = build_coco([("1" if index % 2 else 1.0, 2, (1, 1, 9, 1 + index % 7)) for index in range(5000)])
    assert read_document(tmp_path, document).boxes[:, 3].tolist() == [1 + index % 7 for index in range(5000)]
    document["annotations"][4500]["bbox"][0] = "left"
    with pytest.raises(InputError, match=r"annotations\[4500\].bbox"):
        read_document(tmp_path, document)


@pytest.mark.parametrize(
    ("fields", "is_crowd"),
    [
        ({"ignore": 1, "iscrowd": 0}, True),
        ({"iscrowd": 1, "segmentation": {"counts": [3072]}}, True),
        ({"iscrowd": 1, "segmentation": {"counts": [3072]}, "attributes": {"occluded": False}}, False),
        ({"iscrowd": 1, "segmentation": [], "attributes": {"occluded": False}}, True),
    ],
)
def test_ignored_regions_but_not_cvat_masks_are_crowds(tmp_path, fields, is_crowd):
    document = build_coco_document({"a.jpg": [CAT, DOG]})
    document["annotations"][1] |= fields
    assert read_document(tmp_path, document).is_crowd.tolist() == [False, is_crowd]


def test_cvat_rotation_attribute_is_applied(tmp_path):
    dataset = read_document(tmp_path, build_coco_document({"a.jpg": [CAT]}, attributes={"rotation": 90.0}))
    assert dataset.get_boxes_xyxy().round(6).tolist() == [[4, 16, 28, 32]]


def test_non_finite_box_is_dropped_and_named(tmp_path):
    boxes = [(1, 1, (1, 1, 9, 9)), (2, 1, (np.inf, np.inf, -np.inf, np.nan))]
    dataset = read_document(tmp_path, build_coco(boxes, ["NaN.jpg", "b.jpg"]))
    assert (dataset.file_names.tolist(), dataset.boxes.tolist()) == (["NaN.jpg", "b.jpg"], [[1, 1, 9, 9]])
    assert [problem[:2] for problem in dataset.problems] == [("b.jpg", "invalid_box")]


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (build_coco([(1, 1, (30 + index, 20, 60, 45)) for index in range(5)]), "corners"),
        (build_coco([(1, 1, (0.1, 0.2, 0.3, 0.3))]), "normalized"),
        (build_coco_document({"a.jpg": [CAT]}, iscrowd=1), "every box is a crowd"),
        (build_coco([]) | {"images": [{"id": 1}, {"id": 1}]}, "image id 1 is repeated"),
        (build_coco([(1, 1, (1, 1, 9, 9)), (2, 1, (20, 20, 9, 9))], ["a.jpg", "a.jpg"]), "a.jpg is listed twice"),
        (build_coco([(1, 5, (1, 1, 9, 9))]), "category_id 5"),
        ('{"images": [],\n "annotations": [}', "line 2"),
        ([{"data": {}}], "not in the COCO format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusal_names_cause(tmp_path, document, message):
    with pytest.raises(InputError, match=message):
        read_document(tmp_path, document)


@pytest.fixture
def lvis_dataset(tmp_path):
    document = build_coco_document({"a.jpg": [CAT], "b.jpg": [DOG], "c.jpg": [CAT]})
    document["images"][0] |= {"neg_category_ids": [1, 3], "not_exhaustive_category_ids": []}
    document["images"][1] |= {"neg_category_ids": [3], "not_exhaustive_category_ids": [1]}
    return read_document(tmp_path, document)


def test_lvis_class_lists_follow_images_and_classes(lvis_dataset):
    first = FederatedClasses({"dog", "no"}, set())
    second = FederatedClasses({"no"}, {"dog"})
    assert lvis_dataset.federated_classes.tolist() == [first, second, None]
    joined = concatenate_datasets([lvis_dataset.select_images(np.array([False, True, True])), lvis_dataset])
    assert joined.federated_classes.tolist() == [second, None, first, second, None]
    # Nobody checked image b for cats, or any image for the class 010.
    renames = {"cat": "pet", "dog": "pet", "no": "other", "010": "other"}
    merged = lvis_dataset.remap_classes({"pet": 1, "other": 2}, renames)
    assert merged.federated_classes.tolist() == [(set(), set()), (set(), {"pet"}), None]


def test_write_coco_round_trips_splits_and_lvis_lists(tmp_path, lvis_dataset):
    write_images(tmp_path, "a.jpg", "b.jpg", "c.jpg")
    dataset = read_dataset(lvis_dataset.source)
    splits = {name: dataset.select_images(np.arange(3) == index) for index, name in enumerate(["val", "train", ""])}
    with open_output_file(tmp_path / "out/all.json", "merge") as writer:
        write_dataset(splits, writer, "all.json")
    reread_splits = read_splits(tmp_path / "out/all.json")
    assert reread_splits.keys() == splits.keys()
    for name, reread in reread_splits.items():
        for column in ("paths", "image_ids", "image_sizes", "boxes", "labels", "areas", "federated_classes"):
            assert getattr(reread, column).tolist() == getattr(splits[name], column).tolist()
