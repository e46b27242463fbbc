"""From a decoded frame to its pixels.

FFmpeg's own RGB changes with its version and with the CPU. So the conversion is ours: chroma is repeated, and the
matrix has multiples of 1/1024, which OpenCV applies without any rounding of its own. Any part of a frame then has the
same values as the whole.
"""

import functools
import re
from typing import Any

import numpy as np
import xxhash

from ...errors import SetupError

Box = tuple[int, int, int, int]  # Left, top, right and bottom, of which the last two are outside.
# By FFmpeg's number of a colour space, the shares of red and blue in the luma. All others are BT.601, as in FFmpeg.
_LUMA_SHARES = {1: (0.2126, 0.0722), 9: (0.2627, 0.0593), 10: (0.2627, 0.0593)}
_FULL_RANGE = 2


@functools.cache
def libraries() -> tuple[Any, Any]:
    """Return PyAV and OpenCV."""
    try:
        import av
        import cv2
    except ImportError:
        raise SetupError("Videos need PyAV and OpenCV: install pose-shards with the extra `video`.") from None
    cv2.setNumThreads(0)  # A pool of threads that has run hangs the children of a fork.
    return av, cv2


@functools.cache
def _row_bytes(pixel_format: str) -> tuple[int, ...]:
    """Return the bytes that a pixel takes in each plane. A palette has no entry."""
    described = libraries()[0].VideoFormat(pixel_format)
    if not described.is_planar:
        return ((described.padded_bits_per_pixel + 7) // 8,)
    sizes: dict[int, int] = {}
    for component in described.components:
        sizes[component.plane] = sizes.get(component.plane, 0) + (component.bits + 7) // 8
    return tuple(sizes[plane] for plane in sorted(sizes))


def planes(frame: Any) -> list[np.ndarray]:
    """Return the bytes of each plane's rows, without their padding and without a copy."""
    return [
        np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width * size]
        for plane, size in zip(frame.planes, _row_bytes(frame.format.name), strict=False)
    ]


def checksum(frame: Any) -> int:
    state = xxhash.xxh3_64()
    for plane in planes(frame):
        state.update(np.ascontiguousarray(plane).data)
    return state.intdigest()


def quarter_turns(frame: Any) -> int:
    """Return how often a player turns the frame counterclockwise."""
    return int(round(frame.rotation / 90) % 4)


def describe(frame: Any, turns: int) -> tuple[str, tuple[int, ...]]:
    """Return the dtype and the shape that `convert` gives."""
    size = (frame.width, frame.height) if turns % 2 else (frame.height, frame.width)
    name, is_deep = frame.format.name, frame.format.components[0].bits > 8
    if name.startswith("gray"):
        return "uint16" if is_deep else "uint8", size
    return "uint16" if is_deep and frame.format.is_rgb else "uint8", (*size, 3)


def convert(frame: Any, turns: int, box: Box | None = None, out: np.ndarray | None = None) -> np.ndarray:
    """Return the frame as a player shows it, or this box of that. Grey stays grey, and YUV becomes 8-bit RGB."""
    width, height = (frame.height, frame.width) if turns % 2 else (frame.width, frame.height)
    left, top, right, bottom = box or (0, 0, width, height)
    for _ in range(turns):
        left, top, right, bottom = height - bottom, left, height - top, right
        width, height = height, width
    if _is_planar_yuv(frame.format.name):
        pixels = _from_yuv(frame, (left, top, right, bottom), None if turns else out)
    else:
        pixels = _from_other(frame, (left, top, right, bottom))
    if out is None:
        return np.array(np.rot90(pixels, turns), order="C") if turns or pixels.base is not None else pixels
    if pixels is not out:
        out[...] = np.rot90(pixels, turns)
    return out


@functools.cache
def _is_planar_yuv(pixel_format: str) -> bool:
    return bool(re.fullmatch(r"yuv[aj]?4\d\dp(\d+le)?", pixel_format))


@functools.cache
def _matrix(colour_space: int, is_full_range: bool, bits: int) -> np.ndarray:
    red_share, blue_share = _LUMA_SHARES.get(colour_space, (0.299, 0.114))
    green_share = 1 - red_share - blue_share
    luma, chroma = (1, 1) if is_full_range else (255 / 219, 255 / 224)
    to_red, to_blue = 2 * (1 - red_share) * chroma, 2 * (1 - blue_share) * chroma
    to_green = -to_blue * blue_share / green_share, -to_red * red_share / green_share
    weights = np.rint(1024 * np.array([[luma, 0, to_red], [luma, *to_green], [luma, to_blue, 0]]))
    offsets = -weights @ (0 if is_full_range else 16, 128, 128) + 0.25 / (1 << bits - 8)  # No tie to round.
    return np.asarray(np.column_stack([weights / (1 << bits - 8), offsets]) / 1024)


def _from_yuv(frame: Any, box: Box, out: np.ndarray | None) -> np.ndarray:
    _, cv2 = libraries()
    left, top, right, bottom = box
    bits = frame.format.components[0].bits
    luma, *chroma = (plane.view("<u2") if bits > 8 else plane for plane in planes(frame)[:3])
    step_y, step_x = (round(whole / part) for whole, part in zip(luma.shape, chroma[0].shape, strict=True))
    channels = [luma[top:bottom, left:right]]
    for plane in chroma:
        part = plane[top // step_y : -(-bottom // step_y), left // step_x : -(-right // step_x)]
        repeated = cv2.resize(part, None, None, step_x, step_y, cv2.INTER_NEAREST)
        channels.append(repeated[top % step_y :, left % step_x :][: bottom - top, : right - left])
    is_full_range = frame.color_range == _FULL_RANGE or frame.format.name.startswith("yuvj")
    matrix = _matrix(int(frame.colorspace), is_full_range, bits)
    if bits > 8:
        return np.asarray(cv2.transform(cv2.merge(channels).astype(float), matrix).round().clip(0, 255), np.uint8)
    pixels: np.ndarray = cv2.transform(cv2.merge(channels), matrix, out)
    return pixels


def _from_other(frame: Any, box: Box) -> np.ndarray:
    av, _ = libraries()
    left, top, right, bottom = box
    name, bits = frame.format.name, frame.format.components[0].bits
    if name.startswith("gray"):
        plane = planes(frame)[0]
        values = plane.view(">u2" if frame.format.is_big_endian else "<u2").astype(np.uint16) if bits > 8 else plane
        return values[top:bottom, left:right]
    # These formats are only packed in another way, so FFmpeg changes no value.
    repacker = av.video.reformatter.VideoReformatter()
    if frame.format.is_rgb or frame.format.has_palette:
        repacked = repacker.reformat(frame, format="rgb48le" if bits > 8 else "rgb24", threads=1)
        return np.asarray(repacked.to_ndarray()[top:bottom, left:right])
    planar = "yuv420p" if name.startswith("nv") else "yuv422p"
    return _from_yuv(repacker.reformat(frame, format=planar, threads=1), box, None)


def as_png(image: np.ndarray) -> bytes:
    _, cv2 = libraries()
    return bytes(cv2.imencode(".png", image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1])
