"""The frames of anything that `Detector.stream` accepts: files, a camera, or an iterable of images."""

import os
import time
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from retina.data.media.errors import ImageError
from retina.data.media.frames import Frame, read_frames
from retina.data.media.images import EncodedBytes, ImageSource, read_image
from retina.data.media.sources import Source, find_sources, is_glob_pattern, is_video_file, summarize_skipped
from retina.data.media.tensors import is_tensor
from retina.runtime.console import log_info
from retina.runtime.errors import InputError
from retina.structures.model_spec import IntensityMapping

type StreamSource = ImageSource | int | Iterable[ImageSource]


class StreamItem(NamedTuple):
    source: str | int | None  # a path or a camera index; None for an image in memory
    frame: Frame | ImageError


def open_stream(source: StreamSource, intensity_mapping: IntensityMapping, frame_stride: int) -> Iterator[StreamItem]:
    """Returns the frames of `source`. `frame_stride` applies to all but the files that hold one image.

    Raises:
        InputError: `source` is a path with no image or video. This is raised at once, and all else lazily.
    """
    if isinstance(source, int):
        return _read_camera(source, frame_stride)
    if isinstance(source, str | os.PathLike):
        return _read_files(_list_files(os.fspath(source)), intensity_mapping, frame_stride)
    images: Any = [source] if is_single_image(source) else source
    return _read_iterable(images, intensity_mapping, frame_stride)


def is_single_image(value: object) -> bool:
    """Whether `value` is anything but a collection of images. An array or a tensor with 4 dimensions is a batch."""
    if is_tensor(value) or isinstance(value, np.ndarray):
        return value.ndim != 4
    return isinstance(value, str | EncodedBytes | Image.Image) or not isinstance(value, Iterable)


def check_frame_stride(frame_stride: int) -> None:
    if not isinstance(frame_stride, int) or frame_stride < 1:
        raise InputError(f"frame_stride must be an integer of at least 1, not {frame_stride!r}.")


def detach_image(image: ImageSource, intensity_mapping: IntensityMapping) -> Frame | ImageError:
    """Copies an image in memory, since its producer may reuse the buffer or close the file for the next one."""
    if isinstance(image, str | os.PathLike):
        return Frame(image)
    if isinstance(image, EncodedBytes):
        return Frame(bytes(image))
    try:
        pixels = read_image(image, intensity_mapping).image
    except ImageError as error:
        return error
    return Frame(pixels if isinstance(image, Image.Image) else pixels.copy())


def _list_files(path: str) -> list[Source]:
    """Each source's name is its path, which is relative if `path` is."""
    source_list = find_sources([path])
    if source_list.skipped:
        log_info(f"Skipped: {summarize_skipped(source_list.skipped)}.")
    convert_path = os.path.abspath if os.path.isabs(path) else os.path.relpath
    return [source._replace(name=convert_path(source.path)) for source in source_list.sources]


def _read_files(
    sources: Iterable[Source], intensity_mapping: IntensityMapping, frame_stride: int
) -> Iterator[StreamItem]:
    for source in sources:
        for frame in read_frames(source, intensity_mapping, frame_stride):
            yield StreamItem(source.name, frame)


def _read_iterable(
    images: Iterable[ImageSource], intensity_mapping: IntensityMapping, frame_stride: int
) -> Iterator[StreamItem]:
    for index, image in enumerate(images):
        if isinstance(image, str | os.PathLike):
            path = os.fspath(image)
            is_collection = os.path.isdir(path) or is_glob_pattern(path)
            sources = _list_files(path) if is_collection else [Source(os.path.abspath(path), path, is_video_file(path))]
            yield from _read_files(sources, intensity_mapping, frame_stride)
        elif index % frame_stride == 0:
            frame = detach_image(image, intensity_mapping)
            yield StreamItem(None, frame._replace(frame_index=index) if isinstance(frame, Frame) else frame)


def _read_camera(camera_index: int, frame_stride: int) -> Iterator[StreamItem]:
    import cv2  # slow to import

    capture = cv2.VideoCapture(camera_index)
    try:
        if not capture.isOpened():
            raise InputError(f"camera {camera_index} cannot be opened. Check its index, and that it is not in use.")
        start_time = time.monotonic()
        for frame_index in count():
            has_frame, bgr_image = capture.read()
            if not has_frame:
                reason = f"stopped delivering frames after {frame_index}. Check its connection."
                yield StreamItem(camera_index, ImageError(f"camera {camera_index}", reason, "broken_video"))
                return
            if frame_index % frame_stride == 0:
                image = cv2.cvtColor(bgr_image, cv2.COLOR_BGR2RGB)
                yield StreamItem(camera_index, Frame(image, frame_index, time.monotonic() - start_time))
    finally:
        capture.release()
