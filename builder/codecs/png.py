"""PNG files, with the samples that they hold. Pillow alone cuts 16-bit colour to 8 bits, and stretches 2 and 4 bits."""

import functools
import struct
import zlib
from collections.abc import Iterator

import numpy as np
import PIL.Image

from ..errors import DecodeError
from . import kornia, pillow
from .pillow import MOST_FAST_PIXELS, Description

START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_END = b"IEND\xaeB`\x82"
_HEADER = struct.Struct(">16xIIBB2xB")  # Width, height, bit depth, colour type, interlacing.
_GREY, _RGB, _PALETTE, _GREY_ALPHA, _RGBA = 0, 2, 3, 4, 6
_CHANNELS = {_GREY: 1, _RGB: 3, _PALETTE: 1, _GREY_ALPHA: 2, _RGBA: 4}
_KORNIA = {
    (8, _PALETTE): ("decode_image_png_u8", "mono"),
    **{
        (depth, colour): (f"decode_image_png_u{depth}", mode)
        for depth in (8, 16)
        for colour, mode in ((_GREY, "mono"), (_RGB, "rgb"), (_RGBA, "rgba"))
    },
}


def _header(data: bytes) -> tuple[int, int, int, int, int]:
    if len(data) < 45:
        raise DecodeError("it is not a whole image (it ends after the PNG header)")
    return _HEADER.unpack_from(data)


def _chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Each chunk's type, and where its body starts and ends."""
    at = 8
    while at < len(data):
        end = at + 8 + int.from_bytes(data[at : at + 4], "big")
        yield data[at + 4 : at + 8], at + 8, end
        at = end + 4


def _is_animated(data: bytes) -> bool:
    if data[37:41] == b"IDAT":
        return False
    return next((kind for kind, _, _ in _chunks(data) if kind in (b"acTL", b"IDAT")), None) == b"acTL"


def decode(data: bytes) -> np.ndarray:
    width, height, depth, colour, _ = _header(data)
    if (fast := _KORNIA.get((depth, colour))) and 0 < width * height <= MOST_FAST_PIXELS and not _is_animated(data):
        pixels = kornia.decode(fast[0], data, (height, width), fast[1])
        if pixels is not None:
            return pixels.reshape(pillow.shape_of(height, width, _CHANNELS[colour]))
    return decode_with_pillow(data)


def decode_with_pillow(data: bytes) -> np.ndarray:
    _, _, depth, colour, interlaced = _header(data)
    if depth == 16 and colour != _GREY:
        return _deep_colour(data, colour, interlaced)
    pixels = pillow.decode(data)
    if colour == _GREY and depth in (2, 4):
        return pixels // np.uint8(255 // (2**depth - 1))
    return pixels.astype(np.uint16, copy=False) if depth == 16 else pixels  # Before 10.3, Pillow gives int32.


def _deep_colour(data: bytes, colour: int, interlaced: int) -> np.ndarray:
    """Pillow keeps one byte of each sample, so it is asked once for the high bytes and once for the low ones."""
    pillow.check(data)
    with pillow.opened(data) as image:
        if pillow.frame_count(image) > 1:
            raise DecodeError("it is an animated PNG with 16-bit colour. Store the frames as a TIFF or as npy")
        stream = b"".join(data[start:end] for kind, start, end in _chunks(data) if kind == b"IDAT")

        def unpacked(raw_mode: str) -> np.ndarray:
            return np.asarray(PIL.Image.frombytes(image.mode, image.size, stream, "zip", raw_mode, interlaced))

        if colour == _GREY_ALPHA:
            return unpacked("RGBA").view(">u2").astype(np.uint16)
        return unpacked(image.mode + ";16B").astype(np.uint16) << 8 | unpacked(image.mode + ";16L")


def describe(data: bytes) -> Description:
    width, height, depth, colour, _ = _header(data)
    if _is_animated(data):
        return pillow.description_of(decode(data))
    if data[-8:] != _END or colour not in _CHANNELS:
        pillow.check(data)
    dtype = "uint16" if depth == 16 else "bool" if (depth, colour) == (1, _GREY) else "uint8"
    return dtype, pillow.shape_of(height, width, _CHANNELS[colour])


def check(data: bytes) -> None:
    """What Pillow's `verify` checks, for a fraction of its cost. Pillow's decoder alone does not look at the CRCs."""
    width, height, *_ = _header(data)
    view = memoryview(data)
    if (
        data[-8:] != _END
        or len(data) < 57
        or not 0 < width * height <= MOST_FAST_PIXELS
        or any(zlib.crc32(view[at - 4 : end]).to_bytes(4, "big") != data[end : end + 4] for _, at, end in _chunks(data))
    ):
        pillow.check(data)


def is_rotated(data: bytes) -> bool:
    """The orientation is in the chunk eXIf, or in a text chunk that holds EXIF or XMP."""
    at = 33
    while data[at + 4 : at + 8] == b"IDAT":
        at += 12 + int.from_bytes(data[at : at + 4], "big")
    tagged = at + 12 < len(data) and any(
        kind == b"eXIf" or (kind != b"IDAT" and data.startswith((b"XML:com", b"Raw profile", b"exif"), start))
        for kind, start, _ in _chunks(data)
    )
    return tagged and pillow.is_rotated(data)


def suits_pillow(data: bytes) -> bool:
    """Whether `PIL.Image.open` gives what `decode` gives."""
    _, _, depth, colour, _ = _header(data)
    if depth == 16:
        return colour == _GREY and _pillow_keeps_16_bits() and not _is_animated(data)
    return not (colour == _GREY and depth in (2, 4)) and not _is_animated(data)


@functools.cache
def _pillow_keeps_16_bits() -> bool:
    return tuple(map(int, PIL.__version__.split(".")[:2])) >= (10, 3)


def encode_16_bits(pixels: np.ndarray) -> bytes:
    """Pillow writes 16 bits for grey alone."""
    height, width, channels = pixels.shape
    colour = {2: _GREY_ALPHA, 3: _RGB, 4: _RGBA}[channels]
    rows = np.ascontiguousarray(pixels, ">u2").view(np.uint8).reshape(height, -1)
    # Filter 2: each row as its difference from the row above, which compresses better.
    filtered = np.insert(np.diff(rows, axis=0, prepend=np.uint8(0)), 0, 2, axis=1)
    header = struct.pack(">IIBB3x", width, height, 16, colour)
    return START[:8] + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + header, b"IDAT" + zlib.compress(filtered.tobytes()), b"IEND")
    )
