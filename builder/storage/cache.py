"""`Cache`: a size-limited local folder for fetched bytes, decoded pixels and scanned fields. See docs/caching.md.

An entry is one file that ends in its checksum, so a torn or damaged one is a miss, and no process needs a lock.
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
from . import owned_folder
from .file import CHUNK
from .local import LocalFile, PathLike, local_folder, read_if_present
from .owned_folder import OwnedFolder

_BLOCK = 4096
_UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
# A set's ledger grows by one byte for each block that the set takes. Appends are atomic, so the count needs no lock.
_LEDGER, _LABEL = "blocks", "source"


class CachedSet(NamedTuple):
    """A set with entries in a cache."""

    source: str
    bytes: int
    last_used: float


@dataclass(frozen=True, init=False)
class Cache:
    """A local cache that workers, ranks and separate jobs may share. Pass it as `cache=`.

    `folder` defaults to $POSE_SHARDS_CACHE, or else pose-shards in $HF_HOME or ~/.cache. `limit` is in bytes, or a
    text such as "50GB". With `pixels`, decoded images are kept too, compressed without loss.
    """

    folder: str
    limit: int
    pixels: bool

    def __init__(self, folder: PathLike | None = None, limit: int | float | str = "20GB", pixels: bool = True) -> None:
        home = os.environ.get("HF_HOME") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        folder = folder or os.environ.get("POSE_SHARDS_CACHE") or os.path.join(home, "pose-shards")
        found = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\+?\d+)?) ?([kmgt]i?)?b?", str(limit).strip().lower())
        if not found:
            raise UsageError(f"limit is {limit!r}, but must be a number of bytes, or a size such as '50GB'.")
        vars(self).update(
            folder=local_folder(folder), limit=int(float(found[1]) * _UNITS[found[2] or ""]), pixels=pixels
        )

    def sets(self) -> list[CachedSet]:
        """The sets that have entries here, the least recently used first."""
        return [
            CachedSet(
                (read_if_present(os.path.join(folder, _LABEL)) or b"unknown").decode(errors="replace"), size, used
            )
            for used, size, folder in _usage(self.folder)
        ]

    def clear(self, source: str | None = None) -> None:
        """Drop every entry, or those of one source as `sets` names it. Other files in the folder stay."""
        for folder in [_folder_of(self, source)] if source else glob.glob(_folder_of(self, None)):
            _drop(folder)
        owned_folder.sweep(os.path.join(self.folder, "scratch"))


def as_cache(cache: Cache | bool | None) -> Cache | None:
    if not isinstance(cache, (Cache, bool, type(None))):
        raise UsageError(f"cache is {cache!r}, but must be True or a Cache, as in cache=ps.Cache('folder').")
    return Cache() if cache is True else cache or None


def _folder_of(cache: Cache, source: str | None) -> str:
    """The folder of one set, or the glob for those of all."""
    if source is None:
        return os.path.join(glob.escape(cache.folder), "set-" + "[0-9a-f]" * 16)
    return os.path.join(cache.folder, "set-" + xxhash.xxh3_64_hexdigest(os.fsencode(source)))


def _usage(root: str) -> list[tuple[float, int, str]]:
    """Each set's time of last use, bytes and folder, the oldest first."""
    found = []
    for name in os.listdir(root) if os.path.isdir(root) else ():
        if name.startswith("set-") and len(name) == 20:
            with contextlib.suppress(OSError):
                status = os.stat(os.path.join(root, name, _LEDGER))
                found.append((status.st_mtime, status.st_size * _BLOCK, os.path.join(root, name)))
    return sorted(found)


def _drop(folder: str) -> None:
    """The ledger goes last, so that what a kill leaves is still counted."""
    for inner in glob.glob(os.path.join(glob.escape(folder), "??")):
        shutil.rmtree(inner, ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)


