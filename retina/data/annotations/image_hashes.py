"""64-bit content hashes, by which a model file identifies its training images without names or paths.

The hash of a JPEG or PNG file covers only its compressed pixel data, so it survives changes to the metadata. No image
is decoded: that would cost as much as evaluation on a GPU. Model files store these hashes, so the definition is fixed.
"""

import base64
import hashlib
import mmap
from collections.abc import Iterator, Sequence
from itertools import batched, chain

import numpy as np

from retina.data.annotations.dataset import DetectionDataset
from retina.runtime.errors import InputError
from retina.runtime.threads import prefetch_map

UNKNOWN_HASH = 0  # of a missing or unreadable file, which matches no image
_HASH_DTYPE = np.dtype("<u8")
_FILES_PER_TASK = 16

_JPEG_SIGNATURE = b"\xff\xd8\xff"
_JPEG_START_OF_SCAN = 0xDA
_JPEG_END_OF_IMAGE = b"\xff\xd9"
_JPEG_METADATA_MARKERS = frozenset([*range(0xE0, 0xF0), 0xFE])  # APP0 to APP15, and COM
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_PIXEL_CHUNKS = frozenset([b"IHDR", b"PLTE", b"tRNS", b"IDAT"])


def compute_image_hashes(paths: Sequence[str]) -> np.ndarray:
    """Hashes image files on several threads.

    Args:
        paths: The files. An empty path stands for a missing image.

    Returns:
        A uint64 array of shape (len(paths),), with `UNKNOWN_HASH` for each file that cannot be read.
    """
    batches = prefetch_map(lambda batch: [_hash_image_file(path) for path in batch], batched(paths, _FILES_PER_TASK))
    return np.fromiter(chain.from_iterable(batches), np.uint64, len(paths))


def encode_image_hashes(hashes: np.ndarray, inherited_hashes: str | None = None) -> str:
    """Encodes a set of hashes as `ModelSpec.training_image_hashes`: sorted little-endian uint64 values in Base64.

    Args:
        hashes: The output of `compute_image_hashes`.
        inherited_hashes: The encoded hashes of the initial model, which the result includes.
    """
    union = np.union1d(hashes[hashes != UNKNOWN_HASH], decode_image_hashes(inherited_hashes))
    return base64.b64encode(union.astype(_HASH_DTYPE).tobytes()).decode()


def decode_image_hashes(encoded_hashes: str | None) -> np.ndarray:
    """Inverts `encode_image_hashes`. None, as in a model file without hashes, gives an empty array."""
    try:
        return np.frombuffer(base64.b64decode(encoded_hashes or "", validate=True), _HASH_DTYPE)
    except ValueError as error:
        raise InputError(f"the model file's training_image_hashes are corrupt ({error}).") from None


def find_training_images(dataset: DetectionDataset, *encoded_hashes: str | None) -> np.ndarray:
    """Finds the images that any of several models was trained on. Reads each file at most once.

    Args:
        dataset: The images to look up.
        encoded_hashes: The `ModelSpec.training_image_hashes` of each model. None matches no image.

    Returns:
        A boolean mask of shape (len(dataset),).
    """
    if not any(encoded_hashes):
        return np.zeros(len(dataset), bool)
    training_hashes = np.concatenate([decode_image_hashes(encoded) for encoded in encoded_hashes])
    return np.isin(compute_image_hashes(dataset.paths.tolist()), training_hashes)


def _hash_image_file(path: str) -> int:
    digest = hashlib.sha256()
    try:
        with (
            open(path, "rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
            memoryview(data) as view,
        ):
            for byte_range in _list_pixel_ranges(data):
                digest.update(view[byte_range])
    except (OSError, ValueError):  # mmap raises ValueError for an empty file
        return UNKNOWN_HASH
    return int.from_bytes(digest.digest()[: _HASH_DTYPE.itemsize], "little")


def _list_pixel_ranges(data: mmap.mmap) -> Iterator[slice]:
    if data[: len(_JPEG_SIGNATURE)] == _JPEG_SIGNATURE:
        yield from _list_jpeg_ranges(data)
    elif data[: len(_PNG_SIGNATURE)] == _PNG_SIGNATURE:
        yield from _list_png_ranges(data)
    else:
        yield slice(None)


def _list_jpeg_ranges(data: mmap.mmap) -> Iterator[slice]:
    """The tables and the scans, without metadata segments and without trailers such as a motion photo's video."""
    offset = 2
    while offset + 4 <= len(data) and data[offset] == 0xFF and data[offset + 1] != _JPEG_START_OF_SCAN:
        marker = data[offset + 1]
        if marker == 0xFF:  # a fill byte
            offset += 1
            continue
        segment_end = offset + 2 + int.from_bytes(data[offset + 2 : offset + 4], "big")
        if marker not in _JPEG_METADATA_MARKERS:
            yield slice(offset, segment_end)
        offset = segment_end
    # In a malformed header, the next end-of-image marker may be that of an embedded thumbnail.
    is_at_scan = data[offset : offset + 2] == bytes([0xFF, _JPEG_START_OF_SCAN])
    image_end = data.find(_JPEG_END_OF_IMAGE, offset) if is_at_scan else -1
    yield slice(offset, image_end if image_end >= 0 else None)


def _list_png_ranges(data: mmap.mmap) -> Iterator[slice]:
    """The payloads of the chunks that determine the pixels. The division into IDAT chunks has no effect."""
    offset = len(_PNG_SIGNATURE)
    while offset + 8 <= len(data):
        chunk_type = data[offset + 4 : offset + 8]
        if chunk_type == b"IEND" or not chunk_type.isalpha():
            return
        payload_end = offset + 8 + int.from_bytes(data[offset : offset + 4], "big")
        if chunk_type in _PNG_PIXEL_CHUNKS:
            yield slice(offset + 8, payload_end)
        offset = payload_end + 4  # past the CRC
