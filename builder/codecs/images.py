"""Images as arrays of the values in their files. The content decides the format, as names are often wrong."""

import contextlib
import re
from typing import Any

import numpy as np

from ..errors import DecodeError
from . import jpeg, netpbm, pillow, png, tiff
from .fields import Fields
from .pillow import Description

FORMATS = {
    **dict.fromkeys(("jpg", "jpeg"), "JPEG"),
    **dict.fromkeys(("tif", "tiff"), "TIFF"),
    **dict.fromkeys(("pbm", "pgm", "ppm"), "PPM"),
    **{extension: extension.upper() for extension in ("png", "bmp", "gif", "webp", "tga")},
}

# What stands before the EXIF data in JPEG and HEIC, in PNG, and in WebP. That data begins like a TIFF file.
_EXIF_START = re.compile(rb"(?:Exif\0\0|eXIf|EXIF.{4})(?=II\*\0|MM\0\*)", re.DOTALL)


def decode(data: bytes) -> Any:
    """An array. Only a TIFF whose pages differ in size or dtype gives a list of them."""
    if data[:16] == png.START:
        return png.decode(data)
    if data[:3] == jpeg.START:
        return jpeg.decode(data)
    if data[:4] in tiff.STARTS:
        return tiff.decode(data)
    return netpbm.decode(data) if netpbm.START.match(data) else pillow.decode(data)


def check(data: bytes) -> None:
    """Raise for damage that shows without decoding."""
    if data[:16] == png.START:
        png.check(data)
    else:
        describe(data)


def describe(data: bytes) -> Description:
    """The dtype and shape that `decode` gives, from the header. Of a list, those of its first array."""
    if data[:16] == png.START:
        return png.describe(data)
    if data[:3] == jpeg.START:
        return jpeg.describe(data)
    if data[:4] in tiff.STARTS:
        return tiff.describe(data)[0]
    return pillow.description_of(netpbm.decode(data)) if netpbm.START.match(data) else pillow.describe(data)


def fields_of(data: bytes) -> Fields:
    descriptions = tiff.describe(data) if data[:4] in tiff.STARTS else [describe(data)]
    if len(descriptions) == 1:
        dtype, shape = descriptions[0]
        return (((), dtype, shape),)
    items = [((None,), dtype, shape) for dtype, shape in dict.fromkeys(descriptions)]
    return ((), "list", ()), *items


def _has_palette_or_cmyk(data: bytes) -> bool:
    if data[:16] == png.START:
        return data[25:26] == b"\3"
    if data[:3] == jpeg.START:
        return jpeg.describe(data)[1][2:] == (4,)
    with contextlib.suppress(DecodeError), pillow.opened(data) as image:
        return image.mode in ("P", "PA", "CMYK") and pillow.frame_count(image) == 1
    return False


def decode_photo(data: bytes, as_rgb: bool) -> Any:
    """Like `decode`, but a palette or CMYK becomes RGB. With `as_rgb`, so do grey and RGBA."""
    if _has_palette_or_cmyk(data):
        with pillow.opened(data) as image:
            return np.array(
                image.convert("RGBA").convert("RGB") if "transparency" in image.info else image.convert("RGB")
            )
    pixels = decode(data)
    if not as_rgb or not isinstance(pixels, np.ndarray) or pixels.shape[2:] not in ((), (2,), (4,)):
        return pixels
    if pixels.dtype == bool:
        pixels = np.where(pixels, np.uint8(255), np.uint8(0))
    channels = np.atleast_3d(pixels)
    return channels.take((0, 1, 2) if channels.shape[2] == 4 else (0, 0, 0), axis=2)


def photo_fields(data: bytes, as_rgb: bool) -> Fields:
    """Return the dtype and shape that `decode_photo` gives for a JPEG or a PNG."""
    dtype, shape = describe(data)
    if shape[2:] != (3,) and len(shape) < 4 and (as_rgb or _has_palette_or_cmyk(data)):
        dtype, shape = dtype.replace("bool", "uint8"), (*shape[:2], 3)
    return (((), dtype, shape),)


def is_rotated(data: bytes) -> bool:
    """Whether the EXIF orientation asks viewers to turn or mirror the image. False for bytes that are no image."""
    if data[:16] == png.START:
        return png.is_rotated(data)
    if data[:3] == jpeg.START:
        return jpeg.is_rotated(data)
    return data[:4] in (b"RIFF", *tiff.STARTS) and pillow.is_rotated(data)


def orientation(data: bytes) -> int:
    """The EXIF orientation, from 1 for upright to 8."""
    return pillow.orientation(data) if is_rotated(data) else 1


def upright(data: bytes) -> np.ndarray:
    """Return the pixels as viewers show them, turned by the EXIF orientation."""
    number = orientation(data)
    pixels = decode_photo(data, as_rgb=False)
    if number >= 5:
        pixels = pixels.swapaxes(0, 1)
    if number in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if number in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)


def has_gps_position(data: bytes) -> bool:
    """Return True if a photo's EXIF or XMP data says where it was taken. It also sees that in HEIC and raw files."""
    if b"exif:GPSLatitude" in data:
        return True
    starts = [found.end() for found in _EXIF_START.finditer(data)]
    if data[:4] in tiff.STARTS:
        starts.append(0)
    return any(pillow.has_gps_latitude(data[start:]) for start in starts)


def extension_of(data: bytes) -> str | None:
    """The usual extension for an encoded image, or None for other bytes."""
    if data[:3] == jpeg.START:
        return "jpg"
    try:
        decode(data)
    except DecodeError:
        return None
    if data[:4] in tiff.STARTS:
        return "tif"
    if netpbm.START.match(data):
        return "pbm"
    with pillow.opened(data) as image:
        return next((extension for extension, name in FORMATS.items() if name == image.format), None)
