"""npz files. Three ways give the same values, and each hands what it cannot do to the one before it.

`zipfile` reads any zip. `_walk` reads the zips that numpy writes, several times faster. A `_Layout` reads a file
whose names, dtypes and shapes are those of an earlier one, which in a pose set is nearly every file.
"""

import contextlib
import io
import math
import struct
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .. import limits
from ..errors import DecodeError, warn
from . import npy

_END = struct.Struct("<4s6xHIIH")
_CENTRAL = struct.Struct("<4s4xHH4xIIIHHH8xI")
_LOCAL = struct.Struct("<4s22xHH")
_DESCRIPTOR_FLAG = 0x8
_UTF_8_FLAG = 0x800
_ALIGNMENT = 16
_LARGEST_LAYOUT = 1 << 16
_MOST_LAYOUTS = 256


class _Entry(NamedTuple):
    key: str
    body: npy.Buffer
    start: int | None = None  # Where the body is in the file, if it is not compressed.
    checksum_at: int = 0  # Where its CRC is in the central directory.


def loads(data: bytes) -> dict[str, Any]:
    layout = layout_of(data)
    if layout:
        return layout.values(data)
    values, refusals = decoded(bodies(data))
    for key, error in refusals.items():
        warn(f"The key {key!r} of an npz is left as the bytes of its npy file: {error}.")
    return values


def decoded(files: Mapping[str, npy.Buffer]) -> tuple[dict[str, Any], dict[str, DecodeError]]:
    """Each key's value, and why some stay bytes. A pickle that is refused does not hide the other arrays."""
    values: dict[str, Any] = {}
    refusals: dict[str, DecodeError] = {}
    for key, body in files.items():
        try:
            values[key] = value_of(body)
        except DecodeError as error:
            if not npy.header(body).dtype.hasobject or len(refusals) == len(files) - 1:
                raise
            values[key], refusals[key] = bytes(body), error
    return values, refusals


def value_of(body: npy.Buffer) -> Any:
    return npy.loads(body) if body[:6] == npy.MAGIC else bytes(body)


def layout_of(data: bytes) -> "_Layout | None":
    """One object for all whole files with the same keys, dtypes and shapes, if it is cheap to tell."""
    layout = _layouts.get(len(data))
    return layout if layout is not None and layout.fits(data) else None


def bodies(data: bytes) -> dict[str, npy.Buffer]:
    """Each key's npy file, checked against the zip's CRC."""
    try:
        entries = _walk(data)
    except (struct.error, ValueError, zlib.error):
        entries = plain_entries(data)
    by_key = {entry.key: entry.body for entry in entries}
    if len(by_key) < len(entries):
        raise DecodeError("it holds one key twice")
    _learn(data, entries)
    return by_key


def plain_entries(data: bytes) -> list[_Entry]:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            infos = archive.infolist()
            limits.check_inflated(sum(info.file_size for info in infos) - len(data))
            entries = []
            for info in infos:
                if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise ValueError("numpy does not write this compression")
                with archive.open(info) as file:
                    # With no size, `read` would decompress all there is before it looks at the declared size.
                    entries.append(_Entry(info.filename.removesuffix(".npy"), file.read(info.file_size + 1)))
            # A damaged length in the directory makes `zipfile` skip the entries behind it without a word.
            counted = _END.unpack_from(data, data.rindex(b"PK\5\6"))[1]
            if counted not in (len(entries), 0xFFFF):
                raise ValueError(f"it lists {len(entries)} of its {counted} arrays")
            return entries
    except (zipfile.BadZipFile, zlib.error, struct.error, ValueError, EOFError, RuntimeError, OverflowError) as error:
        raise DecodeError(f"it is not a whole npz file ({error})") from None


def _walk(data: bytes) -> list[_Entry]:
    """Raises ValueError for anything unusual, so that `zipfile` decides what that means."""
    end = len(data) - _END.size
    magic, count, directory_size, record, comment_size = _END.unpack_from(data, end)
    if magic != b"PK\5\6" or comment_size or record + directory_size != end:
        raise ValueError
    view = memoryview(data)
    entries = []
    total_size = reached = 0
    for _ in range(count):
        fields = _CENTRAL.unpack_from(data, record)
        magic, flags, method, crc, stored_size, size, name_size, extra_size, comment_size, local = fields
        name = data[record + _CENTRAL.size : record + _CENTRAL.size + name_size]
        local_magic, local_name_size, local_extra_size = _LOCAL.unpack_from(data, local)
        local_name_end = local + _LOCAL.size + local_name_size
        total_size += size
        if (
            (magic, local_magic) != (b"PK\1\2", b"PK\3\4")
            or flags & ~(_DESCRIPTOR_FLAG | _UTF_8_FLAG)
            or method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
            or local < reached
            or total_size > limits.INFLATED_BYTES
            or data[local + _LOCAL.size : local_name_end] != name
        ):
            raise ValueError
        start = local_name_end + local_extra_size
        reached = start + stored_size
        body: npy.Buffer = view[start:reached]
        is_deflated = method == zipfile.ZIP_DEFLATED
        if is_deflated:
            body = zlib.decompressobj(-15).decompress(body, size + 1)
        if len(body) != size or zlib.crc32(body) != crc:
            raise ValueError
        key = name.decode("utf-8" if flags & _UTF_8_FLAG else "ascii").removesuffix(".npy")
        entries.append(_Entry(key, body, None if is_deflated else start, checksum_at=record + 16))
        record += _CENTRAL.size + name_size + extra_size + comment_size
    if record != end:
        raise ValueError
    return entries


