import numpy as np
from PIL import Image

from retina.data.media import statistics
from retina.data.media.images import read_image
from retina.data.media.statistics import compute_intensity_range
from retina.structures.model_spec import IntensityMapping
from tests.helpers import write_file, write_noise_image


def write_thermal_image(path, object_value=None, object_side=20, background_value=7000):
    samples = np.random.default_rng(0).integers(background_value, background_value + 10, (200, 200), np.uint16)
    if object_value:
        samples[:object_side, :object_side] = object_value
    Image.fromarray(samples).save(path, compress_level=1)
    return str(path)


def test_intensity_range_keeps_blank_frames_blank_and_intensity_absolute(tmp_path):
    paths = [write_thermal_image(tmp_path / f"{value}.png", value) for value in (7500, 8000, None)]
    mapping = IntensityMapping(value_range=compute_intensity_range(paths))
    warm, hot, blank = (read_image(path, mapping).image for path in paths)
    assert warm[0, 0, 0] in (127, 128)
    assert hot[0, 0, 0] == 255
    assert blank.max() <= 3
    assert read_image(paths[2]).image.max() == 255  # without a range, each image has its own percentiles


def test_intensity_range_covers_small_annotated_objects(tmp_path):
    paths = [write_thermal_image(tmp_path / "a.png", 9000, object_side=3)]
    assert compute_intensity_range(paths) == (7000, 7009)
    assert compute_intensity_range(paths, get_boxes=lambda _: np.array([[0, 0, 3, 3]])) == (7000, 9000)


def test_intensity_range_ignores_saturated_frame_and_broken_file(tmp_path):
    paths = 40 * [write_thermal_image(tmp_path / "a.png", 8000)]
    paths.append(write_thermal_image(tmp_path / "saturated.png", background_value=65000))
    paths.append(str(write_file(tmp_path / "broken.png", "text")))
    assert compute_intensity_range(paths) == (7000, 8000)


def test_8_bit_images_have_no_intensity_range_and_jpegs_are_not_opened(tmp_path, monkeypatch):
    assert compute_intensity_range([str(write_noise_image(tmp_path / name)) for name in ("a.png", "a.tif")]) is None
    monkeypatch.delattr(statistics, "read_image_header")
    assert compute_intensity_range(["a.JPG"]) is None
    assert statistics.describe_band_usage(["a.JPG", "a.png"]) == []
