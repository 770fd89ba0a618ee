import io
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from retina.data.annotations.discovery import read_dataset
from retina.data.annotations.image_hashes import (
    UNKNOWN_HASH,
    compute_image_hashes,
    decode_image_hashes,
    encode_image_hashes,
    find_training_images,
)
from retina.runtime.errors import InputError
from tests.helpers import build_coco, write_file

FORMATS = ("JPEG", "PNG", "BMP")


def encode_image(seed, image_format, comment=""):
    """Images of different seeds differ in a single 8x8 block."""
    pixels = np.zeros((48, 64, 3), np.uint8)
    pixels[16:24, 24:32] = 8 * seed
    exif = Image.Exif()
    exif[0x010E] = comment
    png_info = PngImagePlugin.PngInfo()
    png_info.add_text("comment", comment)
    # The comment holds an end-of-image marker, as an embedded thumbnail does.
    metadata = {"exif": exif, "pnginfo": png_info, "comment": b"\xff\xd9" + comment.encode()} if comment else {}
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format, **metadata)
    trailer = comment.encode() if image_format != "BMP" else b""
    return buffer.getvalue() + trailer


def hash_contents(directory, contents):
    return compute_image_hashes([str(write_file(directory / str(index), data)) for index, data in enumerate(contents)])


@given(
    first_seeds=st.sets(st.integers(0, 15), min_size=1),
    second_seeds=st.sets(st.integers(0, 15), min_size=1),
    image_format=st.sampled_from(FORMATS),
    comment=st.text("abc", max_size=5),
)
def test_find_training_images_survives_renaming_metadata_and_fine_tuning(
    tmp_path_factory, first_seeds, second_seeds, image_format, comment
):
    directory = tmp_path_factory.mktemp("hashes")
    first_hashes = hash_contents(directory, [encode_image(seed, image_format) for seed in first_seeds])
    second_hashes = hash_contents(directory, [encode_image(seed, image_format) for seed in second_seeds])
    initial = encode_image_hashes(first_hashes)
    fine_tuned = encode_image_hashes(second_hashes, inherited_hashes=initial)

    file_names = [f"renamed {seed}.{image_format.lower()}" for seed in range(20)]
    for seed, file_name in enumerate(file_names):
        write_file(directory / file_name, encode_image(seed, image_format, comment))
    dataset = read_dataset(write_file(directory / "annotations.json", build_coco([], file_names)))

    assert set(np.flatnonzero(find_training_images(dataset, initial))) == first_seeds
    assert set(np.flatnonzero(find_training_images(dataset, fine_tuned))) == first_seeds | second_seeds
    both_models = find_training_images(dataset, initial, None, encode_image_hashes(second_hashes))
    assert set(np.flatnonzero(both_models)) == first_seeds | second_seeds
    assert find_training_images(dataset, None).tolist() == [False] * 20


def test_image_hash_definition_is_stable(tmp_path):
    """Released model files depend on these values."""

    def build_chunk(chunk_type, payload):
        body = chunk_type + payload
        return len(payload).to_bytes(4, "big") + body + zlib.crc32(body).to_bytes(4, "big")

    png = b"\x89PNG\r\n\x1a\n" + build_chunk(b"IHDR", b"a") + build_chunk(b"tEXt", b"x") + build_chunk(b"IDAT", b"bc")
    jpeg = b"\xff\xd8\xff\xe1\x00\x03x\xff\xdb\x00\x03q\xff\xdascan\xff\xd9trailer"
    hashes = hash_contents(tmp_path, [b"abc", png, jpeg, b"\xff\xdb\x00\x03q\xff\xdascan"])
    assert encode_image_hashes(hashes[:2]) == "ungWv48Bz+o="  # the first 8 bytes of SHA-256("abc")
    assert hashes[2] == hashes[3]


def test_unreadable_files_are_not_stored(tmp_path):
    hashes = compute_image_hashes(["", str(tmp_path / "missing.jpg"), str(write_file(tmp_path / "empty.jpg", b""))])
    assert hashes.tolist() == [UNKNOWN_HASH] * 3
    assert encode_image_hashes(hashes) == ""


def test_encoded_hashes_of_coco_take_under_2_mb():
    hashes = np.random.default_rng(0).integers(1, 2**64, 118_287, np.uint64)
    encoded = encode_image_hashes(hashes)
    assert len(encoded) < 2_000_000
    assert np.array_equal(decode_image_hashes(encoded), np.sort(hashes))


@pytest.mark.parametrize("encoded", ["not base64!", "YWJj"])
def test_decode_image_hashes_rejects_corrupt_text(encoded):
    with pytest.raises(InputError, match="training_image_hashes"):
        decode_image_hashes(encoded)
