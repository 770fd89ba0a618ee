import errno
import io
import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from retina.data.media import errors, intensity, pillow_decoder
from retina.data.media.frames import read_frames
from retina.data.media.images import ImageError, read_image, read_image_header, read_image_size
from retina.data.media.sources import Source
from retina.structures.model_spec import DEFAULT_INTENSITY_MAPPING
from tests.helpers import get_real_data, write_file, write_noise_image


def write_oriented_image(path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.open(write_noise_image(path)).copy().save(path, exif=exif)
    return path


def write_png_header(path, side):
    """Writes a PNG that declares `side` x `side` pixels and holds none."""

    def encode_chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = encode_chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    return write_file(path, b"\x89PNG\r\n\x1a\n" + header + encode_chunk(b"IDAT"))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(tmp_path, orientation, suffix):
    path = write_oriented_image(tmp_path / f"a.{suffix}", orientation)
    with path.open("rb") as file:
        expected = np.asarray(ImageOps.exif_transpose(Image.open(file)))
    for source in (path, Image.open(path)):
        assert np.array_equal(read_image(source).image, expected)
    assert read_image_size(str(path)) == expected.shape[:2] == ((64, 48) if orientation > 4 else (48, 64))
    assert read_image_header(path).orientation == orientation


def test_annotated_size_selects_orientation_or_is_refused(tmp_path):
    path = write_oriented_image(tmp_path / "a.jpg", 6)
    assert read_image(path, annotated_size=(64, 48)).original_size == (64, 48)
    assert np.array_equal(read_image(path, annotated_size=(48, 64)).image, np.asarray(Image.open(path)))
    with pytest.raises(ImageError, match="a.jpg: is 48x64 pixels, but its annotations are for 100x200"):
        read_image(path, annotated_size=(200, 100))


@pytest.mark.parametrize(
    ("mode", "suffix"), [("CMYK", "jpg"), ("P", "png"), ("RGBA", "png"), ("L", "jpg"), ("LA", "png")]
)
def test_modes_are_converted_to_rgb(tmp_path, mode, suffix):
    color = (102, 102, 102) if "L" in mode else (204, 51, 0)
    Image.new("RGB", (8, 8), color).convert(mode).save(tmp_path / f"a.{suffix}")
    assert np.abs(read_image(tmp_path / f"a.{suffix}").image.astype(int) - color).max() <= 3


def test_transparency_is_composited_over_white():
    assert (read_image(Image.new("RGBA", (4, 4))).image == 255).all()


@pytest.mark.parametrize("suffix", ["png", "tif", "pnm"])
@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("offset", [0, 30_000])
def test_16_bit_image_keeps_contrast_from_path_and_stream(tmp_path, suffix, channel_count, offset):
    path = tmp_path / f"a.{suffix}"
    ramp = np.tile(np.arange(256)[None, :, None], (8, 1, channel_count))
    options = [cv2.IMWRITE_TIFF_COMPRESSION, 1] if suffix == "tif" else []
    cv2.imwrite(str(path), (offset + 2 * ramp).astype(np.uint16), options)
    pil_image = Image.open(io.BytesIO(path.read_bytes()))
    loaded_image = Image.open(path)
    loaded_image.load()
    for source in (path, pil_image, pil_image, loaded_image):
        assert np.abs(read_image(source).image - ramp).max() <= 1


def test_modified_pil_image_is_not_replaced_by_its_16_bit_file(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), np.zeros((4, 4, 3), np.uint16))
    pil_image = Image.open(tmp_path / "a.png")
    pil_image.putpixel((0, 0), (1, 2, 3))
    assert read_image(pil_image).image[0, 0].tolist() == [1, 2, 3]


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "I;16"])
def test_conversion_in_strips_gives_same_pixels(mode, monkeypatch):
    samples = np.random.default_rng(0).integers(0, 256, (37, 50, 4), np.uint8)
    if mode == "I;16":
        image = Image.fromarray(samples[..., 0].astype(np.uint16) * 9)
    else:
        image = Image.fromarray(samples).convert(mode)
    expected = read_image(image).image
    for module in (pillow_decoder, intensity):
        monkeypatch.setattr(module, "_STRIP_PIXELS", 300)
    assert np.array_equal(read_image(image).image, expected)


