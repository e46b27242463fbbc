"""The table that every other starts from: the rows of one split, as its indexes list them."""

import base64
import bisect
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..codecs import npy
from ..errors import ConflictError, NamingError, UsageError
from ..format import schema as schemas
from ..format.index import Index
from ..format.manifest import Manifest
from ..format.schema import Schema
from ..lazy import lazy
from ..read import decoding, fetching
from ..read.decoding import Skipper
from ..shards import shard_set as shard_sets
from ..shards.scanned_shard import ScannedShard
from ..shards.shard import DATA_FAULTS, Shard
from ..storage.source import Source
from .columns import Column, chosen, stored_columns
from .options import ReadOptions
from .row_table import UNNAMED, Location, Member, Names, Row, RowTable, Subset

_made = tuple.__new__  # A named tuple's own constructor would take a tenth of the time of a raw row.


class Opened(NamedTuple):
    """The shards of a table in row order, and what their set says of them."""

    shards: Sequence[Shard]
    schema: Schema
    flat: bool
    manifest: Manifest
    identity: str
    skipped: int = 0


class StoredRows(RowTable):
    """The rows of `split`. It pickles as its source, and opens that again. `opened` gives it other shards instead."""

    def __init__(self, source: Source, split: str, options: ReadOptions, opened: Opened | None = None) -> None:
        self.source, self.split, self.options, self._given = source, split, options, opened
        self.by_pose, self._pinned = options.rows == "pose", ""
        self._pinned = self.opened.identity
        if self.opened.flat and self.by_pose:
            raise UsageError(
                f"rows='pose' needs folders such as pose_000012/ in the tars, and {source.label} has none."
            )
        if opened is None:
            self.check_choices()

    @lazy
    def opened(self) -> Opened:
        if self._given:
            return self._given
        shard_set, skipper = shard_sets.open_set(self.source), Skipper(self.options.on_bad_files)
        if self._pinned not in ("", shard_set.identity):
            raise ConflictError(f"{self.source.label} has changed since this reader was made. Make a new reader.")
        shards = readable(shard_set.split(self.split).shards, skipper, self.by_pose)
        skipper.report()
        return describe(shard_set, self.split, shards)._replace(skipped=skipper.rows)

    def check_choices(self) -> None:
        """Refuse views and keys that no row has, where the schema alone cannot tell."""
        if self.options.views:
            self.options.views.check(self.opened.shards)
        for column in self.columns.values():
            if column.inside and not column.fields and not self._is_anywhere(column):
                raise UsageError(f"No {column.stored} has the key {column.inside!r}.")

    def _is_anywhere(self, column: Column) -> bool:
        """Nearly always the first member settles it. A fault is left for the row that has it."""
        faulty = False
        for shard in self.opened.shards:
            for number in shard.index.column(column.stored) if column.stored in shard.index.columns else ():
                try:
                    if number >= 0 and decoding.value(Member(shard, number, column), fetching.directly, {}) is not None:
                        return True
                except DATA_FAULTS:
                    faulty = True
        return faulty

    def with_views(self) -> RowTable:
        """Without the rows that `views=` leaves out."""
        views = self.options.views
        if views is None or (self.by_pose and not views.names):
            return self
        fetching.load_indexes(self.opened.shards)
        kept: list[int] = []
        for shard, start in zip(self.opened.shards, self._starts, strict=False):
            for pose, span in enumerate(itertools.pairwise(shard.index.pose_starts)):
                lines = views.among(shard.index, range(*span), 0)
                kept += [start + pose] * bool(lines) if self.by_pose else [start + line for line in lines]
        return Subset(self, kept, UNNAMED)

    @property
    def manifest(self) -> Manifest:
        return self.opened.manifest

    @lazy
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(shard.count(self.by_pose) for shard in self.opened.shards)]

    @lazy
    def _stored(self) -> dict[str, Column]:
        return stored_columns(self.opened.schema, self.by_pose, self.options.decode, self.options.decoders)

    @lazy
    def columns(self) -> Mapping[str, Column]:
        return chosen(self._stored, self.options.columns)

    @lazy
    def queryable(self) -> Mapping[str, Column]:
        return {**self._stored, **self.columns}

    @lazy
    def _plans(self) -> dict[tuple[tuple[str, ...], Names], list[tuple[str, Column, int, bool]]]:
        return {}

    def _plan(self, index: Index, names: Names) -> list[tuple[str, Column, int, bool]]:
        """Each column with its position in this index or -1, and whether a query can take it from the labels there."""
        wanted = self.columns if names is None else {n: self.queryable[n] for n in names if n in self.queryable}
        positions = {column: at for at, column in enumerate(index.columns)}
        label = None if names is None else schemas.label_column(index.columns)
        plan = self._plans[index.columns, names] = [
            (name, column, positions.get(column.stored, -1), column.stored == label and not column.inside)
            for name, column in wanted.items()
        ]
        return plan

    def __len__(self) -> int:
        return self._starts[-1]

    def locate(self, number: int, epoch: int, names: Names = None) -> Location:
        at = bisect.bisect_right(self._starts, number) - 1
        shard, line = self.opened.shards[at], number - self._starts[at]
        index = shard.index
        width, cells, views = len(index.columns), index.cells, index.views
        lines: Sequence[int] = ()
        row: Row
        if self.by_pose:
            lines = range(index.pose_starts[line], index.pose_starts[line + 1])
            lines = self.options.views.among(index, lines, epoch) if self.options.views else lines
            line, pose = lines[0], index.pose_of[lines[0]]
            row = {"key": f"pose_{pose:06d}", "pose_id": pose, "views": [views[index.view_of[n]] for n in lines]}
        elif index.flat:
            row = {"key": views[index.view_of[line]]}
        else:
            pose, view = index.pose_of[line], views[index.view_of[line]]
            row = {"key": f"pose_{pose:06d}/{view}", "pose_id": pose, "view": view}
        for name, column, position, is_label in self._plans.get((index.columns, names)) or self._plan(index, names):
            if column.many:
                found = [cells[n * width + position] if position >= 0 else -1 for n in lines]
                row[name] = [Member(shard, member, column) if member >= 0 else None for member in found]
            elif position < 0 or (member := cells[line * width + position]) < 0:
                row[name] = None
            elif is_label and (label := index.labels()[line]) is not None:
                row[name] = npy.loads(base64.b64decode(label)) if isinstance(label, str) else label
            else:
                row[name] = _made(Member, (shard, member, column))
        return _made(Location, (row, ()))

    def shard_of(self, number: int) -> Shard:
        return self.opened.shards[bisect.bisect_right(self._starts, number) - 1]

    def shard_starts(self) -> np.ndarray:
        return np.array(self._starts)

    def rows_of_pose(self, pose_id: int) -> Sequence[int]:
        for shard, start in zip(self.opened.shards, self._starts, strict=False):
            if (pose := shard.pose_number(pose_id)) is not None:
                first, end = (pose, pose + 1) if self.by_pose else shard.index.pose_starts[pose : pose + 2]
                return range(start + first, start + end)
        return ()

    def from_index(self, field: str) -> np.ndarray | None:
        if field not in ("pose_id", "view") or field not in self.fixed:
            return None
        fetching.load_indexes(self.opened.shards)
        parts = [
            np.array(index.views, object)[np.asarray(index.view_of)]
            if field == "view"
            else (index.pose_ids if self.by_pose else np.asarray(index.pose_of))
            for index in (shard.index for shard in self.opened.shards)
        ]
        return np.concatenate([np.empty(0, np.int64), *parts])

    @property
    def fixed(self) -> tuple[str, ...]:
        return ("key",) if self.opened.flat else ("key", "pose_id", "views" if self.by_pose else "view")

    @property
    def sets(self) -> Sequence["StoredRows"]:
        return (self,)

    def order(self) -> tuple[Any, ...]:
        marks = [each.entry.sha256 if each.entry else (each.name, each.index.names()) for each in self.opened.shards]
        return marks, self.options.rows, self.options.views, ()

    def content(self) -> tuple[Any, ...]:
        return self.opened.identity, self.split, self.options, len(self), repr(self.manifest.geometry)


