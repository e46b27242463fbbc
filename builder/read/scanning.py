"""A few fields of every row: from the table of small fields where it has them, and else from the tars."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import UsageError
from ..storage.progress import progress_bar
from .rows.columns import resolve
from .rows.locations import Row
from .rows.row_table import RowTable, Subset
from .rows.skipping import Skipper
from .rows.table_lookup import Wanted
from .tar_scan import Field, Rows, TarScan, part_of_name, resolve_field

_ROWS_A_BLOCK = 32768


def rows(
    table: RowTable, fields: Mapping[str, str], epoch: int, skipper: Skipper, progress: bool | None = None
) -> Iterator[tuple[int, Row]]:
    """Each row's number, and the row with just these fields, by the names given. Bad rows go to the skipper."""
    resolved = [
        resolve_field(table, name, field) for name, field in ({name: name for name in table.fixed} | {**fields}).items()
    ]
    has_table = any(stored.manifest.table for stored in table.sets)
    runs = (
        _runs_with_table(table, resolved, epoch, skipper)
        if has_table
        else TarScan(table, resolved, epoch, skipper).runs()
    )
    with progress_bar("Scanning", "row", len(table), progress, delay=0.5) as bar:
        for run in runs:
            bar.update(len(run))
            yield from run
    skipper.report()


def _runs_with_table(table: RowTable, fields: list[Field], epoch: int, skipper: Skipper) -> Iterator[Rows]:
    """Block by block, so that memory does not grow with the set."""
    indexed = {field.name: table.from_index(field.column) for field in fields if field.column in ("source", "instance")}
    for start in range(0, len(table), _ROWS_A_BLOCK):
        numbers = np.arange(start, min(start + _ROWS_A_BLOCK, len(table)))
        columns = {name: array[numbers].tolist() for name, array in indexed.items() if array is not None}
        kept, others = _filled(table, numbers, [field for field in fields if field.name not in columns], epoch, skipper)
        columns |= others
        yield [
            (start + position, {field.name: columns[field.name][position] for field in fields})
            for position in kept.tolist()
        ]


def _filled(
    table: RowTable, numbers: Wanted, fields: list[Field], epoch: int, skipper: Skipper, progress: bool | None = False
) -> tuple[np.ndarray, dict[str, list[Any]]]:
    """The positions among `numbers` of the rows that can be read, and each field's value at every position.

    The values come from the table of small fields where it has them, and else from the tars.
    """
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
    is_readable = ~needs_scan
    positions = np.flatnonzero(needs_scan)
    if len(positions):
        is_whole = numbers is None and len(positions) == count
        scanned = table if is_whole else Subset(table, positions if numbers is None else numbers[positions])
        with progress_bar("Scanning", "row", len(scanned), progress, delay=0.5) as bar:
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
    numbers, columns = _filled(table, None, others, epoch, skipper, progress=None)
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
