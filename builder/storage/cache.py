"""`Cache`: a size-limited local folder for fetched bytes and decoded pixels. See docs/caching.md.

Each set has a folder there, with an `EntryLog`, a ledger that counts its size, and the name of its source.
"""

import contextlib
import glob
import os
import re
import shutil
import tempfile
import time
import weakref
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import xxhash

from ..errors import UsageError
from . import entry_log, locks
from .entry_log import CHECKSUM_BYTES, EntryLog, Key
from .file import CHUNK
from .local import LocalFile, PathLike, local_folder, read_if_present
from .locks import OwnedFolder

_TRAILER_BYTES = 8

_UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_LEDGER, _SOURCE, _IN_USE = "blocks", "source", "in-use"
# A set's ledger grows by one byte for each block that the set takes. Appends are atomic, so the count needs no lock.
_BLOCK = 1024
_PREFIX = "set2-"
_SET_FOLDER = re.compile(f"{_PREFIX}[0-9a-f]{{16}}")
# A reader on a machine that has died cannot be told from a live one, so it protects its set only for so long.
_LONGEST_IDLE_SECONDS = 7 * 24 * 3600
_MEASURED_REFUSALS = 64
# No disk takes so many bytes in so short a time. A cache that had this much room need not be measured again yet.
_ROOMY_BYTES, _ROOMY_SECONDS = 4_000_000_000, 0.1


class Entries:
    """A torn or damaged entry is a miss. No failure to read or write one is an error."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def _path(self, key: str) -> str:
        name = xxhash.xxh3_128_hexdigest(key.encode(errors="surrogatepass"))
        return f"{self.folder}/{name[:2]}/{name[2:]}"

    def _admit(self, size: int) -> bool:
        """Whether so many more bytes may be written."""
        return True

    def has(self, key: str) -> bool:
        return os.path.exists(self._path(key))

    def get(self, key: str) -> memoryview | None:
        path = self._path(key)
        try:
            file = LocalFile.open(path)
            stored = memoryview(file.read(0, file.size))
        except OSError:
            return None
        body, checksum = stored[:-_TRAILER_BYTES], stored[-_TRAILER_BYTES:]
        return body if _checksum(path, body) == checksum else None

    def put(self, key: str, *parts: Any) -> bool:
        """Tells whether the entry was written. Processes that race here write the same bytes."""
        path = self._path(key)
        try:
            with self._create(path, sum(map(len, parts)) + _TRAILER_BYTES) as file:
                file.writelines([*parts, _checksum(path, *parts)])
        except OSError:
            return False
        return True

    def _create(self, path: str, size: int) -> IO[bytes]:
        old_size = os.path.getsize(path) if os.path.exists(path) else 0
        if size > old_size and not self._admit(size - old_size):
            raise OSError("The cache is full.")
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return open(path, "wb")

    def remove(self, key: str) -> bool:
        """Remove an entry that has a file of its own, and tell whether there was one."""
        try:
            os.unlink(self._path(key))
        except OSError:
            return False
        return True

    def get_file(self, key: str) -> LocalFile | None:
        """An entry that is too large for memory, such as a tar. All of it is checked now."""
        expected = self.get(f"{key} digest")
        if expected is None:
            return None
        digest = xxhash.xxh3_64()
        try:
            file = LocalFile.open(self._path(key))
            for chunk in file.chunks(0, file.size):
                digest.update(chunk)
        except OSError:
            return None
        return file if digest.digest() == expected else None

    def put_file(self, key: str, source: LocalFile) -> None:
        digest = xxhash.xxh3_64()
        with contextlib.suppress(OSError):
            self.remove(key)  # Somebody may be reading the old file.
            with self._create(self._path(key), source.size) as file:
                for chunk in source.chunks(0, source.size):
                    digest.update(chunk)
                    file.write(chunk)
            self.put(f"{key} digest", digest.digest())


def _checksum(path: str, *parts: Any) -> bytes:
    """The entry's name is hashed too, so an entry under another name is a miss."""
    digest = xxhash.xxh3_64(os.path.basename(path).encode())
    for part in parts:
        digest.update(part)
    return digest.digest()


class CachedSet(NamedTuple):
    """A set with entries in a cache.

    Attributes:
        source: Its folder or address.
        bytes: What it takes of the limit.
        last_used: Seconds since the epoch of Unix.
    """

    source: str
    bytes: int
    last_used: float


