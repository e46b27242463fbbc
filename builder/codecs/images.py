"""Images as arrays, equal to `np.asarray(PIL.Image.open(...))`. The usual PNGs take a faster decoder."""

import contextlib
import io
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import kornia_rs
import numpy as np
import PIL.Image
import PIL.ImageMode

from .. import limits
from ..errors import DecodeError, LimitError, MissingError, warn

FORMATS = {
    **dict.fromkeys(("jpg", "jpeg"), "JPEG"),
    **dict.fromkeys(("tif", "tiff"), "TIFF"),
    **dict.fromkeys(("pbm", "pgm", "ppm"), "PPM"),
    **{extension: extension.upper() for extension in ("png", "bmp", "gif", "webp", "tga")},
}
# Pillow goes by content, and for some formats (EPS) it would start another program.
_ALLOWED = tuple(dict.fromkeys(FORMATS.values()))

_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_PNG_END = b"IEND\xaeB`\x82"
_PNG_HEADER = struct.Struct(">16xIIBB")
# By bit depth and colour type: the dtype, the trailing shape, and kornia-rs's name for the mode.
_PNG_MODES = {
    (8, 0): ("uint8", (), "mono"),
    (8, 2): ("uint8", (3,), "rgb"),
    (8, 3): ("uint8", (), "mono"),
    (8, 6): ("uint8", (4,), "rgba"),
    (16, 0): ("uint16", (), "mono"),
}
_MOST_FAST_PIXELS = 1 << 26  # Above this, Pillow and its guard against decompression bombs take over.
_DEEP_COLOUR = (
    "A PNG has 16-bit colour or alpha, of which Pillow decodes the upper 8 bits only. The stored bytes are whole: "
    "read them with decode=False, or store such data as npy."
)


def decode(data: bytes) -> np.ndarray:
    if data[:16] == _PNG_START and len(data) > 32:
        width, height, depth, colour = _PNG_HEADER.unpack_from(data)
        mode = _PNG_MODES.get((depth, colour))
        if mode and 0 < width * height <= _MOST_FAST_PIXELS:
            fast = kornia_rs.io.decode_image_png_u8 if depth == 8 else kornia_rs.io.decode_image_png_u16
            try:
                return fast(data, (height, width), mode[2]).reshape((height, width, *mode[1]))
            except Exception:  # It raises nothing narrower. Pillow has the last word.
                pass
    return decode_with_pillow(data)


def decode_with_pillow(data: bytes) -> np.ndarray:
    check(data)
    with _opened(data) as image:
        return np.array(image)


def check(data: bytes) -> None:
    """Raise for damage that shows without decoding. Pillow's decoder alone does not look at a PNG's CRCs."""
    if not _is_whole_png(data):
        with _opened(data) as image:
            image.verify()
    if data[:16] == _PNG_START and data[24] == 16 and data[25]:
        warn(_DEEP_COLOUR)


def _is_whole_png(data: bytes) -> bool:
    """What Pillow's `verify` checks, for a fraction of its cost. It has the last word on anything else."""
    if data[:16] != _PNG_START or data[-8:] != _PNG_END or len(data) < 57:
        return False
    width, height, _, _ = _PNG_HEADER.unpack_from(data)
    view, at = memoryview(data), 8
    while at < len(data):
        end = at + 8 + int.from_bytes(view[at : at + 4], "big")
        if zlib.crc32(view[at + 4 : end]).to_bytes(4, "big") != data[end : end + 4]:
            return False
        at = end + 4
    return 0 < width * height <= _MOST_FAST_PIXELS


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[PIL.Image.Image]:
    try:
        yield PIL.Image.open(io.BytesIO(data), formats=_ALLOWED)
    except PIL.Image.DecompressionBombError as error:
        raise LimitError(str(error).rstrip(".")) from None
    except PIL.UnidentifiedImageError:
        raise DecodeError("it does not start as an image does") from None
    except Exception as error:  # Pillow's plugins raise many kinds, SyntaxError among them.
        raise DecodeError(f"it is not a whole image ({error})") from None


def describe(data: bytes) -> tuple[str, tuple[int, ...]]:
    """The dtype and shape that `decode` gives, from the header."""
    if data[:16] == _PNG_START and data[-8:] == _PNG_END and len(data) > 32:
        width, height, depth, colour = _PNG_HEADER.unpack_from(data)
        if mode := _PNG_MODES.get((depth, colour)):
            return mode[0], (height, width, *mode[1])
    elif data[:2] == b"\xff\xd8" and data[-2:] == b"\xff\xd9":
        at = 2
        while at + 10 < len(data) and data[at] == 0xFF:
            if 0xC0 <= data[at + 1] <= 0xC2:
                height, width, bands = struct.unpack_from(">HHB", data, at + 5)
                return "uint8", (height, width, bands) if bands > 1 else (height, width)
            at += 2 + (data[at + 2] << 8 | data[at + 3])
    check(data)
    with _opened(data) as image:
        info, (width, height) = PIL.ImageMode.getmode(image.mode), image.size
    bands = len(info.bands)
    return str(np.dtype(info.typestr)), (height, width, bands) if bands > 1 else (height, width)


def extension_of(data: bytes) -> str | None:
    """The usual extension for an encoded image, or None for other bytes."""
    if data[:3] == b"\xff\xd8\xff":
        return "jpg"
    try:
        with _opened(data) as image:
            image.load()
            return next((extension for extension, name in FORMATS.items() if name == image.format), None)
    except DecodeError:
        return None


def openexr() -> Any:
    try:
        import OpenEXR
    except ImportError:
        raise MissingError("it needs OpenEXR: install pose-shards with the extra `exr`") from None
    return OpenEXR


def decode_exr(data: bytes) -> Any:
    """One channel, or R, G and B together, give an array. Several layers give a dict of arrays."""
    exr = openexr()
    try:
        for part in exr.File(io.BytesIO(data), header_only=True).parts:
            low, high = part.header["dataWindow"]
            pixels = (int(high[0]) - int(low[0]) + 1) * (int(high[1]) - int(low[1]) + 1)
            limits.check_inflated(4 * pixels * len(part.header["channels"]))
        parts = exr.File(io.BytesIO(data)).parts
        layers = {
            f"{part.name()}.{name}" if len(parts) > 1 else name: np.array(channel.pixels)
            for part in parts
            for name, channel in part.channels.items()
        }
    except (RuntimeError, ValueError, KeyError) as error:
        raise DecodeError(f"it is not a whole EXR image ({error})") from None
    if not layers:
        raise DecodeError("it is not a whole EXR image")
    return next(iter(layers.values())) if len(layers) == 1 else layers
