"""A shard that a manifest lists, with a stored index and a checksum for each member."""

import contextlib
import hashlib
import os

from ..errors import DamagedError, MissingError, ReplacedError, SetupError, ShardError
from ..format import index as index_format
from ..format import manifest as manifests
from ..format import versions
from ..format.index import Index
from ..format.manifest import Entry
from ..format.schema import Schema
from ..storage.file import File
from ..storage.leases import Lease
from ..storage.store import Store
from . import indexing
from .shard import Shard, TarRecord


class IndexedShard(Shard):
    """Counts and the schema come from the manifest, so the index is loaded only when a row is read."""

    entry: Entry

    def __init__(
        self, store: Store, folder: str, entry: Entry, lease: Lease | None = None, rebuilds_index: bool = False
    ) -> None:
        """With `rebuilds_index`, a damaged index is made again from the tar, for a write that mends the shard."""
        super().__init__(store, folder, entry.name, TarRecord.of_entry(entry))
        self.entry = entry
        self.by_range = not store.local and not entry.compressed
        self.has_rebuilt_index = False
        self._lease = lease
        self._rebuilds_index = rebuilds_index

    def with_index(self, data: bytes) -> "IndexedShard":
        """For a tar that was just written, and whose index is not stored yet."""
        self._index = index_format.loads(data)
        return self

    def open_local(self) -> File:
        """If a writer has replaced the tar since the set was opened, the old one is among the kept files."""
        if self._lease is None:
            return super().open_local()
        # A writer keeps a tar before it replaces it, and puts a new one in its place before it stops keeping that.
        # So the look at the kept files comes both before and after the look at the tar's own name.
        file = self._kept_tar(self._lease)
        if file is None:
            with contextlib.suppress(MissingError):
                file = super().open_local()
            file = self._kept_tar(self._lease) or file
        return file or super().open_local()

    def _kept_tar(self, lease: Lease) -> File | None:
        is_latest = os.path.basename(lease.path or "") == manifests.NAME and lease.is_current()
        if is_latest:
            return None
        try:
            return self.store.open(self.folder + versions.kept_name(self.entry.sha256))
        except SetupError:
            raise
        except MissingError:
            return None

    @property
    def schema(self) -> Schema:
        return self.entry.schema

    @property
    def version(self) -> str:
        return self.entry.sha256

    def _load_index(self) -> Index:
        entry, name = self.entry, self.folder + self.entry.index_name
        cache = None if self.store.local else self.store.cache
        cached = cache.get(entry.index_sha256) if cache else None
        data = self._read_index(name) if cached is None else bytes(cached)
        try:
            if data is None or hashlib.sha256(data).hexdigest() != entry.index_sha256:
                raise DamagedError("is missing" if data is None else "is damaged, or belongs to another tar")
            try:
                index = index_format.loads(data)
            except DamagedError as error:
                raise DamagedError(f"cannot be read: {error}") from None
            if (index.tar, len(index.pose_of), len(index.pose_starts) - 1) != (entry.sha256, entry.rows, entry.poses):
                raise DamagedError("does not agree with the manifest")
        except DamagedError as error:
            if self._rebuilds_index:
                return self._rebuilt_index()
            remedy = f"Rebuild it with `pose-shards index {self.store.label()}`."
            if not self.store.local:
                remedy = "Pack one of its poses again with --replace, which rebuilds it."
            raise self.damaged(f"its index {name} {error}", remedy) from None
        if cache and cached is None:
            cache.put(entry.index_sha256, data)
        return index

    def _rebuilt_index(self) -> Index:
        index = indexing.scan(self.local().stream(), self.label, deep=True).index
        self.check_sha256(index.tar)
        self.has_rebuilt_index = True
        return index

    def _read_index(self, name: str) -> bytes | None:
        data = self.store.read(name)
        if data is None:
            return self.store.read(self.folder + versions.kept_name(self.entry.index_sha256))
        return data

    def damaged(self, what: str, remedy: str = "") -> DamagedError:
        self.refuse_if_replaced()
        return super().damaged(what, remedy)

    def refuse_if_replaced(self) -> None:
        """A tar that a later version has replaced is no damaged data, so `on_bad_files` must not skip it."""
        if self._was_replaced():
            raise ReplacedError(
                f"{self.label} was replaced after the source was opened, and its version is no longer kept. Open the "
                "source again. To train while others write, read a tag."
            )

    def _was_replaced(self) -> bool:
        """Return True if the set has moved on without keeping this tar, as where it cannot see its readers."""
        if self.store.local and os.path.exists(self.store.label(self.folder + versions.kept_name(self.entry.sha256))):
            return False
        if not self.store.local:
            with contextlib.suppress(MissingError):
                self.store.open(self.path).read(0, 1)
                return False
        for name in (manifests.PENDING, manifests.NAME) if self.store.local else (manifests.NAME,):
            try:
                now = manifests.loads(self.store.read(self.folder + name) or b"{}", name)
            except ShardError:
                continue
            if now and not any(entry.sha256 == self.entry.sha256 for entry in now.shards):
                return True
        return False
