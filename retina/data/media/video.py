"""Decoding a video with PyAV, with frame indices that stay correct across corrupt data."""

import heapq
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from retina.data.media.errors import ImageError, open_regular_file, translate_decoder_errors
from retina.data.media.intensity import map_to_uint8
from retina.structures.model_spec import DEFAULT_INTENSITY_MAPPING, IntensityMapping

if TYPE_CHECKING:
    import av
    from av.container import InputContainer

# A file with one of these suffixes is an error if it cannot be decoded. Any other is a video only if it can.
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".vob", ".ts", ".mts", ".m2ts"}
    | {".wmv", ".asf", ".flv", ".ogv", ".mxf", ".y4m", ".h264", ".hevc"}
)
DEFAULT_FRAME_RATE = 25.0

# FFmpeg also presents text, icons and single images as videos.
_NON_VIDEO_FORMATS = frozenset({"tty", "bin", "xbin", "adf", "idf", "ico", "image2"})
_MP4_FORMAT = "mov,mp4,m4a,3gp,3g2,mj2"
# These demuxers report every packet that they lose. The others may skip corrupt data without a message.
_CHECKED_FORMATS = frozenset({"avi", "matroska,webm", _MP4_FORMAT})
_MAX_LISTED_RANGES = 100


class VideoFrame(NamedTuple):
    frame_index: int  # from 0; the indices of lost frames are left out
    seconds: float  # from the start of the video
    av_frame: "av.VideoFrame"

    def to_image(self, intensity_mapping: IntensityMapping = DEFAULT_INTENSITY_MAPPING) -> np.ndarray:
        """The upright (height, width, 3) uint8 RGB image."""
        pixel_format = self.av_frame.format
        bit_depth = pixel_format.components[0].bits
        if pixel_format.name.startswith("gray") and 8 < bit_depth <= 16:  # measurements, as of a thermal camera
            samples = self.av_frame.to_ndarray(format="gray16le").astype(np.uint16) >> (16 - bit_depth)
            image = map_to_uint8(samples[..., None], intensity_mapping)
        else:
            image = self.av_frame.to_ndarray(format="rgb24")
        return np.ascontiguousarray(np.rot90(image, round(self.av_frame.rotation / 90)))


