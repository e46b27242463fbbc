"""The record of removed poses, by which a write recognises one that must not come back. See docs/format.md."""

import json
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..errors import DamagedError


class Removal(NamedTuple):
    """A removed pose. It holds digests alone, from which neither a name nor a file can be rebuilt."""

    pose_id: int
    name: int | None  # The XXH3-64 of its name, if it had one.
    columns: tuple[tuple[str, int], ...]  # Each column with its digest, sorted.


class Removals:
    """The removals of one set, in all its splits. Records are added, and never taken out."""

    def __init__(self, records: Iterable[Removal] = ()) -> None:
        self._records = dict.fromkeys(records)
        self._by_id: dict[int, list[Removal]] = {}
        self._by_name: dict[int | None, list[Removal]] = {}
        for record in self._records:
            self._by_id.setdefault(record.pose_id, []).append(record)
            self._by_name.setdefault(record.name, []).append(record)

    def __iter__(self) -> Iterator[Removal]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)

    def __contains__(self, record: object) -> bool:
        return record in self._records

    def of_pose(self, pose_id: int, name: int | None) -> list[Removal]:
        """Return the records that have this id, or this name."""
        named = self._by_name.get(name, []) if name is not None else []
        return [*self._by_id.get(pose_id, []), *named]


def dumps(records: Iterable[Removal]) -> bytes:
    ordered = sorted(records, key=lambda record: (record.pose_id, record.name or 0, record.columns))
    listed = [[record.pose_id, record.name, dict(record.columns)] for record in ordered]
    return zlib.compress(json.dumps(listed, separators=(",", ":")).encode())


def loads(data: bytes, label: str) -> Removals:
    try:
        listed = json.loads(zlib.decompress(data))
        return Removals(Removal(pose_id, name, tuple(sorted(columns.items()))) for pose_id, name, columns in listed)
    except (zlib.error, ValueError, TypeError, AttributeError) as error:
        raise DamagedError(f"{label} is damaged ({error}).") from None
