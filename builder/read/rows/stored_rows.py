"""The table that every other starts from: the rows of one split, as its indexes list them."""

import base64
import bisect
import copy
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...codecs import npy
from ...errors import ConflictError, NamingError, RevisionError, UsageError
from ...format import schema as schemas
from ...format import takes
from ...format.index import Index
from ...format.manifest import Manifest
from ...format.schema import Schema
from ...lazy import lazy
from ...shards import snapshot as snapshots
from ...shards.frame_shard import FrameShard, Groups
from ...shards.prefetch_pool import load_indexes
from ...shards.scanned_shard import ScannedShard
from ...shards.shard import DATA_FAULTS, Shard
from ...shards.snapshot import Snapshot
from ...storage.source import Source
from .columns import Column, Location, Member, Row, chosen_columns, stored_columns
from .options import READ_OPTIONS, ReadOptions, Skipper
from .row_table import UNNAMED, Names, RowId, RowKind, RowTable, Subset
from .table_lookup import Run, TableLookup, Wanted, as_lists

_new_tuple = tuple.__new__  # A named tuple's own constructor would take a tenth of the time of a raw row.
_ABSENT = -1  # In an index, the member of a view that lacks the file.


class _Slot(NamedTuple):
    """Where a column of a row is in one index."""

    name: str
    column: Column
    position: int  # Among the columns of the index, or `_ABSENT`.
    from_labels: bool  # A query can take the value from the labels in the index, and need not open the tar.


