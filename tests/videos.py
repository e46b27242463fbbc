"""Small videos, tidy and awkward, and what a decode from their start gives. It uses no code of the package."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np

X264 = {"g": "10", "bf": "3", "sc_threshold": "0"}
X265 = "keyint=10:bframes=3:scenecut=0:log-level=none:pools=none"


def frame_image(number, size=(48, 64), seed=0):
    """Return a texture that moves, so that a wrong reference shows, under a bar whose length is the frame's number."""
    height, width = size
    texture = np.random.default_rng(seed).integers(30, 220, (height // 4 + 1, width // 4 + 1, 3), np.uint8)
    image = np.roll(texture.repeat(4, 0).repeat(4, 1)[:height, :width], number, 1)
    image[:4] = 0
    image[:4, : number % width] = 255
    return image


def write(
    path, frames=40, codec="libx264", options=X264, pixel_format="yuv420p", size=(48, 64), *, seed=0, times=None,
    rotation=0, tag=None, colours=None, change=lambda packets: packets, images=None,
):  # fmt: skip
    """`change` gets the list of packets before they are muxed."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if codec.startswith("libx264"):  # On a CPU with AVX-512, its bytes otherwise differ from run to run.
        options = options | {"x264-params": ":".join(filter(None, [options.get("x264-params"), "cpu-independent=1"]))}
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, 30, dict(options))
        stream.height, stream.width = size
        stream.pix_fmt, stream.thread_count = pixel_format, 1
        if rotation:
            stream.set_display_rotation(rotation)
        if tag:
            stream.codec_tag = tag
        if colours:
            stream.codec_context.colorspace, stream.codec_context.color_range = colours
        packets = []
        for number in range(frames):
            image = frame_image(number, size, seed) if images is None else images[number]
            frame = av.VideoFrame.from_ndarray(image, "rgb24")
            frame.pts, frame.time_base = times[number] if times else number, Fraction(1, 30)
            packets += stream.encode(frame)
        file.mux(change([*packets, *stream.encode()]))
    return str(path)


def hide_start(packets):
    for packet in packets:
        packet.pts, packet.dts = packet.pts - 13, packet.dts - 13
    return packets


def flag_all_as_keyframes(packets):
    for packet in packets:
        packet.is_keyframe = True
    return packets


AWKWARD = {
    "b_frames.mp4": {},
    "no_b_frames.mp4": {"options": {"g": "10", "bf": "0"}},
    "open_groups.mp4": {"options": X264 | {"x264-params": "open-gop=1:b-adapt=0"}},
    "intra_refresh.mp4": {"options": {"g": "10", "x264-params": "intra-refresh=1:ref=1"}},
    "false_keyframes.mkv": {"change": flag_all_as_keyframes},
    "edit_list.mp4": {"change": hide_start},
    "variable_rate.mp4": {"times": [number + 7 * (number > 12) + number // 3 for number in range(40)]},
    "transport.ts": {},
    "starts_in_a_group.ts": {"change": lambda packets: packets[4:]},
    "no_times.avi": {},
    "bare.h264": {},
    "turned_90.mp4": {"rotation": 90},
    "turned_180.mov": {"rotation": 180},
    "turned_270.mp4": {"rotation": -90},
    "odd_444.mp4": {"pixel_format": "yuv444p", "size": (47, 63)},
    "ten_bits.mp4": {"pixel_format": "yuv420p10le"},
    "full_709.mp4": {"colours": (1, 2)},
    "rgb.mp4": {"codec": "libx264rgb", "pixel_format": "rgb24"},
    "hevc_open.mp4": {"codec": "libx265", "options": {"x265-params": X265}},
    "hevc_open.ts": {"codec": "libx265", "options": {"x265-params": X265}},
    "vp8.webm": {"codec": "libvpx", "options": {"g": "10"}},
    "vp9_odd.webm": {"codec": "libvpx-vp9", "options": {"g": "10", "cpu-used": "8"}, "size": (47, 63)},
    "av1.mp4": {"codec": "libsvtav1", "options": {"g": "10", "preset": "12"}, "size": (64, 64)},
    "mpeg2.ts": {"codec": "mpeg2video", "options": {"g": "10", "bf": "2"}},
    "xvid.avi": {"codec": "mpeg4", "options": {"g": "10", "bf": "2", "flags": "+bitexact"}, "tag": "XVID"},
    "dropped_frame.avi": {"codec": "mpeg4", "options": {"g": "10"}, "times": [n + (n > 12) for n in range(40)]},
    "mjpeg.avi": {"codec": "mjpeg", "options": {}, "pixel_format": "yuvj422p"},
    "ffv1_709.mkv": {"codec": "ffv1", "options": {"g": "10"}, "colours": (1, 1)},
    "ffv1_grey_16.mkv": {"codec": "ffv1", "options": {"g": "10"}, "pixel_format": "gray16le"},
    "raw_grey.avi": {"codec": "rawvideo", "options": {}, "pixel_format": "gray"},
    "raw_bgr.avi": {"codec": "rawvideo", "options": {}, "pixel_format": "bgr24"},
}


def decoded(source):
    with av.open(source) as file:
        return list(file.decode(video=0))


def pixels_of(frame):
    """Return what docs/video.md promises, in plain integers."""
    name = frame.format.name
    if name.startswith("gray") or frame.format.is_rgb:
        image = frame.to_ndarray(format=name if name.startswith("gray") else "rgb24")
        return np.rot90(image, round(frame.rotation / 90))
    bits = frame.format.components[0].bits
    channels = []
    for plane in frame.planes:
        values = np.frombuffer(plane, "<u2" if bits > 8 else "u1").reshape(plane.height, -1)[:, : plane.width]
        values = values.repeat(round(frame.height / plane.height), 0).repeat(round(frame.width / plane.width), 1)
        channels.append(values[: frame.height, : frame.width].astype(int))
    red, blue = (0.2126, 0.0722) if frame.colorspace == 1 else (0.299, 0.114)
    is_full = frame.color_range == 2
    luma, chroma = (1, 1) if is_full else (255 / 219, 255 / 224)
    to_red, to_blue, green = 2 * (1 - red) * chroma, 2 * (1 - blue) * chroma, 1 - red - blue
    matrix = [[luma, 0, to_red], [luma, -to_blue * blue / green, -to_red * red / green], [luma, to_blue, 0]]
    centred = np.dstack(channels) - (np.array([0 if is_full else 16, 128, 128]) << bits - 8)
    image = (centred @ np.rint(1024 * np.array(matrix)).astype(int).T + (512 << bits - 8)) >> bits + 2
    return np.rot90(image.clip(0, 255).astype("u1"), round(frame.rotation / 90))


def images_of(source):
    return [np.ascontiguousarray(pixels_of(frame)) for frame in decoded(source)]
