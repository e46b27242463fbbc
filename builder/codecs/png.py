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
_AFTER_HEADER = 33
_SHORTEST = 57  # The header, an empty IDAT and the end.
_HEADER = struct.Struct(">16xIIBB2xB")  # Width, height, bit depth, colour type, interlacing.
_GREY, _RGB, _PALETTE, _GREY_ALPHA, _RGBA = 0, 2, 3, 4, 6
_CHANNELS = {_GREY: 1, _RGB: 3, _PALETTE: 1, _GREY_ALPHA: 2, _RGBA: 4}
_KORNIA = {
    (8, _PALETTE): ("decode_image_png_u8", "mono"),
    (8, _GREY): ("decode_image_png_u8", "mono"),
    (8, _RGB): ("decode_image_png_u8", "rgb"),
    (8, _RGBA): ("decode_image_png_u8", "rgba"),
    (16, _GREY): ("decode_image_png_u16", "mono"),
    (16, _RGB): ("decode_image_png_u16", "rgb"),
    (16, _RGBA): ("decode_image_png_u16", "rgba"),
}


def _header(data: bytes) -> tuple[int, int, int, int, int]:
    if len(data) < 45:
        raise DecodeError("it is not a whole image (it ends after the PNG header)")
    return _HEADER.unpack_from(data)


def _chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Each chunk's type, and where its body starts and ends."""
    offset = 8
    while offset < len(data):
        end = offset + 8 + int.from_bytes(data[offset : offset + 4], "big")
        yield data[offset + 4 : offset + 8], offset + 8, end
        offset = end + 4


def _is_animated(data: bytes) -> bool:
    if data[37:41] == b"IDAT":
        return False
    return next((kind for kind, _, _ in _chunks(data) if kind in (b"acTL", b"IDAT")), None) == b"acTL"


def decode(data: bytes) -> np.ndarray:
    width, height, depth, colour, _ = _header(data)
    if (depth, colour) in _KORNIA and 0 < width * height <= MOST_FAST_PIXELS and not _is_animated(data):
        function, mode = _KORNIA[depth, colour]
        pixels = kornia.decode(function, data, (height, width), mode)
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
    shape = pillow.shape_of(height, width, _CHANNELS[colour])
    if (depth, colour) == (1, _GREY):
        return "bool", shape
    return "uint16" if depth == 16 else "uint8", shape


def check(data: bytes) -> None:
    """What Pillow's `verify` checks, for a fraction of its cost. Pillow's decoder alone does not look at the CRCs."""
    width, height, *_ = _header(data)
    is_usual = data[-8:] == _END and len(data) >= _SHORTEST and 0 < width * height <= MOST_FAST_PIXELS
    if not is_usual or not _has_right_checksums(data):
        pillow.check(data)


def _has_right_checksums(data: bytes) -> bool:
    view = memoryview(data)
    for _, start, end in _chunks(data):
        if zlib.crc32(view[start - 4 : end]).to_bytes(4, "big") != data[end : end + 4]:
            return False
    return True


def is_rotated(data: bytes) -> bool:
    """The orientation is in the chunk eXIf, or in a text chunk that holds EXIF or XMP."""
    offset = _AFTER_HEADER
    while data[offset + 4 : offset + 8] == b"IDAT":
        offset += 12 + int.from_bytes(data[offset : offset + 4], "big")
    if offset + 12 >= len(data):  # Most files have only pixels between their header and their end.
        return False
    for kind, start, _ in _chunks(data):
        if kind == b"eXIf" or (kind != b"IDAT" and data.startswith((b"XML:com", b"Raw profile", b"exif"), start)):
            return pillow.is_rotated(data)
    return False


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
    return (
        START[:8] + _chunk(b"IHDR", header) + _chunk(b"IDAT", zlib.compress(filtered.tobytes())) + _chunk(b"IEND", b"")
    )


def _chunk(kind: bytes, body: bytes) -> bytes:
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