class StoredRows(RowTable):
    """The rows of `split`. It pickles as its source, and opens that again, unless it was made `of_shards`.

    An index has a line for each view. A view row is one line, and a pose row is the lines of one pose.
    """

    _given: tuple[Snapshot, Sequence[Shard]] | None = None
    _schema: Schema | None = None
    _flat: bool | None = None
    _revision: str | None = None  # A copy in another process must find the same version.

    def __init__(
        self, source: Source, split: str, options: ReadOptions, given: tuple[Snapshot, Sequence[Shard]] | None = None
    ) -> None:
        self.source = source
        self.split = split
        self.options = options
        self.by_pose = options.rows == "pose"
        self.views = options.chosen_views
        self.skipped = 0  # The rows of the shards that `on_bad_files` left out.
        if given:
            self._given = given
        self._revision = self.snapshot.revision
        if self.flat and self.by_pose:
            raise UsageError(
                f"rows='pose' needs folders such as pose_000012/ in the tars, and {source.label} has none."
            )

    @classmethod
    def of_shards(cls, snapshot: Snapshot, split: str, options: ReadOptions, shards: Sequence[Shard]) -> "StoredRows":
        return cls(snapshot.source, split, options, (snapshot, shards))

    @lazy
    def snapshot(self) -> Snapshot:
        return self._given[0] if self._given else self._open_version()

    @lazy
    def shards(self) -> Sequence[Shard]:
        """The shards in row order."""
        if self._given:
            return list(map(self.snapshot.as_read, self._given[1]))
        skipper = Skipper(self.options.on_bad_files)
        shards = readable(self.snapshot.split(self.split).shards, skipper, self.by_pose)
        skipper.report()
        self.skipped = skipper.rows
        return list(map(self.snapshot.as_read, shards))

    @lazy
    def schema(self) -> Schema:
        """Rows of every split have the same columns. Without manifests, those come from the scanned shards."""
        if self._schema is not None:
            return self._schema
        found = [takes.frame_schema(split.manifest.schema) for split in self.snapshot.splits.values() if split.manifest]
        found = found or [shard.schema for shard in self.shards]
        return found[0] if len(found) == 1 else schemas.merge(found)

    @lazy
    def flat(self) -> bool:
        """Whether the tars hold samples, and no poses."""
        if self._flat is not None:
            return self._flat
        shards = self.shards
        for split in self.snapshot.filled.values():
            if split.manifest:
                return split.manifest.shards[0].pose_start is None
        return bool(shards) and shards[0].pose_range is None

    def _open_version(self) -> snapshots.Snapshot:
        if self._revision is None or self.source.hub:
            return snapshots.open_snapshot(self.source)
        try:
            return snapshots.open_snapshot(replace(self.source, revision=self._revision))
        except RevisionError:
            raise ConflictError(
                f"{self.source.label} has changed since this reader was made. Make a new reader."
            ) from None

    def with_shards(self, shards: Sequence[Shard], split: str | None = None) -> "StoredRows":
        """Return a table with the same columns and options, of other shards of the set."""
        table = copy.copy(self)  # A copy has none of the lazy attributes.
        table.split = split or self.split
        table._given = self.snapshot, shards
        table._schema, table._flat = self.schema, self.flat
        return table

    def with_views(self) -> RowTable:
        """Without the rows that `views=` leaves out."""
        if self.views is None or (self.by_pose and not self.views.names):
            return self
        load_indexes(self.shards)
        kept: list[int] = []
        for shard, start in zip(self.shards, self._starts, strict=False):
            for pose, span in enumerate(itertools.pairwise(shard.index.pose_starts)):
                # Which rows a table has cannot change with the epoch, so view rows keep the first epoch's draw.
                lines = self.views.among(shard.index, range(*span), epoch=0)
                if not self.by_pose:
                    kept += [start + line for line in lines]
                elif lines:
                    kept.append(start + pose)
        return Subset(self, kept, UNNAMED)

    def without_drawn_views(self) -> RowTable:
        if self.views is None or not self.views.count:
            return self
        table = copy.copy(self)
        table.views, table.snapshot, table.shards = None, self.snapshot, self.shards
        return table

    @lazy
    def manifest(self) -> Manifest:
        return self.snapshot.manifest_of(self.split)

    @property
    def kind(self) -> RowKind:
        if self.flat:
            return RowKind.SAMPLE
        return RowKind.POSE if self.by_pose else RowKind.VIEW

    @property
    def fixed(self) -> tuple[str, ...]:
        if self.flat:
            return ("key",)
        return "key", "pose_id", "views" if self.by_pose else "view"

    @lazy
    def _stored(self) -> dict[str, Column]:
        return stored_columns(self.schema, self.by_pose, self.options.decode, self.options.decoders)

    @lazy
    def columns(self) -> Mapping[str, Column]:
        return chosen_columns(self._stored, self.options.columns)

    @lazy
    def queryable(self) -> Mapping[str, Column]:
        return {**self._stored, **self.columns}

    @property
    def sets(self) -> Sequence["StoredRows"]:
        return (self,)

    @lazy
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(shard.count(self.by_pose) for shard in self.shards)]

    def __len__(self) -> int:
        return self._starts[-1]

    @lazy
    def _known_slots(self) -> dict[tuple[tuple[str, ...], Names], list[_Slot]]:
        return {}

    def _slots(self, index: Index, names: Names) -> list[_Slot]:
        wanted, label = self.columns, None
        if names is not None:
            wanted = {name: self.queryable[name] for name in names if name in self.queryable}
            label = schemas.label_column(index.columns)
        positions = {stored: position for position, stored in enumerate(index.columns)}
        slots = [
            _Slot(name, column, positions.get(column.stored, _ABSENT), column.stored == label and not column.inside)
            for name, column in wanted.items()
        ]
        self._known_slots[index.columns, names] = slots
        return slots

    def locate(self, number: int, epoch: int, names: Names = None) -> Location:
        # This runs for every row that is read, so it calls as few functions as it can.
        shard_number = bisect.bisect_right(self._starts, number) - 1
        shard = self.shards[shard_number]
        index = shard.index
        line = number - self._starts[shard_number]
        lines: Sequence[int] = ()
        row: Row
        if self.by_pose:
            lines = range(index.pose_starts[line], index.pose_starts[line + 1])
            if self.views:
                lines = self.views.among(index, lines, epoch)
            line = lines[0]
            pose = index.pose_of[line]
            views = [index.views[index.view_of[view_line]] for view_line in lines]
            row = {"key": f"pose_{pose:06d}", "pose_id": pose, "views": views}
        elif index.flat:
            row = {"key": index.views[index.view_of[line]]}
        else:
            pose, view = index.pose_of[line], index.views[index.view_of[line]]
            row = {"key": f"pose_{pose:06d}/{view}", "pose_id": pose, "view": view}

        width, cells = len(index.columns), index.cells
        slots = self._known_slots.get((index.columns, names)) or self._slots(index, names)
        for name, column, position, from_labels in slots:
            if position == _ABSENT:
                row[name] = [None] * len(lines) if column.many else None
            elif column.many:
                members = [cells[view_line * width + position] for view_line in lines]
                row[name] = [None if member == _ABSENT else Member(shard, member, column) for member in members]
            elif (member := cells[line * width + position]) == _ABSENT:
                row[name] = None
            elif from_labels and (label := index.labels()[line]) is not None:
                row[name] = npy.loads(base64.b64decode(label)) if isinstance(label, str) else label
            else:
                row[name] = _new_tuple(Member, (shard, member, column))
        return _new_tuple(Location, (row, ()))

    def _first_line(self, number: int) -> tuple[Shard, int]:
        shard_number = bisect.bisect_right(self._starts, number) - 1
        shard, within = self.shards[shard_number], number - self._starts[shard_number]
        return shard, shard.index.pose_starts[within] if self.by_pose else within

    def identify(self, number: int) -> RowId:
        shard, line = self._first_line(number)
        index = shard.index
        view = index.views[index.view_of[line]]
        if index.flat:
            return RowId(view)
        pose = index.pose_of[line]
        return RowId(f"pose_{pose:06d}" if self.by_pose else f"pose_{pose:06d}/{view}", pose)

    def name_of(self, number: int) -> Member | None:
        column = self.queryable.get("name")
        if column is None:
            return None
        shard, line = self._first_line(number)
        if column.stored not in shard.index.columns:
            return None
        member = shard.index.column(column.stored)[line]
        return None if member == _ABSENT else Member(shard, member, column)

    def shard_of(self, number: int) -> Shard:
        return self.shards[bisect.bisect_right(self._starts, number) - 1]

    def shard_starts(self) -> np.ndarray:
        return np.array(self._starts)

    @lazy
    def _pose_ranges(self) -> np.ndarray:
        """The lowest pose id of each shard, and the highest of each. The range of a flat tar is empty."""
        ranges = [shard.pose_range or (0, -1) for shard in self.shards]
        return np.array(ranges, np.int64).reshape(-1, 2).T.copy()

    def rows_of_pose(self, pose_id: int) -> Sequence[int]:
        lowest, highest = self._pose_ranges
        for shard_number in np.flatnonzero((lowest <= pose_id) & (pose_id <= highest)).tolist():
            shard, start = self.shards[shard_number], self._starts[shard_number]
            pose = shard.pose_number(pose_id)
            if pose is None:
                continue
            if self.by_pose:
                return range(start + pose, start + pose + 1)
            return range(start + shard.index.pose_starts[pose], start + shard.index.pose_starts[pose + 1])
        return ()

    def from_index(self, field: str) -> np.ndarray | None:
        if field not in ("pose_id", "view") or field not in self.fixed:
            return None
        values = self._of_each_line(field)
        return values[self._pose_starts[:-1]] if self.by_pose else values

    def groups(self) -> Groups:
        shards = [shard for shard in self.shards if isinstance(shard, FrameShard)]
        load_indexes(shard.stored for shard in shards)
        return (
            Groups.joined([shard.groups(self.by_pose) for shard in shards]) if shards else Groups.of_images(len(self))
        )

    def _of_each_line(self, field: str) -> np.ndarray:
        """The pose id or the view. One request to the table stands for those to many indexes."""
        shards = self.shards
        starts = [0, *itertools.accumulate(shard.count(False) for shard in shards)]
        values = np.empty(starts[-1], object if field == "view" else np.int64)
        is_known = np.zeros(starts[-1], bool)
        if self._lookup and not all(shard.has_index for shard in shards):
            for run in self._lookup.row_column(field, None):
                values[run.positions] = run.values.to_numpy(zero_copy_only=False)
                is_known[run.positions] = True
        others = [(shard, start) for shard, start in zip(shards, starts, strict=False) if not is_known[start]]
        load_indexes(shard for shard, _ in others)
        for shard, start in others:
            index = shard.index
            own = np.array(index.views, object)[np.asarray(index.view_of)] if field == "view" else index.pose_of
            values[start : start + len(own)] = own
        return values

    @lazy
    def _pose_starts(self) -> np.ndarray:
        """The first line of each pose, and then the number of lines. No pose is in two shards."""
        pose_ids = self._of_each_line("pose_id")
        return np.append(np.flatnonzero(np.diff(pose_ids, prepend=-1)), len(pose_ids))

    @lazy
    def _lookup(self) -> TableLookup | None:
        shards = self.shards
        if self.manifest.table and shards and all(shard.entry for shard in shards):
            return TableLookup(shards, self.manifest.table)
        return None

    def from_table(self, name: str, path: str, numbers: Wanted) -> list[Run]:
        lookup, column = self._lookup, self.queryable.get(name)
        if lookup is None:
            return []
        if name in self.fixed:
            of_lines = functools.partial(lookup.row_column, "view" if name == "views" else name)
        elif column is None or column.has_own_decoders:
            return []
        else:
            of_lines = functools.partial(lookup.field, column.stored, column.at(path).inside)
        if not self.by_pose:
            return of_lines(numbers)
        numbers = np.arange(len(self)) if numbers is None else numbers
        first_lines = self._pose_starts[numbers]
        if name == "key":
            return [_as_pose_keys(run) for run in lookup.row_column("pose_id", first_lines)]
        if name != "views" and not (column and column.many):
            return of_lines(first_lines)
        if self.views:
            return []  # Which views a row has is in its index.
        sizes = self._pose_starts[numbers + 1] - first_lines
        lines = np.repeat(first_lines - np.cumsum(sizes) + sizes, sizes) + np.arange(sizes.sum())
        return as_lists(of_lines(lines), sizes)

    def order(self) -> tuple[Any, ...]:
        tars = [shard.entry.sha256 if shard.entry else (shard.name, shard.index.names()) for shard in self.shards]
        return tars, self.options.rows, self.views, ()

    def choices(self) -> tuple[Any, ...]:
        return ()

    def content(self) -> tuple[Any, ...]:
        options = [getattr(self.options, name) for name in READ_OPTIONS]
        return self.snapshot.identity, self.split, options, len(self), repr(self.manifest.geometry)