@dataclass(frozen=True, init=False)
class Cache:
    """A local cache that workers, ranks and separate jobs may share. Pass it as `cache=`.

    Args:
        folder: The default is $POSE_SHARDS_CACHE, or else pose-shards in $HF_HOME or ~/.cache.
        limit: Bytes, or a text such as "50GB".
        pixels: Keep decoded images too, without loss. For crops, only the parts that they can reach are kept.

    Raises:
        UsageError: `limit` is no size.
    """

    folder: str
    limit: int
    pixels: bool

    def __init__(self, folder: PathLike | None = None, limit: int | float | str = "20GB", pixels: bool = True) -> None:
        home = os.environ.get("HF_HOME") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        folder = folder or os.environ.get("POSE_SHARDS_CACHE") or os.path.join(home, "pose-shards")
        vars(self).update(folder=local_folder(folder), limit=_as_bytes(limit), pixels=pixels)

    def sets(self) -> list[CachedSet]:
        """List the sets that have entries here.

        Returns:
            Each with its source, its size and its time of last use. The least recently used comes first.
        """
        sets = []
        for usage in _usage(self.folder):
            source = read_if_present(os.path.join(usage.folder, _SOURCE)) or b"unknown"
            sets.append(CachedSet(source.decode(errors="replace"), usage.bytes, usage.last_used))
        return sets

    def clear(self, source: str | None = None) -> None:
        """Drop entries, also those of a set in use, whose readers then go on without them. Other files stay.

        Args:
            source: One set, as `sets` names it. By default, all.
        """
        for name in _set_folders(self.folder):
            if source is None or name.endswith(_id_of(source)):
                _drop(os.path.join(self.folder, name))
        locks.sweep(os.path.join(self.folder, "scratch"))
        for readers in glob.glob(os.path.join(glob.escape(self.folder), _IN_USE, "*")):
            locks.sweep(readers)


def _as_bytes(limit: int | float | str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\+?\d+)?) ?([kmgt]i?)?b?", str(limit).strip().lower())
    if not match:
        raise UsageError(f"limit is {limit!r}, but must be a number of bytes, or a size such as '50GB'.")
    return int(float(match[1]) * _UNITS[match[2] or ""])


def as_cache(cache: Cache | bool | None) -> Cache | None:
    if not isinstance(cache, (Cache, bool, type(None))):
        raise UsageError(f"cache is {cache!r}, but must be True or a Cache, as in cache=ps.Cache('folder').")
    return Cache() if cache is True else cache or None


def _id_of(source: str) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(source))


def _set_folders(root: str) -> list[str]:
    return list(filter(_SET_FOLDER.fullmatch, os.listdir(root))) if os.path.isdir(root) else []


class _Usage(NamedTuple):
    last_used: float
    bytes: int
    folder: str


def _usage(root: str) -> list[_Usage]:
    """That of each set, the least recently used first."""
    usage = []
    for name in _set_folders(root):
        with contextlib.suppress(OSError):
            status = os.stat(os.path.join(root, name, _LEDGER))
            usage.append(_Usage(status.st_mtime, status.st_size * _BLOCK, os.path.join(root, name)))
    return sorted(usage)


def _drop(folder: str) -> None:
    """The ledger goes last, so that what a kill leaves is still counted."""
    for name in (entry_log.INDEX, entry_log.DATA):
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(folder, name))
    for inner in glob.glob(os.path.join(glob.escape(folder), "??")):
        shutil.rmtree(inner, ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)


def _readers_folder(set_folder: str) -> str:
    """Each open reader of a set owns a folder in this one. It is outside the set's, which may be dropped."""
    root, name = os.path.split(set_folder)
    return os.path.join(root, _IN_USE, name)


def _is_in_use(usage: _Usage) -> bool:
    readers = _readers_folder(usage.folder)
    locks.sweep(readers)
    return os.path.isdir(readers) and time.time() - usage.last_used < _LONGEST_IDLE_SECONDS


def _give_up(folder: OwnedFolder, owner: int) -> None:
    if os.getpid() == owner:
        folder.give_up()
        locks.sweep(os.path.dirname(folder.path))


