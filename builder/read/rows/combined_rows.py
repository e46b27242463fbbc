"""Tables made of several others: one after the other, side by side, or grouped into clips."""

import bisect
import copy
import functools
import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import UsageError, abbreviate
from ...lazy import lazy
from ...shards.frame_shard import Groups
from ...shards.shard import Shard
from .columns import Column, Location, Member, Row, absent
from .row_table import UNNAMED, Names, Numbers, RowId, RowKind, RowTable, StoredSplit, Subset, name_checksum
from .table_lookup import Run, Wanted, as_lists

_NO_PARTNER = -1


class Concat(RowTable):
    """The rows of each table in turn. They gain `source`, and have None for the columns that their own set lacks.

    `source` is the position in the outermost `concat`. `RowId.sources` has the inner ones too.
    """

    def __init__(self, parts: Sequence[RowTable]) -> None:
        self.parts = tuple(parts)

    def check(self) -> "Concat":
        """Refuse parts whose rows cannot stand in one batch."""
        if len({(part.kind.items, part.has_views) for part in self.parts}) > 1:
            raise UsageError("concat needs rows of one kind in all readers: views, poses or clips.")
        if any("source" in part.columns for part in self.parts):
            raise UsageError("concat needs the name 'source'. Rename that column with columns={...}.")
        for name in self.columns:
            versions = [part.columns[name] for part in self.parts if name in part.columns]
            if len({(column.many, column.nested, column.decode) for column in versions}) > 1:
                raise UsageError(
                    f"{name} is shared by a pose's views in one set and not in another, or decoded in only one. "
                    "Give it two names with columns={...}."
                )
        return self

    @lazy
    def kind(self) -> RowKind:
        """Samples, views and instances can be mixed. All rows then have the fields of the kind that has the most."""
        kinds = {part.kind for part in self.parts}
        for kind in (RowKind.INSTANCE, RowKind.VIEW):
            if kind in kinds:
                return kind
        return self.parts[0].kind

    @property
    def has_random_crops(self) -> bool:
        return any(part.has_random_crops for part in self.parts)

    @lazy
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(map(len, self.parts))]

    def _place(self, number: int) -> tuple[int, int]:
        """The position of a row's part, and the row's number there."""
        source = bisect.bisect_right(self._starts, number) - 1
        return source, number - self._starts[source]

    def __len__(self) -> int:
        return self._starts[-1]

    def locate(self, number: int, epoch: int, names: Names = None) -> Location:
        source, inner = self._place(number)
        row, steps = self.parts[source].locate(inner, epoch, names)
        columns = self.columns if names is None else _only(self.queryable, names)
        blank = dict.fromkeys(self.fixed) | _absent(columns, row, self.kind)
        return Location(blank | row | {"source": source}, steps)

    def identify(self, number: int) -> RowId:
        source, inner = self._place(number)
        identity = self.parts[source].identify(inner)
        return identity._replace(sources=(source, *identity.sources))

    def name_of(self, number: int) -> Member | None:
        source, inner = self._place(number)
        return self.parts[source].name_of(inner)

    def shard_of(self, number: int) -> Shard:
        source, inner = self._place(number)
        return self.parts[source].shard_of(inner)

    def rows_of_image(self, number: int) -> int:
        source, inner = self._place(number)
        return self.parts[source].rows_of_image(inner)

    def shard_starts(self) -> np.ndarray:
        starts = [start + part.shard_starts()[:-1] for part, start in zip(self.parts, self._starts, strict=False)]
        return np.append(np.concatenate(starts), len(self))

    def rows_of_pose(self, pose_id: int) -> Sequence[int]:
        parts = zip(self.parts, self._starts, strict=False)
        return [start + number for part, start in parts for number in part.rows_of_pose(pose_id)]

    def from_index(self, field: str) -> np.ndarray | None:
        if field == "source":
            return np.repeat(np.arange(len(self.parts)), np.diff(self._starts))
        arrays = []
        for part in self.parts:
            values = part.from_index(field)
            if values is None:
                return None
            arrays.append(values)
        return np.concatenate(arrays)

    def groups(self) -> Groups:
        return Groups.joined([part.groups() for part in self.parts])

    def without_drawn_views(self) -> RowTable:
        return Concat([part.without_drawn_views() for part in self.parts])

    def from_table(self, name: str, path: str, numbers: Wanted) -> list[Run]:
        numbers = np.arange(len(self)) if numbers is None else numbers
        runs = []
        for part, (start, end) in zip(self.parts, itertools.pairwise(self._starts), strict=True):
            positions = np.flatnonzero((start <= numbers) & (numbers < end))
            if len(positions) and name != "source":
                runs += [run.at(positions) for run in part.from_table(name, path, numbers[positions] - start)]
        return runs

    @lazy
    def fixed(self) -> tuple[str, ...]:
        names = [name for part in self.parts for name in part.fixed]
        return tuple(dict.fromkeys([*names, "source"]))

    @lazy
    def columns(self) -> Mapping[str, Column]:
        return _merged(part.columns for part in self.parts)

    @lazy
    def queryable(self) -> Mapping[str, Column]:
        return _merged(part.queryable for part in self.parts)

    @lazy
    def sets(self) -> Sequence[StoredSplit]:
        return [stored for part in self.parts for stored in part.sets]

    def order(self) -> tuple[Any, ...]:
        # The parts' rules come along, so that a partition of partitions draws new places.
        rules = tuple(rule for part in self.parts for rule in part.order()[-1])
        return [part.order_fingerprint for part in self.parts], rules

    def choices(self) -> tuple[Any, ...]:
        choices = tuple(part.choices() for part in self.parts)
        return choices if any(choices) else ()

    def content(self) -> tuple[Any, ...]:
        return tuple(part.content() for part in self.parts)


