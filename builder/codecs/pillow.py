"""Pillow, for the images whose values it leaves as they are."""

import contextlib
import io
import warnings
from collections.abc import Iterator

import numpy as np
import PIL.Image
import PIL.ImageMode
import PIL.ImageSequence

from .. import limits
from ..errors import DecodeError, LimitError, ShardError, raise_if_about_setup

Description = tuple[str, tuple[int, ...]]  # A dtype and a shape.

MOST_FAST_PIXELS = 1 << 26  # Above this, Pillow and its guard against decompression bombs take over.
_GPS_TAGS, _GPS_LATITUDE = 0x8825, 2
ORIENTATION = 274  # The tag, in EXIF and in TIFF.
# Pillow goes by content, and for some formats (EPS) it would start another program.
_ALLOWED = ("JPEG", "TIFF", "PNG", "BMP", "GIF", "WEBP", "TGA")


@contextlib.contextmanager
def opened(data: bytes) -> Iterator[PIL.Image.Image]:
    try:
        yield PIL.Image.open(io.BytesIO(data), formats=_ALLOWED)
    except ShardError:
        raise
    except PIL.Image.DecompressionBombError as error:
        raise LimitError(str(error).rstrip(".")) from None
    except PIL.UnidentifiedImageError:
        raise DecodeError("it does not start as an image does") from None
    except Exception as error:  # Pillow's plugins raise many kinds, SyntaxError among them.
        raise_if_about_setup(error)
        raise DecodeError(f"it is not a whole image ({error})") from None


def frame_count(image: PIL.Image.Image) -> int:
    """The further images in a camera's JPEG (MPO) are previews and gain maps, not frames."""
    return 1 if image.format == "MPO" else getattr(image, "n_frames", 1)


def decode(data: bytes) -> np.ndarray:
    check(data)
    with opened(data) as image:
        if frame_count(image) == 1:
            return np.array(image)
        limits.check_inflated(4 * image.width * image.height * frame_count(image))
        frames = [frame.copy() for frame in PIL.ImageSequence.Iterator(image)]
        # The frames of a GIF can each have a palette, so Pillow gives colours from the second on.
        return np.stack([np.asarray(frame.convert(frames[-1].mode)) for frame in frames])


def check(data: bytes) -> None:
    with opened(data) as image:
        image.verify()


def describe(data: bytes) -> Description:
    check(data)
    with opened(data) as image:
        if frame_count(image) > 1:
            return description_of(decode(data))
        mode = PIL.ImageMode.getmode(image.mode)
        return str(np.dtype(mode.typestr)), shape_of(image.height, image.width, len(mode.bands))


def orientation(data: bytes) -> int:
    """The EXIF orientation, from 1 for upright to 8. It is 1 for a file that has none or is no image."""
    with contextlib.suppress(DecodeError, LimitError), opened(data) as image:
        tag = image.getexif().get(ORIENTATION, 1)
        return int(tag) if tag in range(2, 9) else 1
    return 1


def is_rotated(data: bytes) -> bool:
    return orientation(data) != 1


def shape_of(height: int, width: int, channels: int) -> tuple[int, ...]:
    return (height, width, channels) if channels > 1 else (height, width)


def description_of(pixels: np.ndarray) -> Description:
    return str(pixels.dtype), pixels.shape


def has_gps_latitude(exif_data: bytes) -> bool:
    tags = PIL.Image.Exif()
    with contextlib.suppress(Exception), warnings.catch_warnings():  # Damaged tags can raise nearly anything.
        warnings.simplefilter("ignore")
        tags.load(exif_data)
        return _GPS_LATITUDE in tags.get_ifd(_GPS_TAGS)
    return False
