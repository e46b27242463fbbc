"""From a source to its row tables."""

from ..errors import UsageError
from ..shards import snapshot as snapshots
from ..shards.shard import DATA_FAULTS
from ..storage.source import Source
from . import decoding, fetching
from .rows.columns import Column, Member
from .rows.options import ReadOptions, Skipper
from .rows.row_table import RowTable
from .rows.stored_rows import StoredRows, readable


def open_split(source: Source, split: str, options: ReadOptions) -> StoredRows:
    table = StoredRows(source, split, options.checked())
    check_choices(table)
    return table


def open_splits(source: Source, split: str | None) -> dict[str, RowTable]:
    """The view rows of one split or of each, all from one version of the set."""
    snapshot = snapshots.open_snapshot(source)
    tables: dict[str, RowTable] = {}
    for name in [split] if split else snapshot.filled:
        shards = readable(snapshot.split(name).shards, Skipper("error"), by_pose=False)
        tables[name] = StoredRows.of_shards(snapshot, name, ReadOptions(), shards)
    return tables


def check_choices(table: StoredRows) -> None:
    """Refuse views and keys that no row has, where the schema alone cannot tell."""
    if table.views:
        table.views.check(table.shards)
    for column in table.columns.values():
        if column.inside and not column.fields and not _may_be_anywhere(table, column):
            raise UsageError(f"No {column.stored} has the key {column.inside!r}.")


def _may_be_anywhere(table: StoredRows, column: Column) -> bool:
    """Nearly always the first member settles it. A fault is left for the row that has it."""
    met_fault = False
    for shard in table.shards:
        if column.stored not in shard.index.columns:
            continue
        for number in shard.index.column(column.stored):
            try:
                if number >= 0 and decoding.value(Member(shard, number, column), fetching.directly, {}) is not None:
                    return True
            except DATA_FAULTS:
                met_fault = True
    return met_fault
