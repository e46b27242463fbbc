"""One tar of a set: its index, its open file, and its members, checked."""

import bisect
import collections
import os
import weakref
import zlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from lzma import LZMAError
from typing import IO, Any

from ..errors import (
    DamagedError,
    DecodeError,
    LimitError,
    MissingError,
    NamingError,
    SetupError,
    ShardError,
    WriteError,
    is_exhaustion,
    unreadable,
)
from ..format import shards_csv, tar
from ..format.index import Index
from ..format.manifest import Entry
from ..format.schema import Schema
from ..storage.cache import Cache, Entries, unnamed_copy
from ..storage.file import File
from ..storage.local import LocalFile, open_file_limit, pread
from ..storage.store import Store
from .indexing import checksum

# What `on_bad_files` may skip. A failed transfer is not among them: the rows are there, and must not go missing.
DATA_FAULTS = (DamagedError, DecodeError, LimitError, MissingError, NamingError)


class _BoundedAttribute:
    """Clears an attribute of the shards that set it first, once all of them together weigh too much."""

    def __init__(self, attribute: str) -> None:
        self._attribute, self._total = attribute, 0
        self._kept: collections.deque[tuple[weakref.ref[Shard], int]] = collections.deque()

    def keep(self, shard: "Shard", weight: int, most: int) -> None:
        self._kept.append((weakref.ref(shard), weight))
        self._total += weight
        while self._total > most and len(self._kept) > 1:
            try:
                reference, weight = self._kept.popleft()
            except IndexError:  # Another thread was faster.
                return
            self._total -= weight
            if (oldest := reference()) is not None:
                setattr(oldest, self._attribute, None)


_open_files, _indexes = _BoundedAttribute("_local"), _BoundedAttribute("_index")
_MOST_INDEX_BYTES = 1 << 30
_NOT_PICKLED = ("_index", "_fault", "_local", "_remote", "scanned")


@dataclass(frozen=True)
class TarRecord:
    """What a manifest or a CSV says of a tar."""

    by: str
    size: shards_csv.Number | None
    sha256: str | None
    rows: int | None = None
    stored_at: str | None = None

    @classmethod
    def of_entry(cls, entry: Entry) -> "TarRecord":
        return cls(
            "the manifest", shards_csv.Number(entry.bytes, entry.bytes), entry.sha256, entry.rows, entry.stored_at
        )

    @classmethod
    def of_row(cls, row: dict[str, str]) -> "TarRecord":
        digest = row.get("sha256", "")
        size = shards_csv.number(row.get("bytes", ""))
        return cls(shards_csv.NAME, size, digest.lower() if shards_csv.is_sha256(digest) else None)


