"""A remote tar with no index, read once from start to end in pieces that each hold whole samples.

A piece is given out only after the next one has arrived. Where that, a missing file, or a look at the end of the tar
suggests that a sample's members are far apart, `Scattered` tells the caller to copy the tar instead.
"""

import contextlib
import hashlib
import io
import itertools
import posixpath
import queue
import re
import tarfile
import threading
import zlib
from collections.abc import Collection, Iterable, Iterator
from lzma import LZMAError

from ..errors import DamagedError, LimitError, NamingError, TransferError, warn
from ..format import tar
from ..format.index import Index
from ..format.schema import Schema
from ..naming import layouts
from ..naming.grouping import in_pose
from ..shards.indexing import Indexed, Listing
from ..shards.scanned_shard import ScannedShard
from ..shards.shard import Shard
from ..storage.file import as_stream
from .archive import IterArchive

_PIECE_BYTES = 3 << 20
_CHUNK = 1 << 18
_CHUNKS_AHEAD = 24


class Scattered(Exception):
    """The tar may not be in sample order."""


class Piece(Shard):
    """Whole samples of a tar, in memory."""

    def __init__(self, whole: Shard, members: list[tar.Member], deep: bool) -> None:
        super().__init__(whole.store, whole.folder, whole.name, whole.record)
        listing = Listing(deep)
        for name, offset, size, _, data in members:
            listing.add(name, offset, size, data if deep else None, layouts.extension(name))
        try:
            listing.link(targets := tar.link_targets(members))
            self.found: Indexed = listing.finish("")
        except NamingError:
            raise Scattered from None  # Only the whole tar can tell.
        self._data, self._index = [members[at].data or b"" for at in targets], self.found.index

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


class Transfer:
    """A tar's bytes, fetched a little ahead on a thread. When all have arrived, the transfer `then` starts."""

    def __init__(self, shard: Shard, head: list[bytes], then: "Transfer | None") -> None:
        self._shard, self._head, self._then = shard, head, then
        self._queue: queue.Queue[bytes | BaseException | None] = queue.Queue(_CHUNKS_AHEAD)
        self._started, self._stopped, self._read = threading.Lock(), False, threading.Event()

    def _start(self) -> None:
        if self._started.acquire(blocking=False):
            threading.Thread(target=self._run, name="pose-shards transfer", daemon=True).start()

    def _run(self) -> None:
        try:
            for chunk in _chunks(self._shard, sum(map(len, self._head))):
                if self._stopped:
                    return
                self._queue.put(chunk)
            self._queue.put(None)
        except BaseException as error:
            self._queue.put(error)
        self._read.wait()
        if self._then and not self._stopped:
            self._then._start()

    def __iter__(self) -> Iterator[bytes]:
        self._start()
        self._read.set()
        yield from self._head
        while (chunk := self._queue.get()) is not None:
            if isinstance(chunk, BaseException):
                raise chunk
            yield chunk

    def stop(self) -> None:
        self._stopped = True
        self._read.set()
        while not self._queue.empty():
            self._queue.get_nowait()


def _chunks(shard: Shard, start: int) -> Iterator[bytes]:
    file = shard.raw()
    for chunk in file.chunks(start, file.size):
        yield from (chunk[at : at + _CHUNK] for at in range(0, len(chunk), _CHUNK))


def first_piece(shard: ScannedShard, iter_archive: IterArchive, by_pose: bool) -> tuple[Piece, list[bytes]]:
    """For the features of a stream. Also gives the bytes that it took, so that they need not come twice."""
    head: list[bytes] = []

    def kept() -> Iterator[bytes]:
        for chunk in _chunks(shard, 0):
            head.append(chunk)
            yield chunk

    piece = next(pieces(shard, kept(), iter_archive, None, quiet=True))
    if sum(map(len, head)) < shard.raw().size and not tar.is_compressed(b"".join(head[:1])[: tar.BLOCK]):
        seen, last = piece.index.names(), _last_names(shard)
        kinds = {_kind(name, by_pose) for name in seen}
        if any(_kind(name, by_pose) not in kinds for name in last) or {*map(_sample, last)} & {*map(_sample, seen)}:
            raise Scattered
    return piece, head


