"""A shard that a manifest lists, with a stored index and a checksum for each member."""

import hashlib

from ..errors import DamagedError, ShardError
from ..format import index as index_format
from ..format import manifest as manifests
from ..format.index import Index
from ..format.manifest import Entry
from ..format.schema import Schema
from ..storage.store import Store
from .shard import Record, Shard


class IndexedShard(Shard):
    """Counts and the schema come from the manifest, so the index is loaded only when a row is read."""

    entry: Entry

    def __init__(self, store: Store, folder: str, entry: Entry) -> None:
        super().__init__(store, folder, entry.name, Record.of_entry(entry))
        self.entry, self.by_range = entry, not store.local and not entry.compressed

    @property
    def schema(self) -> Schema:
        return self.entry.schema

    @property
    def version(self) -> str:
        return self.entry.sha256

    def count(self, poses: bool) -> int:
        return self.entry.poses if poses else self.entry.rows

    @property
    def pose_range(self) -> tuple[int, int] | None:
        start, end = self.entry.pose_start, self.entry.pose_end
        return None if start is None or end is None else (start, end)

    def _load_index(self) -> Index:
        entry, name = self.entry, self.folder + self.entry.index_name
        cache = None if self.store.local else self.store.cache
        cached = cache.get(entry.index_sha256) if cache else None
        data = self.store.read(name) if cached is None else bytes(cached)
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
            remedy = f"Rebuild it with `pose-shards index {self.store.label()}`."
            raise self.damaged(f"its index {name} {error}", remedy) from None
        if cache and cached is None:
            cache.put(entry.index_sha256, data)
        return index

    def damaged(self, what: str, remedy: str = "") -> DamagedError:
        if self.store.local and self._was_replaced():
            return DamagedError(f"{self.label} was replaced after the source was opened. Open the source again.")
        return super().damaged(what, remedy)

    def _was_replaced(self) -> bool:
        for name in (manifests.PENDING, manifests.NAME):
            try:
                now = manifests.loads(self.store.read(self.folder + name) or b"{}", name)
            except ShardError:
                continue
            if now and not any(entry.sha256 == self.entry.sha256 for entry in now.shards):
                return True
        return False
