"""The member index of one tar: where its members are, and which of them make each row. See docs/format.md."""

import functools
import json
import struct
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import limits
from ..errors import DamagedError, VersionError
from ..lazy import lazy
from .takes import Segment

MAGIC = b"PSINDEX\n"
VERSION = 1
_START = struct.Struct("<8sIIIII")
_MEMBER_ARRAYS = (("offsets", "<u8"), ("checksums", "<u8"), ("sizes", "<u4"), ("extension_of", "<u4"))
_ROW_ARRAYS = (("pose_of", "<i8"), ("view_of", "<u4"), ("cells", "<i4"))


class StoredVideo(NamedTuple):
    dtype: str
    shape: list[int]
    group_starts: list[int]


class Index:
    """The arrays are memoryviews, which give a Python int three times faster than numpy does.

    Names and labels stay compressed until somebody asks: reading rows needs neither.
    """

    offsets: memoryview
    checksums: memoryview
    sizes: memoryview
    extension_of: memoryview  # For each member, a position in `extensions`.
    pose_of: memoryview  # For each row, its pose id.
    view_of: memoryview  # For each row, a position in `views`.
    cells: memoryview  # For each row and column, a member's number, or -1.

    def __init__(self, head: dict[str, Any], arrays: dict[str, Any], names: bytes, labels: bytes) -> None:
        self._head, self._names, self._labels = head, names, labels
        self.tar: str = head["tar"]  # What identifies the tar: its sha256, or else its size and time.
        self.checked: bool = head["checked"]  # Whether checksums and labels were taken.
        self.flat: bool = head["flat"]
        self.columns: tuple[str, ...] = tuple(head["columns"])
        self.extensions: list[str] = head["endings"]
        self.views: list[str] = head["views"]
        self.unnamed = frozenset(head.get("unnamed", ()))  # Poses whose name.txt is the user's data, not identity.
        self.segments = {pose_id: Segment.of(*segment) for pose_id, *segment in head.get("segments", ())}
        # For each member that is the video of a segment: the dtype and shape of its frames, and where its groups start.
        self.videos = {member: StoredVideo(*video) for member, *video in head.get("videos", ())}
        self.weight = len(names) + len(labels) + 64 * len(self.views)
        self.weight += sum(32 * len(video.group_starts) for video in self.videos.values())
        for name, dtype in _MEMBER_ARRAYS + _ROW_ARRAYS:
            array = np.array(arrays[name], np.dtype(dtype).newbyteorder("="))
            setattr(self, name, array.data)
            self.weight += array.nbytes

    @classmethod
    def of(cls, head: dict[str, Any], arrays: dict[str, Any], names: Sequence[str], labels: Sequence[Any]) -> "Index":
        return cls(head, arrays, _pack_json(names), _pack_json(labels))

    @lazy
    def pose_starts(self) -> memoryview:
        """The first row of each pose, and then the number of rows."""
        poses = np.asarray(self.pose_of)
        return np.append(np.flatnonzero(np.diff(poses, prepend=-1)), len(poses)).data

    @property
    def pose_ids(self) -> np.ndarray:
        return np.asarray(self.pose_of)[np.asarray(self.pose_starts)[:-1]]

    def id_runs(self) -> list[tuple[int, int]]:
        """Return the first and the last id of each pose. A segment has one for each frame."""
        ids = [] if self.flat else self.pose_ids.tolist()
        return [(first, first + self.segments[first].frames - 1 if self.segments else first) for first in ids]

    def column(self, name: str) -> memoryview:
        """For each row, its member in this column, or -1."""
        return self.cells[self.columns.index(name) :: len(self.columns)]

    def names(self) -> tuple[str, ...]:
        return _unpack_list(self._names, len(self.offsets), ("str",))

    def labels(self) -> tuple[int | str | None, ...]:
        """For each row: an integer, an npy file in base64, or None."""
        return _unpack_list(self._labels, len(self.pose_of), ("int", "str", "NoneType"))

    def dumps(self) -> bytes:
        head = _pack_json({**self._head, "members": len(self.offsets), "rows": len(self.pose_of)})
        arrays = (np.asarray(getattr(self, name), dtype).tobytes() for name, dtype in _MEMBER_ARRAYS + _ROW_ARRAYS)
        sections = [head, zlib.compress(b"".join(arrays), 1), self._names, self._labels]
        return _START.pack(MAGIC, VERSION, *map(len, sections)) + b"".join(sections)


def loads(data: bytes) -> Index:
    try:
        magic, version, *lengths = _START.unpack_from(data)
        if magic != MAGIC or _START.size + sum(lengths) != len(data):
            raise ValueError("its start or its length is wrong")
        if version > VERSION:
            raise VersionError(f"the index has format version {version}, and this release reads up to {VERSION}")
        ends = np.cumsum([_START.size, *lengths]).tolist()
        packed_head, packed_arrays, names, labels = (data[ends[n] : ends[n + 1]] for n in range(4))
        head = json.loads(_inflate(packed_head))
        members, rows = head.pop("members"), head.pop("rows")
        if not all(type(text) is str for key in ("columns", "endings", "views") for text in [] + head[key]):
            raise ValueError("a name is no text")
        counts = [members] * len(_MEMBER_ARRAYS) + [rows, rows, rows * len(head["columns"])]
        raw, arrays, at = _inflate(packed_arrays), {}, 0
        for (name, dtype), count in zip(_MEMBER_ARRAYS + _ROW_ARRAYS, counts, strict=True):
            arrays[name] = np.frombuffer(raw, dtype, count, at)
            at += arrays[name].nbytes
        bounds = {
            "offsets": (0, 1 << 62),
            "sizes": (0, limits.MEMBER_BYTES + 1),
            "extension_of": (0, len(head["endings"])),
            "pose_of": (0, 1 << 63),
            "view_of": (0, len(head["views"])),
            "cells": (-1, members),
        }
        for name, (low, high) in bounds.items():
            if arrays[name].size and not low <= int(arrays[name].min()) <= int(arrays[name].max()) < high:
                raise ValueError(f"a value in {name} is out of range")
        if at != len(raw) or min(members, rows) < 0:
            raise ValueError("its arrays have the wrong length")
        return Index(head, arrays, names, labels)
    except _MALFORMED as error:
        raise DamagedError(f"the index is malformed ({error})") from None


_MALFORMED = (struct.error, zlib.error, ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError)


def _pack_json(value: Any) -> bytes:
    return zlib.compress(json.dumps(value, separators=(",", ":")).encode(), 1)


def _inflate(packed: bytes) -> bytes:
    inflater = zlib.decompressobj()
    raw = inflater.decompress(packed, limits.INFLATED_BYTES)
    if not inflater.eof:
        raise ValueError(f"a section is cut, or larger than the limit of {limits.INFLATED_BYTES:,} bytes")
    return raw


@functools.lru_cache(maxsize=16)
def _unpack_list(packed: bytes, length: int, kinds: tuple[str, ...]) -> tuple[Any, ...]:
    try:
        items = json.loads(_inflate(packed))
        if (
            type(items) is not list
            or len(items) != length
            or any(kind.__name__ not in kinds for kind in set(map(type, items)))
        ):
            raise ValueError("a list has the wrong length or content")
        return tuple(items)
    except _MALFORMED as error:
        raise DamagedError(f"the index is malformed ({error})") from None