def pieces(
    shard: ScannedShard,
    chunks: Iterable[bytes],
    iter_archive: IterArchive,
    columns: Collection[str] | None,
    quiet: bool = False,
) -> Iterator[Piece]:
    """Until the tar has ended, each row of a piece must have all of the piece's columns and all `columns`."""
    digest = hashlib.sha256()
    held: list[list[tar.Member]] = [[]]
    samples: set[str] = set()
    current, size, rows, in_order = "", 0, 0, True
    if shard.record and shard.record.sha256:
        chunks = (digest.update(chunk) or chunk for chunk in chunks)  # type: ignore[func-returns-value]
    walk, members = _members(shard, iter(chunks), iter_archive)
    for member in members:
        if not layouts.is_junk(member.name) and (sample := _sample(member.name)) != current:
            in_order, current = in_order and sample not in samples, sample
            samples.add(sample)
            if size >= _PIECE_BYTES:
                if len(held) == 2:
                    piece = Piece(shard, held.pop(0), quiet)
                    index = piece.index
                    if (
                        not in_order
                        or not len(index.cells)
                        or -1 in index.cells
                        or {*(columns or ())} - {*index.columns}
                    ):
                        raise Scattered
                    shard.judge(piece.found, (lambda _: None) if quiet else warn, False)
                    rows += len(index.pose_of)
                    yield piece
                held.append([])
                size = 0
        held[-1].append(member)
        size += member.size + 2 * tar.BLOCK
    shard.check_sha256(digest.hexdigest())
    piece = Piece(shard, [member for each in held for member in each], quiet)
    if (rows and not in_order) or not len(piece.index.pose_of):
        raise Scattered
    piece.found.ended = walk.ended
    shard.check_rows(rows + len(piece.index.pose_of))
    shard.judge(piece.found, (lambda _: None) if quiet else warn, False)
    yield piece


def _members(shard: Shard, chunks: Iterator[bytes], iter_archive: IterArchive) -> tuple[tar.Walk, Iterator[tar.Member]]:
    def plain() -> Iterator[bytes]:
        start = stored.read(tar.BLOCK)
        file = tar.decompressed(as_stream(itertools.chain([start], iter(lambda: stored.read(_CHUNK), b""))), start)
        try:
            yield from iter(lambda: file.read(_CHUNK), b"")
        except (EOFError, zlib.error, LZMAError, OSError) as error:
            raise DamagedError(f"it cannot be decompressed ({error})") from None

    def checked() -> Iterator[tar.Member]:
        files: Iterator[tuple[str, io.IOBase]] = iter(iter_archive(as_stream(theirs)))  # type: ignore[arg-type]
        try:
            for member in walk:
                if member.link is None and not posixpath.basename(member.name).startswith((".", "__")):
                    with contextlib.suppress(tarfile.TarError):  # The walk names the fault.
                        name, file = next(files, ("", None))
                        member = member._replace(data=file.read()) if file and name == member.name else member
                yield member
        except DamagedError as error:
            raise error if str(error).startswith(shard.label) else shard.damaged(str(error)) from None
        except (NamingError, LimitError) as error:
            raise type(error)(f"{shard.label}: {str(error).rstrip('.')}.") from None

    stored = as_stream(chunks)
    ours, theirs = itertools.tee(plain())
    walk = tar.Walk(as_stream(ours), True)
    return walk, checked()


def _sample(name: str) -> str:
    """The folder of a member's pose, or the key of its flat sample."""
    path = posixpath.normpath(name).lstrip("/")
    if (inner := in_pose(path)) != path:
        return path[: -len(inner)]
    folder, base = posixpath.split(path)
    return f"{folder}/{base.partition('.')[0]}"


def _kind(name: str, by_view: bool) -> str:
    inner = in_pose(name)
    if inner == name:
        return posixpath.basename(name).partition(".")[2]
    return inner if by_view else inner.partition("/")[0] if "/" in inner else inner.partition(".")[2]


def _last_names(shard: Shard) -> list[str]:
    """The numbered members whose headers are near the end of a plain tar."""
    file = shard.raw()
    for length in (1 << 18, 2 << 20):
        start = max(file.size - length, 0) // tar.BLOCK * tar.BLOCK
        try:
            names = tar.names_in(file.read(start, file.size - start))
        except TransferError:
            return []  # The server ignores Range. If it is down, the stream itself says so.
        if names := [name for name in names if re.search(r"\d", name) and not layouts.is_junk(name)]:
            return names
    return []
