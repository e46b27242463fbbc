"""Tars with no index, read once from start to end through `iter_archive`.

Alone, `iter_archive` skips links and some names, and ends quietly at a cut. So a strict walk of the headers says which
members there are, and `iter_archive` only brings their bytes.

A remote tar comes in pieces that each hold whole samples. A piece is given out only after the next one has arrived.
Where that, a missing file, or a look at the end of the tar suggests that a sample's members are far apart, `Scattered`
tells the caller to copy the tar instead.
"""

import hashlib
import itertools
import posixpath
import queue
import re
import tarfile
import threading
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from lzma import LZMAError
from typing import IO

from ..errors import DamagedError, LimitError, NamingError, TransferError, warn
from ..format import layouts, tar
from ..format.grouping import in_pose
from ..format.index import Index
from ..format.schema import Schema
from ..storage.file import as_stream
from .indexing import Indexed, Listing
from .scanned_shard import ScannedShard
from .shard import Shard

IterArchive = Callable[[IO[bytes]], Iterable[tuple[str, IO[bytes]]]]
CHUNK_BYTES = 1 << 18
_MOST_HELD_BYTES = 64 << 20
_CHUNKS_AHEAD = 24

_PIECE_BYTES = 3 << 20


class Transfer:
    """Fetches on a thread what follows `head`. Once all has arrived and is being read, the transfer `then` starts."""

    def __init__(self, shard: Shard, head: list[bytes], then: "Transfer | None") -> None:
        self._shard = shard
        self._head = head
        self._then = then
        self._queue: queue.Queue[bytes | BaseException | None] = queue.Queue(_CHUNKS_AHEAD)
        self._started = threading.Lock()  # Whoever takes it first starts the thread.
        self._is_being_read = threading.Event()
        self._stopped = False

    def _start(self) -> None:
        if self._started.acquire(blocking=False):
            threading.Thread(target=self._run, name="pose-shards transfer", daemon=True).start()

    def _run(self) -> None:
        try:
            for chunk in chunks_of(self._shard, sum(map(len, self._head))):
                if self._stopped:
                    return
                self._queue.put(chunk)
            self._queue.put(None)
        except BaseException as error:
            self._queue.put(error)
        self._is_being_read.wait()
        if self._then and not self._stopped:
            self._then._start()

    def __iter__(self) -> Iterator[bytes]:
        self._start()
        self._is_being_read.set()
        yield from self._head
        for chunk in iter(self._queue.get, None):
            if isinstance(chunk, BaseException):
                raise chunk
            yield chunk

    def stop(self) -> None:
        self._stopped = True
        self._is_being_read.set()
        while not self._queue.empty():
            self._queue.get_nowait()


def chunks_of(shard: Shard, start: int) -> Iterator[bytes]:
    file = shard.raw()
    for chunk in file.chunks(start, file.size):
        for offset in range(0, len(chunk), CHUNK_BYTES):
            yield chunk[offset : offset + CHUNK_BYTES]


class Scattered(Exception):
    """The tar may not be in sample order."""


class Piece(Shard):
    """Whole samples of a tar, in memory."""

    def __init__(self, whole: Shard, members: list[tar.TarMember], deep: bool) -> None:
        super().__init__(whole.store, whole.folder, whole.name, whole.record)
        listing = Listing(deep)
        for name, offset, size, _, data in members:
            listing.add(name, offset, size, data if deep else None, layouts.extension(name))
        try:
            targets = tar.link_targets(members)
            listing.link(targets)
            self.found: Indexed = listing.finish("")
        except NamingError:
            raise Scattered from None  # Only the whole tar can tell.
        self._data = [members[target].data or b"" for target in targets]
        self._index = self.found.index

    @property
    def schema(self) -> Schema:
        return self.found.schema

    @property
    def version(self) -> str:
        return ""

    def _load_index(self) -> Index:
        return self.found.index

    def read(self, member: int) -> bytes:
        return self._data[member]


