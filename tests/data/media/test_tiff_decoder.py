import os

import numpy as np
import pytest
import tifffile
from PIL import Image

from retina.data.media.frames import read_frames
from retina.data.media.images import ImageError, read_image, read_image_size
from retina.data.media.sources import Source
from retina.data.media.statistics import describe_band_usage
from retina.structures.model_spec import IntensityMapping

SCENE = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
SCENE_16_BIT = 1000 + 4 * SCENE.astype(np.uint16)
SCENE_MAPPING = IntensityMapping(value_range=(1000, 1000 + 4 * 255))
GDAL_NO_DATA_TAG = 42113


@pytest.mark.parametrize(
    ("samples", "options"),
    [
        (SCENE_16_BIT.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}),
        (SCENE_16_BIT, {"photometric": "minisblack", "planarconfig": "contig"}),
        (SCENE_16_BIT.astype(np.float32), {"photometric": "rgb"}),
        (SCENE_16_BIT.astype(np.float64), {"photometric": "rgb", "bigtiff": True, "byteorder": ">"}),
        (SCENE_16_BIT.astype(np.int16), {"photometric": "rgb", "compression": "lzw", "tile": (16, 16)}),
        (SCENE, {"photometric": "rgb", "compression": "zstd", "predictor": True}),
    ],
    ids=["planar", "tagged_gray", "float32", "bigtiff", "tiled_lzw", "zstd"],
)
def test_gis_raster_layouts_give_same_pixels(tmp_path, samples, options):
    if "compression" in options:
        pytest.importorskip("imagecodecs")
    tifffile.imwrite(tmp_path / "a.tif", samples, **options)
    assert read_image_size(str(tmp_path / "a.tif")) == (32, 48)
    assert np.array_equal(read_image(tmp_path / "a.tif", SCENE_MAPPING).image, SCENE)


@pytest.mark.parametrize(
    ("dtype", "no_data_value"),
    [(np.uint16, 65535), (np.float32, -9999), (np.float32, -3.4028234663852886e38), (np.float32, np.nan)],
)
def test_no_data_is_black_and_excluded_from_percentiles(tmp_path, dtype, no_data_value):
    samples = SCENE_16_BIT.astype(dtype)
    samples[:8] = no_data_value
    no_data_tag = (GDAL_NO_DATA_TAG, "s", 0, str(no_data_value))
    tifffile.imwrite(tmp_path / "a.tif", samples, photometric="rgb", extratags=[no_data_tag])
    image = read_image(tmp_path / "a.tif").image
    assert not image[:8].any()
    assert np.abs(image[8:].astype(int) - SCENE[8:]).max() <= 1


@pytest.mark.parametrize(
    ("mode", "compression"), [("P", None), ("CMYK", None), ("1", "group4"), ("YCbCr", "jpeg"), ("LA", None)]
)
def test_color_models_match_pillow(tmp_path, mode, compression):
    if compression == "jpeg":
        pytest.importorskip("imagecodecs")
    Image.fromarray(SCENE).resize((480, 320)).convert(mode).save(tmp_path / "a.tif", compression=compression)
    expected = np.asarray(Image.open(tmp_path / "a.tif").convert("RGB"))
    assert np.abs(read_image(tmp_path / "a.tif").image.astype(int) - expected).mean() < 1


def test_min_is_white_is_inverted(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", SCENE[..., 0], photometric="miniswhite")
    assert np.array_equal(read_image(tmp_path / "a.tif").image[..., 1], 255 - SCENE[..., 0])


def test_extra_bands_are_dropped_with_message(tmp_path):
    paths = [str(tmp_path / f"{band_count}.tif") for band_count in (3, 4, 5)]
    for band_count, path in enumerate(paths, 3):
        samples = np.dstack([SCENE, 0 * SCENE])[..., :band_count]
        tifffile.imwrite(path, samples, photometric="rgb", planarconfig="contig")
        assert np.array_equal(read_image(path).image, SCENE)
    four_band_message, five_band_message = describe_band_usage(paths)
    assert f"1 of 3 images, such as {paths[1]}: the last band is dropped" in four_band_message
    assert "the last 2 bands are dropped" in five_band_message


def test_overviews_and_masks_are_not_pages(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(SCENE, photometric="rgb")
        writer.write(np.ones((32, 48), bool), photometric="mask", subfiletype=4)
        writer.write(SCENE[::2, ::2], photometric="rgb", subfiletype=1)
    assert np.array_equal(read_image(tmp_path / "a.tif").image, SCENE)


def test_three_single_band_pages_are_channels(tmp_path):
    path = tmp_path / "a.tif"
    first_page, *other_pages = Image.fromarray(SCENE).split()
    first_page.save(path, save_all=True, append_images=other_pages)
    for source in (path, Image.open(path)):
        assert np.array_equal(read_image(source).image, SCENE)
    assert "3 pages are read as" in describe_band_usage([str(path)])[0]


@pytest.mark.parametrize(("page_count", "options"), [(5, {}), (3, {"imagej": True, "metadata": {"axes": "TYX"}})])
def test_other_pages_are_frames_and_refused_as_one_image(tmp_path, page_count, options):
    path = str(tmp_path / "a.tif")
    tifffile.imwrite(path, np.arange(page_count, dtype=np.uint8).repeat(64).reshape(-1, 8, 8), **options)
    for read in (read_image, read_image_size):
        with pytest.raises(ImageError, match=f"has {page_count} pages"):
            read(path)
    frames = read_frames(Source(path, "a.tif", is_video=False), SCENE_MAPPING)
    assert [(frame.frame_index, frame.content.max()) for frame in frames] == [(i, i) for i in range(page_count)]


@pytest.mark.parametrize("page_count", [1, 6])
def test_truncated_tiff_is_an_error(tmp_path, page_count):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        for _ in range(page_count):
            writer.write(SCENE, photometric="rgb", tile=(16, 16), metadata=None)
    os.truncate(tmp_path / "a.tif", 3000)
    with pytest.raises(ImageError, match="truncated"):
        read_image(tmp_path / "a.tif")


def test_stack_in_one_page_is_refused(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((5, 8, 8), np.uint8), imagej=True, truncate=True)
    with pytest.raises(ImageError, match=r"volume of shape \(5, 8, 8\)"):
        read_image(tmp_path / "a.tif")