def _only(columns: Mapping[str, Column], names: Iterable[str]) -> dict[str, Column]:
    return {name: columns[name] for name in names if name in columns}


def _absent(columns: Mapping[str, Column], row: Row, kind: RowKind) -> Row:
    return {name: absent(column, row, kind.items) for name, column in columns.items()}


def _in_views(items: list[Any], own_views: list[str], views: list[str]) -> list[Any]:
    by_view = dict(zip(own_views, items, strict=True))
    return [by_view.get(view) for view in views]


def _merged(parts: Iterable[Mapping[str, Column]]) -> dict[str, Column]:
    """The columns of all parts. One that several parts have describes the values of each."""
    merged: dict[str, Column] = {}
    for columns in parts:
        for name, column in columns.items():
            known = merged.setdefault(name, column)
            if known is column:
                continue
            merged[name] = replace(
                known,
                inside=known.inside or column.inside,
                codecs={**column.codecs, **known.codecs},
                fields=[*known.fields, *column.fields] if known.fields and column.fields else (),
                computed=known.computed or column.computed or known.has_own_decoders != column.has_own_decoders,
                borrowed=known.borrowed or column.borrowed,
            )
    return merged


class Join(Subset):
    """The rows of one table, with the columns of the row of another that has the same key."""

    def __init__(self, left: RowTable, right: RowTable) -> None:
        super().__init__(left, np.arange(len(left)), UNNAMED)
        if any(column.computed for column in right.columns.values()):
            raise UsageError("Crops and instances cannot be joined to other rows. Join first, and make them then.")
        computed = [name for name, column in left.queryable.items() if column.computed]
        taken = {*left.columns, *left.fixed, *computed}
        in_both = [name for name in right.columns if name in taken]
        if in_both:
            raise UsageError(f"Both sets have the column {abbreviate(in_both)}. Rename or leave out one with columns=.")
        if set(left.fixed) - {"source", "instance"} != set(right.fixed) - {"source"}:
            raise UsageError(f"join needs rows of one kind, and these have {left.fixed} and {right.fixed}.")
        self.right = right
        self._partners = Numbers(_partners(left, right))

    def locate(self, number: int, epoch: int, names: Names = None) -> Location:
        row, steps = self.parent.locate(number, epoch, names)
        added = _only(self.added, self.right.columns if names is None else names)
        row |= _absent(added, row, self.kind)
        partner = self._partners.array.item(number)
        if partner == _NO_PARTNER or not added:
            return Location(row, steps)
        other = self.right.locate(partner, epoch, names).row
        for name, column in added.items():
            if column.nested:
                row[name] = [_in_views(cell, other["views"], row["views"]) for cell in other[name]]
            elif column.many and self.kind is RowKind.POSE:
                row[name] = _in_views(other[name], other["views"], row["views"])
            else:
                row[name] = other[name]
        return Location(row, steps)

    def name_of(self, number: int) -> Member | None:
        if "name" not in self.added:
            return self.parent.name_of(number)
        partner = self._partners.array.item(number)
        return None if partner == _NO_PARTNER else self.right.name_of(partner)

    def groups(self) -> Groups:
        """The videos may be those of the other table."""
        own, partners = super().groups(), self._partners.array
        if own.pixels.any() or not self.right.has_takes:
            return own
        both = Groups.joined([own, self.right.groups()])
        return both.take(np.where(partners == _NO_PARTNER, np.arange(len(self)), len(self) + partners))

    def without_drawn_views(self) -> RowTable:
        table = copy.copy(self)
        table.parent, table.right = self.parent.without_drawn_views(), self.right.without_drawn_views()
        return table

    def from_table(self, name: str, path: str, numbers: Wanted) -> list[Run]:
        if name not in self.added:
            return super().from_table(name, path, numbers)
        if self.added[name].many:  # The partner may have other views.
            return []
        partners = self._partners.array if numbers is None else self._partners.array[numbers]
        positions = np.flatnonzero(partners != _NO_PARTNER)
        return [run.at(positions) for run in self.right.from_table(name, path, partners[positions])]

    @lazy
    def added(self) -> Mapping[str, Column]:
        """The other table's columns, and its hidden ones where this table has none of that name."""
        hidden = {name: column for name, column in self.right.queryable.items() if name not in self.parent.queryable}
        return {name: replace(column, borrowed=True) for name, column in {**hidden, **self.right.columns}.items()}

    @lazy
    def columns(self) -> Mapping[str, Column]:
        return {**self.parent.columns, **_only(self.added, self.right.columns)}

    @lazy
    def queryable(self) -> Mapping[str, Column]:
        return {**self.parent.queryable, **self.added}

    @lazy
    def sets(self) -> Sequence[StoredSplit]:
        return [*self.parent.sets, *self.right.sets]

    def content(self) -> tuple[Any, ...]:
        return super().content(), self.right.content()


