"""Encoding a video with PyAV, and joining encoded segments."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Final

import numpy as np

from retina.structures.image_sizes import ImageSize

# FFmpeg's own MPEG-4 Part 2 encoder. The H.264 encoder in PyAV's wheels is under the GPL.
_CODEC: Final = "mpeg4"
_CODEC_OPTIONS = {"qmin": "3", "qmax": "3"}  # constant quality
_TIME_BASE = Fraction(1, 60_000)  # exact for the usual frame rates, and within the codec's 16 bits


@contextmanager
def open_video_writer(
    path: Path, frame_rate: float, frame_size: ImageSize
) -> Iterator[Callable[[np.ndarray, float], None]]:
    """Yields `write_frame(image, seconds)`, which appends an RGB uint8 image with its timestamp.

    Args:
        path: The file, whose suffix selects the container.
        frame_rate: The nominal rate, which sets the duration of the last frame.
        frame_size: The height and width to which images are resized. The codec rounds them up to even numbers.
    """
    import av
    import cv2

    height, width = (side + side % 2 for side in frame_size)
    last_pts = -1

    def write_frame(image: np.ndarray, seconds: float) -> None:
        nonlocal last_pts
        frame = av.VideoFrame.from_ndarray(np.asarray(cv2.resize(image, (width, height)), np.uint8), format="rgb24")
        last_pts = max(round(seconds / _TIME_BASE), last_pts + 1)
        frame.pts = last_pts
        frame.time_base = _TIME_BASE
        container.mux(stream.encode(frame))

    with av.open(str(path.absolute()), "w") as container:
        rate = max(Fraction(frame_rate).limit_denominator(1001), Fraction(1, 1001))
        stream = container.add_stream(_CODEC, rate, _CODEC_OPTIONS)
        stream.cctx.height = height
        stream.cctx.width = width
        stream.time_base = _TIME_BASE
        stream.cctx.time_base = _TIME_BASE
        stream.cctx.thread_count = 1  # the bytes would depend on the number of cores
        yield write_frame
        container.mux(stream.encode())


def read_frame_size(path: Path) -> ImageSize:
    import av

    with av.open(str(path.absolute())) as container:
        stream = container.streams.video[0]
        return stream.cctx.height, stream.cctx.width


def concatenate_videos(segment_paths: Sequence[Path], output_path: Path) -> None:
    """Copies the packets of segments from `open_video_writer` into one file. Their timestamps must be ascending."""
    import av

    with av.open(str(output_path.absolute()), "w") as output:
        for segment_path in segment_paths:
            with av.open(str(segment_path.absolute())) as segment:
                if not output.streams.video:
                    output.add_stream_from_template(segment.streams.video[0])
                for packet in segment.demux(video=0):
                    if packet.size:
                        packet.stream = output.streams.video[0]
                        output.mux(packet)
