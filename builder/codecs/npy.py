"""npy files, with the values that `np.load` gives and without its cost for each header."""

import functools
import io
import math
import struct
from typing import Any, NamedTuple

import numpy as np

from ..errors import DecodeError
from . import pickles

MAGIC = b"\x93NUMPY"
_LONGEST_HEADER = 1 << 16

Buffer = bytes | memoryview


class Header(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    fortran: bool
    start: int
    end: int  # Of the array's bytes; for a pickle, which runs to the end of the file, the same as `start`.


def header(data: Buffer) -> Header:
    if len(data) < 12 or data[:6] != MAGIC:
        raise DecodeError("it does not start as an npy file does")
    text_start = 10 if data[6] == 1 else 12  # Version 1 gives the length in two bytes, and later ones in four.
    length = text_start + int.from_bytes(data[8:text_start], "little")
    if length > _LONGEST_HEADER:
        raise DecodeError(f"its npy header claims {length:,} bytes")
    parsed = _parse(bytes(data[:length]))
    if parsed.end > len(data):
        raise DecodeError(f"it is cut: its array needs {parsed.end:,} bytes, and it has {len(data):,}")
    return parsed


@functools.lru_cache(maxsize=1024)
def _parse(raw: bytes) -> Header:
    try:
        if raw[6:8] not in (b"\1\0", b"\2\0", b"\3\0"):
            raise ValueError(f"npy version {raw[6]}.{raw[7]}")
        body = raw[8:]
        if raw[6] == 3:
            # Version 3 is version 2 in UTF-8, and numpy has no public reader for it.
            text = raw[12:].decode().encode("ascii", "backslashreplace")
            body = struct.pack("<I", len(text)) + text
        read = np.lib.format.read_array_header_1_0 if raw[6] == 1 else np.lib.format.read_array_header_2_0
        shape, fortran, dtype = read(io.BytesIO(body), max_header_size=_LONGEST_HEADER)
        if any(type(length) is not int or length < 0 for length in shape):
            raise ValueError(f"the shape {shape}")
    except Exception as error:  # numpy passes on whatever the tokenizer, the parser and `dtype` raise.
        raise DecodeError(f"its npy header is malformed ({str(error)[:200]})") from None
    size = 0 if dtype.hasobject else math.prod(shape) * dtype.itemsize
    return Header(dtype, shape, fortran, len(raw), len(raw) + size)


def loads(data: Buffer) -> Any:
    """The array. A 0-d string gives a `str`, and a 0-d object array the value that it holds."""
    dtype, shape, fortran, start, end = header(data)
    try:
        if dtype.hasobject:
            array = pickles.loads(bytes(data[start:]))
        else:
            array = pickles.array_from_bytes(memoryview(data)[start:end], dtype, shape, fortran)
        if isinstance(array, np.ndarray) and array.ndim == 0 and array.dtype.kind in "UO":
            return array.item()
    except (ValueError, TypeError, OverflowError, SystemError) as error:  # Text that is no Unicode raises SystemError.
        raise DecodeError(f"its array is malformed ({error})") from None
    return array


def as_array(value: Any) -> np.ndarray:
    """The array that `loads` turns back into this value."""
    if isinstance(value, (np.ndarray, np.generic)) or (isinstance(value, str) and not value.endswith("\0")):
        return np.asarray(value)
    box = np.empty((), object)
    box[()] = value
    return box


def dumps(array: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, array, allow_pickle=True)
    return file.getvalue()