def _partners(left: RowTable, right: RowTable) -> list[int]:
    """For each row of `left`, the row of `right` that is the same view, pose or clip."""
    depths = _shared_depths(left, right)

    def match_key(identity: RowId) -> tuple[str, tuple[int, ...]]:
        depth = depths.get(identity.sources[0], 1) if depths and identity.sources else 0
        return identity.key, identity.sources[:depth]

    candidates: dict[tuple[str, tuple[int, ...]], int] = {}
    for number in range(len(right)):
        identity = right.identify(number)
        if candidates.setdefault(match_key(identity), number) != number:
            raise UsageError(f"{right.label} has the key {identity.key} twice, so rows cannot be joined to it.")

    partners = []
    claimed_by: dict[int, tuple[int, ...]] = {}
    for number in range(len(left)):
        identity = left.identify(number)
        partner = candidates.get(match_key(identity), _NO_PARTNER)
        partners.append(partner)
        if partner == _NO_PARTNER:
            continue
        if claimed_by.setdefault(partner, identity.sources) != identity.sources:
            raise UsageError(f"Several sources have the key {identity.key}. Join each set first, and concat them then.")
        if identity.frame_keys != right.identify(partner).frame_keys:
            raise UsageError(
                f"The clip {identity.key} has other frames in {right.label}. Join the views, and make clips then."
            )
        names = {name_checksum(left, number), name_checksum(right, partner)} - {None}
        if len(names) > 1:
            raise UsageError(
                f"{identity.key} has another name in {right.label}, so it is another pose. "
                "Write that set with the pose ids of this one."
            )
    return partners


def _nesting(table: RowTable) -> tuple[Any, ...]:
    """The shape of the concats in a table: () for one set, and else the shape of each part."""
    while isinstance(table, Subset):
        table = table.parent
    return tuple(map(_nesting, table.parts)) if isinstance(table, Concat) else ()


def _shared_depths(left: RowTable, right: RowTable) -> dict[int, int | None]:
    """Two concats are joined part by part. This gives for each part how many of its rows' `sources` must agree."""
    ours, theirs = _nesting(left), _nesting(right)
    if not ours or not theirs:
        return {}
    nested = any(ours) or any(theirs)
    unlike_parts = any(one and other and one != other for one, other in zip(ours, theirs, strict=False))
    if unlike_parts or (nested and len(ours) != len(theirs)):
        raise UsageError(
            "The two concats are nested differently, so it is not clear which sets belong together. "
            "Join each set first, and concat them then."
        )
    return {source: None if one == other else 1 for source, (one, other) in enumerate(zip(ours, theirs, strict=False))}


