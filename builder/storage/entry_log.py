"""Many cache entries in two files that only grow: `data` has their bytes, and `index` a record for each.

Any number of processes append to both with no lock. A record is written after its data, and is only a hint: the entry
carries a checksum of its key and its bytes, so whatever is torn, damaged or misplaced is a miss.
"""

import bisect
import contextlib
import os
import struct
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import xxhash

from .local import LocalFile, pread

DATA, INDEX = "data", "index"
CHECKSUM_BYTES = 8

_RECORD = struct.Struct("<4q")  # The key's hash, and then an `LogEntry`.
_HASHES = struct.Struct("<qQ")
_APPEND = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)
_SECONDS_OF_A_DISK_READ, _SMALL_HEAD_BYTES = 50e-6, 1 << 14
_QUICK_READS_WHEN_WARM = 16
_FEWEST_TO_SORT = 4096


class Key(NamedTuple):
    hash: int  # Finds the records.
    seed: int  # Goes into the checksum, so that two keys with one hash cannot pass for each other.

    @classmethod
    def of(cls, text: str) -> "Key":
        return cls(*_HASHES.unpack(xxhash.xxh3_128_digest(text.encode(errors="surrogatepass"))))


class LogEntry(NamedTuple):
    """A checksum, a head that it covers, and a body that is read in parts and checked by what the head says."""

    offset: int
    head_size: int
    body_size: int

    @property
    def size(self) -> int:
        return CHECKSUM_BYTES + self.head_size + self.body_size

    @property
    def body_offset(self) -> int:
        return self.offset + CHECKSUM_BYTES + self.head_size


class _Snapshot(NamedTuple):
    """The records that this process has read. Threads replace it as a whole, so they need no lock."""

    index_file: LocalFile
    data_file: LocalFile
    bytes_read: int
    # Older records are in arrays, sorted by hash, since a dict of millions would take several times the memory.
    hashes: memoryview
    entries: np.ndarray
    recent: dict[int, list[LogEntry]]