def test_heic_is_decoded_upright():
    pytest.importorskip("pi_heif")
    # 96x64 stored pixels, red on the left and blue on the right, with a rotation by 90 degrees clockwise.
    path = Path(__file__).with_name("rotated.heic")
    image = read_image(path).image
    assert read_image_size(str(path)) == image.shape[:2] == (96, 64)
    assert np.abs(image[[10, 85], 32].astype(int) - [(255, 0, 0), (0, 0, 255)]).max() < 10


@pytest.mark.parametrize("suffix", ["gif", "png", "webp"])
def test_animation_has_timed_frames_and_is_refused_as_one_image(tmp_path, suffix):
    path = str(tmp_path / f"a.{suffix}")
    first_frame, *other_frames = (Image.new("RGB", (8, 8), (value, 0, 0)) for value in (0, 100, 200))
    first_frame.save(path, save_all=True, append_images=other_frames, duration=[100, 300, 100], lossless=True)
    frames = list(read_frames(Source(path, "a", is_video=False), DEFAULT_INTENSITY_MAPPING))
    assert [(frame.frame_index, frame.seconds, frame.content.max()) for frame in frames] == [
        (0, 0, 0),
        (1, 0.1, 100),
        (2, 0.4, 200),
    ]
    with pytest.raises(ImageError, match="has 3 pages or frames"):
        read_image(path)
    pil_image = Image.open(path)
    pil_image.seek(1)
    assert read_image(pil_image).image.max() == 100


@pytest.mark.parametrize("min_decode_size", [None, lambda _: (8, 8)])
def test_truncated_jpeg_is_an_error(tmp_path, min_decode_size):
    content = write_noise_image(tmp_path / "a.jpg", (300, 400)).read_bytes()
    with pytest.raises(ImageError, match="half.jpg.*truncated"):
        read_image(write_file(tmp_path / "half.jpg", content[: len(content) // 2]), min_decode_size=min_decode_size)


@pytest.mark.parametrize(
    ("exception", "expected_reason"),
    [
        (PermissionError(errno.EACCES, "Permission denied"), "cannot be read (Permission denied)."),
        (MemoryError(), "ran out of memory while decoding. Free some memory."),
    ],
)
def test_error_names_cause_outside_file_content(tmp_path, monkeypatch, exception, expected_reason):
    def raise_exception(*_):
        raise exception

    monkeypatch.setattr(errors, "open", raise_exception, raising=False)
    with pytest.raises(ImageError) as raised:
        read_image(write_noise_image(tmp_path / "a.png"))
    assert (raised.value.reason, raised.value.kind) == (expected_reason, "unreadable_image")


def test_reduced_jpeg_is_no_smaller_than_min_decode_size(tmp_path):
    decoded = read_image(write_noise_image(tmp_path / "a.jpg", (800, 1600)), min_decode_size=lambda _: (150, 300))
    assert (decoded.original_size, decoded.image.shape) == ((800, 1600), (200, 400, 3))


def test_pixel_limit_admits_aerial_images_and_restores_pillow_limit(tmp_path):
    pillow_limit = Image.MAX_IMAGE_PIXELS
    assert read_image_size(str(write_png_header(tmp_path / "aerial.png", 20_000))) == (20_000, 20_000)
    with pytest.raises(ImageError, match="limit of 1,000,000,000 pixels"):
        read_image(write_png_header(tmp_path / "bomb.png", 100_000))
    assert pillow_limit == Image.MAX_IMAGE_PIXELS


def test_real_images_are_decoded():
    images = {path.name: read_image(path).image for path in get_real_data("images").iterdir() if path.suffix}
    assert all(image.dtype == np.uint8 and image.std() > 10 for image in images.values())
    for first, second in (("pil_sample_cmyk.jpg", "pil_sample_rgb.jpg"), ("hopper_orientation_6.jpg", "hopper.jpg")):
        assert np.corrcoef(images[first].ravel(), images[second].ravel())[0, 1] > 0.9
