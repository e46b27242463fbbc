"""PBM, PGM, PPM and PFM files, with the numbers that they hold. Pillow would rescale them to 255 or 65535."""

import math
import re

import numpy as np

from ..errors import DecodeError
from .pillow import shape_of

START = re.compile(rb"P[1-6Ff][\s#]")
_GAP = rb"(?:\s|#[^\r\n]*[\r\n])"
_SIZE = rb"%s+(\d{1,9})%s+(\d{1,9})" % (_GAP, _GAP)
_BITMAP = re.compile(rb"\s*P([14])%s()%s" % (_SIZE, _GAP))
_OTHER = re.compile(rb"\s*P([2356Ff])%s%s+([-+.\deE]{1,32})%s" % (_SIZE, _GAP, _GAP))


def decode(data: bytes) -> np.ndarray:
    """A file may hold several images, one after the other."""
    pages = []
    end = 0
    try:
        while header := _BITMAP.match(data, end) or _OTHER.match(data, end):
            page, end = _page(data, header)
            pages.append(page)
        if not pages or data[end:].lstrip().startswith(b"P"):
            raise ValueError("a header is cut or malformed")
        return pages[0] if len(pages) == 1 else np.stack(pages, casting="no")
    except (ValueError, TypeError, OverflowError) as error:
        raise DecodeError(f"it is not a whole image ({str(error)[:200]})") from None


def _page(data: bytes, header: re.Match[bytes]) -> tuple[np.ndarray, int]:
    """An image and where it ends. In a bitmap, True is white, as in every other format."""
    kind, width, height, start = header[1], int(header[2]), int(header[3]), header.end()
    shape = shape_of(height, width, 3 if kind in b"36F" else 1)
    count = math.prod(shape)
    if not count:
        raise ValueError("it has no pixels")
    if kind == b"4":
        packed = np.frombuffer(data, np.uint8, height * ((width + 7) // 8), start)
        return np.unpackbits(packed.reshape(height, -1), axis=1, count=width) == 0, start + packed.size
    if kind in b"Ff":
        # The sign of the scale gives the byte order, and the rows run from the bottom up.
        floats = np.frombuffer(data, "<f4" if float(header[4]) < 0 else ">f4", count, start)
        return floats.reshape(shape)[::-1].astype(np.float32, order="C"), start + floats.nbytes
    largest = int(header[4] or 1)
    if not 0 < largest < 1 << 16:
        raise ValueError(f"its largest value is {largest}")
    dtype = np.dtype(np.uint8 if largest < 256 else np.uint16)
    if kind in b"56":
        samples = np.frombuffer(data, dtype.newbyteorder(">"), count, start)
        return samples.reshape(shape).astype(dtype), start + samples.nbytes
    text = re.sub(rb"#[^\r\n]*", b" ", data[start:])
    words = re.findall(rb"\S" if kind == b"1" else rb"\S+", text)  # The digits of a bitmap need no spaces.
    numbers = np.array(list(map(int, words)), np.int64).reshape(shape)
    if numbers.min() < 0 or numbers.max() > largest:
        raise ValueError(f"it has values outside 0 to {largest}")
    return numbers == 0 if kind == b"1" else numbers.astype(dtype), len(data)


def encode_16_bits(pixels: np.ndarray) -> bytes:
    height, width = pixels.shape[:2]
    return b"P%d\n%d %d\n65535\n" % (5 if pixels.ndim == 2 else 6, width, height) + pixels.astype(">u2").tobytes()
