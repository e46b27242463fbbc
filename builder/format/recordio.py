"""MXNet RecordIO: its parts, records and index lines. See docs/format.md."""

import os
import re
import struct
from collections.abc import Iterator
from typing import IO, NamedTuple

from ..errors import DamagedError, UsageError

_MAGIC = struct.pack("<I", 0xCED7230A)
_PART = struct.Struct("<4sI")
_HEADER = struct.Struct("<IfQQ")
_LONGEST = (1 << 29) - 1
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)


class Record(NamedTuple):
    label: float | tuple[float, ...]
    id: int
    id2: int
    payload: bytes


def dumps(record: Record) -> bytes:
    label, ids = record.label, (record.id, record.id2)
    if isinstance(label, tuple):
        data = _HEADER.pack(len(label), 0, *ids) + struct.pack(f"<{len(label)}f", *label) + record.payload
    else:
        data = _HEADER.pack(0, label, *ids) + record.payload
    if len(data) > _LONGEST:
        raise UsageError(f"A record of {len(data):,} bytes is above RecordIO's limit of {_LONGEST:,}.")
    # A record is split wherever the magic number stands at a multiple of 4, and the number is left out.
    cuts = [found.start() for found in re.finditer(re.escape(_MAGIC), data) if found.start() % 4 == 0]
    pieces = [data[start + 4 : end] for start, end in zip([-4, *cuts], [*cuts, len(data)], strict=True)]
    flags = [_FIRST, *[_MIDDLE] * (len(cuts) - 1), _LAST] if cuts else [_WHOLE]
    return b"".join(
        _PART.pack(_MAGIC, flag << 29 | len(piece)) + piece + bytes(-len(piece) % 4)
        for flag, piece in zip(flags, pieces, strict=True)
    )


def read(file: IO[bytes]) -> Record:
    """The record at the file's position. Raises ValueError with what is wrong."""
    pieces: list[bytes] = []
    while True:
        start = file.read(_PART.size)
        if len(start) < _PART.size:
            raise ValueError("is cut")
        magic, word = _PART.unpack(start)
        flag, length = word >> 29, word & _LONGEST
        if magic != _MAGIC or flag not in ((_MIDDLE, _LAST) if pieces else (_WHOLE, _FIRST)):
            raise ValueError("does not start as a RecordIO record does")
        padded = file.read(length + -length % 4)
        if len(padded) < length + -length % 4:
            raise ValueError("is cut")
        pieces.append(padded[:length])
        if flag in (_WHOLE, _LAST):
            break
    data = _MAGIC.join(pieces)
    try:
        count, label, id1, id2 = _HEADER.unpack_from(data)
        if count:
            label = struct.unpack_from(f"<{count}f", data, _HEADER.size)
    except struct.error:
        raise ValueError("is too short for its header and labels") from None
    return Record(label, id1, id2, data[_HEADER.size + 4 * count :])


def records(path: str) -> Iterator[tuple[int, Record]]:
    """Each record with its offset."""
    with open(path, "rb", buffering=1 << 20) as file:
        size, offset, number = os.fstat(file.fileno()).st_size, 0, 0
        while offset < size:
            try:
                record = read(file)
            except ValueError as error:
                raise DamagedError(
                    f"{path}: record {number} (counted from 0, at byte {offset:,}) {error}. Download the file again."
                ) from None
            yield offset, record
            offset, number = file.tell(), number + 1


def index_lines(path: str) -> Iterator[tuple[int, int]]:
    """The key and the offset in each line of an .idx file."""
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            words = line.replace(",", " ").replace(";", " ").replace('"', " ").split()
            if not words:
                continue
            if len(words) != 2 or not all(word.isdecimal() and len(word) < 19 for word in words):
                raise DamagedError(
                    f"{path}: line {number} should be a key and an offset, but is {line.strip()[:60]!r}. "
                    "Fix it, or delete the file: the records can be read without it."
                )
            yield int(words[0]), int(words[1])
