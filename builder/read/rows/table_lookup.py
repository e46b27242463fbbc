"""Looking up a field of many rows in the table of small fields, in the place of their tars.

The answer is a list of runs. A row that no run has is one that the table cannot vouch for, and is read from its tar.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...errors import DamagedError, MissingError, SetupError, warn
from ...format.manifest import CoveredShard, TablePart
from ...format.schema import may_be_incomplete
from ...shards.prefetch_pool import pool
from ...shards.shard import Shard

if TYPE_CHECKING:
    import pyarrow as pa

    from ...shards.table.parts import PartReader

# Which rows are asked for: their numbers, or None for all rows in order, which is the common case and much faster.
Wanted = np.ndarray | None

_MOST_KEPT_BYTES = 256 << 20
_BYTES_LIKE_A_TAR_READ = 256 << 10  # For a few rows, their own files are less to fetch than a whole column.


class Run(NamedTuple):
    """The values of some of the rows that were asked for."""

    positions: slice | np.ndarray  # Among those rows, in rising order.
    field: "pa.Field"
    values: "pa.Array"
    sizes: np.ndarray | None = None  # Where each row has a list of values: the length of each list.

    @classmethod
    def of_lists(cls, name: str, lists: np.ndarray) -> "Run":
        """For rows that each have one line of an array as a list, which is known without any table."""
        import pyarrow as pa

        values = pa.array(lists.ravel())
        return cls(slice(0, len(lists)), pa.field(name, values.type), values, np.full(len(lists), lists.shape[1]))

    def position_array(self) -> np.ndarray:
        if isinstance(self.positions, slice):
            return np.arange(self.positions.start, self.positions.stop)
        return self.positions

    def at(self, positions: np.ndarray) -> "Run":
        """The same values, for a caller that has asked for its rows at these `positions`."""
        return self._replace(positions=positions[self.positions])

    def python_values(self) -> list[Any]:
        """The values as a row has them."""
        from ...shards.table.values import to_values

        found = to_values(self.field, self.values)
        if self.sizes is None:
            return found
        ends = np.cumsum(self.sizes).tolist()
        return [found[end - size : end] for end, size in zip(ends, self.sizes.tolist(), strict=True)]


def as_lists(runs: Sequence[Run], sizes: np.ndarray) -> list[Run]:
    """From runs of items to runs of rows, where the rows have these numbers of items. A row must be in one run."""
    row_of_item = np.repeat(np.arange(len(sizes)), sizes)
    lists = []
    for run in runs:
        rows = row_of_item[run.positions]
        distinct, counts = np.unique(rows, return_counts=True)
        is_whole = counts == sizes[distinct]
        values = run.values if is_whole.all() else run.values.take(np.flatnonzero(is_whole.repeat(counts)))
        lists.append(Run(distinct[is_whole], run.field, values, counts[is_whole]))
    return lists


class _Stretch(NamedTuple):
    """Lines that follow each other both in the split and in one part. With no part, they all lack the field."""

    start: int
    length: int
    part: TablePart | None
    start_in_part: int


class TableLookup:
    """The table of one split. A line is one view, counted through all shards."""

    def __init__(self, shards: Sequence[Shard], parts: Sequence[TablePart]) -> None:
        self._shards = shards
        self._places: dict[CoveredShard, tuple[TablePart, int]] = {}
        for part in parts:
            start = 0
            for covered in part.shards:
                self._places[covered] = part, start
                start += covered.rows
        self._readers: dict[str, PartReader] = {}
        self._faulty: set[str] = set()
        self._columns: collections.OrderedDict[tuple[str, str], tuple[pa.Field, pa.Array]] = collections.OrderedDict()

    def field(self, column: str, path: str, lines: Wanted) -> list[Run]:
        """The values at a dotted path inside a stored column."""
        from ...shards.table import fields

        name = fields.field_name(column, path)
        if name in fields.ROW_COLUMNS:
            return []
        lacking: dict[int, bool] = {}  # By the id of a schema, which most shards share.
        for shard in self._shards:
            schema = shard.schema
            if id(schema) not in lacking:
                if column in schema and may_be_incomplete(schema[column]):
                    return []  # A part of format 3 may have nulls for a field that such a schema does not list.
                lacking[id(schema)] = column not in schema or fields.KnownFields(schema).lacks(name)
        return self._runs(name, [lacking[id(shard.schema)] for shard in self._shards], lines)

    def row_column(self, name: str, lines: Wanted) -> list[Run]:
        """The key, the pose id or the view."""
        return self._runs(name, [False] * len(self._shards), lines)

    def _stretches(self, name: str, lacking: Sequence[bool]) -> list[_Stretch]:
        stretches: list[_Stretch] = []
        start = 0
        for shard, lacks in zip(self._shards, lacking, strict=True):
            count = shard.count(False)
            place = self._places.get(CoveredShard.of(shard.entry)) if shard.entry else None
            if lacks and place:
                _append(stretches, _Stretch(start, count, None, 0))
            elif place and name in place[0].columns:
                _append(stretches, _Stretch(start, count, *place))
            start += count
        return stretches

    def _runs(self, name: str, lacking: Sequence[bool], lines: Wanted) -> list[Run]:
        import pyarrow as pa

        wanted = list(_wanted_in(self._stretches(name, lacking), lines))
        rows_of_part: collections.Counter[str] = collections.Counter()
        parts = {}
        for stretch, _, offsets in wanted:
            if stretch.part:
                parts[stretch.part.name] = stretch.part
                rows_of_part[stretch.part.name] += stretch.length if offsets is None else len(offsets)
        columns = self._read_columns(name, [(parts[each], rows) for each, rows in rows_of_part.items()])
        runs = []
        for stretch, positions, offsets in wanted:
            if stretch.part is None:
                nulls = pa.nulls(stretch.length if offsets is None else len(offsets))
                runs.append(Run(positions, pa.field(name, pa.null()), nulls))
            elif stretch.part.name in columns:
                field, column = columns[stretch.part.name]
                column = column.slice(stretch.start_in_part, stretch.length)
                runs.append(Run(positions, field, column if offsets is None else column.take(offsets)))
        return runs

    def _read_columns(self, name: str, parts: list[tuple[TablePart, int]]) -> dict[str, tuple["pa.Field", "pa.Array"]]:
        """By the name of each part that can give it. Each part comes with the number of rows that are wanted of it."""
        columns = {}
        reading = {}
        for part, rows in parts:
            if (part.name, name) in self._columns:
                self._columns.move_to_end((part.name, name))
                columns[part.name] = self._columns[part.name, name]
            elif part.name not in self._faulty:
                reading[part.name] = pool().submit(self._read_column, part, name, rows)
        for part_name, future in reading.items():
            try:
                column = future.result()
            except SetupError:
                raise
            except (DamagedError, MissingError) as error:
                self._faulty.add(part_name)
                warn(f"{error} Its rows are read from the tars, which is slower. `pose-shards index --table` mends it.")
                continue
            if column:
                columns[part_name] = self._columns[part_name, name] = column
        while sum(column.nbytes for _, column in self._columns.values()) > _MOST_KEPT_BYTES:
            self._columns.popitem(last=False)
        return columns

    def _read_column(self, part: TablePart, name: str, rows: int) -> tuple["pa.Field", "pa.Array"] | None:
        from ...shards.table.parts import PartReader

        if part.name not in self._readers:
            shard = self._shards[0]
            self._readers[part.name] = PartReader(shard.store, shard.folder, part)
        reader = self._readers[part.name]
        if reader.column_bytes(name) > rows * _BYTES_LIKE_A_TAR_READ:
            return None
        table = reader.read([name], keep_dictionaries=True)
        return table.schema.field(name), table[name].combine_chunks()


def _append(stretches: list[_Stretch], new: _Stretch) -> None:
    if stretches:
        last = stretches[-1]
        follows_in_split = last.start + last.length == new.start
        follows_in_part = last.part is new.part and (
            not new.part or last.start_in_part + last.length == new.start_in_part
        )
        if follows_in_split and follows_in_part:
            stretches[-1] = last._replace(length=last.length + new.length)
            return
    stretches.append(new)


def _wanted_in(stretches: list[_Stretch], lines: Wanted) -> Iterator[tuple[_Stretch, slice | np.ndarray, Wanted]]:
    """Each stretch that has wanted lines, with their positions among `lines` and their offsets in the stretch."""
    if lines is None:
        for stretch in stretches:
            yield stretch, slice(stretch.start, stretch.start + stretch.length), None
        return
    order = np.argsort(lines, kind="stable")
    ordered = lines[order]
    for stretch in stretches:
        first, end = np.searchsorted(ordered, [stretch.start, stretch.start + stretch.length]).tolist()
        if first < end:
            positions = np.sort(order[first:end])
            yield stretch, positions, lines[positions] - stretch.start