class VideoReader:
    """Reads the video at `path` once. Afterwards, `error` describes the frames that were lost, if any."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        self.error: ImageError | None = None
        self.frame_rate = DEFAULT_FRAME_RATE
        self.duration_seconds: float | None = None
        self._container_error: str | None = None
        self._decoder_error: str | None = None
        self._pending_timestamps: list[float] = []  # a heap, of the packets that have not produced a frame yet
        self._missing_packet_count = 0  # after the end of a truncated file
        self._last_frame_index = 0
        self._lost_ranges: list[range] = []
        self._corrupt_ranges: list[range] = []

    def read_frames(self) -> Iterator[VideoFrame]:
        """Yields every frame that can be decoded. `frame_rate` and `duration_seconds` are set before the first."""
        try:
            with translate_decoder_errors(self.path):
                with _capture_errors() as messages:
                    container = _open_container(self.path)
                with container:
                    self._record_container_errors(container, messages)
                    yield from self._index_frames(container, _select_stream(container))
        except ImageError as error:
            self.error = error
        else:
            self.error = self._describe_loss()

    def _index_frames(self, container: "InputContainer", stream: "av.VideoStream") -> Iterator[VideoFrame]:
        """Indices are consecutive, whatever the timing, until an error shows that a gap may be a loss."""
        self.frame_rate = float(stream.average_rate or stream.guessed_rate or DEFAULT_FRAME_RATE)
        self.duration_seconds = container.duration / 1e6 if container.duration else None
        frame_duration = 1 / self.frame_rate
        start_time = float((stream.start_time or 0) * (stream.time_base or 0))
        previous_time = start_time - frame_duration
        next_index = 0
        is_corrupt = False
        for av_frame, timestamp in self._decode_packets(container, stream):
            # Raw streams have no timestamps, and those of concatenated recordings restart.
            time = previous_time + frame_duration if timestamp is None else timestamp
            lost_count = self._count_undecoded_packets(time)
            if self._container_error or (self._decoder_error and container.format.name not in _CHECKED_FORMATS):
                lost_count = max(lost_count, round((time - previous_time) / frame_duration) - 1)
            if next_index == 0 and not lost_count:
                start_time = time
            elif time <= previous_time:
                start_time -= previous_time + frame_duration - time
            frame_index = next_index + lost_count
            _append_range(self._lost_ranges, range(next_index, frame_index))
            # An error propagates to the frames that are predicted from it, up to the next keyframe.
            is_corrupt = av_frame.is_corrupt or (not av_frame.key_frame and (is_corrupt or lost_count > 0))
            if is_corrupt:
                _append_range(self._corrupt_ranges, range(frame_index, frame_index + 1))
            yield VideoFrame(frame_index, time - start_time, av_frame)
            previous_time = time
            next_index = frame_index + 1
            self._last_frame_index = frame_index
        if not next_index:
            raise ValueError(self._container_error or self._decoder_error or "the video has no frames")
        lost_count = self._count_undecoded_packets(math.inf) + self._missing_packet_count
        _append_range(self._lost_ranges, range(next_index, next_index + lost_count))

    def _decode_packets(
        self, container: "InputContainer", stream: "av.VideoStream"
    ) -> Iterator[tuple["av.VideoFrame", float | None]]:
        """Yields each frame with its timestamp in seconds, and continues after a packet that cannot be decoded."""
        import av

        has_pts = container.format.name != "avi"  # AVI stores only the decoding order
        time_base = float(stream.time_base or 0)
        for packet in self._read_packets(container, stream):
            if packet is not None and not packet.is_discard:  # an edit list hides the packets to discard
                timestamp = packet.pts if has_pts else packet.dts
                if timestamp is not None:
                    heapq.heappush(self._pending_timestamps, timestamp * time_base)
            try:
                av_frames = stream.cctx.decode(packet)
            except MemoryError:
                raise
            except av.FFmpegError as error:
                self._decoder_error = error.strerror
                continue
            for av_frame in av_frames:
                if av_frame.is_corrupt:
                    self._decoder_error = "the decoder concealed errors"
                timestamp = av_frame.pts if has_pts else av_frame.dts
                yield av_frame, None if timestamp is None else timestamp * time_base

    def _read_packets(self, container: "InputContainer", stream: "av.VideoStream") -> Iterator["av.Packet | None"]:
        """Yields the packets of `stream`, and then None, which flushes the decoder."""
        import av

        packets = container.demux(stream)
        last_packet = None
        while True:
            with _capture_errors() as messages:
                try:
                    packet = next(packets, None)
                except av.InvalidDataError as error:
                    self._container_error = error.strerror
                    packet = None
            self._record_container_errors(container, messages)
            if packet is None:
                break
            if packet.is_corrupt:
                self._container_error = "a packet is incomplete"
            if packet.size:
                last_packet = packet
                yield packet
        if last_packet is not None:
            self._missing_packet_count = self._count_missing_packets(container, stream, last_packet)
        if self._missing_packet_count:
            self._container_error = "the file is truncated"
        yield None

    def _count_missing_packets(
        self, container: "InputContainer", stream: "av.VideoStream", last_packet: "av.Packet"
    ) -> int:
        """AVI and MP4 declare their frames exactly. Other durations are estimates, or include the audio."""
        if container.format.name == "avi":
            remaining_seconds = (stream.frames - (last_packet.dts or 0)) * float(stream.time_base or 0)
            return max(round(remaining_seconds * self.frame_rate) - 1, 0)
        if container.format.name == _MP4_FORMAT:
            entries = stream.index_entries
            for missing_count in range(len(entries)):
                if entries[len(entries) - 1 - missing_count].pos == last_packet.pos:
                    return missing_count
        return 0

    def _record_container_errors(self, container: "InputContainer", messages: list[tuple[int, str, str]]) -> None:
        """A demuxer skips corrupt data without an error code, so its log is the only evidence."""
        import av

        for level, logger_name, text in messages:
            if level <= av.logging.ERROR and logger_name == container.format.name:
                self._container_error = text.strip()

    def _count_undecoded_packets(self, time: float) -> int:
        """Consumes the packets up to `time`. Without an error, one with no frame is a second field or a hidden one."""
        packet_count = 0
        while self._pending_timestamps and self._pending_timestamps[0] <= time:
            if heapq.heappop(self._pending_timestamps) < time:
                packet_count += 1
        return packet_count if self._decoder_error or self._container_error else 0

    def _describe_loss(self) -> ImageError | None:
        cause = self._container_error or self._decoder_error
        if not cause:
            return None
        sentences = [f"is damaged ({cause}), and was read up to frame {self._last_frame_index}."]
        if self._lost_ranges:
            sentences.append(f"Frames lost: {_format_ranges(self._lost_ranges)}.")
        if self._corrupt_ranges:
            sentences.append(f"Frames that may be distorted: {_format_ranges(self._corrupt_ranges)}.")
        return ImageError(self.path, " ".join(sentences), "broken_video")


def is_video_name(name: str | os.PathLike[str]) -> bool:
    return os.path.splitext(name)[1].lower() in VIDEO_SUFFIXES


def is_video_content(path: str) -> bool:
    """Whether the decoder finds a video stream in the file, whatever its name."""
    try:
        with translate_decoder_errors(path), _open_container(path) as container:
            _select_stream(container)
    except ImageError:
        return False
    return True


def _open_container(path: str) -> "InputContainer":
    import av

    open_regular_file(path).close()
    options = {
        "protocol_whitelist": "file",  # a playlist must not open network addresses
        "fflags": "+sortdts",  # reads an AVI by its index, so that a corrupt chunk doesn't shift the later timestamps
    }
    try:
        return av.open(os.path.abspath(path), container_options=options)
    except (av.InvalidDataError, av.EOFError):
        raise ValueError("unknown video format, or a corrupt header") from None


def _select_stream(container: "InputContainer") -> "av.VideoStream":
    import av

    if container.format.name not in _NON_VIDEO_FORMATS and not container.format.name.endswith("_pipe"):
        for stream in container.streams.video:
            if not stream.disposition & av.stream.Disposition.attached_pic:  # cover art
                return stream
    raise ValueError("the file has no video stream")


@contextmanager
def _capture_errors() -> Iterator[list[tuple[int, str, str]]]:
    """Collects the level, logger name and text of FFmpeg's messages in this thread."""
    import av.logging

    level = av.logging.get_level()
    skips_repeated = av.logging.get_skip_repeated()
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as messages:
            yield messages
    finally:
        av.logging.set_level(level)
        av.logging.set_skip_repeated(skips_repeated)


def _append_range(ranges: list[range], new_range: range) -> None:
    if ranges and ranges[-1].stop == new_range.start:
        ranges[-1] = range(ranges[-1].start, new_range.stop)
    elif new_range:
        ranges.append(new_range)


def _format_ranges(ranges: list[range]) -> str:
    texts = [str(indices[0]) if len(indices) == 1 else f"{indices[0]}-{indices[-1]}" for indices in ranges]
    if len(texts) > _MAX_LISTED_RANGES:
        texts[_MAX_LISTED_RANGES:] = [f"and {sum(map(len, ranges[_MAX_LISTED_RANGES:]))} more"]
    return ", ".join(texts)