class Entries:
    """A folder of checked entries. No failure to read or write one is an error."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def _path(self, key: str) -> str:
        name = xxhash.xxh3_128_hexdigest(key.encode(errors="surrogatepass"))
        return f"{self.folder}/{name[:2]}/{name[2:]}"

    def _admit(self, size: int) -> bool:
        return True

    def has(self, key: str) -> bool:
        return os.path.exists(self._path(key))

    def get(self, key: str) -> memoryview | None:
        path = self._path(key)
        try:
            file = LocalFile.open(path)
            data = memoryview(file.read(0, file.size))
        except OSError:
            return None
        return body if _seal(path, body := data[:-8]) == data[-8:] else None

    def put(self, key: str, *parts: Any) -> bool:
        """Tells whether the entry was written. Processes that race here write the same bytes."""
        path, size = self._path(key), sum(map(len, parts)) + 8
        try:
            with self._created(path, size) as file:
                file.writelines([*parts, _seal(path, *parts)])
        except OSError:
            return False
        return True

    def _created(self, path: str, size: int) -> IO[bytes]:
        there = os.path.getsize(path) if os.path.exists(path) else 0
        if size > there and not self._admit(size - there):
            raise OSError("The cache is full.")
        try:
            return open(path, "wb")
        except FileNotFoundError:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            return open(path, "wb")

    def remove(self, key: str) -> bool:
        with contextlib.suppress(OSError):
            os.unlink(self._path(key))
            return True
        return False

    def get_file(self, key: str) -> LocalFile | None:
        """An entry that is too large for memory, such as a tar. All of it is checked now."""
        if (digest := self.get(key + " digest")) is None or not self.has(key):
            return None
        file, found = LocalFile.open(self._path(key)), xxhash.xxh3_64()
        for chunk in file.chunks(0, file.size):
            found.update(chunk)
        return file if found.digest() == digest else None

    def put_file(self, key: str, source: LocalFile) -> None:
        digest = xxhash.xxh3_64()
        with contextlib.suppress(OSError):
            self.remove(key)  # Somebody may be reading the old file.
            with self._created(self._path(key), source.size) as file:
                for chunk in source.chunks(0, source.size):
                    digest.update(chunk)
                    file.write(chunk)
            self.put(key + " digest", digest.digest())


def _seal(path: str, *parts: Any) -> bytes:
    """The entry's name is hashed too, so an entry under another name is a miss."""
    digest = xxhash.xxh3_64(path[-30:].encode())
    for part in parts:
        digest.update(part)
    return digest.digest()


class SetCache(Entries):
    """The entries of one set. When full it admits no more: under a shuffle, that keeps more hits than evicting does."""

    def __init__(self, cache: Cache, source: str) -> None:
        super().__init__(_folder_of(cache, source))
        self.cache, self._source = cache, source
        self._opened, self._touched, self._refused = time.time(), 0.0, 0.0

    @property
    def is_full(self) -> bool:
        """As far as this process has just seen. It spares compressing what would be refused."""
        return time.time() - self._refused < 1

    def get(self, key: str) -> memoryview | None:
        if (now := time.time()) - self._touched > 1:
            self._touched = now
            with contextlib.suppress(OSError):
                os.utime(os.path.join(self.folder, _LEDGER), (now, now))
        return super().get(key)

    def _admit(self, size: int) -> bool:
        ledger, blocks = os.path.join(self.folder, _LEDGER), size // _BLOCK + 1 + (size % _BLOCK > _BLOCK - 64)
        if not os.path.exists(ledger):
            _drop(self.folder)  # Entries without a ledger would not be counted.
            blocks += 1
        if not self._make_room(blocks * _BLOCK):
            self._refused = time.time()
            return False
        if not os.path.exists(ledger):
            os.makedirs(self.folder, exist_ok=True)
            open(ledger, "ab").close()
            with open(os.path.join(self.folder, _LABEL), "wb") as file:
                file.write(os.fsencode(self._source))
        with open(ledger, "ab", buffering=0) as file:
            file.write(bytes(blocks))
        return self._make_room(0)  # Another process may have taken the same room.

    def _make_room(self, size: int) -> bool:
        """Drop other sets, but none that was used since this one was opened: two in use must not evict each other."""
        usage = _usage(self.cache.folder)
        excess = sum(taken for _, taken, _ in usage) + size - self.cache.limit
        for used, taken, folder in usage:
            if excess > 0 and size <= self.cache.limit and folder != self.folder and used < self._opened:
                _drop(folder)
                excess -= taken
        return excess <= 0


class Scratch(Entries):
    """Entries that end with their owner: windows fetched ahead for workers, and tars that one load reads twice."""

    def __init__(self, cache: Cache) -> None:
        self._owned: OwnedFolder | None = OwnedFolder(os.path.join(cache.folder, "scratch"))
        self._owner, self._root = os.getpid(), cache.folder
        self._end: weakref.finalize | None = None
        super().__init__(self._owned.path)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_owned": None, "_end": None}

    def _admit(self, size: int) -> bool:
        if self._owned and os.getpid() == self._owner and not (self._end and self._end.alive):
            owned_folder.sweep(os.path.dirname(self.folder))
            self._owned.make()
            self._end = weakref.finalize(self, _end_scratch, self._owned, self._owner)
        return os.path.isdir(self.folder)

    def clear(self) -> None:
        if self._end:
            self._end()


def _end_scratch(folder: OwnedFolder, owner: int) -> None:
    if os.getpid() == owner:
        folder.give_up()
        owned_folder.sweep(os.path.dirname(folder.path))


def unnamed_copy(stream: IO[bytes], cache: Cache) -> LocalFile:
    """A copy with no name, on the cache's disk if that can be written to. The system frees it however we end."""
    with contextlib.suppress(OSError):
        os.makedirs(cache.folder, exist_ok=True)
    with tempfile.TemporaryFile(dir=cache.folder if os.access(cache.folder, os.W_OK) else None) as copy:
        shutil.copyfileobj(stream, copy, CHUNK)
        copy.flush()
        return LocalFile(os.dup(copy.fileno()))
