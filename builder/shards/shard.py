"""One tar of a set: its index, its open file, and its members, checked."""

import collections
import hashlib
import os
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from lzma import LZMAError
from typing import IO, Any

from ..errors import DamagedError, DecodeError, LimitError, MissingError, NamingError, ShardError, abbreviate, warn
from ..format import index as index_format
from ..format import manifest as manifests
from ..format import shards_csv, tar
from ..format.index import Index
from ..format.manifest import Entry
from ..format.schema import Schema
from ..storage.local import LocalFile, open_file_limit
from ..storage.store import CHUNK, File, Store
from . import indexing
from .indexing import Indexed, checksum

# What `on_bad_files` may skip. A failed transfer is not among them: the rows are there, and must not go missing.
DATA_FAULTS = (DamagedError, DecodeError, LimitError, MissingError, NamingError)


class _Keeper:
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


_open_files, _indexes = _Keeper("_local"), _Keeper("_index")
_MOST_INDEX_BYTES = 1 << 30


@dataclass(frozen=True)
class Record:
    """What a manifest or a CSV says of a tar."""

    by: str
    size: shards_csv.Number | None
    sha256: str | None
    rows: int | None = None
    stored_at: str | None = None

    @classmethod
    def of_entry(cls, entry: Entry) -> "Record":
        return cls(
            "the manifest", shards_csv.Number(entry.bytes, entry.bytes), entry.sha256, entry.rows, entry.stored_at
        )

    @classmethod
    def of_row(cls, row: dict[str, str]) -> "Record":
        digest = row.get("sha256", "")
        size = shards_csv.number(row.get("bytes", ""))
        return cls(shards_csv.NAME, size, digest.lower() if shards_csv.is_sha256(digest) else None)


def sha256_of(file: File) -> str:
    digest = hashlib.sha256()
    for chunk in file.chunks(0, file.size):
        digest.update(chunk)
    return digest.hexdigest()