def describe(shard_set: shard_sets.ShardSet, split: str | None, shards: Sequence[Shard]) -> Opened:
    """Rows of every split have the same columns. Without manifests, those come from `shards`, which are scanned."""
    listed = [each.manifest for each in shard_set.splits.values() if each.manifest]
    schemas_found = [each.schema for each in listed] or [shard.schema for shard in shards]
    schema = schemas_found[0] if len(schemas_found) == 1 else schemas.merge(schemas_found)
    entry = next((entry for each in listed for entry in each.shards), None)
    flat = entry.pose_start is None if entry else bool(shards) and shards[0].pose_range is None
    return Opened(shards, schema, flat, shard_set.manifest_of(split), shard_set.identity)


def readable(shards: Iterable[Shard], skipper: Skipper, by_pose: bool, deep: bool = False) -> list[Shard]:
    """The shards in row order, scanned if they have no index, and without those that the skipper lets go."""
    kept = []
    for shard in shards:
        try:
            if isinstance(shard, ScannedShard):
                shard.scan(deep)
            elif skipper.mode != "error" and shard.store.local:
                shard.raw()
                _ = shard.index
            kept.append(shard)
        except DATA_FAULTS as error:
            skipper.skip_shard(error, shard, by_pose)
    if all(shard.entry for shard in kept):
        return kept
    check_together({shard.label: [] if shard.index.flat else shard.index.pose_ids.tolist() for shard in kept})
    return sorted(kept, key=lambda shard: shard.pose_range or (0, 0))


def check_together(poses: Mapping[str, Sequence[int]]) -> None:
    """Tars that others made need not all hold poses, nor keep a pose together. `poses` has the ids in each tar."""
    flat = [tar for tar, ids in poses.items() if not ids]
    if flat and len(flat) < len(poses):
        other = next(tar for tar, ids in poses.items() if ids)
        raise NamingError(f"{other} holds poses and {flat[0]} does not. Keep them in separate folders.")
    holders: dict[int, str] = {}
    for tar, ids in poses.items():
        for pose in ids:
            if holders.setdefault(pose, tar) != tar:
                raise NamingError(
                    f"Pose {pose} is in both {holders[pose]} and {tar}. "
                    "Read the tars one by one, or extract them and pack the folder."
                )
