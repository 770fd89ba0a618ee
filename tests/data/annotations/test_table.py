import re

import pytest

from retina import InputError
from retina.data.annotations.discovery import read_dataset
from tests.data.annotations.export_writers import DOG, list_boxes, write_header_csv, write_images, write_keras_csv
from tests.helpers import write_file

BOXES_BY_IMAGE = {"a.jpg": [("cat", 2.5, 3, 20, 30), DOG], "b.jpg": [], "c.jpg": [("010", 10, 5, 60.25, 40)]}
HEADER = "filename,class,xmin,ymin,xmax,ymax\n"
SPREADSHEET_CHANGES = {
    "decimal_commas": lambda text: re.sub(r"(\d)\.(\d)", r"\1,\2", text.replace(",", ";")),
    "tabs": lambda text: text.replace(",", "\t"),
    "titles": lambda text: "sep=,\nMy labels,,,,,\n,,,,,\n" + text + ",,,,,\nExported on Monday\n",
    "empty_columns": lambda text: "".join(f",{line},\n" for line in text.splitlines()),
    "quotes": lambda text: "".join('"' + line.replace(",", '", "') + '"\n' for line in text.splitlines()),
    "headings": lambda text: text.replace("image_path,xmin,ymin,xmax", "File Name,X Min (px),Y Min,X Max"),
    "units_row": lambda text: text.replace("\n", "\n,px,px,px,px,\n", 1),
    "totals_row": lambda text: text + "Total,44.5,14,140.25,100,\n",
    "repeated_header": lambda text: text.replace("c.jpg", "image_path,xmin,ymin,xmax,ymax,label\nc.jpg"),
}


@pytest.mark.parametrize("write_table", [write_keras_csv, write_header_csv])
@pytest.mark.parametrize("change", SPREADSHEET_CHANGES)
def test_table_as_spreadsheets_save_it(tmp_path, write_table, change):
    write_images(tmp_path, *BOXES_BY_IMAGE)
    path = write_table(tmp_path, BOXES_BY_IMAGE)
    dataset = read_dataset(write_file(path, SPREADSHEET_CHANGES[change](path.read_text())))
    assert dataset.file_names.tolist() == list(BOXES_BY_IMAGE)
    assert list_boxes(dataset) == [(name, *box) for name, boxes in BOXES_BY_IMAGE.items() for box in boxes]


def test_truncated_first_row_is_not_taken_for_a_title(tmp_path):
    with pytest.raises(InputError, match="line 2: the row has 3 cells"):
        read_dataset(write_file(tmp_path / "a.csv", "My labels\na.jpg,2,3\nb.jpg,2,3,12,23,cat\n"))


def test_width_column_belongs_to_image_only_beside_corners(tmp_path):
    text = "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,64,48,cat,2,3,12,23"
    with_corners = read_dataset(write_file(tmp_path / "a.csv", text))
    with_sizes = read_dataset(write_file(tmp_path / "b.csv", "image,label,x,y,width,height\na.jpg,cat,2,3,10,20"))
    assert with_corners.boxes.tolist() == with_sizes.boxes.tolist() == [[2, 3, 10, 20]]
    assert (with_corners.get_image_size(0), with_sizes.get_image_size(0)) == ((48, 64), (0, 0))


def test_names_without_suffix_class_named_total_and_multiline_note(tmp_path):
    write_images(tmp_path, "receipt.jpg", "blank.jpg")
    text = 'class,image_id,xmin,ymin,xmax,ymax,note\ntotal,receipt,1,2,9,9,"torn,\nfaded"\n,blank,,,,,\n'
    dataset = read_dataset(write_file(tmp_path / "a.csv", text))
    assert (len(dataset), list_boxes(dataset)) == (2, [("receipt.jpg", "total", 1, 2, 9, 9)])


def test_formula_guard_is_removed(tmp_path):
    text = HEADER + "'-a.jpg,'=1+1,1,1,9,9\n'b.jpg,''+x,1,1,9,9\n"
    dataset = read_dataset(write_file(tmp_path / "a.csv", text))
    assert (dataset.file_names.tolist(), dataset.class_names) == (["-a.jpg", "'b.jpg"], ("'+x", "=1+1"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.jpg,1,2,3,4,caf\xe9".encode("cp1252"), "line 1.*UTF-8"),
        ('a.jpg,1,2,30,40,cat\na.jpg,1,2,"1,234",40,cat', "line 2.*decimals or thousands"),
        ("a.jpg;1.256;2;1.288;40;cat", "line 1.*decimals or thousands"),
        ("bild,links,rechts,oben,unten,art\na.jpg,1,30,2,40,cat", "cannot identify the columns of 'bild,links"),
        ("a.jpg,1,,30,40,cat", "line 1: y1 must be a number"),
        (HEADER + "a.jpg,cat,10,25,80,75,150,5,90,5", "line 2: the row has 10 cells"),
        (HEADER + "a.jpg,cat,1,1,9,9\nb.jpg,cat", "line 3: the row has 2 cells"),
        (HEADER + "a.jpg,cat,1,1,9,9\n,cat,2,2,9,9", "line 3: the row names no image"),
        (HEADER[:-1] + ',note\na.jpg,cat,1,1,9,9,"blurry\nb.jpg,cat,1,1,9,9,\n', "line 2.*unclosed quote"),
    ],
    ids=range(9),
)
def test_refusal_names_line_and_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_dataset(write_file(tmp_path / "a.csv", text))
