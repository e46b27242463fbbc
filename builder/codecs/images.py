"""Images as arrays of the values in their files. The content decides the format, as names are often wrong."""

from typing import Any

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