class Shard:
    """With an `entry`, the stored index is used. Without one, the tar is scanned and held against its `record`."""

    def __init__(
        self, store: Store, folder: str, name: str, entry: Entry | None, record: Record | None = None, stamp: str = ""
    ) -> None:
        self.store, self.folder, self.name = store, folder, name
        self.entry, self.stamp = entry, stamp
        self.record = record or (Record.of_entry(entry) if entry else None)
        self.path = folder + (self.record.stored_at if self.record and self.record.stored_at else name)
        self.scanned: Indexed | None = None
        self._index: Index | None = None
        self._fault: ShardError | None = None
        self._local: LocalFile | None = None
        self._remote: tuple[int, File] | None = None
        self._hashed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Shard, (self.store, self.folder, self.name, self.entry, self.record, self.stamp)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Shard":
        return self

    @property
    def label(self) -> str:
        return self.store.label(self.path)

    @property
    def verify_hint(self) -> str:
        return f" `pose-shards verify {self.store.label()}` lists all damage."

    @property
    def by_range(self) -> bool:
        """Whether each read is a request to a server. Remote tars without offsets are copied to a temporary file."""
        return not self.store.local and self.entry is not None and not self.entry.compressed

    @property
    def schema(self) -> Schema:
        return self.entry.schema if self.entry else self.scan().schema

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

    @property
    def index(self) -> Index:
        index = self._index
        if index is None:
            if self._fault:
                raise type(self._fault)(str(self._fault))
            try:
                index = self._index = self._stored_index(self.entry) if self.entry else self.scan().index
            except DATA_FAULTS as error:
                self._fault = error
                raise
            _indexes.keep(self, index.weight, _MOST_INDEX_BYTES)
        return index

    def _stored_index(self, entry: Entry) -> Index:
        name = self.folder + entry.index_name
        data = self.store.read(name)
        try:
            if data is None or hashlib.sha256(data).hexdigest() != entry.index_sha256:
                raise DamagedError("is missing" if data is None else "is damaged, or belongs to another tar")
            try:
                index = index_format.loads(data)
            except DamagedError as error:
                raise DamagedError(f"cannot be read: {error}") from None
            if (index.tar, len(index.pose_of), len(index.pose_starts) - 1) != (entry.sha256, entry.rows, entry.poses):
                raise DamagedError("does not agree with the manifest")
            return index
        except DamagedError as error:
            remedy = f"Rebuild it with `pose-shards index {self.store.label()}`."
            raise self._damaged(f"its index {name} {error}", remedy) from None

    def scan(self, deep: bool = False, say: Callable[[str], None] = warn, trusted: bool = False) -> Indexed:
        """Index the tar itself. Its headers are enough for rows; `deep` reads it all, for dtypes and shapes.

        A `trusted` tar is taken for whole even if it looks cut.
        """
        if self.scanned is None or (deep and not self.scanned.index.checked):
            file = self.raw() if self.store.local else self.local()
            found = indexing.scan(file.stream(), self.label, deep)
            self._judge(found, say if self.scanned is None else lambda _: None, trusted)
            self.scanned, self._index = found, found.index
        return self.scanned

    def _judge(self, found: Indexed, say: Callable[[str], None], trusted: bool) -> None:
        """Say what a scan left out, and refuse a tar that looks cut."""
        if self.record and self.record.rows not in (None, rows := len(found.index.pose_of)):
            raise self._damaged(f"it has {rows} rows, and {self.record.by} says {self.record.rows}")
        vouched = trusted or (self.record is not None and self.record.sha256 is not None)
        if not found.ended and not vouched:
            if found.ends_short:
                raise self._damaged(
                    "it has no end-of-archive mark and its last sample has fewer files than the one before, so "
                    "it is cut",
                    "Download or copy it again. If it is whole, accept it with `pose-shards index --force`.",
                )
            say(f"{self.label} has no end-of-archive mark. If it was cut between two samples, rows are missing.")
        if found.strays:
            say(
                f"{self.label}: left out {len(found.strays)} files that belong to no sample: "
                f"{abbreviate(found.strays)}."
            )

    def raw(self) -> File:
        """The tar as it is stored, after a look at its size."""
        file = self.store.open(self.path) if self.store.local else self.remote()
        record = self.record
        if record and record.size and not record.size.admits(file.size):
            expected = f"{record.size.low:,}" if record.size.exact else f"about {record.size.high:,}"
            state = "cut" if file.size < record.size.low else "changed"
            raise self._damaged(
                f"it is {state} or swapped: it has {file.size:,} bytes, and {record.by} says {expected}"
            )
        return file

    def remote(self) -> File:
        """The handle for ranges, made without a request. `raw` is the same with the check."""
        if self._remote is None or self._remote[0] != os.getpid():
            self._remote = os.getpid(), self.store.open(self.path)
        return self._remote[1]

    def check_sha256(self, digest: str) -> None:
        if self.record and self.record.sha256 not in (None, digest):
            said = f"{self.record.by} says {str(self.record.sha256)[:12]}"
            raise self._damaged(f"it is damaged or swapped (sha256 {digest[:12]}, {said})")

    def whole(self) -> LocalFile:
        """The stored bytes in a local file. Where no index has checksums, the recorded sha256 is checked first."""
        file = self.raw()
        copied = not isinstance(file, LocalFile)
        local = file if isinstance(file, LocalFile) else self._temporary(file.stream())
        if self.entry is None:
            if not copied and self.stamp and local.stamp != self.stamp:
                raise self._damaged("it changed after the source was opened", "Open the source again.")
            if self.record and self.record.sha256 and (copied or not self._hashed):
                self.check_sha256(sha256_of(local))
                self._hashed = True
            if not copied:
                self.stamp = local.stamp
        return local

    def local(self) -> LocalFile:
        """The plain tar in a local file, which stays open for as long as the limit on open files allows."""
        file = self._local
        if file is None:
            file = self.whole()
            if tar.is_compressed(start := file.read(0, tar.BLOCK)):
                file = self._temporary(tar.decompressed(file.stream(), start))
            self._local = file
            _open_files.keep(self, 1, open_file_limit())
        return file

    def release(self) -> None:
        """Let go of the open file, and with it of any temporary copy."""
        self._local = None

    def _temporary(self, stream: IO[bytes]) -> LocalFile:
        with tempfile.TemporaryFile() as copy:
            try:
                shutil.copyfileobj(stream, copy, CHUNK)
            except (EOFError, zlib.error, LZMAError, OSError) as error:
                if getattr(error, "errno", None):
                    raise ShardError(f"Copying {self.label} to {tempfile.gettempdir()} failed: {error}.") from None
                raise self._damaged(f"it cannot be decompressed ({error})") from None
            copy.flush()
            return LocalFile(os.dup(copy.fileno()))

    def read(self, member: int) -> bytes:
        index = self._index or self.index
        offset, size = index.offsets[member], index.sizes[member]
        file = self._local
        if file is None:
            if self.by_range:
                return self.checked(member, self.raw().read(offset, size))
            file = self.local()
        try:
            data = os.pread(file.descriptor, size, offset)
        except OSError as error:
            raise self._damaged(f"{index.names()[member]} cannot be read ({error.strerror})") from None
        if index.checked:
            return data if checksum(data) == index.checksums[member] else self.checked(member, data)
        if self.store.local and self.stamp and os.fstat(file.descriptor).st_nlink and file.stamp != self.stamp:
            raise self._damaged("it changed after the source was opened", "Open the source again.")
        return self.checked(member, data)

    def checked(self, member: int, data: bytes) -> bytes:
        index = self.index
        if len(data) != index.sizes[member]:
            raise self._damaged(f"it is cut in {index.names()[member]}")
        if index.checked and (found := checksum(data)) != index.checksums[member]:
            sums = f"checksum {found:016x}, the index says {index.checksums[member]:016x}"
            raise self._damaged(f"{index.names()[member]} is damaged ({sums})")
        return data

    def undecodable(self, member: int, error: ShardError) -> ShardError:
        return undecodable(f"{self.label}: {self.index.names()[member]}", error)

    def _damaged(self, what: str, remedy: str = "") -> DamagedError:
        if self._was_replaced():
            return DamagedError(f"{self.label} was replaced after the source was opened. Open the source again.")
        if not remedy:
            repack = ", or pack its poses again with --replace" if self.entry and self.store.local else ""
            remedy = f"Download or copy the shard again{repack}.{self.verify_hint}"
            if self.record and self.record.by == shards_csv.NAME:
                remedy += " If the tar is right, accept it with `pose-shards index --force`."
        return DamagedError(f"{self.label}: {what}. {remedy}")

    def _was_replaced(self) -> bool:
        if self.entry is None or not self.store.local:
            return False
        for name in (manifests.PENDING, manifests.NAME):
            try:
                now = manifests.loads(self.store.read(self.folder + name) or b"{}", name)
            except ShardError:
                continue
            if now and any(entry.name == self.name and entry.sha256 != self.entry.sha256 for entry in now.shards):
                return True
        return False


def undecodable(where: str, error: ShardError) -> ShardError:
    """A decoder's error, with the member that it is about."""
    remedy = "Replace that file, read its bytes with decode=False, or leave its row out with on_bad_files='warn'."
    return type(error)(
        f"{where} cannot be decoded: {error}. {'' if isinstance(error, MissingError) else remedy}".strip()
    )
