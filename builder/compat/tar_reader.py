"""`TarFileReader`: the files of any plain tar, by number."""

import contextlib
import io
import os
import sys
import threading
import uuid
from collections.abc import Callable
from typing import IO, Any

import xxhash

from ..errors import DamagedError, ShardError, UsageError, warn
from ..format import index as index_format
from ..format import tar
from ..format.index import Index
from ..shards import indexing
from ..shards import shard_set as shard_sets
from ..shards.indexed_shard import IndexedShard
from ..shards.shard import Shard
from ..storage.local import LocalFile, PathLike
from ..storage.local_store import LocalStore


def find_index_file(path: PathLike) -> str:
    """Where the index of a tar is kept. `<tar>.index` belongs to older tools, which left pickles there."""
    return os.fspath(path) + ".psidx"


class TarFileReader:
    """Reads the files of a plain tar by offset. It is safe across threads, fork and spawn.

    `file` is a path or a seekable file. `index_file` says where the offsets are kept between runs: a path, a function
    of the tar's path, or None for nowhere. A shard of a set uses the set's index, and so has its checksums checked.
    """

    def __init__(
        self,
        file: PathLike | IO[bytes],
        index_file: PathLike | Callable[[str], PathLike] | None = find_index_file,
        verbose: bool = True,
    ) -> None:
        self._stream: IO[bytes] | None = None
        self._local: LocalFile | None = None
        self._shard: Shard | None = None
        self._lock = threading.Lock()
        self._closed = False
        if isinstance(file, (io.BufferedReader, io.FileIO)) and _is_file_at(file, file.name):
            file = file.name  # Forked processes would share the open file's position.
        if isinstance(file, (str, os.PathLike)):
            self._file: Any = os.path.abspath(file)
            self._label = os.fspath(file)
            self._index = self._open_path(index_file(self._label) if callable(index_file) else index_file, verbose)
        else:
            self._file = self._stream = file
            self._label = str(getattr(file, "name", "The tar"))
            self._index = self._scan(file, "")
        self._index_file = None if callable(index_file) and self._stream else index_file
        if callable(self._index_file):
            self._index_file = os.path.abspath(self._index_file(self._label))
        self._names = self._index.names()

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._file, self._index_file, self._index.tar)

    def _open_path(self, index_file: PathLike | None, verbose: bool) -> Index:
        store, name = LocalStore(os.path.dirname(self._file)), os.path.basename(self._file)
        manifest = shard_sets.read_manifest(store, "")
        entry = next((each for each in manifest.shards if each.name == name), None) if manifest else None
        if entry and not entry.compressed:
            self._shard = IndexedShard(store, "", entry)
            self._shard.local()
            index = self._shard.index
            if index_file is not None and os.fspath(index_file) != find_index_file(self._label):
                _keep(index, os.fspath(index_file))
            return index
        self._local = file = store.open(name)
        # The time alone would miss a tar that was replaced by a copy that keeps times.
        stamp = f"{file.stamp}-{os.fstat(file.descriptor).st_ctime_ns}"
        path = (
            None
            if index_file is None or os.path.abspath(index_file) == self._file + ".index"
            else os.fspath(index_file)
        )
        if path and (kept := _kept(path)) and kept.tar == stamp:
            return kept
        if verbose:
            print(f"Indexing {self._label}", file=sys.stderr)
        index = self._scan(file.stream(), stamp)
        if path:
            _keep(index, path)
        return index

    def _scan(self, stream: IO[bytes], stamp: str) -> Index:
        stream.seek(0)
        if tar.is_compressed(stream.read(tar.BLOCK)):
            raise UsageError(f"{self._label} is compressed, so it has no offsets. Decompress it, or use ShardReader.")
        stream.seek(0)
        try:
            listing, ended = indexing.list_members(stream, deep=False)
        except ShardError as error:
            raise type(error)(f"{self._label}: {str(error).rstrip('.')}.") from None
        if not ended:
            warn(f"{self._label} has no end-of-archive mark. If it was cut between two files, files are missing.")
        return listing.bare_index(stamp)

    def names(self) -> list[str]:
        return list(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def get_file(self, i: int) -> tuple[str, io.BytesIO]:
        """The name and the content of file number `i`."""
        if self._closed:
            raise UsageError(f"The reader of {self._label} is closed.")
        name, offset, size = self._names[i], self._index.offsets[i], self._index.sizes[i]
        if self._shard:
            return name, io.BytesIO(self._shard.read(i))
        if self._local:
            data = self._local.read(offset, size)
            whole = self._index.tar.startswith(self._local.stamp + "-")
        else:
            with self._lock:
                self._file.seek(offset)
                data, whole = self._file.read(size), True
        if len(data) < size or not whole:
            raise DamagedError(f"{self._label} was cut or changed after it was opened, so {name} cannot be read.")
        return name, io.BytesIO(data)

    def close(self) -> None:
        """Close what this reader opened. A file that it was given stays open."""
        self._closed, self._local, self._shard = True, None, None

    def __enter__(self) -> "TarFileReader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _reopen(file: Any, index_file: PathLike | None, identity: str) -> TarFileReader:
    reader = TarFileReader(file, index_file, verbose=False)
    if reader._index.tar != identity:
        raise DamagedError(f"{reader._label} has changed since this reader was made. Make a new reader.")
    return reader


def _is_file_at(file: IO[bytes], name: object) -> bool:
    return isinstance(name, str) and os.path.isfile(name) and os.path.samestat(os.fstat(file.fileno()), os.stat(name))


def _kept(path: str) -> Index | None:
    """An index file is an index and then its checksum, since no manifest vouches for it."""
    with contextlib.suppress(OSError, ShardError), open(path, "rb") as file:
        data = file.read()
        if xxhash.xxh3_64_digest(data[:-8]) == data[-8:]:
            return index_format.loads(data[:-8])
    return None


def _keep(index: Index, path: str) -> None:
    """Only saves time, so a read-only folder is no error. Another program's file is never overwritten."""
    data, temporary = index.dumps(), f"{path}.{uuid.uuid4().hex}.part"
    with contextlib.suppress(OSError):
        if os.path.exists(path) and not path.endswith(".psidx"):
            with open(path, "rb") as old:
                if not index_format.MAGIC.startswith(old.read(len(index_format.MAGIC))):
                    return
        try:
            with open(temporary, "wb") as file:
                file.write(data + xxhash.xxh3_64_digest(data))
            os.replace(temporary, path)
        except OSError:
            os.unlink(temporary)
