"""A tar that is read without an index: its own headers say where its members are."""

import contextlib
import os
from collections.abc import Callable

from ..errors import NamingError, abbreviate, warn
from ..format.index import Index
from ..format.schema import Schema
from ..storage.file import File
from ..storage.local import LocalFile
from ..storage.store import Store
from . import indexing
from .indexed_shard import IndexedShard
from .indexing import Indexed
from .shard import DATA_FAULTS, Shard, TarRecord


class ScannedShard(Shard):
    """It is checked against its `record`, if there is one. `listed` is the same tar as a manifest has it."""

    def __init__(
        self,
        store: Store,
        folder: str,
        name: str,
        record: TarRecord | None = None,
        etag: str = "",
        listed: IndexedShard | None = None,
    ) -> None:
        super().__init__(store, folder, name, record)
        self.etag, self._listed, self._hashed = etag, listed, False
        self.scanned: Indexed | None = None

    @property
    def schema(self) -> Schema:
        return self.scan().schema

    @property
    def version(self) -> str:
        return self._listed.version if self._listed else self.etag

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
        """Refuse a tar that may be cut or whose samples are not clear, and say which other files are in no row."""
        accept = "accept it with `pose-shards index --force`"
        vouched = trusted or (self.record is not None and self.record.sha256 is not None)
        if not found.ended and not vouched:
            raise self.damaged(
                "it has no end-of-archive mark, so it is cut", f"Download or copy it again. If it is whole, {accept}."
            )
        if found.doubt and not (trusted or self._listed):
            raise NamingError(f"{self.label}: {found.doubt} If the rows are right, {accept}.")
        if found.strays:
            left_out = f"{len(found.strays)} files belong to no sample: {abbreviate(found.strays)}."
            # A few files beside many samples are notes. As many as half the samples are data.
            if len(found.strays) >= max(3, len(found.index.pose_starts) / 2) and not (trusted or self._listed):
                raise NamingError(
                    f"{self.label}: {left_out} Extract the files and pack them with a --pattern. To read the tar "
                    f"without them, {accept}."
                )
            say(f"{self.label}: {left_out} They are left out.")

    def _check_whole(self, file: LocalFile, in_place: bool) -> None:
        if in_place:
            self._check_unchanged(file)
            self.etag = file.etag
        if self.record and self.record.sha256 and not (in_place and self._hashed):
            self.check_sha256(file.sha256())
            self._hashed = True

    def _check_unchanged(self, file: LocalFile) -> None:
        """A file with no name left is a copy, or a tar that was replaced whole: it still has the old bytes."""
        if self.store.local and self.etag and file.etag != self.etag and os.fstat(file.descriptor).st_nlink:
            raise self.damaged("it changed after the source was opened", "Open the source again.")
