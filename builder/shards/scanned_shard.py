"""A tar that is read without an index: its own headers say where its members are."""

import contextlib
import os
from collections.abc import Callable

from ..errors import abbreviate, warn
from ..format.index import Index
from ..format.schema import Schema
from ..storage.file import File
from ..storage.local import LocalFile
from ..storage.store import Store
from . import indexing
from .indexed_shard import IndexedShard
from .indexing import Indexed
from .shard import DATA_FAULTS, Shard, TarRecord, sha256_of


class ScannedShard(Shard):
    """It is checked against its `record`, if there is one. `listed` is the same tar as a manifest has it."""

    def __init__(
        self,
        store: Store,
        folder: str,
        name: str,
        record: TarRecord | None = None,
        stamp: str = "",
        listed: IndexedShard | None = None,
    ) -> None:
        super().__init__(store, folder, name, record)
        self.stamp, self._listed, self._hashed = stamp, listed, False
        self.scanned: Indexed | None = None

    @property
    def schema(self) -> Schema:
        return self.scan().schema

    @property
    def version(self) -> str:
        return self._listed.version if self._listed else self.stamp

    def open_local(self) -> File:
        return self._listed.open_local() if self._listed else super().open_local()

    def _load_index(self) -> Index:
        return self.scan().index

    def listed_index(self) -> Index | None:
        with contextlib.suppress(*DATA_FAULTS):
            return self._listed.index if self._listed else None
        return None

    def scan(self, deep: bool = False, say: Callable[[str], None] = warn, trusted: bool = False) -> Indexed:
        """Index the tar itself. Its headers are enough for rows; `deep` reads it all, for dtypes and shapes.

        A `trusted` tar is accepted even if it looks cut.
        """
        if self.scanned is None or (deep and not self.scanned.index.checked):
            file = self.raw() if self.store.local else self.local()
            found = indexing.scan(file.stream(), self.label, deep, self.listed_index())
            self.check_rows(len(found.index.pose_of))
            self.judge(found, say if self.scanned is None else lambda _: None, trusted)
            self.scanned, self._index = found, found.index
        return self.scanned

    def check_rows(self, rows: int) -> None:
        if self.record and self.record.rows not in (None, rows):
            raise self.damaged(f"it has {rows} rows, and {self.record.by} says {self.record.rows}")

    def judge(self, found: Indexed, say: Callable[[str], None], trusted: bool) -> None:
        """Say what a scan left out, and refuse a tar that looks cut."""
        vouched = trusted or (self.record is not None and self.record.sha256 is not None)
        if not found.ended and not vouched:
            if found.ends_short:
                raise self.damaged(
                    "it has no end-of-archive mark and its last sample has fewer files than the one before, so "
                    "it is cut",
                    "Download or copy it again. If it is whole, accept it with `pose-shards index --force`.",
                )
            say(f"{self.label} has no end-of-archive mark. If it was cut between two samples, rows are missing.")
        if strays := found.strays:
            say(f"{self.label}: left out {len(strays)} files that belong to no sample: {abbreviate(strays)}.")
        if found.doubt:
            say(f"{self.label}: {found.doubt}")

    def _check_whole(self, file: LocalFile, in_place: bool) -> None:
        if in_place:
            self._check_unchanged(file)
            self.stamp = file.stamp
        if self.record and self.record.sha256 and not (in_place and self._hashed):
            self.check_sha256(sha256_of(file))
            self._hashed = True

    def _check_unchanged(self, file: LocalFile) -> None:
        """A file with no name left is a copy, or a tar that was replaced whole: it still has the old bytes."""
        if self.store.local and self.stamp and file.stamp != self.stamp and os.fstat(file.descriptor).st_nlink:
            raise self.damaged("it changed after the source was opened", "Open the source again.")
