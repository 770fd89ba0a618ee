import numpy as np

from retina.visualization.boxes import draw_boxes, get_class_color
from retina.visualization.fonts import get_legible_text


def test_draw_boxes_scales_box_with_image():
    image = draw_boxes(np.zeros((100, 200, 3), np.uint8), np.array([[50, 40, 150, 90]]), np.array([1]), ["a", "b"])
    is_box_color = (np.asarray(image) == get_class_color(1)).all(2)
    is_box_color[:160] = False  # the caption
    coordinates = np.argwhere(is_box_color)
    assert image.size == (800, 400)
    assert (coordinates.min(0).tolist(), coordinates.max(0).tolist()) == ([160, 200], [360, 600])


def test_class_name_without_font_falls_back_to_index():
    assert get_legible_text("кошка", 3) == "кошка"  # matplotlib ships a font with Cyrillic
    assert get_legible_text("\U0010fffd", 3) == "class 3"


def test_captions_hide_no_small_object():
    rng = np.random.default_rng(0)
    corners = rng.integers(20, 760, (400, 2))
    boxes = np.vstack([[300, 300, 600, 600], np.hstack([corners, corners + 14])])
    arguments = np.zeros((800, 800, 3), np.uint8), boxes, np.arange(401) % 2, ["platelet", "cell"], rng.random(401)
    is_caption = (np.asarray(draw_boxes(*arguments)) != np.asarray(draw_boxes(*arguments, captions=False))).any(2)
    assert 0.01 < is_caption.mean() < 0.04
    assert not any(is_caption[top:bottom, left:right].any() for left, top, right, bottom in boxes[1:])