class EntryLog:
    """The entries in one folder. A key may have several. No failure to read one is an error."""

    def __init__(self, folder: str) -> None:
        self._data_path, self._index_path = os.path.join(folder, DATA), os.path.join(folder, INDEX)
        self._snapshot: _Snapshot | None = None
        self._quick_reads = _QUICK_READS_WHEN_WARM  # The reads since the last slow one.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_snapshot": None}

    def close(self) -> None:
        self._snapshot = None

    def find(self, key: Key) -> list[LogEntry]:
        """The newest comes first."""
        try:
            snapshot = self._current()
        except OSError:
            self._snapshot = None
            return []
        entries = snapshot.recent.get(key.hash, [])[::-1]
        position = bisect.bisect_right(snapshot.hashes, key.hash)
        while position and snapshot.hashes[position - 1] == key.hash:
            position -= 1
            entries.append(LogEntry(*snapshot.entries[position].tolist()))
        return entries

    def _current(self) -> _Snapshot:
        snapshot = self._snapshot or self._opened()
        status = os.fstat(snapshot.index_file.descriptor)
        if not status.st_nlink or status.st_size < snapshot.bytes_read:
            snapshot = self._opened()  # Somebody has cleared the cache.
            status = os.fstat(snapshot.index_file.descriptor)
        if status.st_size >= snapshot.bytes_read + _RECORD.size:
            snapshot = _with_new_records(snapshot, status.st_size)
        self._snapshot = snapshot
        return snapshot

    def _opened(self) -> _Snapshot:
        index, data = LocalFile.open(self._index_path), LocalFile.open(self._data_path)
        return _Snapshot(index, data, 0, memoryview(b"").cast("q"), np.empty((0, 3), np.int64), {})

    def read(self, offset: int, size: int) -> bytes:
        """Bytes of `data` that nothing has checked yet. They are too few if the file is cut or gone."""
        snapshot = self._snapshot
        try:
            return pread(snapshot.data_file.descriptor, size, offset) if snapshot else b""
        except OSError:
            return b""

    @property
    def waits_for_disk(self) -> bool:
        """Whether heads have lately been slow to come. Prefetching what is in memory would only cost time."""
        return self._quick_reads < _QUICK_READS_WHEN_WARM and hasattr(os, "posix_fadvise")

    def prefetch(self, spans: Iterable[tuple[int, int]]) -> None:
        """Let the system start reading these offsets and sizes."""
        snapshot = self._snapshot
        if snapshot is None:
            return
        with contextlib.suppress(OSError):
            for offset, size in spans:
                os.posix_fadvise(snapshot.data_file.descriptor, offset, size, os.POSIX_FADV_WILLNEED)

    def head(self, key: Key, entry: LogEntry) -> memoryview | None:
        """None unless it is whole, and was written for this key."""
        began = time.perf_counter()
        stored = memoryview(self.read(entry.offset, CHECKSUM_BYTES + entry.head_size))
        is_slow = time.perf_counter() - began > _SECONDS_OF_A_DISK_READ and len(stored) < _SMALL_HEAD_BYTES
        self._quick_reads = 0 if is_slow else self._quick_reads + 1
        head = stored[CHECKSUM_BYTES:]
        if xxhash.xxh3_64_digest(head, key.seed) == stored[:CHECKSUM_BYTES]:
            return head
        snapshot = self._snapshot
        if snapshot and not os.fstat(snapshot.data_file.descriptor).st_nlink:
            self._snapshot = None  # New entries go into a new file.
        return None

    def append(self, key: Key, stored: Any, head_size: int) -> None:
        """Add an entry. `stored` is a writable buffer with room for the checksum, and then the head and the body.

        Raises:
            OSError: It could not be written.
        """
        buffer = memoryview(stored)
        buffer[:CHECKSUM_BYTES] = xxhash.xxh3_64_digest(buffer[CHECKSUM_BYTES : CHECKSUM_BYTES + head_size], key.seed)
        data = LocalFile(os.open(self._data_path, _APPEND, 0o666))
        if os.write(data.descriptor, buffer) < len(buffer):
            raise OSError("The disk is full.")
        offset = os.lseek(data.descriptor, 0, os.SEEK_CUR) - len(buffer)
        record = _RECORD.pack(key.hash, offset, head_size, len(buffer) - CHECKSUM_BYTES - head_size)
        index = LocalFile(os.open(self._index_path, _APPEND, 0o666))
        # A record that was cut short is filled up, or all later ones would be out of step.
        os.write(index.descriptor, bytes(-index.size % _RECORD.size) + record)


def _with_new_records(snapshot: _Snapshot, index_size: int) -> _Snapshot:
    new = snapshot.index_file.read(snapshot.bytes_read, index_size - snapshot.bytes_read)
    records = np.frombuffer(new, "<i8", len(new) // _RECORD.size * 4).reshape(-1, 4)
    snapshot = snapshot._replace(bytes_read=snapshot.bytes_read + records.nbytes)
    # A damaged record must not make anybody read more than the file holds.
    places, data_size = records[:, 1:], snapshot.data_file.size
    is_in_file = ((places >= 0) & (places <= data_size)).all(1)
    if not is_in_file.all() and not os.fstat(snapshot.data_file.descriptor).st_nlink:
        raise FileNotFoundError("These records are of a new data file.")
    records = records[is_in_file]

    if len(snapshot.recent) + len(records) < max(_FEWEST_TO_SORT, len(snapshot.hashes) // 8):
        for key_hash, *place in records.tolist():
            entries = snapshot.recent.setdefault(key_hash, [])
            if LogEntry(*place) not in entries:  # Another thread may have read the same records.
                entries.append(LogEntry(*place))
        return snapshot

    recent = [(key_hash, *entry) for key_hash, entries in list(snapshot.recent.items()) for entry in entries]
    older = np.column_stack([np.asarray(snapshot.hashes), snapshot.entries])
    records = np.concatenate([older, np.array(recent, np.int64).reshape(-1, 4), records])
    order = np.argsort(records[:, 0], kind="stable")
    return snapshot._replace(hashes=records[order, 0].data, entries=records[order, 1:], recent={})
