"""Rows from members. Every route builds its rows here, whichever way the bytes arrive."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..codecs import registry
from ..errors import NamingError, ShardError, UsageError, one_of, warn
from ..format import schema as schemas
from ..format.index import Index
from ..format.schema import Schema
from ..shards.shard import DATA_FAULTS, Shard
from ..shards.shard_set import ShardSet
from .columns import Output, dig

Row = dict[str, Any]
Getter = Callable[[int], bytes]  # From a member's number to its checked bytes.


class RowMaker:
    """A row is made from `lines`: one row of the index for a view, and several for a pose."""

    def __init__(self, outputs: Sequence[Output], by_pose: bool, decode: bool = True) -> None:
        self.outputs, self.by_pose, self.decode = tuple(outputs), by_pose, decode
        self._plans: dict[tuple[str, ...], list[tuple[Output, int]]] = {}
        if not decode and (inside := [output.name for output in outputs if output.inside]):
            raise UsageError(f"The column {inside[0]!r} reaches inside a member, which needs decode=True.")

    def _plan(self, index: Index) -> list[tuple[Output, int]]:
        """Each output with the position of its column in this index, or -1."""
        plan = self._plans.get(index.columns)
        if plan is None:
            positions = {column: at for at, column in enumerate(index.columns)}
            plan = self._plans[index.columns] = [(out, positions.get(out.column, -1)) for out in self.outputs]
        return plan

    def lines(self, index: Index, number: int) -> Sequence[int]:
        return range(index.pose_starts[number], index.pose_starts[number + 1]) if self.by_pose else (number,)

    def members(self, index: Index, lines: Sequence[int]) -> list[int]:
        """The members that `make` will ask for."""
        width, cells = len(index.columns), index.cells
        found = (
            cells[line * width + position]
            for output, position in self._plan(index)
            if position >= 0
            for line in (lines[:1] if output.shared else lines)
        )
        return [member for member in dict.fromkeys(found) if member >= 0]

    def make(self, shard: Shard, lines: Sequence[int], get: Getter) -> Row:
        index = shard.index
        first, width, cells = lines[0], len(index.columns), index.cells
        pose, views = index.pose_of[first], index.views
        row: Row
        if index.flat:
            row = {"key": views[index.view_of[first]]}
        elif self.by_pose:
            row = {"key": f"pose_{pose:06d}", "pose_id": pose, "views": [views[index.view_of[n]] for n in lines]}
        else:
            view = views[index.view_of[first]]
            row = {"key": f"pose_{pose:06d}/{view}", "pose_id": pose, "view": view}
        decoded: dict[int, Any] = {}  # For several outputs that reach inside one member.
        for output, position in self._plan(index):
            if self.by_pose and not output.shared:
                row[output.name] = [
                    self._cell(shard, cells[line * width + position], get, output, decoded) if position >= 0 else None
                    for line in lines
                ]
            elif position < 0 or (member := cells[first * width + position]) < 0:
                row[output.name] = None
            else:
                row[output.name] = self._cell(shard, member, get, output, decoded) if self.decode else get(member)
        return row

    def _cell(self, shard: Shard, member: int, get: Getter, output: Output, decoded: dict[int, Any]) -> Any:
        if member < 0:
            return None
        if not self.decode:
            return get(member)
        if not output.inside:
            return self.value(shard, member, get(member))
        if member not in decoded:
            decoded[member] = self.value(shard, member, get(member))
        return dig(decoded[member], output.inside)

    @staticmethod
    def value(shard: Shard, member: int, data: bytes) -> Any:
        index = shard.index
        try:
            return registry.codec_for(index.extensions[index.extension_of[member]]).decode(data)
        except ShardError as error:
            raise shard.undecodable(member, error) from None


class Numbering:
    """One count of rows over several shards."""

    def __init__(self, shards: Sequence[Shard], by_pose: bool) -> None:
        self.shards = list(shards)
        self.starts = [0, *itertools.accumulate(shard.count(by_pose) for shard in shards)]

    def __len__(self) -> int:
        return self.starts[-1]

    def locate(self, number: int) -> tuple[Shard, int]:
        at = bisect.bisect_right(self.starts, number) - 1
        return self.shards[at], number - self.starts[at]


class Skipper:
    """`on_bad_files`: raises, or else counts what is left out and says so."""

    def __init__(self, mode: str) -> None:
        one_of("on_bad_files", mode, ("error", "warn", "skip"))
        self.mode = mode
        self.rows = 0
        self._uncounted, self._reported, self._last = 0, 0, ""

    def skip(self, error: ShardError, rows: int | None = 1) -> None:
        if self.mode == "error":
            raise error
        self.rows += rows or 0
        self._uncounted += rows is None
        if self.mode == "warn" and str(error) != self._last:
            warn(str(error))
        self._last = str(error)

    def skip_shard(self, error: ShardError, shard: Shard, by_pose: bool) -> None:
        counted = shard.record.rows if shard.record and not by_pose else None
        self.skip(error, shard.count(by_pose) if shard.entry or shard.scanned else counted)

    def report(self) -> None:
        if self.rows > self._reported or self._uncounted:
            more = f", and all rows of {self._uncounted} tars that could not be read" if self._uncounted else ""
            warn(f"Left out {self.rows - self._reported} rows{more}. `pose-shards verify` lists the causes.")
        self._reported, self._uncounted = self.rows, 0


def readable(shards: Iterable[Shard], skipper: Skipper, by_pose: bool, deep: bool = False) -> list[Shard]:
    """The shards in row order, scanned if they have no index, and without those that the skipper lets go."""
    kept = []
    for shard in shards:
        try:
            if shard.entry is None:
                shard.scan(deep)
            elif skipper.mode != "error" and shard.store.local:
                shard.raw()
                _ = shard.index
            kept.append(shard)
        except DATA_FAULTS as error:
            skipper.skip_shard(error, shard, by_pose)
    return in_order(kept, by_pose)


def in_order(shards: list[Shard], by_pose: bool) -> list[Shard]:
    """Tars that others made need not be named in the order of their poses, nor keep a pose together."""
    flat = [shard for shard in shards if shard.pose_range is None]
    if flat and len(flat) < len(shards):
        other = next(shard for shard in shards if shard.pose_range is not None)
        raise NamingError(f"{other.label} holds poses and {flat[0].label} does not. Keep them in separate folders.")
    if flat and by_pose:
        raise UsageError(f"rows='pose' needs folders such as pose_000012/ in the tars, and {flat[0].label} has none.")
    if flat or all(shard.entry for shard in shards):
        return shards
    holders: dict[int, Shard] = {}
    for shard in shards:
        for pose in shard.index.pose_ids.tolist():
            if holders.setdefault(pose, shard) is not shard:
                raise NamingError(
                    f"Pose {pose} is in both {holders[pose].label} and {shard.label}. "
                    "Read the tars one by one, or extract them and pack the folder."
                )
    return sorted(shards, key=lambda shard: shard.pose_range or (0, 0))


def schema_of(shard_set: ShardSet, scanned: Iterable[Shard]) -> Schema:
    """Rows of every split have the same columns. Without manifests, they come from the scanned tars."""
    listed = [split.manifest.schema for split in shard_set.splits.values() if split.manifest]
    return listed[0] if len(listed) == 1 else schemas.merge(listed or (shard.schema for shard in scanned))