class _Layout:
    """Where the arrays are in a file, and the bytes around them, which another file must have too."""

    def __init__(self, data: bytes, entries: list[_Entry]) -> None:
        self._arrays: list[tuple[str, tuple[int, ...], np.dtype, int]] = []  # Each key, shape, dtype and offset.
        self._strings: list[tuple[str, tuple[int, int]]] = []  # The keys that give a `str`, and their npy files.
        frame: list[tuple[int, int]] = []
        npy_files: list[tuple[int, int]] = []
        reached = 0
        for key, body, start, _ in entries:
            header = npy.header(body)
            is_plain = header.dtype.kind in "biufcSU" and not (header.fortran and len(header.shape) > 1)
            if start is None or not is_plain or header.end != len(body):
                raise DecodeError("only plain, stored arrays have a layout")
            npy.loads(body)  # This raises if the array is malformed.
            self._arrays.append((key, header.shape, header.dtype, start + header.start))
            # The frame has the local header, less the time and the CRC, which the directory has too.
            frame += [(reached, reached + 10), (reached + 18, start + header.start)]
            reached = start + len(body)
            npy_files.append((start, reached))
            if header.dtype.kind == "U" and not header.shape:
                self._strings.append((key, (start, reached)))
        for entry in entries:  # And it has the directory, less each time and each CRC.
            frame.append((reached, entry.checksum_at - 4))
            reached = entry.checksum_at + 4
        self._packed: list[tuple[str, tuple[int, ...], np.dtype, int]] = []  # As `_arrays`, in the buffer of `values`.
        padded_arrays = []
        buffer_size = 0
        for key, shape, dtype, offset in self._arrays:
            size = math.prod(shape) * dtype.itemsize
            size += -size % _ALIGNMENT  # A header or the directory follows each array, and serves as its padding.
            self._packed.append((key, shape, dtype, buffer_size))
            padded_arrays.append((offset, offset + size))
            buffer_size += size
        self._padded_arrays_of = _cutter(padded_arrays)
        self._frame_of = _cutter([*frame, (reached, len(data))])
        self._frame = self._frame_of(data)
        self._npy_files_of = _cutter(npy_files)
        self._checksums_of = _cutter([(entry.checksum_at, entry.checksum_at + 4) for entry in entries], "I")

    def fits(self, data: bytes) -> bool:
        same_frame = self._frame_of(data) == self._frame
        return same_frame and tuple(map(zlib.crc32, self._npy_files_of(data))) == self._checksums_of(data)

    def value(self, data: bytes, wanted: str) -> Any:
        for key, shape, dtype, offset in self._arrays:
            if key == wanted:
                array = np.ndarray(shape, dtype, data, offset)
                return array.item() if dtype.kind == "U" and not shape else array.copy()
        return None

    def values(self, data: bytes) -> dict[str, Any]:
        """The arrays lie side by side in one new buffer, which takes half the time of a copy for each."""
        array, buffer = np.ndarray, bytearray().join(self._padded_arrays_of(data))
        values: dict[str, Any] = {key: array(shape, dtype, buffer, start) for key, shape, dtype, start in self._packed}
        for key, (start, end) in self._strings:
            values[key] = npy.loads(data[start:end])
        return values


def _cutter(spans: list[tuple[int, int]], code: str = "") -> Any:
    """A function that cuts these spans out of a file in one call, as bytes or by a `struct` code."""
    parts, reached = ["<"], 0
    for start, end in spans:
        parts += [f"{start - reached}x", code or f"{end - start}s"]
        reached = end
    return struct.Struct("".join(parts)).unpack_from


# By file size. None marks a size that was seen once: a layout costs more than it saves unless files repeat.
_layouts: dict[int, _Layout | None] = {}


def _learn(data: bytes, entries: list[_Entry]) -> None:
    if len(data) > _LARGEST_LAYOUT or not entries or entries[0].start is None or layout_of(data):
        return
    if len(_layouts) > _MOST_LAYOUTS:
        _layouts.clear()
    was_seen_once = _layouts.pop(len(data), "never") is None
    if not was_seen_once:
        _layouts[len(data)] = None
        return
    with contextlib.suppress(DecodeError, struct.error):
        _layouts[len(data)] = _Layout(data, entries)


def dumps(arrays: Mapping[str, np.ndarray]) -> bytes:
    """As `np.savez` writes it, but for any key: `savez` takes `file` and `allow_pickle` for its own arguments."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for key, array in arrays.items():
            archive.writestr(zipfile.ZipInfo(key + ".npy"), npy.dumps(array))
    return file.getvalue()
