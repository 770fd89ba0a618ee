import pytest

from retina import InputError
from retina.data.annotations.discovery import read_dataset
from tests.data.annotations.export_writers import list_boxes, write_images
from tests.helpers import write_file


def test_shapes_become_enclosing_boxes(tmp_path):
    shapes = [
        {"label": "box", "shape_type": "rectangle", "points": [[20, 30], [10, 5]], "group_id": 1},
        {"label": "box", "shape_type": "rectangle", "points": [[30, 5], [40, 30]], "group_id": 1},
        {"label": "disk", "shape_type": "circle", "points": [[20, 20], [23, 24]]},
        {"label": "occluded", "shape_type": "polygon", "points": [[1, 2], [9, 4], [5, 8]], "group_id": 0},
        {"label": "occluded", "shape_type": "polygon", "points": [[30, 2], [39, 4], [35, 9]], "group_id": 0},
        {"label": "nose", "shape_type": "point", "points": [[3, 3]]},
    ]
    (image_path,) = write_images(tmp_path, "photos/a.jpg")
    document = {"shapes": shapes, "imagePath": "..\\photos\\a.jpg", "imageHeight": 48, "imageWidth": 64}
    dataset = read_dataset(write_file(tmp_path / "json/a.json", document).parent)
    assert (dataset.paths.tolist(), dataset.get_image_size(0)) == ([str(image_path)], (48, 64))
    assert [row[1:] for row in list_boxes(dataset)] == [
        ("box", 10, 5, 20, 30),
        ("box", 30, 5, 40, 30),
        ("disk", 15, 15, 25, 25),
        ("occluded", 1, 2, 39, 9),
    ]
    assert [problem.kind for problem in dataset.problems] == ["unsupported_shape"]


def test_malformed_shape_is_refused_with_its_location(tmp_path):
    write_file(tmp_path / "a.json", {"shapes": [{"label": "cat", "points": [[1]]}], "imagePath": "a.jpg"})
    with pytest.raises(InputError, match=r"a\.json.*shapes\[0\]\.points"):
        read_dataset(tmp_path)