def first_piece(shard: ScannedShard, iter_archive: IterArchive, by_pose: bool) -> tuple[Piece, list[bytes]]:
    """For the features of a stream. Also gives the bytes that it took, so that they need not come twice."""
    head: list[bytes] = []

    def kept_chunks() -> Iterator[bytes]:
        for chunk in chunks_of(shard, 0):
            head.append(chunk)
            yield chunk

    piece = next(pieces(shard, kept_chunks(), iter_archive, columns=(), for_features=True))
    has_more = sum(map(len, head)) < shard.raw().size
    if has_more and not tar.is_compressed(b"".join(head[:1])[: tar.BLOCK]):
        first_names, last_names = piece.index.names(), _last_names(shard)
        kinds = {_kind(name, by_pose) for name in first_names}
        samples = set(map(_sample, first_names))
        if any(_kind(name, by_pose) not in kinds or _sample(name) in samples for name in last_names):
            raise Scattered
    return piece, head


def pieces(
    shard: ScannedShard,
    chunks: Iterable[bytes],
    iter_archive: IterArchive,
    columns: Collection[str],
    for_features: bool = False,
) -> Iterator[Piece]:
    """Until the tar has ended, each row of a piece must have all of the piece's columns and all `columns`.

    A piece `for_features` has a full schema, and gives no warning, since the stream will come to it again.
    """
    say = _ignore if for_features else warn
    members = _Members(shard, chunks, iter_archive)
    ready: list[tar.TarMember] = []  # A whole piece, which waits until the next one is whole too.
    growing: list[tar.TarMember] = []
    growing_bytes = rows = 0
    samples: set[str] = set()
    sample, in_order = "", True
    for member in members:
        if not layouts.is_junk(member.name) and _sample(member.name) != sample:
            sample = _sample(member.name)
            in_order = in_order and sample not in samples
            samples.add(sample)
            if growing_bytes >= _PIECE_BYTES:
                if ready:
                    piece = Piece(shard, ready, deep=for_features)
                    if not in_order or not _is_complete(piece.index, columns):
                        raise Scattered
                    shard.judge(piece.found, say, False)
                    rows += len(piece.index.pose_of)
                    yield piece
                ready, growing, growing_bytes = growing, [], 0
        growing.append(member)
        growing_bytes += member.size + 2 * tar.BLOCK

    shard.check_sha256(members.sha256.hexdigest())
    piece = Piece(shard, ready + growing, deep=for_features)
    if (rows and not in_order) or not len(piece.index.pose_of):
        raise Scattered
    piece.found.ended = members.walk.ended
    shard.check_rows(rows + len(piece.index.pose_of))
    shard.judge(piece.found, say, False)
    yield piece


def _ignore(message: str) -> None:
    pass


def _is_complete(index: Index, columns: Collection[str]) -> bool:
    """Whether there are rows, and each has a file in every column."""
    return len(index.cells) > 0 and -1 not in index.cells and set(columns) <= set(index.columns)


class _Files:
    """The files that `iter_archive` brings, asked for in the order of the tar."""

    def __init__(self, files: Iterable[tuple[str, IO[bytes]]]) -> None:
        self._files = iter(files)
        self._next: tuple[str, IO[bytes]] | None = None

    def read(self, name: str, is_wanted: bool = True) -> bytes | None:
        """Return the next member's bytes, or None if `iter_archive` skips it or fails. The walk names any fault."""
        if posixpath.basename(name).startswith((".", "__")):
            return None
        try:
            self._next = self._next or next(self._files)
            if self._next[0] != name:
                return None
            file, self._next = self._next[1], None
            return file.read() if is_wanted else None
        except (StopIteration, tarfile.TarError):
            self._files, self._next = iter(()), None
            return None


