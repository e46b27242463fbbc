"""Tables made of several others: one after the other, side by side, or grouped into clips."""

import bisect
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import UsageError, abbreviate
from ..lazy import lazy
from ..shards.shard import Shard
from .columns import Column
from .row_table import UNNAMED, Location, Member, Names, Numbers, RowTable, Subset


class Concat(RowTable):
    """The rows of each table in turn. They gain `source`, and have None for the columns that their own set lacks."""

    def __init__(self, parts: Sequence[RowTable]) -> None:
        self.parts = tuple(parts)

    def check(self) -> "Concat":
        if len({("views" in part.fixed, "frames" in part.fixed) for part in self.parts}) > 1:
            raise UsageError("concat needs rows of one kind in all readers: views, poses or clips.")
        if any("source" in part.columns for part in self.parts):
            raise UsageError("concat needs the name 'source'. Rename that column with columns={...}.")
        for name in self.columns:
            if len({(each.many, each.decode) for part in self.parts if (each := part.columns.get(name))}) > 1:
                raise UsageError(
                    f"{name} is shared by a pose's views in one set and not in another, or decoded in only one. "
                    "Give it two names with columns={...}."
                )
        return self

    @lazy
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(map(len, self.parts))]

    def _part(self, number: int) -> tuple[int, int]:
        at = bisect.bisect_right(self._starts, number) - 1
        return at, number - self._starts[at]

    def __len__(self) -> int:
        return self._starts[-1]

    def locate(self, number: int, epoch: int, names: Names = None) -> Location:
        at, inner = self._part(number)
        row, steps = self.parts[at].locate(inner, epoch, names)
        columns = self.columns if names is None else {n: self.queryable[n] for n in names if n in self.queryable}
        return Location(
            {name: row.get(name) for name in self.fixed} | _absent(columns, row) | row | {"source": at}, steps
        )

    def shard_of(self, number: int) -> Shard:
        at, inner = self._part(number)
        return self.parts[at].shard_of(inner)

    def shard_starts(self) -> np.ndarray:
        starts = [start + part.shard_starts()[:-1] for part, start in zip(self.parts, self._starts, strict=False)]
        return np.append(np.concatenate(starts), len(self))

    def rows_of_pose(self, pose_id: int) -> Sequence[int]:
        pairs = zip(self.parts, self._starts, strict=False)
        return [start + number for part, start in pairs for number in part.rows_of_pose(pose_id)]

    def from_index(self, field: str) -> np.ndarray | None:
        if field == "source":
            return np.repeat(np.arange(len(self.parts)), np.diff(self._starts))
        found = [values for part in self.parts if (values := part.from_index(field)) is not None]
        return np.concatenate(found) if len(found) == len(self.parts) else None

    @lazy
    def fixed(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*(name for part in self.parts for name in part.fixed), "source"]))

    @lazy
    def columns(self) -> Mapping[str, Column]:
        return _merged([part.columns for part in self.parts])

    @lazy
    def queryable(self) -> Mapping[str, Column]:
        return _merged([part.queryable for part in self.parts])

    @property
    def sets(self) -> Sequence[Any]:
        return [each for part in self.parts for each in part.sets]

    def order(self) -> tuple[Any, ...]:
        # The parts' rules come along, so that a partition of partitions draws new places.
        return [part.fingerprint for part in self.parts], tuple(
            rule for part in self.parts for rule in part.order()[-1]
        )

    def content(self) -> tuple[Any, ...]:
        return tuple(part.content() for part in self.parts)


def _absent(columns: Mapping[str, Column], row: Mapping[str, Any]) -> dict[str, Any]:
    items = len(row.get("views") or row.get("frames") or ())
    return {name: [None] * items if column.many else None for name, column in columns.items()}


def _merged(parts: Sequence[Mapping[str, Column]]) -> dict[str, Column]:
    merged: dict[str, Column] = {}
    for name, column in (item for part in parts for item in part.items()):
        if (known := merged.setdefault(name, column)) is not column:
            merged[name] = replace(
                known,
                inside=known.inside or column.inside,
                codecs={**column.codecs, **known.codecs},
                fields=[*known.fields, *column.fields] if known.fields and column.fields else (),
                computed=known.computed or column.computed or known.has_own_decoders != column.has_own_decoders,
            )
    return merged


