import pytest

from retina import InputError
from retina.data.annotations.discovery import read_dataset, read_splits
from tests.data.annotations.export_writers import CAT, list_boxes, write_images, write_voc
from tests.helpers import write_file


def test_split_lists_stale_names_parts_and_difficult_objects(tmp_path):
    box = "<bndbox><xmin>1</xmin><ymin>2</ymin><xmax>11</xmax><ymax>22</ymax></bndbox>"
    objects = f"<object><name>man</name><part><name>hand</name>{box}</part>{box}</object>"
    objects += f"<object><name>man</name><difficult>1</difficult>{box}</object>"
    for stem, split in (("a", "train"), ("b", "val")):
        write_images(tmp_path, f"JPEGImages/{stem}.jpg")
        write_file(
            tmp_path / f"Annotations/{stem}.xml", f"<annotation><filename>a.jpg</filename>{objects}</annotation>"
        )
        write_file(tmp_path / f"ImageSets/Main/{split}.txt", stem)
    val = read_splits(tmp_path)["val"]
    assert val.file_names.tolist() == ["JPEGImages/b.jpg"]
    assert (val.class_names, val.is_crowd.tolist()) == (("man",), [False, True])


def test_cvat_rotation_attribute_is_applied(tmp_path):
    attributes = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
    dataset = read_dataset(write_voc(tmp_path, {"a.jpg": [CAT]}, attributes))
    assert dataset.get_boxes_xyxy().round(6).tolist() == [[4, 16, 28, 32]]


def test_labelme_xml_omits_deleted_objects(tmp_path):
    polygon = "<polygon><pt><x>2</x><y>9</y></pt><pt><x>8</x><y>3</y></pt><pt><x>5</x><y>4</y></pt></polygon>"
    objects = f"<object><name>door</name><deleted>0</deleted>{polygon}</object>"
    objects += f"<object><name>dor</name><deleted>1</deleted>{polygon}</object>"
    write_images(tmp_path, "Images/street/a.jpg")
    write_file(tmp_path / "Annotations/street/a.xml", f"<annotation>{objects}</annotation>")
    dataset = read_dataset(tmp_path)
    assert (dataset.class_names, list_boxes(dataset)) == (("door",), [("a.jpg", "door", 2, 3, 8, 9)])


def test_doctype_is_refused(tmp_path):
    with pytest.raises(InputError, match="DOCTYPE"):
        read_dataset(write_file(tmp_path / "a.xml", '<!DOCTYPE a [<!ENTITY b "c">]><annotation>&b;</annotation>'))