class Clips(Subset):
    """Rows of consecutive frames of one view, or of all views. `key` and `pose_id` are those of the first frame."""

    def __init__(
        self, parent: RowTable, tracks: Iterable[Mapping[int, int]], length: int, step: int, stride: int
    ) -> None:
        """A track is one sequence, or one view of it. It has the parent's row for each of its frames."""
        clips = []
        for track in tracks:
            for first in _first_frames(sorted(track), length, step, stride):
                clips.append(([track[first + offset * step] for offset in range(length)], first))
        clips.sort()
        self._frame_rows = Numbers(np.reshape([rows for rows, _ in clips], (-1, length)))
        self._first_frames = Numbers([first for _, first in clips])
        self._step = step
        super().__init__(parent, self._frame_rows.array[:, 0], self._frame_rows)

    @property
    def kind(self) -> RowKind:
        return RowKind.CLIP

    @property
    def length(self) -> int:
        return int(self._frame_rows.array.shape[1])

    @lazy
    def _with_all_views(self) -> RowTable:
        draws_views = self.has_views and any(each.options.chosen_views for each in self.sets) and self.is_random
        return self.parent.without_drawn_views() if draws_views else self.parent

    def locate(self, number: int, epoch: int, names: Names = None) -> Location:
        rows = self._frame_rows.array[number].tolist()
        located = [self._with_all_views.locate(row, epoch, names) for row in rows]
        if self.has_takes:
            for location in located[0], located[-1]:
                for member in location.members():
                    member.shard.look_back = self.length * self._step
        frames = [location.row for location in located]
        fixed = self.parent.fixed
        if self._with_all_views is not self.parent:  # The views that were drawn for the first frame hold for all.
            views = self.parent.locate(rows[0], epoch, ()).row["views"]
            for frame in frames:
                per_view = [name for name, cell in frame.items() if type(cell) is list]
                frame |= {name: _in_views(frame[name], frame["views"], views) for name in per_view}
        row = {name: cell if name in fixed else [frame[name] for frame in frames] for name, cell in frames[0].items()}
        first = self._first_frames.array.item(number)
        row["frames"] = list(range(first, first + self.length * self._step, self._step))
        # All frames come from one set, and so have the same steps, such as a change of units.
        steps = (functools.partial(_change_frames, step, self.queryable) for step in located[0].steps)
        return Location(row, tuple(steps))

    def identify(self, number: int) -> RowId:
        frames = [self.parent.identify(row) for row in self._frame_rows.array[number].tolist()]
        return frames[0]._replace(frame_keys=tuple(frame.key for frame in frames))

    def from_index(self, field: str) -> np.ndarray | None:
        return self._first_frames.array if field == "frame" else super().from_index(field)

    def from_table(self, name: str, path: str, numbers: Wanted) -> list[Run]:
        if name == "frames":
            firsts = self._first_frames.array if numbers is None else self._first_frames.array[numbers]
            return [Run.of_lists(name, firsts[:, None] + self._step * np.arange(self.length))]
        if name not in self.queryable:
            return super().from_table(name, path, numbers)
        if self.queryable[name].nested:
            return []
        frame_rows = self._frame_rows.array if numbers is None else self._frame_rows.array[numbers]
        runs = self.parent.from_table(name, path, frame_rows.ravel())
        return as_lists(runs, np.full(len(frame_rows), self.length))

    @property
    def fixed(self) -> tuple[str, ...]:
        return (*self.parent.fixed, "frames")

    @lazy
    def columns(self) -> Mapping[str, Column]:
        return {name: replace(column, many=True, nested=column.many) for name, column in self.parent.columns.items()}

    @lazy
    def queryable(self) -> Mapping[str, Column]:
        return {name: replace(column, many=True, nested=column.many) for name, column in self.parent.queryable.items()}

    def content(self) -> tuple[Any, ...]:
        return super().content(), repr(self._first_frames), self._step


def _change_frames(step: Callable[[Row], Row], columns: Container[str], row: Row) -> Row:
    """Run a step of the parent's rows on each frame of a clip."""
    names = [name for name in row if name in columns]
    fixed = {name: value for name, value in row.items() if name not in columns and name != "frames"}
    frames = [step(fixed | {name: row[name][at] for name in names}) for at in range(len(row["frames"]))]
    return row | {name: [frame[name] for frame in frames] for name in names}


def _first_frames(frames: list[int], length: int, step: int, stride: int) -> Iterator[int]:
    """The frames of one track at which a clip starts. `frames` is sorted."""
    # A sequence that was stored at every fifth frame has no gaps for step=5.
    spacing = math.gcd(step, *(later - earlier for earlier, later in itertools.pairwise(frames)))
    gaps = [position for position in range(1, len(frames)) if frames[position] - frames[position - 1] != spacing]
    span = (length - 1) * step // spacing
    for start, end in itertools.pairwise([0, *gaps, len(frames)]):
        yield from frames[start : max(end - span, start) : math.ceil(stride / spacing)]
