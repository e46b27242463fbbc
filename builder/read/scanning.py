"""A few fields of every row: from the table of small fields where it has them, and else from the tars."""

import functools
import heapq
import itertools
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..codecs import fields as inside
from ..errors import UsageError
from ..storage.workers import progress_bar
from . import decoding, fetching
from .decoding import OpenFiles
from .rows.columns import Column, Fetch, Location, Member, Row, resolve
from .rows.options import Skipper
from .rows.row_table import RowTable, Subset
from .rows.table_lookup import Wanted

_FRAME_NAME = re.compile(r"(?P<sequence>.+)/(?P<frame>[0-9]{1,18})", re.DOTALL)
_ROWS_A_PROGRESS_STEP = 256

Rows = list[tuple[int, Row]]  # Rows, each after its number.

_ROWS_A_BLOCK = 32768


class Field(NamedTuple):
    name: str  # What the caller calls it.
    column: str
    path: str = ""  # Inside the column.
    part_of_name: str | None = None  # "sequence" or "frame", for a field that is taken from the pose's name.


def resolve_field(table: RowTable, name: str, field: str) -> Field:
    parts_of_name = ("sequence", "frame") if "name" in table.queryable else ()
    if field in table.fixed:
        return Field(name, field)
    if field in parts_of_name and field not in table.queryable:
        return Field(name, "name", part_of_name=field)
    return Field(name, *resolve(field, table.queryable, (*table.fixed, *parts_of_name)))


class TarScan:
    """One pass over a table for some fields."""

    def __init__(self, table: RowTable, fields: list[Field], epoch: int, skipper: Skipper) -> None:
        self._table = table
        self._epoch = epoch
        self._skipper = skipper
        self._fixed = table.fixed
        self._fields = [field for field in fields if not (field.name == field.column and field.name in table.fixed)]
        self._names = tuple(dict.fromkeys(field.column for field in self._fields if field.column not in table.fixed))
        self._inner_columns: dict[tuple[Column, str], Column] = {}

    def runs(self) -> Iterator[Rows]:
        fetched = fetching.in_order(self._table, range(len(self._table)), self._epoch, self._names)
        scanned = self._skipper.good(fetched, self._pick)
        while run := list(itertools.islice(scanned, _ROWS_A_PROGRESS_STEP)):
            yield run

    def _pick(self, location: Location, fetch: Fetch) -> Row:
        cells = location.row
        if location.steps:
            cells = decoding.row(location, fetch, functools.partial(self._value, ""))
        files: OpenFiles = {}
        row = {name: cells[name] for name in self._fixed}
        for name, column, path, part in self._fields:
            cell = cells[column]
            # After a step, a list may also be the decoded value of a single file.
            is_list = type(cell) is list and column not in self._fixed and self._table.queryable[column].many
            if is_list and self._table.queryable[column].nested:
                value: Any = [[self._value(path, item, fetch, files) for item in of_frame] for of_frame in cell]
            elif is_list:
                value = [self._value(path, item, fetch, files) for item in cell]
            else:
                value = self._value(path, cell, fetch, files)
            row[name] = part_of_name(value, part) if part else value
        return row

    def _value(self, path: str, cell: Any, fetch: Fetch, files: OpenFiles) -> Any:
        if type(cell) is not Member:
            return inside.pick(cell, path)
        shard, number, column = cell
        if (column, path) not in self._inner_columns:
            self._inner_columns[column, path] = column.at(path)
        return decoding.value(Member(shard, number, self._inner_columns[column, path]), fetch, files)


def part_of_name(name: Any, part: str) -> str | int | None:
    if isinstance(name, list):
        return part_of_name(name[0], part)  # A clip goes by its first frame.
    match = _FRAME_NAME.fullmatch(name) if isinstance(name, str) else None
    if match is None:
        return None
    return int(match["frame"]) if part == "frame" else match["sequence"]


def rows(
    table: RowTable, fields: Mapping[str, str], epoch: int, skipper: Skipper, progress: bool | None = None
) -> Iterator[tuple[int, Row]]:
    """Each row's number, and the row with just these fields, by the names given. Bad rows go to the skipper."""
    resolved = [
        resolve_field(table, name, field) for name, field in ({name: name for name in table.fixed} | {**fields}).items()
    ]
    with progress_bar("Scanning", "row", len(table), progress, delay=0.5) as bar:
        for run in _runs(table, resolved, epoch, skipper):
            bar.update(len(run))
            yield from run
    skipper.report()