class Archive:
    """The members of a tar on this machine, whose headers have been scanned, in about the order of the tar."""

    def __init__(self, shard: Shard, wanted: Collection[int], iter_archive: IterArchive) -> None:
        self._shard = shard
        self._names = shard.index.names()
        self._wanted = set(wanted)
        known = set(self._names)
        self._files = _Files(file for file in iter_archive(shard.local().stream()) if file[0] in known)
        self._passed = 0  # How many members `iter_archive` has been asked for.
        self._held: dict[int, bytes] = {}
        self._held_bytes = 0

    def fetch(self, _: Shard, member: int) -> bytes:
        """A member that is far ahead, or that `iter_archive` does not bring, is read by its offset."""
        offsets = self._shard.index.offsets
        is_near = member >= self._passed and offsets[member] - offsets[self._passed] < _MOST_HELD_BYTES
        while is_near and self._passed <= member:
            is_wanted = self._passed in self._wanted and self._held_bytes < _MOST_HELD_BYTES
            data = self._files.read(self._names[self._passed], is_wanted)
            if data is not None:
                self._held[self._passed] = data
                self._held_bytes += len(data)
            self._passed += 1
        self._wanted.discard(member)
        if member not in self._held:
            return self._shard.read(member)
        self._held_bytes -= len(self._held[member])
        return self._shard.checked(member, self._held.pop(member))


class _Members:
    """The members of a tar as it arrives, with their bytes."""

    def __init__(self, shard: Shard, chunks: Iterable[bytes], iter_archive: IterArchive) -> None:
        self.sha256 = hashlib.sha256()  # Of the tar as it is stored, if anything records one to compare it with.
        self._shard = shard
        for_walk, for_iter_archive = itertools.tee(_decompressed(as_stream(self._hashed(chunks))))
        self.walk = tar.Walk(as_stream(for_walk), read_data=True)
        self._files = _Files(iter_archive(as_stream(for_iter_archive)))

    def _hashed(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        record = self._shard.record
        for chunk in chunks:
            if record and record.sha256:
                self.sha256.update(chunk)
            yield chunk

    def __iter__(self) -> Iterator[tar.TarMember]:
        label = self._shard.label
        try:
            yield from map(self._from_iter_archive, self.walk)
        except DamagedError as error:
            if str(error).startswith(label):
                raise
            raise self._shard.damaged(str(error)) from None
        except (NamingError, LimitError) as error:
            raise type(error)(f"{label}: {str(error).rstrip('.')}.") from None

    def _from_iter_archive(self, member: tar.TarMember) -> tar.TarMember:
        data = None if member.link is not None else self._files.read(member.name)
        return member if data is None else member._replace(data=data)


def _decompressed(stored: IO[bytes]) -> Iterator[bytes]:
    start = stored.read(tar.BLOCK)
    whole = as_stream(itertools.chain([start], _chunks_in(stored)))
    try:
        yield from _chunks_in(tar.decompressed(whole, start))
    except (EOFError, zlib.error, LZMAError, OSError) as error:
        raise DamagedError(f"it cannot be decompressed ({error})") from None


def _chunks_in(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(CHUNK_BYTES), b"")


def _sample(name: str) -> str:
    """The folder of a member's pose, or the key of its flat sample."""
    path = posixpath.normpath(name).lstrip("/")
    inner = in_pose(path)
    if inner != path:
        return path[: -len(inner)]
    folder, base = posixpath.split(path)
    return f"{folder}/{base.partition('.')[0]}"


def _kind(name: str, by_view: bool) -> str:
    """What is the same in the names of like files of all samples: the column, or with `by_view` also the view."""
    inner = in_pose(name)
    if inner == name:
        return posixpath.basename(name).partition(".")[2]
    if by_view:
        return inner
    return inner.partition("/")[0] if "/" in inner else inner.partition(".")[2]


def _last_names(shard: Shard) -> list[str]:
    """The numbered members whose headers are near the end of a plain tar."""
    file = shard.raw()
    for length in (1 << 18, 2 << 20):
        start = max(file.size - length, 0) // tar.BLOCK * tar.BLOCK
        try:
            names = tar.names_in(file.read(start, file.size - start))
        except TransferError:
            return []  # The server ignores Range. If it is down, the stream itself says so.
        numbered = [name for name in names if re.search(r"\d", name) and not layouts.is_junk(name)]
        if numbered:
            return numbered
    return []
