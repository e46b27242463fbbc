"""Image files in a form from which the standard `datasets.Image` gives the file's values, and keeps them.

That feature opens a file with Pillow and applies its EXIF orientation. When `map` writes the image back, it saves it in
the format that it came in, which for JPEG and WebP loses detail each time.
"""

import contextlib
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.Image

from ..codecs import images, jpeg, pillow, png
from ..errors import DecodeError


def fits(dtype: str, shape: Sequence[int]) -> bool:
    """Whether a PIL image can hold such an array."""
    if len(shape) == 2:
        return dtype in ("bool", "uint8", "uint16", "int32", "float32")
    return len(shape) == 3 and dtype == "uint8" and 2 <= shape[2] <= 4


def from_file(data: bytes) -> bytes | None:
    """None if no PIL image can hold the file's values."""
    images.check(data)
    if data[:3] == jpeg.START:
        # For any image that has an orientation, `datasets` gives a copy with no format, which it saves without loss.
        return jpeg.marked_upright(data)
    if data[:16] == png.START and png.suits_pillow(data) and not png.is_rotated(data):
        return data
    pixels = images.decode(data)
    if not isinstance(pixels, np.ndarray) or not fits(*pillow.description_of(pixels)):
        return None
    with contextlib.suppress(DecodeError), pillow.opened(data) as image:
        opened = np.asarray(image)
        if opened.dtype == pixels.dtype and np.array_equal(opened, pixels):
            return _lossless(image.copy())  # It keeps its palette and its mode.
    return from_pixels(pixels)


def from_pixels(pixels: Any) -> bytes | None:
    if isinstance(pixels, np.ndarray) and fits(*pillow.description_of(pixels)):
        return _lossless(PIL.Image.fromarray(pixels))
    return None


def _lossless(image: PIL.Image.Image) -> bytes:
    image.info = {key: value for key, value in image.info.items() if key == "transparency"}
    kind = "PNG" if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA") else "TIFF"
    file = io.BytesIO()
    image.save(file, kind, compress_level=1)
    return file.getvalue()
