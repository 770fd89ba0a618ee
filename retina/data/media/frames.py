"""One iteration over the frames of any source: an image, an animation, a multi-page file or a video."""

import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from retina.data.media.errors import ImageError
from retina.data.media.images import JPEG_SUFFIXES, ImageSource, convert_raster, open_decoder, read_image_header
from retina.data.media.sources import Source
from retina.data.media.video import VideoFrame, VideoReader
from retina.structures.model_spec import IntensityMapping

_READ_AHEAD_FRAME_COUNT = 8


class Frame(NamedTuple):
    content: ImageSource | VideoFrame  # decoded or converted only on demand, which threads can do
    frame_index: int | None = None  # None for a file with one image
    seconds: float | None = None  # None for that too, and for a page
    frame_rate: float | None = None  # of a video's yielded frames
    fraction_read: float = 1.0  # of the source; an estimate

    def to_image_source(self, intensity_mapping: IntensityMapping) -> ImageSource:
        if isinstance(self.content, VideoFrame):
            return self.content.to_image(intensity_mapping)
        return self.content


def read_frames(
    source: Source, intensity_mapping: IntensityMapping, frame_stride: int = 1
) -> Iterator[Frame | ImageError]:
    """Yields the frames of `source` in order, and then an error if any were lost. It yields at least one item.

    Of a source with several frames, only those whose index is a multiple of `frame_stride` are yielded.
    """
    is_jpeg = os.path.splitext(source.path)[1].lower() in JPEG_SUFFIXES
    try:
        if source.is_video:
            yield from _read_ahead(_read_video_frames(source.path, frame_stride))
        elif is_jpeg or read_image_header(source.path).frame_count == 1:
            yield Frame(source.path)
        else:
            yield from _read_image_frames(source.path, intensity_mapping, frame_stride)
    except ImageError as error:
        yield error


def _read_ahead(frames: Iterator[Frame]) -> Iterator[Frame]:
    """A video is decoded sequentially, so one thread does that while the consumer works."""
    with ThreadPoolExecutor(1) as pool:
        pending = deque(pool.submit(next, frames, None) for _ in range(_READ_AHEAD_FRAME_COUNT))
        while (frame := pending.popleft().result()) is not None:
            pending.append(pool.submit(next, frames, None))
            yield frame


def _read_video_frames(path: str, frame_stride: int) -> Iterator[Frame]:
    reader = VideoReader(path)
    for frame in reader.read_frames():
        if frame.frame_index % frame_stride:
            continue
        fraction_read = min(frame.seconds / reader.duration_seconds, 1.0) if reader.duration_seconds else 0.0
        yield Frame(frame, frame.frame_index, frame.seconds, reader.frame_rate / frame_stride, fraction_read)
    if reader.error:
        raise reader.error


def _read_image_frames(path: str, intensity_mapping: IntensityMapping, frame_stride: int) -> Iterator[Frame]:
    with open_decoder(path) as decoder:
        frame_count = decoder.header.frame_count
        elapsed_seconds = 0.0
        for frame_index in range(frame_count):
            raster = decoder.decode(frame_index)
            if frame_index % frame_stride == 0:
                image = convert_raster(raster, decoder.header.orientation, intensity_mapping)
                seconds = elapsed_seconds if raster.duration_seconds or elapsed_seconds else None
                yield Frame(image, frame_index, seconds, fraction_read=(frame_index + 1) / frame_count)
            elapsed_seconds += raster.duration_seconds or 0