class SetCache(Entries):
    """The entries of one set, which no other set evicts while a reader has a `claim` on it.

    When the cache is full it admits no more: under a shuffle, that keeps more hits than evicting does. Only whole tars
    have files of their own.
    """

    def __init__(self, cache: Cache, source: str) -> None:
        super().__init__(os.path.join(cache.folder, _PREFIX + _id_of(source)))
        self.cache, self.source = cache, source
        self.log = EntryLog(self.folder)
        self.traffic = 0  # The bytes of the entries that this process has used or wanted to add.
        self.refusals = 0
        self.lacks_room = False  # Whether the limit was the cause of a refusal.
        self._ledger = os.path.join(self.folder, _LEDGER)
        self._opened_at = time.time()
        self._touched_at = self._refused_at = self._roomy_at = 0.0
        self._release: weakref.finalize | None = None
        self._first_claim: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_release": None, "_touched_at": 0.0}

    def claim(self) -> None:
        """Mark the set as in use, until `close` or the end of this object. A copy in another process does so too."""
        claim = OwnedFolder(_readers_folder(self.folder))
        self._release = weakref.finalize(self, _give_up, claim, os.getpid())
        for _ in range(2):  # Another reader that ends may remove the empty parent just as this folder is made.
            with contextlib.suppress(OSError):
                claim.make()
                break
        self._first_claim = self._first_claim or claim.path

    def close(self) -> None:
        """Let other sets evict this one. Using it again takes that back."""
        self.log.close()
        if self._release:
            self._release()
        self._release, self._touched_at = None, 0.0

    def is_first_to_tell(self) -> bool:
        """True for one call only, among all the workers that have a copy of this object."""
        if self._first_claim is None:
            return True
        try:
            os.mkdir(os.path.join(self._first_claim, "told"))
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    @property
    def is_full(self) -> bool:
        """As far as this process has just seen. It spares preparing what would be refused.

        The first entries that do not fit are prepared all the same, since their sizes tell what the set needs.
        """
        return self.refusals >= _MEASURED_REFUSALS and time.time() - self._refused_at < 1

    def find(self, key: Key) -> list[entry_log.LogEntry]:
        """A key's entries in the `log`, the newest first."""
        now = time.time()
        if now - self._touched_at > 1:
            self._touched_at = now
            if self._first_claim and self._release is None:
                self.claim()
            with contextlib.suppress(OSError):
                os.utime(self._ledger, (now, now))
        return self.log.find(key)

    def append(self, key: Key, stored: Any, head_size: int) -> bool:
        """Like `EntryLog.append`, but within the limit. Tells whether the entry was written."""
        self.traffic += len(stored)
        try:
            if not self._admit(len(stored)):
                return False
            self.log.append(key, stored, head_size)
        except OSError:
            self._note_refusal()  # The disk is full, or cannot be written.
            return False
        return True

    def has(self, key: str) -> bool:
        return bool(self.find(Key.of(key)))

    def get(self, key: str) -> memoryview | None:
        hashed = Key.of(key)
        for entry in self.find(hashed)[:1]:
            self.traffic += entry.size
            return self.log.head(hashed, entry)
        return None

    def put(self, key: str, *parts: Any) -> bool:
        stored = bytearray().join([bytes(CHECKSUM_BYTES), *parts])
        return self.append(Key.of(key), stored, len(stored) - CHECKSUM_BYTES)

    def _admit(self, size: int) -> bool:
        # The index and the ledger itself take a little for each entry too.
        blocks = (size + size // _BLOCK + 64) // _BLOCK + 1
        if time.time() - self._roomy_at < _ROOMY_SECONDS and size < _ROOMY_BYTES // 100:
            with contextlib.suppress(FileNotFoundError):  # The cache has been cleared.
                self._count(blocks)
                return True
        has_data = os.path.exists(os.path.join(self.folder, entry_log.DATA))
        is_new = not os.path.exists(self._ledger)
        if is_new:
            blocks += 1
            if has_data:
                _drop(self.folder)  # Entries without a ledger would not be counted.
        if self._make_room(blocks * _BLOCK):
            if is_new:
                self._start_folder()
            self._count(blocks)
            if self._make_room(0):  # Another process may have taken the same room.
                return True
        self.lacks_room = True
        self._note_refusal()
        return False

    def _count(self, blocks: int) -> None:
        ledger = LocalFile(os.open(self._ledger, os.O_WRONLY | os.O_APPEND))
        os.write(ledger.descriptor, bytes(blocks))

    def _note_refusal(self) -> None:
        self.refusals += 1
        self._refused_at = time.time()

    def _start_folder(self) -> None:
        os.makedirs(self.folder, exist_ok=True)
        open(self._ledger, "ab").close()
        with open(os.path.join(self.folder, _SOURCE), "wb") as file:
            file.write(os.fsencode(self.source))

    def _make_room(self, size: int) -> bool:
        """Drop other sets, but none that is in use or has been used since this one was opened."""
        if size > self.cache.limit:
            return False
        usage = _usage(self.cache.folder)
        excess = sum(each.bytes for each in usage) + size - self.cache.limit
        if excess < -_ROOMY_BYTES:
            self._roomy_at = time.time()
        for other in usage:
            if excess <= 0:
                break
            if other.folder != self.folder and other.last_used < self._opened_at and not _is_in_use(other):
                _drop(other.folder)
                excess -= other.bytes
        return excess <= 0


class Scratch(Entries):
    """Entries that end with their owner: windows fetched ahead for workers, and tars that one load reads twice."""

    def __init__(self, cache: Cache) -> None:
        self._owned: OwnedFolder | None = OwnedFolder(os.path.join(cache.folder, "scratch"), 0o700)
        self._owner = os.getpid()
        self._end: weakref.finalize | None = None
        super().__init__(self._owned.path)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_owned": None, "_end": None}

    def _admit(self, size: int) -> bool:
        is_made = self._end is not None and self._end.alive
        if self._owned and os.getpid() == self._owner and not is_made:
            locks.sweep(os.path.dirname(self.folder))
            self._owned.make()
            self._end = weakref.finalize(self, _give_up, self._owned, self._owner)
        return os.path.isdir(self.folder)

    def clear(self) -> None:
        if self._end:
            self._end()


def unnamed_copy(stream: IO[bytes], cache: Cache) -> LocalFile:
    """A copy with no name, on the cache's disk if that can be written to. The system frees it however we end."""
    with contextlib.suppress(OSError):
        os.makedirs(cache.folder, exist_ok=True)
    with tempfile.TemporaryFile(dir=cache.folder if os.access(cache.folder, os.W_OK) else None) as copy:
        shutil.copyfileobj(stream, copy, CHUNK)
        copy.flush()
        return LocalFile(os.dup(copy.fileno()))