class Join(Subset):
    """The rows of one table, with the columns of the row of another that has the same key."""

    def __init__(self, left: RowTable, right: RowTable) -> None:
        super().__init__(left, np.arange(len(left)), UNNAMED)
        if any(column.computed for column in right.columns.values()):
            raise UsageError("Crops and instances cannot be joined to other rows. Join first, and make them then.")
        taken = {*left.columns, *left.fixed, *(name for name, column in left.queryable.items() if column.computed)}
        if both := [name for name in right.columns if name in taken]:
            raise UsageError(f"Both sets have the column {abbreviate(both)}. Rename or leave out one with columns=.")
        if set(left.fixed) - {"source", "instance"} != set(right.fixed) - {"source"}:
            raise UsageError(f"join needs rows of one kind, and these have {left.fixed} and {right.fixed}.")
        self.right, self._partners = right, Numbers(_partners(left, right))

    def locate(self, number: int, epoch: int, names: Names = None) -> Location:
        row, steps = self.parent.locate(number, epoch, names)
        added = {
            name: self.added[name] for name in (self.right.columns if names is None else names) if name in self.added
        }
        row |= _absent(added, row)
        if (partner := self._partners.array.item(number)) < 0 or not added:
            return Location(row, steps)
        other = self.right.locate(partner, epoch, names).row
        positions = {view: at for at, view in enumerate(other.get("views", ()))}
        for name, column in added.items():
            by_view = column.many and "views" in row
            row[name] = (
                [other[name][positions[v]] if v in positions else None for v in row["views"]]
                if by_view
                else other[name]
            )
        return Location(row, steps)

    @lazy
    def added(self) -> Mapping[str, Column]:
        """The other table's columns, and its hidden ones where this table has none of that name."""
        hidden = {name: column for name, column in self.right.queryable.items() if name not in self.parent.queryable}
        return hidden | dict(self.right.columns)

    @lazy
    def columns(self) -> Mapping[str, Column]:
        return {**self.parent.columns, **self.right.columns}

    @lazy
    def queryable(self) -> Mapping[str, Column]:
        return {**self.parent.queryable, **self.added}

    @property
    def sets(self) -> Sequence[Any]:
        return [*self.parent.sets, *self.right.sets]

    def content(self) -> tuple[Any, ...]:
        return super().content(), self.right.content()


def _partners(left: RowTable, right: RowTable) -> list[int]:
    by = ("key", "source") if "source" in left.fixed and "source" in right.fixed else ("key",)
    theirs: dict[tuple[Any, ...], int] = {}
    for number in range(len(right)):
        row = right.locate(number, 0, ()).row
        if theirs.setdefault(tuple(row[name] for name in by), number) != number:
            raise UsageError(f"{right.label} has the key {row['key']} twice, so rows cannot be joined to it.")
    partners, sources = [], dict[int, Any]()
    for number in range(len(left)):
        row = left.locate(number, 0, ("name",)).row
        partners.append(partner := theirs.get(tuple(row[name] for name in by), -1))
        if partner < 0:
            continue
        if sources.setdefault(partner, row.get("source")) != row.get("source"):
            raise UsageError(f"Several sources have the key {row['key']}. Join each set first, and concat them then.")
        if len({_checksum(each.get("name")) for each in (row, right.locate(partner, 0, ("name",)).row)} - {None}) > 1:
            raise UsageError(
                f"{row['key']} has another name in {right.label}, so it is another pose. "
                "Write that set with the pose ids of this one."
            )
    return partners


def _checksum(cell: Any) -> int | None:
    return cell.shard.index.checksums[cell.number] if type(cell) is Member and cell.shard.index.checked else None


class Clips(Subset):
    """Rows of consecutive frames of one view. `key` and `pose_id` are those of the first frame."""

    def __init__(
        self, parent: RowTable, tracks: Sequence[Any], frames: Sequence[int], length: int, step: int, stride: int
    ) -> None:
        """`tracks` has a value for each row of the parent, which is equal for the rows of one view of one sequence."""
        by_track: dict[Any, dict[int, int]] = {}
        for number, (track, frame) in enumerate(zip(tracks, frames, strict=True)):
            if track is not None and by_track.setdefault(track, {}).setdefault(frame, number) != number:
                raise UsageError(f"Frame {frame} of {track} is there twice, so its clips are not clear.")
        clips = []
        for rows in by_track.values():
            ordered = sorted(rows)
            # A sequence that was stored at every fifth frame has no gaps for step=5.
            spacing = math.gcd(step, *(later - earlier for earlier, later in itertools.pairwise(ordered)))
            gaps = [at for at in range(1, len(ordered)) if ordered[at] - ordered[at - 1] != spacing]
            for run in (ordered[start:end] for start, end in itertools.pairwise([0, *gaps, len(ordered)])):
                starts = run[: max(len(run) - (length - 1) * step // spacing, 0) : -(-stride // spacing)]
                clips += [[rows[start + n * step] for n in range(length)] for start in starts]
        table = np.array(sorted(clips), np.int64).reshape(-1, length)
        self._rows, self._step = Numbers(table), step
        self._first_frames = Numbers([frames[number] for number in table[:, 0].tolist()])
        super().__init__(parent, table[:, 0], self._rows)

    def locate(self, number: int, epoch: int, names: Names = None) -> Location:
        rows = [self.parent.locate(each, epoch, names).row for each in self._rows.array[number].tolist()]
        first = self._first_frames.array.item(number)
        row = {
            name: value if name in self.parent.fixed else [each[name] for each in rows]
            for name, value in rows[0].items()
        }
        return Location(row | {"frames": list(range(first, first + len(rows) * self._step, self._step))})

    def from_index(self, field: str) -> np.ndarray | None:
        return self._first_frames.array if field == "frame" else super().from_index(field)

    @property
    def fixed(self) -> tuple[str, ...]:
        return (*self.parent.fixed, "frames")

    @lazy
    def columns(self) -> Mapping[str, Column]:
        return {name: replace(column, many=True) for name, column in self.parent.columns.items()}

    @lazy
    def queryable(self) -> Mapping[str, Column]:
        return {name: replace(column, many=True) for name, column in self.parent.queryable.items()}
