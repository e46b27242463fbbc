"""Checking the table of small fields against the tars, which are the authority."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..errors import SetupError, abbreviate
from ..format.manifest import CoveredShard, TablePart
from ..shards.shard import DATA_FAULTS, Shard, sha256_of
from ..shards.shard_set import Split
from ..shards.table import fields, parts, values
from ..shards.table.parts import PartReader
from ..storage.store import Store
from ..storage.workers import Runner
from ..write import table_rows, table_upkeep
from .problems import Problem

_REBUILD = "Queries read the tars in its place. Rebuild the table with `pose-shards index --table`."


class _PartCheck(NamedTuple):
    store: Store
    folder: str
    part: TablePart
    shards: dict[CoveredShard, Shard]  # Those of its shards that the set still has.


def check_table(store: Store, splits: Sequence[Split], runner: Runner) -> Iterator[Problem]:
    checks = []
    for split in splits:
        if split.manifest is None or split.manifest.table is None:
            continue
        lacking = [entry.name for entry in table_upkeep.uncovered(split.manifest)]
        if lacking:
            message = f"The table of {store.label(split.folder)} is out of date for {abbreviate(lacking)}. {_REBUILD}"
            yield Problem(split.folder + parts.FOLDER, None, message, False)
        shards = {CoveredShard.of(shard.entry): shard for shard in split.shards if shard.entry}
        for part in split.manifest.table:
            own = {covered: shards[covered] for covered in part.shards if covered in shards}
            if own:
                checks.append(_PartCheck(store, split.folder, part, own))
    for check, result in runner.run(_fault_of, checks, "Verifying the table"):
        fault = result()
        if fault:
            yield Problem(check.folder + check.part.name, None, f"{fault} {_REBUILD}")


def _fault_of(check: _PartCheck) -> str | None:
    try:
        reader = PartReader(check.store, check.folder, check.part)
        if sha256_of(reader.open()) != check.part.sha256:
            return f"{reader.label} is damaged."
        table = reader.read(check.part.columns)
    except SetupError:
        raise
    except DATA_FAULTS as error:
        return str(error)
    ranges = parts.row_ranges(check.part)
    for covered, shard in check.shards.items():
        try:
            decoded = table_rows.rows_of(shard)
        except DATA_FAULTS:
            continue  # The check of that shard has said so.
        finally:
            shard.release()
        stored = table.slice(ranges[covered].start, covered.rows)
        wrong = [name for name in stored.column_names if not _agrees(stored, decoded, name, shard)]
        if wrong:
            return f"{reader.label} has other values of {abbreviate(wrong)} than {shard.name}."
    return None


def _agrees(stored: pa.Table, decoded: pa.Table, name: str, shard: Shard) -> bool:
    if name not in decoded.column_names:
        return fields.lacks(shard.schema, name) and stored[name].null_count == len(stored)
    return _comparable(stored, name) == _comparable(decoded, name)


def _comparable(table: pa.Table, name: str) -> list[Any]:
    """Values in a form in which NaN equals itself, and 1 differs from 1.0."""
    found = values.to_values(table.schema.field(name), table[name].combine_chunks())
    return [(each.dtype, each.shape, each.tobytes()) if isinstance(each, np.ndarray) else repr(each) for each in found]
