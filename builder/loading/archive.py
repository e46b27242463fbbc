"""The members of a tar that has no index, from `iter_archive`, checked against a strict walk of its headers.

Alone, `iter_archive` skips links and some names, and ends quietly at a cut. What it does not bring is read by offset.
"""

import tarfile
from collections.abc import Callable, Collection, Iterable
from typing import IO

from ..shards.shard import Shard

IterArchive = Callable[[IO[bytes]], Iterable[tuple[str, IO[bytes]]]]
_MOST_HELD_BYTES = 64 << 20


class Archive:
    """For a tar on this machine, whose headers have been scanned."""

    def __init__(self, shard: Shard, wanted: Collection[int], iter_archive: IterArchive) -> None:
        self._shard = shard
        self._numbers = {name: member for member, name in enumerate(shard.index.names())}
        self._wanted = set(wanted)
        self._files = iter(iter_archive(shard.local().stream()))
        self._held: dict[int, bytes] = {}
        self._held_bytes = 0
        self._position = -1  # The offset of the last member that `iter_archive` has brought.

    def fetch(self, _: Shard, member: int) -> bytes:
        index = self._shard.index
        if index.offsets[member] - self._position < _MOST_HELD_BYTES:
            self._advance(index.offsets[member])
        self._wanted.discard(member)
        if member not in self._held:
            return self._shard.read(member)
        self._held_bytes -= len(self._held[member])
        return self._shard.checked(member, self._held.pop(member))

    def _advance(self, offset: int) -> None:
        try:
            while self._position < offset:
                name, file = next(self._files)
                member = self._numbers.get(name)
                if member is None:
                    continue
                self._position = self._shard.index.offsets[member]
                if member in self._wanted and self._held_bytes < _MOST_HELD_BYTES:
                    self._held[member] = file.read()
                    self._held_bytes += len(self._held[member])
        except (StopIteration, tarfile.TarError):
            self._files = iter(())  # The rest is read by offset, which names any fault.