class Shard(ABC):
    """A tar. Its members are read by offset, and checked against whatever vouches for them."""

    entry: Entry | None = None
    holds_frames = False  # Its members are made from the segments of takes.
    look_back = 0  # The frames before a row's own that the next row is likely to need, as overlapping clips do.

    def __init__(self, store: Store, folder: str, name: str, record: TarRecord | None) -> None:
        self.store, self.folder, self.name, self.record = store, folder, name, record
        self.path = folder + (record.stored_at if record and record.stored_at else name)
        self.by_range = False  # Whether each read is a request. Remote tars without offsets are copied first.
        self.copies: Entries | None = store.cache  # Where such a copy is kept for next time.
        self._index: Index | None = None
        self._fault: ShardError | None = None
        self._local: LocalFile | None = None
        self._remote: tuple[int, File] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(_NOT_PICKLED)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Shard":
        return self

    @property
    def label(self) -> str:
        return self.store.label(self.path)

    @property
    def sha256(self) -> str | None:
        """The hash that a manifest or a CSV records for the tar."""
        return self.record.sha256 if self.record else None

    @property
    def verify_hint(self) -> str:
        return f" `pose-shards verify {self.store.label()}` lists all damage."

    @property
    @abstractmethod
    def schema(self) -> Schema: ...

    @property
    @abstractmethod
    def version(self) -> str:
        """Changes when the tar does."""

    @abstractmethod
    def _load_index(self) -> Index: ...

    @property
    def index(self) -> Index:
        index = self._index
        if index is None:
            if self._fault:
                raise type(self._fault)(str(self._fault))
            try:
                index = self._index = self._load_index()
            except SetupError:
                raise
            except DATA_FAULTS as error:
                self._fault = type(error)(str(error))  # Its traceback would keep this shard, and its lease, alive.
                raise
            _indexes.keep(self, index.weight, _MOST_INDEX_BYTES)
        return index

    @property
    def has_index(self) -> bool:
        return self._index is not None

    def count(self, poses: bool) -> int:
        if self.entry:
            return self.entry.poses if poses else self.entry.rows
        return len(self.index.pose_starts) - 1 if poses else len(self.index.pose_of)

    @property
    def pose_range(self) -> tuple[int, int] | None:
        """The lowest and the highest pose id, or None for a flat tar."""
        if self.entry:
            start, end = self.entry.pose_start, self.entry.pose_end
            return None if start is None or end is None else (start, end)
        return None if self.index.flat else (self.index.pose_of[0], self.index.pose_of[-1])

    def pose_number(self, pose_id: int) -> int | None:
        """The position of a pose among this shard's poses."""
        if not (span := self.pose_range) or not span[0] <= pose_id <= span[1]:
            return None
        index = self.index
        line = bisect.bisect_left(index.pose_of, pose_id)
        return bisect.bisect_left(index.pose_starts, line) if index.pose_of[line] == pose_id else None

    def raw(self) -> File:
        """The tar as it is stored, after a look at its size."""
        try:
            file = self.open_local() if self.store.local else self.remote()
            record = self.record
            has_other_size = record and record.size and not record.size.admits(file.size)
        except MissingError:
            self.refuse_if_replaced()
            raise
        if record and record.size and has_other_size:
            expected = f"{record.size.low:,}" if record.size.exact else f"about {record.size.high:,}"
            state = "cut" if file.size < record.size.low else "changed"
            raise self.damaged(f"it is {state} or swapped: it has {file.size:,} bytes, and {record.by} says {expected}")
        return file

    def read_range(self, offset: int, size: int) -> bytes:
        try:
            return self.raw().read(offset, size)
        except MissingError:
            self.refuse_if_replaced()
            raise

    def refuse_if_replaced(self) -> None:  # noqa: B027
        """Only a tar that a manifest lists can tell that."""

    def open_local(self) -> File:
        return self.store.open(self.path)

    def remote(self) -> File:
        """The handle for ranges, made without a request. `raw` is the same with the check."""
        if self._remote is None or self._remote[0] != os.getpid():
            self._remote = os.getpid(), self.store.open(self.path)
        return self._remote[1]

    def check_sha256(self, digest: str) -> None:
        if self.record and self.record.sha256 not in (None, digest):
            said = f"{self.record.by} says {str(self.record.sha256)[:12]}"
            raise self.damaged(f"it is damaged or swapped (sha256 {digest[:12]}, {said})")

    def local(self) -> LocalFile:
        """The plain tar in a local file, which stays open for as long as the limit on open files allows."""
        file = self._local
        if file is None:
            key = f"tar {self.path} {self.version}"
            if not (file := self.copies.get_file(key) if self.copies else None):
                stored = self.raw()
                file = stored if isinstance(stored, LocalFile) else self._copy(stored.stream())
                self._check_whole(file, file is stored)
                if tar.is_compressed(start := file.read(0, tar.BLOCK)):
                    file = self._copy(tar.decompressed(file.stream(), start))
                if self.copies and not self.store.local:
                    self.copies.put_file(key, file)
            self._local = file
            _open_files.keep(self, 1, open_file_limit())
        return file

    def _check_whole(self, file: LocalFile, in_place: bool) -> None:  # noqa: B027
        """For a tar whose members have no checksums of their own."""

    def release(self) -> None:
        """Let go of the open file, and with it of any temporary copy."""
        self._local = None

    def _copy(self, stream: IO[bytes]) -> LocalFile:
        cache = self.store.cache.cache if self.store.cache else Cache()
        try:
            return unnamed_copy(stream, cache)
        except (EOFError, zlib.error, LZMAError, OSError) as error:
            if getattr(error, "errno", None):
                remedy = "Free some space there, or set POSE_SHARDS_CACHE to another folder."
                raise WriteError(f"Copying {self.label} to {cache.folder} failed: {error}. {remedy}") from None
            raise self.damaged(f"it cannot be decompressed ({error})") from None

    def content_key(self, member: int) -> str:
        """Names a member's bytes in a cache, whichever tar holds them."""
        index = self._index or self.index
        if index.checked:
            return f"{index.checksums[member]} {index.sizes[member]}"
        return f"{self.path} {self.version} {index.offsets[member]}"

    def needs_request(self, member: int) -> bool:
        cache = self.store.cache
        return self.by_range and self._local is None and not (cache and cache.has(self.content_key(member)))

    def read(self, member: int) -> bytes:
        index, file = self._index or self.index, self._local
        if file is None:
            return self._read_unopened(member)
        try:
            data = pread(file.descriptor, index.sizes[member], index.offsets[member])
        except OSError as error:
            if is_exhaustion(error):
                raise unreadable(f"{self.label} cannot be read: {error.strerror}.", error) from None
            raise self.damaged(f"{index.names()[member]} cannot be read ({error.strerror})") from None
        if not index.checked:
            self._check_unchanged(file)
        elif checksum(data) == index.checksums[member]:
            return data
        return self.checked(member, data)

    def _read_unopened(self, member: int) -> bytes:
        if not self.by_range:
            self.local()
            return Shard.read(self, member)
        cached = self.store.cache.get(self.content_key(member)) if self.store.cache else None
        if cached is not None:
            return bytes(cached)
        return self.fetched(member, self.read_range(self.index.offsets[member], self.index.sizes[member]))

    def prefetch(self, member: int) -> None:  # noqa: B027
        """Start to fetch what a member is made from, if it is not itself a range of the tar."""

    def _check_unchanged(self, file: LocalFile) -> None:  # noqa: B027
        """For a tar whose members have no checksums of their own."""

    def fetched(self, member: int, data: bytes) -> bytes:
        """Check bytes that came from a server, and cache them."""
        self.checked(member, data)
        if (cache := self.store.cache) and not cache.is_full:
            cache.put(self.content_key(member), data)
        return data

    def checked(self, member: int, data: bytes) -> bytes:
        index = self.index
        if len(data) != index.sizes[member]:
            raise self.damaged(f"it is cut in {index.names()[member]}")
        if index.checked and (found := checksum(data)) != index.checksums[member]:
            sums = f"checksum {found:016x}, the index says {index.checksums[member]:016x}"
            raise self.damaged(f"{index.names()[member]} is damaged ({sums})")
        return data

    def undecodable(self, member: int, error: ShardError) -> ShardError:
        return undecodable(f"{self.label}: {self.index.names()[member]}", error)

    def damaged(self, what: str, remedy: str = "") -> DamagedError:
        if not remedy:
            repack = ", or pack its poses again with --replace" if self.entry else ""
            remedy = f"Download or copy the shard again{repack}.{self.verify_hint}"
            if self.record and self.record.by == shards_csv.NAME:
                remedy += " If the tar is right, accept it with `pose-shards index --force`."
        return DamagedError(f"{self.label}: {what}. {remedy}")


def undecodable(where: str, error: ShardError) -> ShardError:
    """A decoder's error, with the member that it is about."""
    remedy = "Replace that file, read its bytes with decode=False, or leave its row out with on_bad_files='warn'."
    return type(error)(
        f"{where} cannot be decoded: {error}. {'' if isinstance(error, MissingError) else remedy}".strip()
    )