def _as_pose_keys(pose_ids: Run) -> Run:
    import pyarrow as pa

    keys = pa.array([f"pose_{pose_id:06d}" for pose_id in pose_ids.values.to_pylist()], pa.string())
    return pose_ids._replace(field=pa.field("key", pa.string()), values=keys)


def readable(shards: Iterable[Shard], skipper: Skipper, by_pose: bool, deep: bool = False) -> list[Shard]:
    """The shards in row order, scanned if they have no index, and without those that the skipper leaves out."""
    kept = []
    for shard in shards:
        try:
            if isinstance(shard, ScannedShard):
                shard.scan(deep)
                if takes.COLUMN in shard.index.columns:
                    shard.scan(deep=True)  # Only its content tells whether that file is a segment's.
            elif skipper.mode != "error" and shard.store.local:
                shard.raw()  # This checks the tar's size.
                _ = shard.index
            kept.append(shard)
        except DATA_FAULTS as error:
            skipper.skip_shard(error, shard, by_pose)
    if all(shard.entry for shard in kept):
        return kept
    if len({bool(shard.index.segments) for shard in kept}) > 1:
        raise NamingError(f"Only some tars beside {kept[0].label} hold takes. {takes.KEEP_APART}.")
    check_together({shard.label: [] if shard.index.flat else shard.index.pose_ids.tolist() for shard in kept})
    return sorted(kept, key=lambda shard: shard.pose_range or (0, 0))


def check_together(poses: Mapping[str, Sequence[int]]) -> None:
    """Refuse foreign tars of which only some hold poses, or that split a pose. `poses` has the ids in each tar."""
    flat = [tar for tar, ids in poses.items() if not ids]
    if flat and len(flat) < len(poses):
        other = next(tar for tar, ids in poses.items() if ids)
        raise NamingError(f"{other} holds poses and {flat[0]} does not. Keep them in separate folders.")
    tar_of_pose: dict[int, str] = {}
    for tar, ids in poses.items():
        for pose in ids:
            if tar_of_pose.setdefault(pose, tar) != tar:
                raise NamingError(
                    f"Pose {pose} is in both {tar_of_pose[pose]} and {tar}. "
                    "Read the tars one by one, or extract them and pack the folder."
                )
