"""Small videos whose frames show their own index, and ways to damage them."""

from fractions import Fraction

import av
import numpy as np

FRAME_RATE = 25
BIT_COUNT = 8


def create_frame(frame_index):
    """Noise above 8 black or white cells, which encode `frame_index` in binary."""
    image = np.random.default_rng(0).integers(64, 192, (48, 16 * BIT_COUNT, 3), np.uint8)
    image = np.roll(image, 2 * frame_index, axis=1)
    bits = (frame_index >> np.arange(BIT_COUNT)) & 1
    image[32:] = 255 * bits.repeat(16)[:, None]
    return image


def read_frame_index(image):
    bits = image[40, 8::16, 0] > 127
    return int(bits @ (1 << np.arange(BIT_COUNT)))


def write_video(path, codec="mpeg4", frame_count=60, timestamps_ms=None, audio_seconds=0, rotation=0, gop_size=10):
    path.parent.mkdir(parents=True, exist_ok=True)
    muxer_options = {".mkv": {"cluster_time_limit": "300"}, ".mp4": {"movflags": "faststart"}}.get(path.suffix, {})
    with av.open(str(path), "w", container_options=muxer_options) as container:
        stream = container.add_stream(codec, FRAME_RATE, {"g": str(gop_size)})
        stream.cctx.height, stream.cctx.width = create_frame(0).shape[:2]
        if codec == "mjpeg":
            stream.cctx.pix_fmt = "yuvj420p"
        if rotation:
            stream.set_display_rotation(rotation)
        if timestamps_ms:
            stream.cctx.time_base = Fraction(1, 1000)
        if audio_seconds:
            audio_stream = container.add_stream("pcm_s16le", 8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * audio_seconds), np.int16), layout="mono")
            silence.sample_rate = 8000
            container.mux(audio_stream.encode(silence))
        for frame_index in range(frame_count):
            frame = av.VideoFrame.from_ndarray(create_frame(frame_index))
            if timestamps_ms:
                frame.pts = timestamps_ms[frame_index]
                frame.time_base = Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def list_packet_ranges(path):
    """The byte range of each video packet."""
    with av.open(str(path)) as container:
        return [range(packet.pos, packet.pos + packet.size) for packet in container.demux(video=0) if packet.size]


def zero_bytes(path, start, stop):
    content = bytearray(path.read_bytes())
    content[start:stop] = bytes(stop - start)
    path.write_bytes(content)
