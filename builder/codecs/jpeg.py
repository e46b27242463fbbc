"""JPEG files, with their pixels as stored: the EXIF orientation is never applied."""

import struct
import warnings
from collections.abc import Iterator

import numpy as np
import PIL.Image

from . import kornia, pillow
from .pillow import MOST_FAST_PIXELS, ORIENTATION, Description

START = b"\xff\xd8\xff"
_END = b"\xff\xd9"
_APP0, _APP1, _SCAN = 0xE0, 0xE1, 0xDA
_EXIF = b"Exif\0\0"
_ONLY_UPRIGHT = _EXIF + struct.pack(">2sHIHHHIH6x", b"MM", 42, 8, 1, ORIENTATION, 3, 1, 1)


def _segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """The marker, start and end of each segment before the pixels."""
    offset, last = 2, len(data) - 10
    while offset < last and data[offset] == 0xFF:
        marker = data[offset + 1]
        if marker in (_SCAN, 0xFF):
            return
        end = offset + 2 + (data[offset + 2] << 8 | data[offset + 3])
        yield marker, offset, end
        offset = end


def _usual_frame(data: bytes) -> tuple[int, int, int] | None:
    """Height, width and channels of a file that has 8 bits, is baseline or progressive, and ends as it should."""
    if data[-2:] == _END:
        for marker, offset, _ in _segments(data):
            if 0xC0 <= marker <= 0xC2 and data[offset + 4] == 8:
                return struct.unpack_from(">HHB", data, offset + 5)
    return None


def decode(data: bytes) -> np.ndarray:
    height, width, channels = _usual_frame(data) or (0, 0, 0)
    if channels in (1, 3) and 0 < width * height <= MOST_FAST_PIXELS:
        pixels = kornia.decode("decode_image_jpegturbo", data, "rgb" if channels == 3 else "mono")
        if pixels is not None:
            return pixels if channels == 3 else pixels[:, :, 0]
    return pillow.decode(data)


def describe(data: bytes) -> Description:
    frame = _usual_frame(data)
    return ("uint8", pillow.shape_of(*frame)) if frame else pillow.describe(data)


def is_rotated(data: bytes) -> bool:
    return _APP1 in [marker for marker, _, _ in _segments(data)] and pillow.is_rotated(data)


def marked_upright(data: bytes) -> bytes:
    """The same compressed pixels, with the EXIF orientation 1."""
    start = end = 2
    exif = _ONLY_UPRIGHT
    for marker, offset, after in _segments(data):
        if marker == _APP0 and offset == 2:
            start = end = after
        elif marker == _APP1 and data.startswith(_EXIF, offset + 4):
            start, end, exif = offset, after, _upright(data[offset + 4 : after])
            break
    return b"".join((data[:start], struct.pack(">BBH", 0xFF, _APP1, len(exif) + 2), exif, data[end:]))


def _upright(block: bytes) -> bytes:
    """Cameras write EXIF blocks that Pillow cannot write back. The orientation matters more than their other tags."""
    exif = PIL.Image.Exif()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            exif.load(block)
            if exif.get(ORIENTATION) == 1:
                return block
            exif[ORIENTATION] = 1
            block = exif.tobytes()
    except Exception:
        return _ONLY_UPRIGHT
    return block if len(block) < 0xFFFE else _ONLY_UPRIGHT
