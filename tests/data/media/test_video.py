import os

import numpy as np
import pytest

from tests.helpers import write_file

av = pytest.importorskip("av")

from retina.data.media.video import VideoReader, is_video_content  # noqa: E402
from retina.data.media.video_writer import concatenate_videos, open_video_writer  # noqa: E402
from retina.structures.model_spec import IntensityMapping  # noqa: E402
from tests.data.media import videos  # noqa: E402

VARIABLE_TIMESTAMPS_MS = [*range(0, 800, 40), *range(800, 6000, 130)]


def read_video(path):
    """The reader, and for each frame its index, its time and the index that its pixels show."""
    reader = VideoReader(path)
    rows = [
        (frame.frame_index, frame.seconds, videos.read_frame_index(frame.to_image())) for frame in reader.read_frames()
    ]
    indices, seconds, shown_indices = np.array(rows).reshape(-1, 3).T.tolist()
    return reader, indices, seconds, shown_indices


@pytest.mark.parametrize(
    ("file_name", "codec"),
    [
        ("a.avi", "libx264"),
        ("a.ts", "libx264"),
        ("a.h264", "libx264"),
        ("a.mpg", "mpeg2video"),
        ("a.asf", "wmv2"),
        ("a.flv", "flv"),
        ("a.nut", "mpeg4"),
    ],
)
def test_intact_video_has_consecutive_frames_and_no_error(tmp_path, file_name, codec):
    path = videos.write_video(tmp_path / file_name, codec, frame_count=20)
    reader, indices, seconds, shown_indices = read_video(path)
    assert reader.error is None
    assert indices == shown_indices == list(range(20))
    assert seconds == pytest.approx(np.arange(20) / videos.FRAME_RATE)
    assert is_video_content(str(path.rename(tmp_path / "renamed.dat")))


def test_variable_frame_rate_keeps_indices_consecutive(tmp_path):
    path = videos.write_video(tmp_path / "a.mkv", "libx264", timestamps_ms=VARIABLE_TIMESTAMPS_MS)
    reader, indices, seconds, _ = read_video(path)
    assert (reader.error, indices) == (None, list(range(60)))
    assert seconds == pytest.approx(np.array(VARIABLE_TIMESTAMPS_MS) / 1000)


@pytest.mark.parametrize("suffix", ["mkv", "avi", "mov"])
def test_longer_audio_is_not_truncation(tmp_path, suffix):
    reader, indices, _, _ = read_video(videos.write_video(tmp_path / f"a.{suffix}", frame_count=10, audio_seconds=5))
    assert (reader.error, indices) == (None, list(range(10)))


def test_edit_list_hides_frames_without_error(tmp_path):
    path = tmp_path / "trimmed.mp4"
    with av.open(str(videos.write_video(tmp_path / "a.mp4"))) as source, av.open(str(path), "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in source.demux(video=0):
            if packet.size:
                # The muxer hides negative timestamps with an edit list.
                packet.pts -= 15 * packet.duration
                packet.dts = packet.pts
                packet.stream = stream
                output.mux(packet)
    reader, indices, _, shown_indices = read_video(path)
    assert (reader.error, indices, shown_indices) == (None, list(range(45)), list(range(15, 60)))


@pytest.mark.parametrize(("suffix", "timestamps_ms"), [("mp4", None), ("avi", None), ("mp4", VARIABLE_TIMESTAMPS_MS)])
def test_corrupt_packet_is_listed_and_later_frames_keep_their_indices(tmp_path, suffix, timestamps_ms):
    path = videos.write_video(tmp_path / f"a.{suffix}", timestamps_ms=timestamps_ms, gop_size=1)
    packet_range = videos.list_packet_ranges(path)[23]
    videos.zero_bytes(path, packet_range.start, packet_range.stop)
    reader, indices, _, shown_indices = read_video(path)
    assert indices == shown_indices == [*range(23), *range(24, 60)]
    assert reader.error.reason.endswith("Frames lost: 23.")


@pytest.mark.parametrize(("suffix", "codec"), [("mkv", "mpeg4"), ("avi", "mjpeg"), ("mpg", "mpeg2video")])
def test_indices_follow_timestamps_after_corrupt_container_data(tmp_path, suffix, codec):
    path = videos.write_video(tmp_path / f"a.{suffix}", codec, gop_size=1)
    file_size = path.stat().st_size
    videos.zero_bytes(path, file_size * 45 // 100, file_size * 55 // 100)
    reader, indices, _, shown_indices = read_video(path)
    assert len(indices) < 58
    assert indices[-10:] == shown_indices[-10:] == list(range(50, 60))
    assert "Frames lost: " in reader.error.reason


@pytest.mark.parametrize(
    ("suffix", "expected_reason"), [("avi", "Frames lost: 58-59."), ("mp4", "Frames lost: 58-59."), ("mkv", "ended")]
)
def test_truncation_by_two_frames_is_listed(tmp_path, suffix, expected_reason):
    path = videos.write_video(tmp_path / f"a.{suffix}")
    os.truncate(path, videos.list_packet_ranges(path)[57].stop)
    reader, indices, _, _ = read_video(path)
    assert indices[:57] == list(range(57))
    assert expected_reason in reader.error.reason


def test_non_utf8_name_is_read(tmp_path):
    path = videos.write_video(tmp_path / "a.mkv", frame_count=3).rename(tmp_path / os.fsdecode(b"caf\xe9 %d.mkv"))
    assert read_video(path)[3] == [0, 1, 2]


def test_display_rotation_is_applied(tmp_path):
    path = videos.write_video(tmp_path / "a.mp4", frame_count=1, rotation=90)
    (frame,) = VideoReader(path).read_frames()
    assert np.abs(frame.to_image().mean(2) - np.rot90(videos.create_frame(0)).mean(2)).mean() < 10


def test_16_bit_grayscale_video_uses_intensity_range(tmp_path):
    with av.open(str(tmp_path / "thermal.mkv"), "w") as container:
        stream = container.add_stream("ffv1", 25, width=16, height=16, pix_fmt="gray16le")
        container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((16, 16), 7100, np.uint16), format="gray16le")))
        container.mux(stream.encode())
    (frame,) = VideoReader(tmp_path / "thermal.mkv").read_frames()
    assert np.unique(frame.to_image(IntensityMapping(value_range=(7000, 7255)))).tolist() == [100]


def test_text_is_not_video(tmp_path):
    assert not is_video_content(str(write_file(tmp_path / "notes.nfo", "text\n" * 1000)))
    reader, indices, _, _ = read_video(write_file(tmp_path / "a.mp4", "text"))
    assert indices == []
    assert "unknown video format" in reader.error.reason


def test_concatenated_segments_keep_frames_and_timestamps(tmp_path):
    segment_paths = [tmp_path / f"{start}.nut" for start in (0, 30)]
    for path in segment_paths:
        with open_video_writer(path, videos.FRAME_RATE, (47, 128)) as write_frame:
            for frame_index in range(int(path.stem), int(path.stem) + 30):
                write_frame(videos.create_frame(frame_index), VARIABLE_TIMESTAMPS_MS[frame_index] / 1000)
    concatenate_videos(segment_paths, tmp_path / "all.mp4")
    reader, _, seconds, shown_indices = read_video(tmp_path / "all.mp4")
    assert (reader.error, shown_indices) == (None, list(range(60)))
    assert seconds == pytest.approx(np.array(VARIABLE_TIMESTAMPS_MS) / 1000)
