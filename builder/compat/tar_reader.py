"""`TarFileReader`: the files of any plain tar, by number."""

import contextlib
import io
import os
import threading
import uuid
from collections.abc import Callable
from typing import IO, Any

import xxhash

from ..errors import DamagedError, ShardError, UsageError, logger
from ..format import index as index_format
from ..format import tar
from ..format.index import Index
from ..shards import indexing
from ..shards.indexed_shard import IndexedShard
from ..shards.shard import Shard
from ..shards.snapshot import read_manifest
from ..storage.local import LocalFile, PathLike
from ..storage.store import LocalStore


def find_index_file(path: PathLike) -> str:
    """Where the index of a tar is kept.

    Returns:
        `<tar>.psidx`. The name `<tar>.index` belongs to older tools, which left pickles there.
    """
    return os.fspath(path) + ".psidx"


class TarFileReader:
    """Reads the files of a plain tar by offset. It is safe across threads, fork and spawn.

    A shard of a set uses the set's index, and so has its checksums checked.

    Args:
        file: A path, or a seekable file.
        index_file: Where the offsets are kept between runs: a path, a function of the tar's path, or None for nowhere.
        verbose: Say on stderr when the tar has to be indexed.

    Raises:
        DamagedError: The tar is cut or damaged.
        UsageError: The tar is compressed.
    """

    def __init__(
        self,
        file: PathLike | IO[bytes],
        index_file: PathLike | Callable[[str], PathLike] | None = find_index_file,
        verbose: bool = True,
    ) -> None:
        self._local: LocalFile | None = None
        self._shard: Shard | None = None
        self._lock = threading.Lock()
        self._closed = False
        if isinstance(file, (io.BufferedReader, io.FileIO)) and _is_file_at(file, file.name):
            file = file.name  # Forked processes would share the open file's position.
        if isinstance(file, (str, os.PathLike)):
            self._file: Any = os.path.abspath(file)
            self._label = os.fspath(file)
            index_path = index_file(self._label) if callable(index_file) else index_file
            self._index_path = None if index_path is None else os.path.abspath(index_path)
            self._index = self._open_path(verbose)
        else:
            self._file = file
            self._label = str(getattr(file, "name", "The tar"))
            self._index_path = None
            self._index = self._scan(file, "")
        self._names = self._index.names()

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._file, self._index_path, self._index.tar)

    def _open_path(self, verbose: bool) -> Index:
        store, name = LocalStore(os.path.dirname(self._file)), os.path.basename(self._file)
        manifest = read_manifest(store, "")
        entry = next((entry for entry in manifest.shards if entry.name == name), None) if manifest else None
        path = self._index_path
        if entry and not entry.compressed:
            self._shard = IndexedShard(store, "", entry)
            self._shard.local()
            if path and path != find_index_file(self._file):
                _save_index(self._shard.index, path)
            return self._shard.index

        self._local = file = store.open(name)
        # The time alone would miss a tar that was replaced by a copy that keeps times.
        etag = f"{file.etag}-{os.fstat(file.descriptor).st_ctime_ns}"
        if path == self._file + ".index":  # That file belongs to older tools.
            path = None
        saved = _load_index(path) if path else None
        if saved and saved.tar == etag:
            return saved
        if verbose:
            logger.warning("Indexing %s", self._label)
        index = self._scan(file.stream(), etag)
        if path:
            _save_index(index, path)
        return index

    def _scan(self, stream: IO[bytes], etag: str) -> Index:
        stream.seek(0)
        if tar.is_compressed(stream.read(tar.BLOCK)):
            raise UsageError(f"{self._label} is compressed, so it has no offsets. Decompress it, or use ShardReader.")
        stream.seek(0)
        try:
            listing, ended = indexing.list_members(stream, deep=False)
        except ShardError as error:
            raise type(error)(f"{self._label}: {str(error).rstrip('.')}.") from None
        if not ended:
            raise DamagedError(
                f"{self._label} has no end-of-archive mark, so it is cut. Download or copy it again. If it is whole, "
                "accept it with `pose-shards index --force`."
            )
        return listing.bare_index(etag)

    def names(self) -> list[str]:
        """The names of the files, in the order of their numbers."""
        return list(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def get_file(self, i: int) -> tuple[str, io.BytesIO]:
        """Read file number `i`.

        Returns:
            Its name and its content.

        Raises:
            DamagedError: The tar was cut or changed.
            UsageError: The reader is closed.
        """
        if self._closed:
            raise UsageError(f"The reader of {self._label} is closed.")
        name, offset, size = self._names[i], self._index.offsets[i], self._index.sizes[i]
        if self._shard:
            return name, io.BytesIO(self._shard.read(i))
        if self._local:
            data = self._local.read(offset, size)
            is_unchanged = self._index.tar.startswith(self._local.etag + "-")
        else:
            with self._lock:
                self._file.seek(offset)
                data = self._file.read(size)
            is_unchanged = True
        if len(data) < size or not is_unchanged:
            raise DamagedError(f"{self._label} was cut or changed after it was opened, so {name} cannot be read.")
        return name, io.BytesIO(data)

    def close(self) -> None:
        """Close what this reader opened. A file that it was given stays open."""
        self._closed = True
        self._local = self._shard = None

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


def _load_index(path: str) -> Index | None:
    """An index file is an index and then its checksum, since no manifest vouches for it."""
    with contextlib.suppress(OSError, ShardError), open(path, "rb") as file:
        data = file.read()
        if xxhash.xxh3_64_digest(data[:-8]) == data[-8:]:
            return index_format.loads(data[:-8])
    return None


def _save_index(index: Index, path: str) -> None:
    """It only saves time, so a read-only folder is no error. Another program's file is never overwritten."""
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
