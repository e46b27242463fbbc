"""npz files. Three ways give the same values, and each hands what it cannot do to the one before it.

`zipfile` reads any zip. `_walk` reads the zips that numpy writes, several times faster. A `_Layout` reads a file
whose names, dtypes and shapes are those of an earlier one, which in a pose set is nearly every file.
"""

import io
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
_LARGEST_LAYOUT = 1 << 16
_MOST_LAYOUTS = 256


class _Entry(NamedTuple):
    key: str
    body: npy.Buffer
    start: int | None = None  # Where the body is in the file, if it is stored as it is,
    checksum_at: int = 0  # and where its CRC is in the central directory.


def loads(data: bytes) -> dict[str, Any]:
    if layout := layout_of(data):
        return layout.values(data)
    values, refusals = decoded(bodies(data))
    for key, error in refusals.items():
        warn(f"The key {key!r} of an npz is left as the bytes of its npy file: {error}.")
    return values


def decoded(files: Mapping[str, npy.Buffer]) -> tuple[dict[str, Any], dict[str, DecodeError]]:
    """Each key's value, and why some stay bytes. A pickle that is refused does not hide the other arrays."""
    values, refusals = dict[str, Any](), dict[str, DecodeError]()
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
    found = {entry.key: entry.body for entry in entries}
    if len(found) < len(entries):
        raise DecodeError("it holds one key twice")
    _learn(data, entries)
    return found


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
    magic, count, length, at, comment = _END.unpack_from(data, end)
    if magic != b"PK\5\6" or comment or at + length != end:
        raise ValueError
    view, entries, total, reached = memoryview(data), [], 0, 0
    for _ in range(count):
        magic, flags, method, crc, packed, size, name_length, extra, comment, local = _CENTRAL.unpack_from(data, at)
        name = data[at + 46 : at + 46 + name_length]
        local_magic, local_name_length, local_extra = _LOCAL.unpack_from(data, local)
        start = local + 30 + local_name_length + local_extra
        total += size
        if (
            (magic, local_magic) != (b"PK\1\2", b"PK\3\4")
            or flags & ~0x808
            or method not in (0, 8)
            or local < reached
            or total > limits.INFLATED_BYTES
            or data[local + 30 : local + 30 + local_name_length] != name
        ):
            raise ValueError
        reached = start + packed
        body: npy.Buffer = view[start:reached]
        if method:
            body = zlib.decompressobj(-15).decompress(body, size + 1)
        if len(body) != size or zlib.crc32(body) != crc:
            raise ValueError
        key = name.decode("utf-8" if flags & 0x800 else "ascii").removesuffix(".npy")
        entries.append(_Entry(key, body, None if method else start, at + 16))
        at += 46 + name_length + extra + comment
    if at != end:
        raise ValueError
    return entries


class _Layout:
    """Where the arrays are in a file, and the bytes around them, which another file must have too."""

    def __init__(self, data: bytes, entries: list[_Entry]) -> None:
        self._arrays = []
        fixed, spans, reached = [], [], 0
        for key, body, start, _ in entries:
            dtype, shape, fortran, first, last = npy.header(body)
            if start is None or dtype.kind not in "biufcSU" or (fortran and len(shape) > 1):
                raise DecodeError("only plain, stored arrays have a layout")
            npy.loads(body)
            self._arrays.append((key, shape, dtype, start + first))
            # The local header, less the time and the CRC, which the directory has too.
            fixed += [(reached, reached + 10), (reached + 18, start + first)]
            reached = start + len(body)
            spans.append((start, reached))
            if last != len(body):
                raise DecodeError("only plain, stored arrays have a layout")
        for entry in entries:
            fixed.append((reached, entry.checksum_at - 4))
            reached = entry.checksum_at + 4
        self._fixed = _picker([*fixed, (reached, len(data))])
        self._expected = self._fixed(data)
        self._bodies = _picker(spans)
        self._checksums = _picker([(entry.checksum_at, entry.checksum_at + 4) for entry in entries], "I")
        self._strings = [(key, span) for (key, shape, dtype, _), span in zip(self._arrays, spans, strict=True)
                         if dtype.kind == "U" and not shape]  # fmt: skip

    def fits(self, data: bytes) -> bool:
        same_frame = self._fixed(data) == self._expected
        return same_frame and tuple(map(zlib.crc32, self._bodies(data))) == self._checksums(data)

    def value(self, data: bytes, wanted: str) -> Any:
        for key, shape, dtype, at in self._arrays:
            if key == wanted:
                array = np.ndarray(shape, dtype, data, at)
                return array.item() if dtype.kind == "U" and not shape else array.copy()
        return None

    def values(self, data: bytes) -> dict[str, Any]:
        array = np.ndarray
        values: dict[str, Any] = {key: array(shape, dtype, data, at).copy() for key, shape, dtype, at in self._arrays}
        for key, (start, end) in self._strings:
            values[key] = npy.loads(data[start:end])
        return values


def _picker(spans: list[tuple[int, int]], code: str = "") -> Any:
    """A function that cuts these spans out of a file in one call."""
    parts, reached = ["<"], 0
    for start, end in spans:
        parts.append(f"{start - reached}x{code or f'{end - start}s'}")
        reached = end
    return struct.Struct("".join(parts)).unpack_from


# By file size. None marks a size that was seen once: a layout costs more than it saves unless files repeat.
_layouts: dict[int, _Layout | None] = {}


def _learn(data: bytes, entries: list[_Entry]) -> None:
    if len(data) > _LARGEST_LAYOUT or not entries or entries[0].start is None or layout_of(data):
        return
    if len(_layouts) > _MOST_LAYOUTS:
        _layouts.clear()
    if _layouts.pop(len(data), True) is not None:
        _layouts[len(data)] = None
        return
    try:
        _layouts[len(data)] = _Layout(data, entries)
    except (DecodeError, struct.error):
        return


def dumps(arrays: Mapping[str, np.ndarray]) -> bytes:
    """As `np.savez` writes it, but for any key: `savez` takes `file` and `allow_pickle` for its own arguments."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for key, array in arrays.items():
            archive.writestr(zipfile.ZipInfo(key + ".npy"), npy.dumps(array))
    return file.getvalue()