def _runs(table: RowTable, fields: list[Field], epoch: int, skipper: Skipper) -> Iterator[Rows]:
    """Yield all rows in short runs. Each value comes from the first that has it: the indexes, the table, the tars."""
    indexed = {field.name: table.from_index(field.column) for field in fields if field.column in ("source", "instance")}
    for start in range(0, len(table), _ROWS_A_BLOCK):
        numbers = np.arange(start, min(start + _ROWS_A_BLOCK, len(table)))
        columns = {name: array[numbers].tolist() for name, array in indexed.items() if array is not None}
        others = [field for field in fields if field.name not in columns]
        known, lacking_fields, needs_scan = _from_table(table, numbers, others)
        columns |= known
        scan = TarScan(Subset(table, numbers[needs_scan]), lacking_fields, epoch, skipper)
        scanned = itertools.chain.from_iterable(scan.runs())
        # What the tars give may be images, so it is not kept for the whole block.
        positions = np.flatnonzero(needs_scan).tolist()
        from_tars = ((positions[number], row) for number, row in scanned)
        from_table: Iterator[tuple[int, Row]] = ((position, {}) for position in np.flatnonzero(~needs_scan).tolist())
        merged = heapq.merge(from_tars, from_table, key=operator.itemgetter(0))
        while run := list(itertools.islice(merged, _ROWS_A_PROGRESS_STEP)):
            yield [(start + at, {name: column[at] for name, column in columns.items()} | row) for at, row in run]


def _from_table(
    table: RowTable, numbers: Wanted, fields: list[Field]
) -> tuple[dict[str, list[Any]], list[Field], np.ndarray]:
    """Return the values that the metadata table has, the fields with gaps, and the rows with gaps."""
    count = len(table) if numbers is None else len(numbers)
    columns: dict[str, list[Any]] = {}
    lacking_fields = []
    needs_scan = np.zeros(count, bool)
    for field in fields:
        column = columns[field.name] = [None] * count
        is_lacking = np.ones(count, bool)
        for run in table.from_table(field.column, field.path, numbers):
            is_lacking[run.positions] = False
            for position, value in zip(run.position_array().tolist(), run.python_values(), strict=True):
                column[position] = part_of_name(value, field.part_of_name) if field.part_of_name else value
        if is_lacking.any():
            lacking_fields.append(field)
            needs_scan |= is_lacking
    return columns, lacking_fields, needs_scan


def _filled(
    table: RowTable, fields: list[Field], epoch: int, skipper: Skipper
) -> tuple[np.ndarray, dict[str, list[Any]]]:
    """Return the numbers of the rows that can be read, and each field's value in every row."""
    columns, lacking_fields, needs_scan = _from_table(table, None, fields)
    is_readable = ~needs_scan
    positions = np.flatnonzero(needs_scan)
    if len(positions):
        scanned = Subset(table, positions)
        with progress_bar("Scanning", "row", len(scanned), delay=0.5) as bar:
            for scanned_run in TarScan(scanned, lacking_fields, epoch, skipper).runs():
                bar.update(len(scanned_run))
                at = positions[[number for number, _ in scanned_run]]
                is_readable[at] = True
                for field in lacking_fields:
                    column = columns[field.name]
                    for position, (_, row) in zip(at.tolist(), scanned_run, strict=True):
                        column[position] = row[field.name]
    return np.flatnonzero(is_readable), columns


def values(
    table: RowTable, fields: Sequence[str], epoch: int, skipper: Skipper
) -> tuple[np.ndarray, dict[str, list[Any]]]:
    """The numbers of the rows that can be read, and each field's values in those rows."""
    indexed = {field: table.from_index(field) for field in fields}
    others = [resolve_field(table, field, field) for field, array in indexed.items() if array is None]
    numbers, columns = _filled(table, others, epoch, skipper)
    if others:
        skipper.report()
    for field, column in columns.items():
        if len(numbers) < len(table):
            columns[field] = column = [column[number] for number in numbers.tolist()]
        _refuse_mistyped(table, field, column)
    return numbers, {
        field: columns[field] if array is None else array[numbers].tolist() for field, array in indexed.items()
    }


def distinct_values(table: RowTable, field: str) -> tuple[list[Any], np.ndarray] | None:
    """Values that include those of all rows, and the position of each row's among them. This makes no object for a row.

    None unless the table of small fields has a single number or text for every row.
    """
    resolved = resolve_field(table, field, field) if any(stored.manifest.table for stored in table.sets) else None
    runs = table.from_table(resolved.column, resolved.path, None) if resolved else []
    if resolved is None or not runs or sum(len(run.values) for run in runs if run.sizes is None) < len(table):
        return None
    from ..shards.table import values as table_values

    if not all(run.sizes is None and table_values.can_be_grouped(run.values) for run in runs):
        return None
    distinct: list[Any] = []
    positions = np.empty(len(table), np.int32)
    for run in runs:
        own, own_positions = table_values.distinct_values(run.field, run.values)
        positions[run.positions] = own_positions + len(distinct)
        distinct += own
    if resolved.part_of_name:
        distinct = [part_of_name(name, resolved.part_of_name) for name in distinct]
    return distinct, positions


def _refuse_mistyped(table: RowTable, field: str, values: list[Any]) -> None:
    """Where the schema lists no keys, only the data can show that a field is mistyped."""
    if "." in field and field not in table.queryable and values and all(value is None for value in values):
        name, _ = resolve(field, table.queryable)
        if not table.queryable[name].fields:
            raise UsageError(f"There is no field {field!r}: no {name} has that key.")
